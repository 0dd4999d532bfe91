"""Each page's Python examples run as they are written, one after another. So do a release's."""

import re
import runpy
from pathlib import Path

import pytest

from tests.integrations.models import build

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NOT_ABOUT_AN_OP = {"architecture.md", "benchmarking.md"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*/*.md"))]
RELEASED = sorted(ROOT.glob("tests/release/*/examples/*.txt"))


@pytest.fixture
def small_models(monkeypatch):
    """Stand in for the checkpoints, one of which has 671 billion parameters."""
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda name: build("deepseek_v32" if "DeepSeek" in name else "llama"),
    )


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in NOT_ABOUT_AN_OP], ids=lambda page: page.name
)
def test_a_page_opens_with_an_example_and_all_of_them_run(page, tmp_path):
    text = page.read_text("utf-8")
    assert EXAMPLE.search(text.split("\n## ")[0])
    script = tmp_path / "examples.py"  # TileLang reads a kernel's source from its file
    script.write_text("\n".join(EXAMPLE.findall(text)), "utf-8")
    runpy.run_path(str(script))


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize("script", RELEASED, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_the_examples_of_a_release_still_run(script):
    runpy.run_path(str(script))
