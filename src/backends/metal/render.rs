//! The Metal Shading Language, and the target that is written in it.

use crate::error::Result;
use crate::lower::render::{CLike, Dialect, Fragment, Intrinsic, Kernel, MatrixInstruction, Prelude};
use crate::lower::{OpSet, Stage, Target, Warps, library_rules, zero_test_rules};
use crate::uop::{Access, DType, Op, Scalar, Space};

/// A kernel has 31 slots. Buffers past these are addresses in a struct, which also holds the variables and takes the
/// slot after the last buffer's.
pub(super) const DIRECT_BUFFERS: usize = 30;
/// Kernels that have this step through their groups, so that their grid may be smaller.
pub(super) const STEPS_THROUGH_GROUPS: &str = "uint uopc_groups [[threadgroups_per_grid]]";

/// The memory of a threadgroup, and the cores of a GPU of middling size.
const SHARED_BYTES: u64 = 32 << 10;
const CORES: u64 = 16;

/// How the 32 threads of a SIMD-group hold a matrix of 8 by 8. Apple does not specify it, and all its GPUs have this one.
const MATRIX: Fragment = Fragment { items: &[[0, 2], [1, 0], [2, 0], [0, 4], [4, 0]], elements: &[[0, 1]] };
/// Metal's right factor has the depth as its rows.
const SIMDGROUP_PRODUCT: MatrixInstruction = MatrixInstruction {
    sums: MATRIX,
    left: MATRIX,
    right: Fragment { items: &[[2, 0], [0, 1], [0, 2], [4, 0], [0, 4]], elements: &[[1, 0]] },
};

pub(super) fn target() -> Result<Target> {
    let ops = OpSet::basic().with(&[Op::Fma], &[Scalar::F32, Scalar::F64]).with_casts(Scalar::F16, Scalar::F32);
    let ops = ops.with(&[Op::Exp2, Op::Log2, Op::Sin, Op::Pow], &[Scalar::F32]);
    Ok(Target::new("metal", CLike::new(Msl))
        .with_work_groups(256)
        .with_warps(Warps::new(CORES, SHARED_BYTES).with_matrix_unit(SIMDGROUP_PRODUCT.unit(&[Scalar::F16], 16)))
        .with_spaces(&[Space::Shared, Space::Registers])
        .with_vectors(16, 64)
        .with_local_bytes(SHARED_BYTES)
        .with_local_alignment(16)
        .with_narrow_indices()
        .with_ops(ops)
        .with_rules(Stage::Decompose, zero_test_rules())
        .with_rules(Stage::Decompose, library_rules()?.filter(|rule| rule.name().ends_with("_f64"))))
}

struct Msl;

impl Msl {
    fn type_name(&self, prelude: &mut Prelude, dtype: DType) -> String {
        if dtype.is_vector() { self.vector_type(prelude, dtype) } else { self.scalar_type(dtype.scalar()).into() }
    }

    /// Calls a function whose result has the lanes that `lanes` makes of those of its argument.
    fn by_lanes(
        &self,
        prelude: &mut Prelude,
        (verb, from, to): (&str, DType, DType),
        value: &str,
        lanes: impl FnOnce(Vec<String>) -> Vec<String>,
    ) -> String {
        let name = format!("{verb}_{from}_to_{to}");
        prelude.declare(&name, |prelude| {
            let lane = |lane| if from.is_vector() { self.lane("x", lane) } else { "x".into() };
            let mut lanes = lanes((0..from.lanes()).map(lane).collect());
            let result = if to.is_vector() { self.vector(prelude, to, &lanes) } else { lanes.remove(0) };
            let [from, to] = [from, to].map(|dtype| self.type_name(prelude, dtype));
            format!("inline {to} {name}({from} x) {{ return {result}; }}")
        });
        format!("{name}({value})")
    }

    /// A lane's bits as another type, which is at least as wide if it is an integer.
    fn same_bits(&self, from: Scalar, to: Scalar, value: &str) -> String {
        match (from, to) {
            (Scalar::F32, _) => format!("{}(as_type<uint>({value}))", self.scalar_type(to)),
            (_, Scalar::F32) => format!("as_type<float>(uint({value}))"),
            _ => format!("{}({value})", self.scalar_type(to)),
        }
    }
}

