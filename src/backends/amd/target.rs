//! Kernels as HIP source that needs no header and no device library.

use super::matrix_cores::MatrixCores;
use crate::error::{Result, ensure};
use crate::lower::render::{CLike, Dialect, Intrinsic, Kernel, MatrixInstruction, Prelude, Renderer};
use crate::lower::{OpSet, Selection, Stage, Target, Warps, library_rules, zero_test_rules};
use crate::rewrite::PatternMatcher;
use crate::uop::{Access, AxisKind, DType, Op, Scalar, Space};

const MOST_ITEMS: u64 = 256;
const LOCAL_BYTES: u64 = 64 << 10;
/// Those of a card that has no matrix cores.
const USUAL_COMPUTE_UNITS: u64 = 64;
const SHUFFLE: &str = "static inline unsigned shuffle_xor(unsigned word, unsigned mask) { \
    unsigned lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)); \
    return __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, word); }";

pub(super) fn target(architecture: &str) -> Result<Target> {
    // The hardware's sine has too large an error.
    let ops = OpSet::basic()
        .with(&[Op::Fma], &[Scalar::F32, Scalar::F64])
        .with(&[Op::Exp2, Op::Log2], &[Scalar::F32])
        .with_casts(Scalar::F16, Scalar::F32);
    let cores = MatrixCores::of(architecture);
    let (name, warps) = match cores {
        Some(cores) => (
            format!("amdgpu:{}", cores.family),
            Warps::new(cores.compute_units, LOCAL_BYTES).with_matrix_unit(cores.unit()),
        ),
        None => ("amdgpu".into(), Warps::new(USUAL_COMPUTE_UNITS, LOCAL_BYTES)),
    };
    Ok(Target::new(&name, HipSource(cores))
        .with_language("amd")
        .with_work_groups(MOST_ITEMS)
        .with_warps(warps)
        .with_spaces(&[Space::Shared, Space::Registers])
        .with_vectors(16, 64)
        .with_most_lanes(16)
        // HIP passes at most 4 KiB of arguments.
        .with_most_arguments(448)
        .with_local_bytes(LOCAL_BYTES)
        .with_local_alignment(16)
        .with_narrow_indices()
        .with_ops(ops)
        .with_rules(Stage::Decompose, library_rules()? + zero_test_rules()))
}

/// Each buffer is a pointer, and each variable a 64-bit integer.
#[derive(Clone, Copy)]
struct HipSource(Option<&'static MatrixCores>);

impl Renderer for HipSource {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        CLike::new(*self).select(selection)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        let graph = kernel.graph;
        let mut nodes = kernel.nest.steps().iter().map(|step| step.node());
        let threads = nodes.find(|&node| graph.axis(node).is_some_and(|(_, kind)| kind == AxisKind::Thread));
        let items = threads.map_or(1, |range| kernel.points(range).max()) * i128::from(kernel.items);
        ensure!(items < 1 << 32, Unsupported, "a launch may have {items} items, and the device takes fewer than 2^32");
        CLike::new(*self).render(kernel)
    }

    fn rules(&self) -> PatternMatcher {
        CLike::new(*self).rules()
    }
}

impl HipSource {
    fn type_name(&self, prelude: &mut Prelude, dtype: DType) -> String {
        if dtype.is_vector() { self.vector_type(prelude, dtype) } else { self.scalar_type(dtype.scalar()).into() }
    }
}

impl Dialect for HipSource {
    fn signature(&self, prelude: &mut Prelude, kernel: &Kernel<'_>) -> String {
        prelude.declare("device", |_| "#pragma clang force_cuda_host_device begin".into());
        let buffers = kernel.params.iter().enumerate().map(|(position, &(param, access))| {
            let qualifier = if access == Access::Read { "const " } else { "" };
            format!("{qualifier}{} *__restrict p{position}", self.scalar_type(kernel.graph.dtype(param).scalar()))
        });
        let variables = (0..kernel.vars.len()).map(|position| format!("long long v{position}"));
        let (name, items, parameters) = (kernel.name, kernel.items, buffers.chain(variables).collect::<Vec<_>>());
        format!(
            "#pragma clang force_cuda_host_device end\n\
             extern \"C\" __attribute__((global, amdgpu_flat_work_group_size({items}, {items})))\nvoid {name}({}) {{",
            parameters.join(", ")
        )
    }

    fn thread_block(&self, name: &str, _: &str) -> String {
        format!("{{ const long long {name} = __builtin_amdgcn_workgroup_id_x();")
    }

    fn item_index(&self) -> &str {
        "(int)__builtin_amdgcn_workitem_id_x()"
    }

    fn barrier(&self) -> &str {
        "__builtin_amdgcn_fence(__ATOMIC_RELEASE, \"workgroup\"); __builtin_amdgcn_s_barrier(); \
         __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, \"workgroup\");"
    }

    fn matrix_instruction(&self) -> Option<MatrixInstruction> {
        self.0.map(|cores| cores.instruction)
    }

    fn local(&self, name: &str, element: Scalar, size: u64, is_shared: bool) -> String {
        let space = if is_shared { "shared, " } else { "" };
        format!("__attribute__(({space}aligned(16))) {} {name}[{size}];", self.scalar_type(element))
    }

    fn unroll_hint(&self, _: u64) -> String {
        "#pragma unroll".into()
    }

    /// C++ converts no lane in braces to a narrower type unless it is told to.
    fn vector(&self, prelude: &mut Prelude, dtype: DType, lanes: &[String]) -> String {
        let lane_type = self.scalar_type(dtype.scalar());
        let lanes: Vec<String> = lanes.iter().map(|lane| format!("({lane_type})({lane})")).collect();
        format!("({}{{{}}})", self.vector_type(prelude, dtype), lanes.join(", "))
    }

    fn bitcast(&self, prelude: &mut Prelude, from: DType, to: DType, value: &str) -> String {
        let [from, to] = [from, to].map(|dtype| self.type_name(prelude, dtype));
        format!("__builtin_bit_cast({to}, ({from})({value}))")
    }

    fn intrinsic(&self, prelude: &mut Prelude, intrinsic: Intrinsic, to: DType, arguments: &[&str]) -> Option<String> {
        match intrinsic {
            Intrinsic::Product => return Some(self.0?.call(prelude, to, arguments)),
            Intrinsic::Shuffle => {
                prelude.declare("shuffle_xor", |_| SHUFFLE.into());
                return Some(format!("shuffle_xor({})", arguments.join(", ")));
            }
            _ => {}
        }
        // Without the empty `asm`, the compiler may round the result of a product or a sum straight to a half.
        let (name, definition) = match (intrinsic, to.scalar()) {
            (Intrinsic::CastFrom(Scalar::F16), Scalar::F32) => {
                ("from_half", "float from_half(unsigned short x) { return __builtin_bit_cast(_Float16, x); }")
            }
            (Intrinsic::CastFrom(Scalar::F32), Scalar::F16) => (
                "to_half",
                "unsigned short to_half(float x) { asm(\"\" : \"+v\"(x)); \
                 return __builtin_bit_cast(unsigned short, (_Float16)x); }",
            ),
            _ => return None,
        };
        prelude.declare(name, |_| format!("static inline {definition}"));
        if !to.is_vector() {
            return Some(format!("{name}({})", arguments[0]));
        }
        let lanes: Vec<String> =
            (0..to.lanes()).map(|lane| format!("{name}({})", self.lane(arguments[0], lane))).collect();
        Some(self.vector(prelude, to, &lanes))
    }
}
