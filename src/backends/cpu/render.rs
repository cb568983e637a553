//! C for the host: GNU vector types, with the instructions that they cannot express behind the preprocessor.

use std::fmt::Write;

use crate::lower::render::{Dialect, Intrinsic, Kernel, Prelude};
use crate::uop::{Access, DType, Op, Scalar};

/// `void name(const uint64_t *args, int64_t begin, int64_t end)` runs tasks `begin..end`. `args` holds the buffers'
/// addresses, then the variables' values.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostC;

impl Dialect for HostC {
    fn signature(&self, _: &mut Prelude, kernel: &Kernel<'_>) -> String {
        // `restrict` is reliable only on parameters, so the entry point unpacks its arguments into a call.
        let (mut parameters, mut arguments) = (String::new(), String::new());
        for (position, &(param, access)) in kernel.params.iter().enumerate() {
            let constant = if access == Access::Read { "const " } else { "" };
            let element = self.scalar_type(kernel.graph.dtype(param).scalar());
            _ = write!(parameters, "{constant}{element} *restrict p{position}, ");
            _ = write!(arguments, "(void *)args[{position}], ");
        }
        for position in 0..kernel.vars.len() {
            _ = write!(parameters, "long long v{position}, ");
            _ = write!(arguments, "args[{}], ", kernel.params.len() + position);
        }
        let (name, tasks) = (kernel.name, "long long begin, long long end");
        format!(
            "static inline __attribute__((always_inline)) void tasks({parameters}{tasks});\n\
             void {name}(const unsigned long long *args, {tasks}) {{ tasks({arguments}begin, end); }}\n\
             static inline void tasks({parameters}{tasks}) {{"
        )
    }

    // To C, an element that was never written must still have one value, or a guard on it could be dropped.
    fn local(&self, name: &str, element: Scalar, size: u64, _: bool) -> String {
        let element = self.scalar_type(element);
        format!(r#"{element} {name}[{size}] __attribute__((aligned(64))); __asm__("" : "=m"({name}));"#)
    }

    fn thread_block(&self, name: &str, _: &str) -> String {
        format!("for (long long {name} = begin; {name} < end; {name}++) {{")
    }

    fn intrinsic(
        &self,
        prelude: &mut Prelude,
        intrinsic: Intrinsic,
        dtype: DType,
        arguments: &[&str],
    ) -> Option<String> {
        if intrinsic == Intrinsic::Prefetch {
            return Some(format!("__builtin_prefetch({}, 0, 2)", arguments[0]));
        }
        let name = format!("{}_{dtype}", stem(intrinsic, dtype)?);
        prelude.declare(&name, |prelude| self.helper(prelude, &name, intrinsic, dtype));
        Some(format!("{name}({})", arguments.join(", ")))
    }
}

/// The start of a helper's name, for what has one.
fn stem(intrinsic: Intrinsic, dtype: DType) -> Option<&'static str> {
    let is_float = matches!(dtype.scalar(), Scalar::F32 | Scalar::F64);
    Some(match intrinsic {
        _ if !dtype.is_vector() => return None,
        Intrinsic::Op(op @ (Op::Fma | Op::Sqrt | Op::Trunc | Op::Max)) if is_float => op.name(),
        Intrinsic::Greater => "greater",
        Intrinsic::All => "all",
        Intrinsic::InRegister => "in_register",
        Intrinsic::MaskedLoad => "masked_load",
        Intrinsic::MaskedStore => "masked_store",
        Intrinsic::CastFrom(Scalar::F16 | Scalar::F32) if matches!(dtype.scalar(), Scalar::F16 | Scalar::F32) => {
            "convert"
        }
        // GCC widens these in several steps, or lane by lane.
        Intrinsic::CastFrom(from)
            if matches!(dtype.scalar(), Scalar::F32 | Scalar::I32 | Scalar::U32) && matches!(dtype.lanes(), 8 | 16) =>
        {
            let names = [
                (Scalar::U8, "from_u8"),
                (Scalar::I8, "from_i8"),
                (Scalar::U16, "from_u16"),
                (Scalar::I16, "from_i16"),
            ];
            names.iter().find(|(known, _)| *known == from)?.1
        }
        _ => return None,
    })
}

