//! Rules, the matcher and the tools around them.
use uopc::{rewrite::*, uop::*};
#[test]
fn smoke() {
    let a = PatternMatcher::<()>::parse("a", include_str!("../../src/lower/rules/algebra.rules")).unwrap();
    let a = a + PatternMatcher::parse("f", include_str!("../../src/lower/rules/fast_math.rules")).unwrap();
    let text = "var n in 0..=8\ninput x: f32[8]\noutput y: f32[8]\nkernel k(o: f32[8], p: f32[8]) {\n j = range(4)\n for i in n { v = p[cdiv(i*1, 2) if !!(i < 3)]\n o[i] = reduce<add>(v + p[j] * -1.0, j) + cast(cast<i32>(i)) * where(i < 9, 2, 3.5) } }\nk(y, x)";
    let (mut g, root) = Program::parse("t", text).unwrap().into_parts();
    println!("{}", g.display(root));
    let r = a.bottom_up(&mut g, root, &mut (), &mut ()).unwrap();
    let t = g.display(r).to_string();
    println!("{t}");
    assert_eq!(g.read("t", &t).unwrap(), r);
    assert_eq!(a.top_down(&mut g, root, &mut (), &mut ()).unwrap(), r);
}
