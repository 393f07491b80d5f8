"""The examples of the README and the manual, page by page, with short runs."""

import re
from functools import partial
from pathlib import Path

import matplotlib
import pymc as pm
import pytensor
import pytest

from tests.harness import QUIET

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def _short(sample, *_, **options):
    return sample(**options | QUIET | {"draws": 60, "tune": 60, "chains": 2, "random_seed": 0})


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setattr(pm, "sample", partial(_short, pm.sample))
    names = {"__name__": "example"}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        for block in EXAMPLES[page]:
            exec(block, names)
    assert "pa" in names
    assert "idata" not in names or names["idata"]["posterior"].sizes["draw"] > 0
