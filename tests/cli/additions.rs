//! What a user adds to a built-in device: ops with their spellings, queue rules and schedules.

use super::folders::product;
use super::{Folder, finish};

const WORDS: &str = "input a: u32[3]; output c: u32[3]
    kernel high(c: u32[3], a: u32[3]) { for i in range<serial>(3) { c[i] = cast<u32>(cast<u64>(a[i] ^ 0xfffffff0) * cast<u64>(a[i] ^ 0xfffffff0) >> 32) } }
    high(c, a)";

const REVERSE: &str = "input a: i8[128]; output c: i8[64]
    kernel reverse(c: i8[64], a: i8[128]) {
      tile = local<i8, size 64>()
      fill = for i in 64 { tile[i] = a[i + 64] }
      for j in 64 { c[j] = after(tile, fill)[63 - j] }
    }
    reverse(c, a)";

fn with_spellings(spellings: &str) -> Folder {
    let folder = Folder::new();
    folder.write("words.uop", WORDS);
    let op = format!("op high(a: u32, b: u32) -> u32 {spellings} {{ cast<u32>(cast<u64>(a) * cast<u64>(b) >> 32) }}");
    folder.write(
        "high.rules",
        op + "\nrule upper: cast<u32>(u64(cast(u32(a)) * cast(u32(b))) >> 32) => high(a, b) if a: scalar",
    );
    folder
}

