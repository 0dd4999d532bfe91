import re
import runpy
from pathlib import Path
from types import SimpleNamespace

from tests.integrations.models import batch, build

EXAMPLE = Path(__file__).parents[4] / "examples" / "smollm2_indexer.py"


def test_the_warm_up_example_runs_on_a_tiny_model(monkeypatch, capsys):
    def tokenize(*_, **__):
        return SimpleNamespace(input_ids=batch(lengths=(768,))[0])

    def load(_, attn_implementation, dtype):
        return build("llama", attention=attn_implementation, head_dim=64).model.to(dtype)

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda _: tokenize)
    monkeypatch.setattr("transformers.AutoModel.from_pretrained", load)
    flags = "--layers 1 --texts 1 --tokens 384 --steps 30 --heads 4 --topk 16"
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), *flags.split()])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"from (\S+) to (\S+)", printed).groups())
    assert after < before
    best, *modes = map(float, re.findall(r"(\S+)% +\S+%$", printed, re.MULTILINE))
    assert len(modes) == 3
    assert all(0 < held < best for held in modes)
