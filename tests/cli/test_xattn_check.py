import math
import re

import pytest
import torch

from cann_ops_tilelang import xattn_estimate
from cann_ops_tilelang.attention.xattention import agreement
from cann_ops_tilelang.cli import main
from tests.attention.xattention import oracle

Q, K, _ = oracle.states("cpu", 1200)
SHORT, LONG = {"Q": Q, "K": K}, {"query": Q, "key": K, "stride": 8, "threshold": 0.9}


@pytest.fixture
def check(tmp_path, capsys):
    """Saves a dictionary and checks it. Returns the exit code, the output and the errors."""

    def check(saved, *flags, name="layer.pt"):
        torch.save(saved, tmp_path / name)
        return main(["xattn-check", str(tmp_path / name), *map(str, flags)]), *capsys.readouterr()

    return check


def expected_density(block_size=128, stride=8, thresholds=(0.9,) * 4):
    sums = oracle.block_sums(Q, K, block_size, stride)[0].tolist()
    kept = sum(
        len(oracle.chosen(row, diagonal, threshold))
        for rows, threshold in zip(sums, thresholds, strict=True)
        for diagonal, row in enumerate(rows)
    )
    return kept / (4 * math.comb(len(sums[0]) + 1, 2))


@pytest.mark.parametrize(
    ("saved", "settings"),
    [
        (SHORT, {}),
        (LONG, {}),
        (SHORT | {"mask": None, "threshold": None, 7: "other keys are ignored"}, {}),
        ({"Q": Q.float().requires_grad_(), "K": K.float()}, {}),
        (SHORT | {"stride": torch.tensor(4), "block_size": 64}, {"stride": 4, "block_size": 64}),
        (LONG | {"threshold": torch.tensor([0.6, 1, 1, 1])}, {"thresholds": [0.6] * 4}),
        (LONG | {"threshold": torch.tensor([[0.6, 1], [1, 1]])}, {"thresholds": [0.6] * 4}),
        (SHORT | {"threshold": torch.tensor([0.6, 1, 0, 1])}, {"thresholds": [0.6, 1, 0, 1]}),
    ],
)
def test_both_forms_of_file_give_the_definitions_density(check, saved, settings):
    code, text, errors = check(saved, "--strict")
    density = f"{expected_density(**settings):.6f}"
    assert (code, errors) == (0, "")
    assert f"{density} in one call, {density} in three stages" in text
    assert re.search(r"Differing: +0 of [\d,]+ entries \(0\.0000%\)", text)


@pytest.mark.parametrize(("flags", "used"), [([], 512), (["--chunk-size", 256], 256)])
def test_the_flag_overrides_the_files_chunk_size(check, monkeypatch, flags, used):
    sizes, staged = [], agreement.estimate_in_stages
    monkeypatch.setattr(
        agreement, "estimate_in_stages", lambda *args: sizes.append(args[-1]) or staged(*args)
    )
    code, text, _ = check(SHORT | {"chunk_size": 512, "layer_id": torch.tensor(5)}, *flags)
    assert (code, sizes) == (0, [used])
    assert "layer.pt (layer 5)" in text


def test_forms_that_disagree_fail(check, monkeypatch):
    def one_block_short(*args):
        sums, mask = xattn_estimate(Q, K)
        mask[0, 0, 3, 3] = False
        return sums, mask

    monkeypatch.setattr(agreement, "estimate_in_stages", one_block_short)
    code, text, _ = check(SHORT)
    assert code == 1
    assert "1 of 400 entries (0.2500%)" in text
    assert "FAIL: the two forms disagree" in text


def test_saved_results_may_be_padded_and_narrow(check):
    sums, mask = (torch.nn.functional.pad(x, (0, 22, 0, 22)) for x in xattn_estimate(Q, K))
    results = {"mask": mask, "attn_sums": sums.bfloat16(), "density": expected_density()}
    code, text, _ = check(SHORT | results, "--strict")
    assert code == 0
    assert all(f"Saved {key}:" in text for key in results)