#[test]
fn each_target_takes_its_own_spelling() {
    let folder = with_spellings(
        r#"on cc, clang "{r} = (uint64_t){0} * {1} >> 32" include "stdint.h"
           on cuda "mul.hi.u32 {r}, {0}, {1}"  on opencl "mul_hi({0}, {1})""#,
    );
    let lower = |options: &str| folder.uopc(&format!("lower words.uop --rules high.rules {options}"));
    let source = lower("-d cc --trusted").succeeds();
    assert!(source.contains("#include <stdint.h>") && source.contains("= (uint64_t)t"), "{source}");
    folder.uopc("check words.uop --rules high.rules -d cc --trusted --against interp").succeeds();
    assert!(!lower("-d cc").fails(0, "op `high` is computed by its meaning").contains("stdint"));
    #[cfg(feature = "cuda")]
    {
        let source = lower("-d cuda:sm_80 --trusted").succeeds();
        assert!(source.contains("mul.hi.u32 %r") && !source.contains("{r}"), "{source}");
    }
    #[cfg(feature = "opencl")]
    assert!(lower("-d opencl:groups --trusted").succeeds().contains("= mul_hi(t"));
    #[cfg(feature = "x86")]
    assert!(lower("-d x86:avx2 --trusted").fails(0, "op `high` has no spelling on x86").contains("shr"));

    let printed = lower("-d cc --stage simplify --trusted").succeeds();
    assert!(printed.contains(r#"include "stdint.h" on cuda "mul.hi"#), "{printed}");
    folder.write("printed.uop", &printed);
    assert_eq!(folder.uopc("lower printed.uop --stage input").succeeds(), printed);
}

#[test]
fn a_wrong_spelling_is_named_with_its_op_and_its_rule() {
    for (spellings, cause) in [
        (r#""f({0}, {2})""#, "op `high`, which rule upper gives: `{2}` stands for nothing"),
        (r#""{result} = f({0}, {1})""#, "op `high`, which rule upper gives: `{result}` stands for nothing"),
        (r#""mul.hi.u32 {r}, {0}, {1}""#, "with the spelling of op `high`, which rule upper (high.rules:2) gives"),
        (r#"on cc "a" on cc "b""#, "has a spelling on `cc` already"),
        (r#""a" include "<b>""#, "a header is named as in"),
    ] {
        with_spellings(spellings).uopc("bench words.uop --rules high.rules -d cc --trusted").fails(1, cause);
    }
    #[cfg(feature = "cuda")]
    with_spellings(r#""mul.hi.u32 {d}, {0}, {1}""#)
        .uopc("lower words.uop --rules high.rules -d cuda:sm_80 --trusted")
        .fails(1, "which rule upper (high.rules:2) gives: `{d}` stands for nothing");
}

#[test]
fn an_op_takes_buffers() {
    let folder = Folder::new();
    folder.write("reverse.uop", REVERSE);
    let rule = "\nrule copy: end(store(l, r, load(p, const(b) + r)), r @ range(n)) => fill(l, p, START, n)";
    let declared = r#"op fill(to: write, from: read, at: index, n: index) "memcpy({0}, {1} + {2}, {3})" include "string.h" {
          for i in n { to[i] = from[at + i] }
        }"#;
    let bare = r#"op fill(to: i8, from: i8, at: index, n: index) -> void "__builtin_memcpy({0}, {1} + {2}, {3})""#;
    for op in [declared, bare] {
        folder.write("fill.rules", op.to_owned() + &rule.replace("START", "b"));
        let options = "reverse.uop --rules fill.rules -d cc";
        assert!(folder.uopc(&format!("lower {options} --trusted")).succeeds().contains("memcpy(local"));
        assert!(!folder.uopc(&format!("lower {options}")).fails(0, "needs --trusted").contains("memcpy(local"));
        folder.uopc(&format!("check {options} --trusted --against interp")).succeeds();
    }
    #[cfg(feature = "x86")]
    folder
        .uopc("lower reverse.uop --rules fill.rules -d x86:avx2 --trusted")
        .fails(1, "op `fill`, which rule copy gives: it has no meaning");
    // One that may leave its buffer is computed by its meaning, which gets guards.
    folder.write("fill.rules", declared.to_owned() + &rule.replace("START", "b + 1"));
    assert!(!folder.uopc("lower reverse.uop --rules fill.rules -d cc --trusted").succeeds().contains("memcpy(local"));
}

#[test]
fn an_op_that_multiplies_tiles_needs_no_rule() {
    let folder = Folder::new();
    folder.write("bytes.uop", product(["i8", "i8", "i32"], [2, 5, 7, 13]));
    let op = r#"op pair(d: readwrite i32, a: read i8, i: index, b: read i8, j: index)
          "for (int e = 0; e < 8; e++) {0}[e / 2] += {1}[{2} + e / 4 * 2 + e % 2] * {3}[{4} + e % 4]" {
          for m in 2, n in 2, k in 2 { d[m * 2 + n] = d[m * 2 + n] + cast<i32>(a[i + m * 2 + k]) * cast<i32>(b[j + n * 2 + k]) }
        }"#;
    folder.write("pair.rules", op);
    let options = "bytes.uop --rules pair.rules -d cc";
    assert!(folder.uopc(&format!("lower {options} --trusted")).succeeds().contains("e < 8"));
    assert!(!folder.uopc(&format!("lower {options}")).succeeds().contains("e < 8"));
    folder.uopc(&format!("check {options} --trusted --against interp")).succeeds();
}

#[test]
fn an_op_that_means_a_dot_product_needs_no_rule() {
    let folder = Folder::new();
    folder.write("bytes.uop", product(["i8", "i8", "i32"], [1, 16, 32, 64]));
    let ops = r#"op byte(x: u8x64, s: u32) -> u8x16 { cast<u8>(bitcast<u32>(x) >> splat<u32x16>(s)) }
        op term(a: u8x64, b: i8x64, s: u32) -> i32x16 { cast<i32>(byte(a, s)) * cast<i32>(cast<i8>(byte(bitcast<u8>(b), s))) }
        op quads(sum: i32x16, a: u8x64, b: i8x64) -> i32x16
          on cc "_mm512_dpbusd_epi32({0}, {1}, {2})" include "immintrin.h" {
          sum + (term(a, b, 0) + term(a, b, 8) + term(a, b, 16) + term(a, b, 24))
        }"#;
    for (ops, is_used) in [(ops.to_owned(), true), (ops.replace("b, 24", "b, 16"), false)] {
        folder.write("quads.rules", ops);
        let source = folder.uopc("lower bytes.uop --rules quads.rules -d cc:avx512 --trusted").succeeds();
        assert_eq!(
            [source.contains("_mm512_dpbusd_epi32(acc"), source.contains("<immintrin.h>")],
            [is_used; 2],
            "{source}"
        );
    }
}

#[test]
#[cfg(feature = "dsp")]
fn rules_use_the_ops_of_their_target() {
    let (folder, target) = (Folder::new(), uopc::Registry::new().target("dsp").unwrap().unwrap());
    let text = "rule own: a ^ b => vshuff_bytes(a, b)[0..128] if a: u8x128";
    assert!(target.parse_rules("own.rules", text).is_ok());
    let again = format!("op vshuff_bytes(a: u8x128, b: u8x128) -> u8x256\n{text}");
    assert!(target.parse_rules("own.rules", &again).unwrap().declared_ops().iter().all(|op| !op.has_spelling()));
    folder.write("own.rules", text);
    let kernel = "kernel k(a: u8[128], b: u8[128]) { for i in 128 { a[i] = a[i] ^ b[i] } }";
    folder.write("xor.uop", format!("state a: u8[128]; input b: u8[128]; {kernel}; k(a, b)"));
    let lowered = folder.uopc("lower xor.uop -d dsp --rules vectorise=own.rules");
    assert_eq!(lowered.errors, "");
    assert!(lowered.succeeds().contains("V6_vshuffvdd"));
    folder.uopc("lower xor.uop -d cc --rules vectorise=own.rules").fails(1, "unknown op or function `vshuff_bytes`");
}

#[test]
fn queue_rules_are_added_only_when_trusted() {
    let folder = Folder::new();
    folder.write("skip.rules", "rule skip: exec(...) => seq()\nrule unused: barrier(_) => seq()");
    let run = "run accumulate.json --data in.safetensors --var n=3 --rules queue=skip.rules";
    folder.uopc(run).fails(1, "queue rules make native calls, so they need --trusted");
    assert!(folder.uopc(&format!("{run} --trusted")).succeeds().contains("total: f32[3] = [0.0, 0.0, 0.0]"));
    let encoded = folder.uopc("encode accumulate.json --rules queue=skip.rules --trusted");
    assert!(encoded.errors.contains("rule unused") && !encoded.errors.contains("rule skip"), "{}", encoded.errors);
    folder.uopc("lower accumulate.json --rules queue=skip.rules --trusted").fails(1, "lowering ends before");
    folder.uopc("lower accumulate.json -d interp --trace").fails(1, "no rules to watch");
}

#[test]
fn steps_are_tried_on_one_kernel() {
    let folder = Folder::new();
    let with_steps = |line: &str, steps: &str| finish(folder.command(line).args(["--schedule", steps]));
    let lower = "lower accumulate.json --no-fuse --stage schedule";
    assert!(
        with_steps(lower, "show=split r0 2 mask; unroll r1")
            .succeeds()
            .contains("# show: split r0 2 mask; unroll r1\n")
    );
    with_steps("check accumulate.json --no-fuse --against interp", "show=split r0 2 mask; unroll r1").succeeds();
    with_steps(lower, "unroll r0").fails(1, "must name its kernel, as KERNEL=STEPS; there are add, show");
    with_steps(lower, "hide=unroll r0").fails(1, "there is no kernel \"hide\"");
    with_steps(lower, "show=unroll r9").fails(1, "`unroll r9`: the kernel has no axis r9");
    with_steps(lower, "show=unrol r0").fails(2, "is not a schedule step");
    folder.write("bytes.uop", product(["i8", "i8", "i32"], [1, 4, 4, 4]));
    assert!(with_steps("explain bytes.uop", "unroll r0").succeeds().contains("unroll r0"));
}