impl Dialect for Msl {
    fn signature(&self, prelude: &mut Prelude, kernel: &Kernel<'_>) -> String {
        prelude.declare("start", |_| {
            "#include <metal_stdlib>\nusing namespace metal;\n#pragma STDC FP_CONTRACT OFF".into()
        });
        if kernel.nest.steps().iter().any(|step| kernel.graph.dtype(step.node()).scalar() == Scalar::F64) {
            prelude.declare("f64", |_| include_str!("msl/f64.metal").into());
        }
        let (mut parameters, mut rest) = (Vec::new(), Vec::new());
        for (slot, &(param, access)) in kernel.params.iter().enumerate() {
            let space = if access == Access::Read { "const device" } else { "device" };
            let pointer = format!("{space} {} *", self.scalar_type(kernel.graph.dtype(param).scalar()));
            if slot < DIRECT_BUFFERS {
                parameters.push(format!("{pointer}p{slot} [[buffer({slot})]]"));
            } else {
                rest.push((pointer, format!("p{slot}")));
            }
        }
        rest.extend((0..kernel.vars.len()).map(|position| ("long ".into(), format!("v{position}"))));
        if !rest.is_empty() {
            let fields: String = rest.iter().map(|(kind, name)| format!(" {kind}{name};")).collect();
            prelude.declare("rest", |_| format!("struct Rest {{{fields} }};"));
            parameters.push(format!("constant Rest &rest [[buffer({})]]", parameters.len()));
        }
        parameters.extend(
            [
                "uint group [[threadgroup_position_in_grid]]",
                STEPS_THROUGH_GROUPS,
                "uint item [[thread_position_in_threadgroup]]",
            ]
            .map(String::from),
        );
        let unpacked: String = rest.iter().map(|(kind, name)| format!("\n  {kind}{name} = rest.{name};")).collect();
        let (items, name, parameters) = (kernel.items, kernel.name, parameters.join(",\n    "));
        format!("[[max_total_threads_per_threadgroup({items})]]\nkernel void {name}(\n    {parameters}) {{{unpacked}")
    }

    fn thread_block(&self, name: &str, count: &str) -> String {
        format!("for (long {name} = group; {name} < {count}; {name} += uopc_groups) {{")
    }

    fn item_index(&self) -> &str {
        "int(item)"
    }

    fn barrier(&self) -> &str {
        "threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);"
    }

    fn matrix_instruction(&self) -> Option<MatrixInstruction> {
        Some(SIMDGROUP_PRODUCT)
    }

    fn local(&self, name: &str, element: Scalar, size: u64, is_shared: bool) -> String {
        let space = if is_shared { "threadgroup " } else { "" };
        format!("{space}{} {name}[{size}] __attribute__((aligned(16)));", self.scalar_type(element))
    }

    fn unroll_hint(&self, _: u64) -> String {
        "#pragma clang loop unroll(full)".into()
    }

    fn scalar_type(&self, scalar: Scalar) -> &str {
        match scalar {
            Scalar::F64 => "f64",
            Scalar::F32 => "float",
            _ if scalar.is_signed() => ["char", "short", "int", "long"][scalar.bytes().ilog2() as usize],
            _ => ["uchar", "ushort", "uint", "ulong"][scalar.bytes().max(1).ilog2() as usize],
        }
    }

    fn literal(&self, scalar: Scalar, bits: u64) -> Option<String> {
        (scalar == Scalar::F64).then(|| format!("f64({bits:#x}ul)"))
    }

    fn cast(&self, from: Scalar, to: Scalar, value: &str) -> String {
        let name = self.scalar_type(to);
        if [from, to].contains(&Scalar::F64) {
            format!("converted({value}, {name}())")
        } else {
            format!("{name}({value})")
        }
    }

    fn vector_type(&self, prelude: &mut Prelude, dtype: DType) -> String {
        let (name, lane) = (dtype.to_string(), self.scalar_type(dtype.scalar()));
        prelude.declare("lanes", |_| include_str!("msl/lanes.metal").into());
        prelude.declare(&name, |_| format!("typedef lanes<{lane}, {}> {name};", dtype.lanes()));
        name
    }

