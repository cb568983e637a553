"""The examples in the docs run."""

import pathlib
import re

import pytest

DOCS = pathlib.Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "needs"), [("python.md", "numpy"), ("torch.md", "torch")])
def test_examples(page, needs):
    pytest.importorskip(needs)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