@pytest.mark.parametrize(
    ("key", "value", "report"),
    [
        ("density", 0.25, "0.250000, off by"),
        ("mask", torch.ones(1, 4, 10, 10).tril().bool(), "differ; density 1.000000"),
        ("mask", torch.ones(1, 4, 9, 9).bool(), "its shape is [1, 4, 9, 9], not [1, 4, 10, 10]"),
        ("attn_sums", torch.zeros(1, 4, 10, 10), "off by up to 1.0e+00 of the largest sum"),
        ("attn_sums", torch.full((1, 4, 10, 10), math.nan), "off by up to nan"),
    ],
)
def test_a_saved_result_that_differs_fails_only_when_strict(check, key, value, report):
    code, text, _ = check(SHORT | {key: value})
    assert code == 0
    assert report in text
    code, text, _ = check(SHORT | {key: value}, "--strict")
    assert code == 1
    assert f"but not with the saved {key}" in text


def test_a_file_from_a_gpu_opens_on_a_cpu(check, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:5")
    assert check(SHORT, "--device", "cpu")[0] == 0


BAD_FILES = {
    "it lacks K; it must hold query, key, stride and threshold, or Q and K": {"Q": Q},
    "it lacks stride and threshold;": {"query": Q, "key": K},
    "it lacks Q and K;": {},
    "must hold a dictionary of tensors, got Tensor": Q,
    "holds objects other than tensors": SHORT | {"config": re.compile("")},
    "K must be a torch.Tensor, got list": {"Q": Q, "K": [K]},
    "Q must be a dense tensor": {"Q": Q.to("meta"), "K": K},
    "query must have shape [batch, H, Lq, D], got [4, 1200, 64]": LONG | {"query": Q[0]},
    "Lk - Lq must be a multiple of block_size": {"Q": Q[:, :, :100], "K": K},
    "Q is empty": {"Q": Q[:0], "K": K[:0]},
    "K holds NaN or infinity": {"Q": Q, "K": K / 0},
    "stride must be 4, 8 or 16, got 3": SHORT | {"stride": 3},
    "block_size must be 64 or 128, got 0": SHORT | {"block_size": 0},
    "stride must be an int, got str": SHORT | {"stride": "8"},
    "multiple of the block size (128), got 1000": SHORT | {"chunk_size": 1000},
    "threshold must be from 0 to 1, got 90": LONG | {"threshold": 90},
    "density must be a number, got str": LONG | {"density": "50%"},
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line(check, message):
    code, text, errors = check(BAD_FILES[message])
    (line,) = errors.splitlines()
    assert (code, text) == (1, "")
    assert message in line
    assert "layer.pt" in line


def test_bad_files_do_not_stop_the_others(tmp_path, capsys):
    cut, absent, whole = (tmp_path / name for name in ("cut.pt", "absent.pt", "whole.pt"))
    torch.save(SHORT, whole)
    cut.write_bytes(whole.read_bytes()[:-5000])
    assert main(["xattn-check", str(cut), str(absent), str(whole)]) == 1
    text, errors = capsys.readouterr()
    assert text.endswith("1 of 3 files pass\n")
    first, second = errors.splitlines()
    assert "cut.pt: it is cut short" in first
    assert "absent.pt" in second


def test_the_plot_shows_the_masks_under_the_files_name(check, tmp_path):
    saved = SHORT | {"mask": torch.ones(1, 4, 10, 10)}
    assert check(saved, "--plot", tmp_path / "masks.svg", name=r"$\no$ <b>.pt")[0] == 0
    drawing = (tmp_path / "masks.svg").read_text("utf-8")
    assert all(text in drawing for text in (r"$\no$ &lt;b&gt;.pt", "three stages", "saved"))


def test_the_plot_never_overwrites_an_input(check, tmp_path):
    code, _, errors = check(SHORT, "--plot", tmp_path / "layer.png", name="layer.png")
    assert code == 1
    assert "--plot would overwrite" in errors