    fn vector(&self, prelude: &mut Prelude, dtype: DType, lanes: &[String]) -> String {
        let typed = lanes.iter().map(|lane| format!("{}({lane})", self.scalar_type(dtype.scalar())));
        format!("{}{{{{{}}}}}", self.vector_type(prelude, dtype), typed.collect::<Vec<_>>().join(", "))
    }

    fn splat(&self, prelude: &mut Prelude, dtype: DType, scalar: &str) -> String {
        self.vector_type(prelude, dtype);
        format!("splat<{}, {}>({scalar})", self.scalar_type(dtype.scalar()), dtype.lanes())
    }

    fn lane(&self, vector: &str, lane: u16) -> String {
        format!("{vector}.at[{lane}]")
    }

    fn shuffle(&self, prelude: &mut Prelude, from: DType, halves: [&str; 2], lanes: &[u16]) -> String {
        let all: Vec<String> = halves.iter().flat_map(|half| (0..from.lanes()).map(|at| self.lane(half, at))).collect();
        let picked: Vec<String> = lanes.iter().map(|&lane| all[usize::from(lane)].clone()).collect();
        self.vector(prelude, from.with_lanes(lanes.len() as u16), &picked)
    }

    fn convert(&self, prelude: &mut Prelude, to: DType, vector: &str) -> String {
        self.vector_type(prelude, to);
        format!("convert_lanes<{}>({vector})", self.scalar_type(to.scalar()))
    }

    fn bitcast(&self, prelude: &mut Prelude, from: DType, to: DType, value: &str) -> String {
        let (old, new) = (from.scalar(), to.scalar());
        let [old_bits, new_bits] = [old, new].map(|scalar| 8 * scalar.bytes());
        self.by_lanes(prelude, ("bitcast", from, to), value, |lanes| {
            let part = |bit: usize, start: usize| {
                let unsigned = self.same_bits(old, old.to_int(false), &lanes[bit / old_bits]);
                match (bit % old_bits, bit - start) {
                    (0, 0) => unsigned,
                    (0, up) => format!("ulong({unsigned}) << {up}"),
                    (down, _) => format!("{unsigned} >> {down}"),
                }
            };
            let lane = |start: usize| {
                let parts: Vec<String> =
                    (start..start + new_bits).step_by(old_bits).map(|bit| part(bit, start)).collect();
                self.same_bits(Scalar::U64, new, &parts.join(" | "))
            };
            (0..usize::from(to.lanes())).map(|position| lane(position * new_bits)).collect()
        })
    }

    fn load(&self, prelude: &mut Prelude, dtype: DType, pointer: &str) -> String {
        self.vector_type(prelude, dtype);
        format!("load_lanes<{}, {}>({pointer})", self.scalar_type(dtype.scalar()), dtype.lanes())
    }

    fn store(&self, _: &mut Prelude, _: DType, pointer: &str, value: &str) -> String {
        format!("store_lanes({pointer}, {value})")
    }

    fn function(&self, _: &mut Prelude, op: Op, scalar: Scalar) -> String {
        match (scalar, op) {
            (Scalar::F64, _) => format!("f64_{op}"),
            (_, Op::Fma | Op::Trunc) => op.name().into(),
            _ => format!("precise::{op}"),
        }
    }

    fn intrinsic(&self, prelude: &mut Prelude, intrinsic: Intrinsic, to: DType, arguments: &[&str]) -> Option<String> {
        let (from, [before, after]) = match (intrinsic, to.scalar()) {
            (Intrinsic::Shuffle, _) => {
                return Some(format!("simd_shuffle_xor({}, ushort({}))", arguments[0], arguments[1]));
            }
            (Intrinsic::Product, _) => {
                prelude.declare("product", |_| include_str!("msl/product.metal").into());
                return Some(format!("product({})", arguments.join(", ")));
            }
            (Intrinsic::CastFrom(from @ Scalar::F16), Scalar::F32) => (from, ["float(as_type<half>(", "))"]),
            (Intrinsic::CastFrom(from @ Scalar::F32), Scalar::F16) => (from, ["as_type<ushort>(half(", "))"]),
            _ => return None,
        };
        let each = |lanes: Vec<String>| lanes.iter().map(|lane| format!("{before}{lane}{after}")).collect();
        Some(self.by_lanes(prelude, ("cast", to.with_scalar(from), to), arguments[0], each))
    }
}
