//! C for clang's Hexagon target. There is no C library: `c/` has the helpers.

use std::fmt::Write;
use std::sync::LazyLock;

use super::target::VECTOR_BYTES;
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::render::{CLike, Dialect, Intrinsic, Kernel, Prelude, Renderer};
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Access, DType, Graph, Id, Op, Scalar};

/// A masked load reads whole registers, and so this far to either side of its open lanes. All memory has such margins.
pub(super) const MARGIN: usize = 512;

/// `void name(const unsigned long long *args)`, where `args` holds the buffers' addresses, then the variables.
#[derive(Clone, Copy, Debug)]
struct HexagonC {
    /// Whether selection must do without the intrinsics that make predicates.
    hides_masks: bool,
}

/// clang crashes on, or miscompiles, HVX predicates that stand for lanes which HVX cannot compare. No schedule makes
/// such vectors, so the kernels that are written with them can do without predicates.
pub(super) struct Hexagon;

fn is_foreign(graph: &Graph, node: Id) -> bool {
    let (op, dtype) = (graph.op(node), graph.dtype(node));
    let is_wide = matches!(dtype.scalar(), Scalar::I64 | Scalar::U64);
    let is_odd = dtype.is_bool() || dtype.scalar() == Scalar::Index || !dtype.lanes().is_power_of_two();
    // Nor can it choose between two predicates, which it also finds in `(c & a) | (!c & b)`.
    let chooses = dtype.is_bool() && op == Op::Where;
    dtype.is_vector() && (dtype.is_float() || is_wide || chooses || (op == Op::Load && is_odd))
}

fn plain() -> CLike<HexagonC> {
    CLike::new(HexagonC { hides_masks: false })
}

fn hidden_masks() -> Result<&'static PatternMatcher> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = Helpers::new().with_ops(plain().rules().declared_ops().iter().cloned());
        PatternMatcher::parse_with("dsp/masks.rules", include_str!("rules/masks.rules"), helpers)
    });
    RULES.as_ref().map_err(Clone::clone)
}

impl Renderer for Hexagon {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        let graph = &*selection.graph;
        let hides_masks = graph.postorder(selection.body).into_iter().any(|node| is_foreign(graph, node));
        CLike::new(HexagonC { hides_masks }).select(selection)?;
        if hides_masks { selection.rewrite(hidden_masks()?, &mut ()) } else { Ok(()) }
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        kernel.selected_by(self, |kernel| plain().render(kernel))
    }

    fn rules(&self) -> PatternMatcher {
        plain().rules() + hidden_masks().cloned().unwrap_or_default()
    }
}

impl Dialect for HexagonC {
    fn signature(&self, _: &mut Prelude, kernel: &Kernel<'_>) -> String {
        let (mut parameters, mut arguments) = (Vec::new(), Vec::new());
        for (position, &(param, access)) in kernel.params.iter().enumerate() {
            let constant = if access == Access::Read { "const " } else { "" };
            let element = self.scalar_type(kernel.graph.dtype(param).scalar());
            parameters.push(format!("{constant}{element} *restrict p{position}"));
            arguments.push(format!("(void *)(unsigned)args[{position}]"));
        }
        for position in 0..kernel.vars.len() {
            parameters.push(format!("long long v{position}"));
            arguments.push(format!("args[{}]", kernel.params.len() + position));
        }
        let (name, parameters, arguments) = (kernel.name, parameters.join(", "), arguments.join(", "));
        format!(
            "static inline void body({parameters});\n\
             void {name}(const unsigned long long *args) {{ body({arguments}); }}\n\
             static inline void body({parameters}) {{"
        )
    }

    /// The compiler's flags define `LOCAL`: as nothing, or as `static` where stacks are small.
    fn local(&self, name: &str, element: Scalar, size: u64, _: bool) -> String {
        format!("LOCAL {} {name}[{size}] __attribute__((aligned({VECTOR_BYTES})));", self.scalar_type(element))
    }

    fn splat(&self, prelude: &mut Prelude, dtype: DType, scalar: &str) -> String {
        let (vector, name) = (self.vector_type(prelude, dtype), format!("splat_{dtype}"));
        let (lane, lanes) = (self.scalar_type(dtype.scalar()), dtype.lanes());
        prelude.declare(&name, |_| {
            format!(
                "static inline {vector} {name}({lane} x) {{\n  \
                 return ({vector})({lane} __attribute__((ext_vector_type({lanes}))))x;\n}}"
            )
        });
        format!("{name}({scalar})")
    }