impl HostC {
    /// A function that uses the first spelling which the compiler has, or else a loop over the lanes.
    fn helper(&self, prelude: &mut Prelude, name: &str, intrinsic: Intrinsic, dtype: DType) -> String {
        let (vector, lane) = (self.vector_type(prelude, dtype), self.scalar_type(dtype.scalar()));
        let mask = self.vector_type(prelude, dtype.with_scalar(dtype.scalar().to_int(true)));
        let each = format!("for (int i = 0; i < {}; i++)", dtype.lanes());
        let lanewise = |value: &str| format!("{vector} r; {each} r[i] = {value}; return r;");
        let (result, parameters, portable) = match intrinsic {
            Intrinsic::Op(Op::Max) => (
                &*vector,
                format!("{vector} a, {vector} b"),
                format!(
                    "{mask} m = ({mask})((a > b) | (a != a)); return ({vector})((m & ({mask})a) | (~m & ({mask})b));"
                ),
            ),
            Intrinsic::Op(Op::Fma) => (
                &*vector,
                format!("{vector} a, {vector} b, {vector} c"),
                lanewise(&(self.function(prelude, Op::Fma, dtype.scalar()) + "(a[i], b[i], c[i])")),
            ),
            Intrinsic::Op(op) => {
                (&*vector, format!("{vector} a"), lanewise(&(self.function(prelude, op, dtype.scalar()) + "(a[i])")))
            }
            Intrinsic::Greater => (
                &*vector,
                format!("{vector} a, {vector} b"),
                format!("{mask} m = ({mask})(a > b); return ({vector})((m & ({mask})a) | (~m & ({mask})b));"),
            ),
            Intrinsic::All => {
                ("int", format!("{vector} m"), format!("{lane} r = -1; {each} r &= m[i]; return r != 0;"))
            }
            Intrinsic::MaskedLoad => {
                let (all, whole) = (
                    self.intrinsic(prelude, Intrinsic::All, dtype.with_scalar(dtype.scalar().to_int(true)), &["m"]),
                    self.load(prelude, dtype, "p"),
                );
                (
                    &*vector,
                    format!("const {lane} *p, {mask} m"),
                    format!("if ({}) return {whole}; {}", all.unwrap_or_default(), lanewise("m[i] ? p[i] : 0")),
                )
            }
            Intrinsic::InRegister => {
                let feature = match dtype.bytes() {
                    64 => "defined(__AVX512F__)",
                    32 => "defined(__AVX__)",
                    16 => "defined(__SSE2__)",
                    _ => "0",
                };
                (
                    &*vector,
                    format!("{vector} a"),
                    format!("#if {feature}\n  __asm__(\"\" : \"+v\"(a));\n  #endif\n  return a;"),
                )
            }
            Intrinsic::MaskedStore => {
                ("void", format!("{lane} *p, {mask} m, {vector} a"), format!("{each} if (m[i]) p[i] = a[i];"))
            }
            Intrinsic::CastFrom(from) if from.is_int() => {
                let [source, words] =
                    [from, Scalar::I32].map(|lane| self.vector_type(prelude, dtype.with_scalar(lane)));
                let (sign, size) =
                    (if from.is_unsigned() { 'z' } else { 's' }, if from.bytes() == 1 { 'b' } else { 'w' });
                let feature = if dtype.lanes() == 16 { "__AVX512F__" } else { "__AVX2__" };
                // Clang has no register for a vector of 8 bytes.
                let held = if dtype.with_scalar(from).bytes() == 8 { "double" } else { &source };
                let widen = format!(
                    r#"{held} h; __builtin_memcpy(&h, &a, sizeof a); __asm__("vpmov{sign}x{size}d %1, %0" : "=v"(w) : "v"(h));"#
                );
                let text = format!(
                    "{words} w;\n  #ifdef {feature}\n  {widen}\n  #else\n  w = __builtin_convertvector(a, {words});\n  #endif\n  \
                     return __builtin_convertvector(w, {vector});"
                );
                (&*vector, format!("{source} a"), text)
            }
            // Only a target with F16C keeps these casts.
            _ => {
                let (from, instruction) = if dtype.scalar() == Scalar::F32 {
                    (Scalar::F16, "vcvtph2ps")
                } else {
                    (Scalar::F32, "vcvtps2ph $0,")
                };
                let source = self.vector_type(prelude, dtype.with_scalar(from));
                (
                    &*vector,
                    format!("{source} a"),
                    format!(r#"{vector} r; __asm__("{instruction} %1, %0" : "=x"(r) : "x"(a)); return r;"#),
                )
            }
        };
        let mut text = format!("static inline {result} {name}({parameters}) {{\n");
        let spellings = self.spellings(prelude, intrinsic, dtype);
        for (position, (feature, builtin, value)) in spellings.iter().enumerate() {
            let (directive, verb) =
                (if position == 0 { "if" } else { "elif" }, if result == "void" { "" } else { "return " });
            _ = writeln!(
                text,
                "#{directive} defined({feature}) && __has_builtin({builtin})\n  {verb}{};",
                value.replace('@', builtin)
            );
        }
        text + &if spellings.is_empty() {
            format!("  {portable}\n}}")
        } else {
            format!("#else\n  {portable}\n#endif\n}}")
        }
    }

    /// Each with the macro and the builtin that it needs; `@` stands for the builtin.
    fn spellings(
        &self,
        prelude: &mut Prelude,
        intrinsic: Intrinsic,
        dtype: DType,
    ) -> Vec<(&'static str, String, String)> {
        let (vector, width) = (self.vector_type(prelude, dtype), dtype.scalar().bytes());
        let (kind, float) = if width == 8 { ("pd", Scalar::F64) } else { ("ps", Scalar::F32) };
        let mut view = |lane: Scalar| {
            self.vector_type(prelude, DType::from(lane).with_lanes((dtype.bytes() / lane.bytes()) as u16))
        };
        let x86 = |feature, stem: &str, value: String| (feature, format!("__builtin_ia32_{stem}"), value);
        let size = match dtype.bytes() {
            16 => "",
            32 => "256",
            64 => "512",
            _ => return Vec::new(),
        };
        let (floats, mask, full) =
            (view(float), view(float.to_int(true)), (1u64 << (dtype.bytes() / width.max(4))) - 1);
        if width < 4 && matches!(intrinsic, Intrinsic::MaskedLoad | Intrinsic::MaskedStore) {
            let (lane, letter, name) = if width == 1 { ("char", 'b', "qi") } else { ("short", 'w', "hi") };
            let (own, bits) = (format!("({lane} __attribute__((vector_size({}))))", dtype.bytes()), 8 * dtype.bytes());
            let mask = format!("__builtin_ia32_cvt{letter}2mask{bits}({own}m)");
            let (verb, value) = match intrinsic {
                Intrinsic::MaskedLoad => {
                    ("load", format!("({vector})@((const void *)p, {own}({vector}){{0}}, {mask})"))
                }
                _ => ("store", format!("@((void *)p, {own}a, {mask})")),
            };
            return vec![x86("__AVX512BW__) && defined(__AVX512VL__", &format!("{verb}dqu{name}{bits}_mask"), value)];
        }
        let (length, letter) = (8 * dtype.bytes(), if width == 8 { 'q' } else { 'd' });
        let bits = format!("__builtin_ia32_cvt{letter}2mask{length}(({mask})m)");
        // Mask registers come first: AMD's cores take tens of cycles for the masked stores of AVX. An empty mask often
        // points past the buffer, where suppressing the fault takes hundreds.
        let by_register = |verb: &str, value: String| {
            vec![x86("__AVX512DQ__) && defined(__AVX512VL__", &format!("{verb}u{kind}{length}_mask"), value)]
        };
        let masked = match intrinsic {
            Intrinsic::MaskedLoad => {
                by_register("load", format!("({vector})@((const void *)p, ({floats}){{0}}, {bits})"))
            }
            Intrinsic::MaskedStore => by_register("store", format!("if ({bits}) @((void *)p, ({floats})a, {bits})")),
            _ => Vec::new(),
        };
        if size == "512" {
            return match intrinsic {
                _ if width < 4 => Vec::new(),
                Intrinsic::Op(Op::Fma) => {
                    vec![x86("__AVX512F__", &format!("vfmadd{kind}512_mask"), "@(a, b, c, -1, 4)".into())]
                }
                Intrinsic::All => vec![x86("__AVX512DQ__", "cvtd2mask512", format!("{bits} == {full}"))],
                _ => masked,
            };
        }
        let any = format!("__builtin_ia32_movmsk{kind}{size}(({floats})m)");
        let avx = |stem: &str, value: String| vec![x86("__AVX__", &format!("{stem}{kind}{size}"), value)];
        match intrinsic {
            Intrinsic::All if width < 4 => {
                let bytes = format!("(char __attribute__((vector_size({}))))", dtype.bytes());
                vec![x86(
                    "__AVX2__",
                    &format!("pmovmskb{}", dtype.bytes() * 8),
                    format!("(unsigned)@({bytes}m) == {}u", (1u64 << dtype.bytes()) - 1),
                )]
            }
            _ if width < 4 => Vec::new(),
            Intrinsic::Op(Op::Fma) => {
                let mut all = vec![x86("__FMA__", &format!("vfmadd{kind}{size}"), "@(a, b, c)".into())];
                let neon = format!("__builtin_aarch64_fmav{}", if width == 8 { "2df" } else { "4sf" });
                all.extend(size.is_empty().then(|| ("__aarch64__", neon, "@(a, b, c)".into())));
                all
            }
            Intrinsic::Op(Op::Sqrt) => avx("sqrt", "@(a)".into()),
            Intrinsic::Op(Op::Trunc) => avx("round", "@(a, 11)".into()),
            // The instruction returns its second operand if either is NaN, and all ones is a NaN.
            Intrinsic::Op(Op::Max) => avx("max", format!("({vector})(({mask})@(a, b) | ({mask})(a != a))")),
            Intrinsic::Greater => avx("max", "@(a, b)".into()),
            Intrinsic::All => avx("movmsk", format!("@(({floats})m) == {full}")),
            Intrinsic::MaskedLoad => [masked, avx("maskload", format!("({vector})@((const {floats} *)p, m)"))].concat(),
            Intrinsic::MaskedStore => {
                [masked, avx("maskstore", format!("if ({any}) @(({floats} *)p, m, ({floats})a)"))].concat()
            }
            _ => Vec::new(),
        }
    }
}
