//! Any text is refused or read, and rules that are read can be checked and applied.
#![no_main]

use uopc::rewrite::PatternMatcher;
use uopc::uop::Graph;

const SAMPLE: &str = "var n in 1..=9
kernel k(to: f32[64], from: i32[64]) {
  j = range(4)
  for i in n {
    v = max(from[(i * 4 + j) % 8 if !(i < 3)] + 0, 1) ^ -1
    to[i // 2] = reduce<add>(where(v == 3, cast<f32>(v) * -1.0, 0.0), j) + across<max>(splat<f32x4>(1.5)[0..2])
  }
}";

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(rules) = PatternMatcher::parse("fuzz", text) {
        let _ = rules.lint();
        let (mut graph, root) = Graph::parse("sample", SAMPLE).unwrap();
        let _ = rules.single_pass(&mut graph, root, &mut (), &mut ());
    }
});
