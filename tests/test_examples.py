import re
import runpy
import sys
from pathlib import Path

import pytest

from jaxperturb.io.images import sample_photograph

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
EXAMPLES = Path(__file__).parents[1] / "examples"
# Each takes the percentages that its example prints.
EXPECTED = {
    "explain_your_model": lambda marked: 0 < marked < 50,
    "robustness_curve": lambda faint, _, strong: (faint, strong) == (100, 0),
    "sweep": lambda loose, middle, tight: loose > middle > tight,
    "new_method": lambda before, after: after < before / 10,
}

# The other examples define methods or make files. Other tests run those.
SCRIPTS = [EXAMPLES / f"{name}.py" for name in EXPECTED]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_an_example_does_what_it_says(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [path.name, str(sample_photograph())])
    runpy.run_path(str(path))
    output = capsys.readouterr().out
    assert EXPECTED[path.stem](*map(float, re.findall(r"([\d.]+)%", output))), output