    fn function(&self, prelude: &mut Prelude, op: Op, scalar: Scalar) -> String {
        if (op, scalar) == (Op::Fma, Scalar::F32) {
            // clang would turn `__builtin_fmaf` into a call of the C library.
            let body = "{ return __builtin_HEXAGON_F2_sffma(c, a, b); }";
            prelude.declare("fma_f32", |_| format!("static inline float fma_f32(float a, float b, float c) {body}"));
            return "fma_f32".into();
        }
        let (name, lane) = (format!("uopc_{op}_{scalar}"), self.scalar_type(scalar));
        let parameters = vec![lane; op.lanewise_arity().unwrap_or(1)].join(", ");
        prelude.declare(&name, |_| format!("__attribute__((const)) {lane} {name}({parameters});"));
        name
    }

    fn compare(&self, _: &mut Prelude, dtype: DType, a: &str, operator: &str, b: &str) -> String {
        if dtype.is_float() && !dtype.is_vector() {
            // clang would join this with other tests, or with a choice, into instructions that mistake NaN.
            return format!("({{ int holds = {a} {operator} {b}; __asm__(\"\" : \"+r\"(holds)); holds; }})");
        }
        format!("({a} {operator} {b})")
    }

    fn hole(&self, prelude: &mut Prelude, name: &str, dtype: DType, arguments: &[&str]) -> Option<String> {
        let ("compare_in_a_loop", [a, operator, b]) = (name, arguments) else { return None };
        let name = format!("compare_{dtype}_{}", operator.replace('<', "l").replace('=', "e").replace('!', "n"));
        prelude.declare(&name, |prelude| {
            let bits = dtype.scalar().to_int(true);
            let [vector, mask] = [dtype, dtype.with_scalar(bits)].map(|dtype| self.vector_type(prelude, dtype));
            let (lane, bits, lanes) = (self.scalar_type(dtype.scalar()), self.scalar_type(bits), dtype.lanes());
            format!(
                "static __attribute__((noinline)) void {name}_lanes(volatile {bits} *m, const volatile {lane} *a, const volatile {lane} *b) {{\n  \
                 _Pragma(\"nounroll\") for (int i = 0; i < {lanes}; i++) m[i] = -(a[i] {operator} b[i]);\n}}\n\
                 static inline {mask} {name}({vector} a, {vector} b) {{\n  \
                 {mask} m;\n  {name}_lanes((void *)&m, (void *)&a, (void *)&b);\n  return m;\n}}"
            )
        });
        Some(format!("{name}({a}, {b})"))
    }

    fn intrinsic(
        &self,
        prelude: &mut Prelude,
        intrinsic: Intrinsic,
        dtype: DType,
        arguments: &[&str],
    ) -> Option<String> {
        let name = match intrinsic {
            Intrinsic::Prefetch => return Some(format!("__builtin_prefetch({})", arguments[0])),
            Intrinsic::Op(Op::Div | Op::Recip) if dtype.scalar() == Scalar::F32 => {
                return Some(self.divide(prelude, dtype, arguments));
            }
            _ if self.hides_masks && dtype.is_vector() && intrinsic != Intrinsic::MaskedLoad => return None,
            Intrinsic::Op(Op::Max) | Intrinsic::Greater if dtype == DType::F32 => self.max(prelude),
            _ if !dtype.is_vector() => return None,
            Intrinsic::Op(Op::Max) if dtype.is_int() => "__builtin_elementwise_max".into(),
            Intrinsic::All => "__builtin_reduce_and".into(),
            Intrinsic::MaskedLoad | Intrinsic::MaskedStore => self.masked(prelude, intrinsic, dtype),
            _ => return None,
        };
        Some(format!("{name}({})", arguments.join(", ")))
    }
}

/// Stores the open bytes of a register at any address, as two aligned stores under predicates.
const STORE_BYTES: &str = "\
static inline void store_bytes(char *p, i32x32 mask, i32x32 value) {
  i32x32 none = {0}, turned = __builtin_HEXAGON_V6_vlalignb_128B(value, value, (int)p);
  i32x32 first = __builtin_HEXAGON_V6_vlalignb_128B(mask, none, (int)p);
  i32x32 second = __builtin_HEXAGON_V6_vlalignb_128B(none, mask, (int)p);
  __builtin_HEXAGON_V6_vS32b_qpred_ai_128B(__builtin_HEXAGON_V6_vandvrt_128B(first, -1), p, turned);
  __builtin_HEXAGON_V6_vS32b_qpred_ai_128B(__builtin_HEXAGON_V6_vandvrt_128B(second, -1), p + 128, turned);
}";

