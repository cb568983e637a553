//! OpenCL C 1.2.

use super::subgroups::Subgroups;
use crate::lower::render::{Dialect, Intrinsic, Kernel, Prelude};
use crate::uop::{Access, DType, Op, Scalar};

pub(super) const MOST_LANES: u16 = 16;

/// Each buffer is a pointer and an offset in bytes, since a `cl_mem` cannot point into the middle of an allocation.
/// The variables follow, as `long`.
#[derive(Clone, Copy, Debug)]
pub(super) struct OpenClC(pub Option<&'static Subgroups>);

fn uses_doubles(kernel: &Kernel) -> bool {
    kernel.nest.steps().iter().any(|step| kernel.graph.dtype(step.node()).scalar() == Scalar::F64)
}

impl OpenClC {
    fn type_name(&self, dtype: DType) -> String {
        format!("{}{}", self.scalar_type(dtype.scalar()), width(dtype))
    }

    /// Converts through a private `half`, which any device can store but only some can compute with.
    fn half_cast(&self, prelude: &mut Prelude, to: DType) -> String {
        let (name, lanes) = (format!("to_{to}"), width(to));
        prelude.declare(&name, |_| match to.scalar() {
            Scalar::F32 => format!("float{lanes} {name}(ushort{lanes} h) {{ return vload_half{lanes}(0, (const half *)&h); }}"),
            _ => format!("ushort{lanes} {name}(float{lanes} x) {{ ushort{lanes} h; vstore_half{lanes}_rte(x, 0, (half *)&h); return h; }}"),
        });
        name
    }
}

fn width(dtype: DType) -> String {
    if dtype.is_vector() { dtype.lanes().to_string() } else { String::new() }
}

impl Dialect for OpenClC {
    fn signature(&self, prelude: &mut Prelude, kernel: &Kernel<'_>) -> String {
        prelude.declare("contract", |_| "#pragma OPENCL FP_CONTRACT OFF".into());
        if uses_doubles(kernel) {
            prelude.declare("doubles", |_| "#pragma OPENCL EXTENSION cl_khr_fp64 : enable".into());
        }
        let (mut parameters, mut pointers) = (Vec::new(), String::new());
        for (position, &(param, access)) in kernel.params.iter().enumerate() {
            let space = if access == Access::Read { "__global const" } else { "__global" };
            let element = self.scalar_type(kernel.graph.dtype(param).scalar());
            parameters.push(format!("{space} uchar *restrict base{position}, long offset{position}"));
            pointers += &format!(
                "\n  {space} {element} *p{position} = ({space} {element} *)(base{position} + offset{position});"
            );
        }
        parameters.extend((0..kernel.vars.len()).map(|position| format!("long v{position}")));
        let (name, items) = (kernel.name, kernel.items);
        let shuffles = kernel.nest.steps().iter().any(|step| kernel.graph.name(step.node()) == Some("c.shuffle"));
        let subgroups = self.0.filter(|_| shuffles).map_or("", |subgroups| subgroups.attribute);
        format!(
            "__kernel __attribute__((reqd_work_group_size({items}, 1, 1))){subgroups}\nvoid {name}({}) {{{pointers}",
            parameters.join(", ")
        )
    }

    fn thread_block(&self, name: &str, _: &str) -> String {
        format!("{{ const long {name} = get_group_id(0);")
    }

    fn item_index(&self) -> &str {
        "(int)get_local_id(0)"
    }

    fn barrier(&self) -> &str {
        "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    }

    fn local(&self, name: &str, element: Scalar, size: u64, is_shared: bool) -> String {
        let (space, alignment) = if is_shared { ("__local ", 16) } else { ("", 64) };
        format!("{space}{} {name}[{size}] __attribute__((aligned({alignment})));", self.scalar_type(element))
    }

    fn unroll_hint(&self, _: u64) -> String {
        "#pragma unroll".into()
    }

    fn scalar_type(&self, scalar: Scalar) -> &str {
        match scalar {
            Scalar::I8 => "char",
            Scalar::I16 => "short",
            Scalar::I32 => "int",
            Scalar::I64 | Scalar::Index => "long",
            Scalar::U16 | Scalar::F16 | Scalar::BF16 => "ushort",
            Scalar::U32 => "uint",
            Scalar::U64 => "ulong",
            Scalar::F32 => "float",
            Scalar::F64 => "double",
            _ => "uchar",
        }
    }

    fn vector_type(&self, _: &mut Prelude, dtype: DType) -> String {
        self.type_name(dtype)
    }

    fn vector(&self, _: &mut Prelude, dtype: DType, lanes: &[String]) -> String {
        format!("(({})({}))", self.type_name(dtype), lanes.join(", "))
    }

    fn splat(&self, _: &mut Prelude, dtype: DType, scalar: &str) -> String {
        format!("(({})(({})({scalar})))", self.type_name(dtype), self.scalar_type(dtype.scalar()))
    }

    fn lane(&self, vector: &str, lane: u16) -> String {
        format!("{vector}.s{lane:x}")
    }

    fn shuffle(&self, prelude: &mut Prelude, from: DType, halves: [&str; 2], lanes: &[u16]) -> String {
        let pick = |&lane: &u16| self.lane(halves[usize::from(lane / from.lanes())], lane % from.lanes());
        self.vector(prelude, from.with_lanes(lanes.len() as u16), &lanes.iter().map(pick).collect::<Vec<_>>())
    }

    fn convert(&self, _: &mut Prelude, to: DType, vector: &str) -> String {
        format!("convert_{}({vector})", self.type_name(to))
    }

    fn bitcast(&self, _: &mut Prelude, _: DType, to: DType, value: &str) -> String {
        format!("as_{}({value})", self.type_name(to))
    }

    fn load(&self, _: &mut Prelude, dtype: DType, pointer: &str) -> String {
        format!("vload{}(0, {pointer})", dtype.lanes())
    }

    fn store(&self, _: &mut Prelude, dtype: DType, pointer: &str, value: &str) -> String {
        format!("vstore{}({value}, 0, {pointer})", dtype.lanes())
    }

    fn function(&self, _: &mut Prelude, op: Op, _: Scalar) -> String {
        op.name().into()
    }

    fn intrinsic(
        &self,
        prelude: &mut Prelude,
        intrinsic: Intrinsic,
        dtype: DType,
        arguments: &[&str],
    ) -> Option<String> {
        let function = match (intrinsic, dtype.scalar()) {
            (
                Intrinsic::Op(op @ (Op::Fma | Op::Sqrt | Op::Trunc | Op::Exp2 | Op::Log2 | Op::Sin | Op::Pow)),
                Scalar::F32 | Scalar::F64,
            ) => op.name().into(),
            (Intrinsic::CastFrom(Scalar::F16), Scalar::F32) | (Intrinsic::CastFrom(Scalar::F32), Scalar::F16) => {
                self.half_cast(prelude, dtype)
            }
            (Intrinsic::Shuffle, _) => {
                let subgroups = self.0?;
                prelude.declare("shuffle_xor", |_| subgroups.function());
                "shuffle_xor".into()
            }
            (Intrinsic::All, _) => "all".into(),
            (Intrinsic::Greater, _) => return Some(format!("({0} > {1} ? {0} : {1})", arguments[0], arguments[1])),
            _ => return None,
        };
        Some(format!("{function}({})", arguments.join(", ")))
    }
}
