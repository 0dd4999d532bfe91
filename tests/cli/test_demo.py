import re
import subprocess
import sys

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang.cli import demo, main
from examples.smollm2_inputs import indexer_inputs
from tests.attention.hisa.inputs import normal, scattered, with_scores
from tests.attention.hisa.oracle import Oracle

SMALL = ["--k-block-size", "64", "--block-topk", "6", "--topk-tokens", "100"]


def printed_recall(text):
    return float(re.search(r"Recall: +([\d.]+)%", text)[1])


def test_the_demo_says_what_its_input_is_and_shows_both_recalls():
    command = [sys.executable, "-m", "cann_ops_tilelang", "demo"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"Device: .+\nInput: .+ 32,768 keys, synthetic\n", text)
    assert re.search(r"Time: +[\d,.]+ ms\n", text)
    assert ("Waiting for the kernels" in text) != ("CPU" in text)
    recalls = {kind: float(x) for x, kind in re.findall(r"([\d.]+)% .+ on (\w+) input", text)}
    assert recalls["planted"] > 95
    assert 25 < recalls["random"] < 40  # a quarter of the blocks are kept


@pytest.fixture
def saved(tmp_path):
    """Of the exact top 100, a row keeps only those in its first block: the rest sink their own."""
    scores = torch.ones(20, 64)
    scores[0, :25] = 9
    scores[5:8, :25], scores[5:8, 25:] = 9, -9
    inputs = with_scores([(0, 1280), (0, 50)], scores.flatten(), 16, 64)._asdict()
    torch.save(inputs | {"note": "other keys are ignored"}, tmp_path / "inputs.pt")
    return tmp_path / "inputs.pt"


@pytest.mark.parametrize("device", ["cpu", pytest.param("ascend-model", marks=pytest.mark.ascend)])
def test_a_file_and_settings_are_used(saved, capsys, device):
    assert main(["demo", "--device", device, "--input", str(saved), *SMALL]) == 0
    text = capsys.readouterr().out
    assert f"2 queries of 16 x 64, on 1,280 keys, from {saved}\n" in text
    assert "planted" not in text
    assert printed_recall(text) == 25


def test_candidates_find_the_picks_that_block_means_hide(saved, capsys):
    flags = ["--candidate-topk", "200", "--topk-tokens", "100"]
    assert main(["demo", "--device", "cpu", "--input", str(saved), *flags]) == 0
    text = capsys.readouterr().out
    assert "Keeps:   200 candidates, then 100 tokens\n" in text
    assert printed_recall(text) == 100


def test_candidates_get_synthetic_rows_that_are_long_enough_to_lose_picks(capsys, monkeypatch):
    synthetic = demo._synthetic
    monkeypatch.setattr(demo, "_synthetic", lambda _, *args, **kw: synthetic(4, *args, **kw))
    assert main(["demo", "--device", "cpu", "--candidate-topk", "8192"]) == 0
    text = capsys.readouterr().out
    recalls = {kind: float(x) for x, kind in re.findall(r"([\d.]+)% .+ on (\w+) input", text)}
    assert 75 < recalls["random"] < 95 < recalls["planted"]


def test_candidates_and_blocks_exclude_each_other(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--candidate-topk", "8192", "--block-topk", "32"])
    assert "not allowed with argument --candidate-topk" in capsys.readouterr().err


def test_recall_is_whole_when_no_block_is_dropped(tmp_path, capsys):
    torch.save(normal(scattered(10, 1000), 1000, 16, 64)._asdict(), tmp_path / "inputs.pt")
    command = ["demo", "--device", "cpu", "--input", str(tmp_path / "inputs.pt")]
    assert main([*command, "--topk-tokens", "50"]) == 0
    assert "100.0% of the exact top 50\n" in capsys.readouterr().out
    assert main(command) == 0
    assert "100% (no query sees more keys than it keeps)" in capsys.readouterr().out


def changed(**entries):
    def spoil(path):
        inputs = torch.load(path) | entries
        torch.save({name: value for name, value in inputs.items() if value is not None}, path)

    return spoil


BAD_FILES = {
    "No such file or directory": lambda path: path.unlink(),
    "it is cut short": lambda path: path.write_bytes(path.read_bytes()[:2000]),
    "was not written by torch.save": lambda path: path.write_text("q,k\n1,2\n"),
    "holds objects other than tensors": changed(q=range(3)),
    "must hold a dictionary of tensors, got list": lambda path: torch.save([1], path),
    "lacks k_scale, weights": changed(k_scale=None, weights=None),
    "cu_seqlen_ks must be a torch.Tensor, got list": changed(cu_seqlen_ks=[0, 0]),
    "q must have dtype torch.float8_e4m3fn, got torch.float32": changed(q=torch.ones(2, 16, 64)),
    "weights must have shape [M, H] = [2, 16], got [2, 9]": changed(weights=torch.ones(2, 9)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line(saved, capsys, message):
    BAD_FILES[message](saved)
    assert main(["demo", "--input", str(saved)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_bad_flags_get_one_line(saved, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["demo", "--input", str(saved), "--block-topk", "1"]) == 1
    assert main(["demo", "--device", "cuda"]) == 1
    setting, device = capsys.readouterr().err.splitlines()
    assert "block_topk must be from 2 to 256" in setting
    assert "--device cuda" in device


def test_the_example_quantises_without_changing_the_scores():
    rng = torch.Generator().manual_seed(0)
    q = torch.randn(50, 3, 64, generator=rng) * torch.tensor([1e-3, 1, 1e3])[:, None]
    k = torch.randn(50, 64, generator=rng) * torch.logspace(-1, 1, 50)[:, None]
    inputs = indexer_inputs(q, k)
    exact = (q[-1] @ k.T).relu().sum(0) / 8
    scores = torch.from_numpy(Oracle(inputs.values()).token_scores(49, list(range(50))))
    assert (scores - exact).norm() < 0.06 * exact.norm()  # E4M3 has 3 bits of mantissa
    assert hisa_indexer(**inputs, topk_tokens=50)[9].tolist() == [*range(10), *[-1] * 40]