impl HexagonC {
    /// A quotient, or a reciprocal. Divisions whose instructions clang has interleaved can give NaN for an infinity.
    fn divide(&self, prelude: &mut Prelude, dtype: DType, arguments: &[&str]) -> String {
        let function = "static __attribute__((noinline)) float divide_f32(float a, float b) { return a / b; }";
        prelude.declare("divide_f32", |_| function.into());
        let quotient = |lane: u16| {
            let of = |value: &&str| if dtype.is_vector() { self.lane(value, lane) } else { value.to_string() };
            let operands: Vec<String> = arguments.iter().map(of).collect();
            format!("divide_f32({}{})", if operands.len() == 1 { "1, " } else { "" }, operands.join(", "))
        };
        let lanes: Vec<String> = (0..dtype.lanes()).map(quotient).collect();
        if dtype.is_vector() { self.vector(prelude, dtype, &lanes) } else { lanes.concat() }
    }

    /// Declares a maximum that keeps NaN. clang turns a comparison and a choice into `sfmax`, which drops it.
    fn max(&self, prelude: &mut Prelude) -> String {
        let body = "{ return __builtin_isunordered(a, b) ? a + b : __builtin_HEXAGON_F2_sfmax(a, b); }";
        prelude.declare("max_f32", |_| format!("static inline float max_f32(float a, float b) {body}"));
        "max_f32".into()
    }

    /// Declares a masked load or store. The tests on the mask cost nothing where it is constant, as in a peeled tail.
    fn masked(&self, prelude: &mut Prelude, intrinsic: Intrinsic, dtype: DType) -> String {
        let is_load = intrinsic == Intrinsic::MaskedLoad;
        let name = format!("masked_{}_{dtype}", if is_load { "load" } else { "store" });
        prelude.declare(&name, |prelude| {
            let (vector, lane) = (self.vector_type(prelude, dtype), self.scalar_type(dtype.scalar()));
            let mask = self.vector_type(prelude, dtype.with_scalar(dtype.scalar().to_int(true)));
            let fills_registers = (VECTOR_BYTES as usize..=MARGIN).contains(&dtype.bytes())
                && dtype.is_int()
                && dtype.scalar().bytes() <= 4;
            let each = format!("for (int i = 0; i < {}; i++) if (mask[i])", dtype.lanes());
            let body = match (is_load, fills_registers) {
                (true, false) => format!("{vector} value = {{0}};\n  {each} value[i] = p[i];\n  return value;"),
                (false, false) => format!("{each} p[i] = value[i];"),
                // The empty statement hides from clang that the read may pass the end of an array.
                (true, true) => format!(
                    "if (!__builtin_reduce_or(mask)) return ({vector})mask;\n  \
                     __asm__(\"\" : \"+r\"(p));\n  return {} & ({vector})mask;",
                    self.load(prelude, dtype, "p")
                ),
                (false, true) => self.store_registers(prelude, dtype),
            };
            let head = match is_load {
                true => format!("{vector} {name}(const {lane} *p, {mask} mask)"),
                false => format!("void {name}({lane} *p, {mask} mask, {vector} value)"),
            };
            let inlining = if fills_registers { "inline __attribute__((always_inline))" } else { "" };
            format!("static {inlining} {head} {{\n  {body}\n}}")
        });
        name
    }

    fn store_registers(&self, prelude: &mut Prelude, dtype: DType) -> String {
        let register = self.vector_type(prelude, DType::I32.with_lanes(32));
        prelude.declare("store_bytes", |_| STORE_BYTES.into());
        let lanes = VECTOR_BYTES as u16 / dtype.scalar().bytes() as u16;
        let mut body = String::from("__asm__(\"\" : \"+r\"(p));");
        for first in (0..dtype.lanes()).step_by(lanes.into()) {
            let own: Vec<u16> = (first..first + lanes).collect();
            let [mask, value] = ["mask", "value"].map(|whole| self.shuffle(prelude, dtype, [whole; 2], &own));
            _ = write!(
                body,
                "\n  {register} mask{first} = ({register}){mask};\n  if (__builtin_reduce_or(mask{first}))\n    \
                 store_bytes((char *)(p + {first}), mask{first}, ({register}){value});"
            );
        }
        body
    }
}
