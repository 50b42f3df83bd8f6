import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_first_example_runs(page):
    text = (Path(__file__).parents[3] / page).read_text(encoding="utf-8")
    names = {}
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], names)
    assert names["layer"].router.grad.any()
