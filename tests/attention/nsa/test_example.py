import re
import runpy
from pathlib import Path

import pytest

from tests.levels import up_to_level

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_nsa.py"


@pytest.mark.parametrize(
    "flags",
    up_to_level([[]], [], [pytest.param(["--compile"], marks=pytest.mark.compiled)]),
    ids=str,
)
def test_the_training_examples_loss_falls(monkeypatch, capsys, flags):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--steps", "50", *flags])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first - 0.3
