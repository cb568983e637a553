"""The tools for people who write rules."""

import pytest

import uopc

FACTOR = "rule factor: x * a + x * b => x * (a + b) if x: int"
WRONG = "rule halve: x / 2 => x >> 1 if x: i32"
SUM = "var n: i32; var k: i32\nn * k + n * 3"
PROGRAM = """
input x: f32[64]
output y: f32[64]
kernel twice(y: f32[64], x: f32[64]) { for i in 64 { y[i] = x[i] * 3.0 } }
twice(y, x)
"""


def test_rewrite_takes_text_files_and_graphs(tmp_path):
    (tmp_path / "my.rules").write_bytes(b"\xef\xbb\xbf" + FACTOR.encode() + b"\r\n")
    for rules in (FACTOR, [FACTOR], tmp_path / "my.rules", str(tmp_path / "my.rules")):
        assert str(uopc.rewrite(uopc.Graph(SUM), rules)).endswith("n * (k + 3)\n")
    assert uopc.rewrite("var n: i32\nn * 1 + 0") == uopc.Graph("var n: i32\nn")
    with pytest.raises(uopc.Error, match="rules:1:"):
        uopc.rewrite(SUM, "rule broken: x + => x")


def test_prove_refutes_with_a_counterexample_that_check_catches():
    right, wrong = uopc.prove([FACTOR, WRONG.replace("x / 2", "cdiv(x, 2)")])
    assert (right.rule, right.counterexample, wrong.verdict) == ("factor", None, "refuted")
    with pytest.raises(uopc.Error, match="halve"):
        uopc.rewrite(wrong.counterexample, WRONG.replace("x / 2", "cdiv(x, 2)"), check=True)


def test_lower_and_explain_need_no_device():
    assert ".entry" in uopc.lower(PROGRAM, "cuda")
    tripled = uopc.lower(PROGRAM, stage="simplify", rules={"simplify": "rule triple: x * 3.0 => x + x + x"})
    assert "3.0" in str(uopc.lower(PROGRAM, stage="simplify")) and "3.0" not in str(tripled)
    assert "twice" in uopc.explain(PROGRAM)


def test_a_drawing_keeps_names_as_text():
    page = uopc.Graph('var n "</script><img src=x>": i32\nn + 1')._repr_html_()
    assert page.count("<") == 2 and "&lt;img" not in page and "u003cimg" in page
