"""Every Ascend launcher, through TileLang's host code down to the mock driver.

`test_chip.py` runs this file. The mock itself holds each launch's device, stream, grid and
arguments against what the launcher passed, so to make a call here is to check those.
"""

import functools

import pytest
import tilelang
import torch
from torch_npu import runtime

import cann_ops_tilelang as ops
from cann_ops_tilelang._ascend import chip
from cann_ops_tilelang._torch import library
from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from tests.attention.compressor import inputs as groups
from tests.attention.compressor import oracle as compressor
from tests.attention.hisa.inputs import causal, normal
from tests.attention.hisa.paged.engine import (
    ODD,
    ODD_CANDIDATES,
    ODD_EXACT,
    SMALL,
    Batch,
    Cache,
    last_rows,
)
from tests.attention.indexer_loss.sparse import inputs as loss
from tests.attention.mla.caches import distinct_slots, new_cache, tokens_of
from tests.attention.mla.inputs import ROWS, draw, settings_of
from tests.attention.mla.mass import inputs as mass
from tests.attention.norm_rope import inputs as heads
from tests.attention.norm_rope import oracle as rotation
from tests.levels import level, up_to_level
from tests.mhc.post import oracle
from tests.mhc.post.inputs import make
from tests.mhc.pre import checks as pre
from tests.mhc.pre import inputs as pre_inputs

NPU = "npu"


@pytest.fixture(autouse=True)
def launches():
    runtime.launches.clear()
    return runtime.launches


# Each of these makes a call whose lengths all grow with `n`, and are 0 with it.


def mhc_post(n, mixes=True):
    oracle.results(ops.mhc_post, *make([n], 4, 8 + 700 * n, NPU, mixes))


def mhc_pre(n, **options):
    pre.run(*pre_inputs.make([n], 4, 8 + 700 * n, NPU, **options))


def compress_kv(n, shape):
    compressor.results(ops.compress_kv, groups.make(shape, [0, *[7 * n] * n], NPU))


def norm_and_rotation(n, shape):
    case = heads.make(shape, 5 * n, 3, NPU)
    rotation.results(norm_rope, case)
    case.call(norm_rope, overwrite=True)


def quantize_fp8(n, **options):
    ops.quantize_fp8(torch.ones(n, 3, 128, dtype=torch.bfloat16, device=NPU), **options)


def store_index_keys(n, layout, means=True, slots=torch.int64):
    cache = Cache(layout, n, 64, 64, NPU)
    k = torch.ones(n, 64, dtype=torch.bfloat16, device=NPU)
    held = (
        cache.cache,
        torch.arange(n, dtype=slots, device=NPU),
        cache.page_means if means else None,
    )
    ops.store_index_keys(k, *held, k_scale=cache.k_scale)


def pool_index_pages(n, layout):
    cache, pages = Cache(layout, n, 64, 64, NPU), torch.arange(n, device=NPU)
    ops.pool_index_pages(cache.cache, cache.page_means, pages, k_scale=cache.k_scale)


def hisa_indexer(n, setting, sequences=False):
    keys = 150 * n**2
    inputs = normal(causal(n, keys), keys, setting.heads, setting.dim).to(NPU)
    offsets = torch.arange(n + 1, dtype=torch.int32, device=NPU) * 150 * n if sequences else None
    ops.hisa_indexer(*inputs, offsets, **setting.flat)


def hisa_indexer_paged(n, setting, layout, into=False):
    batch = Batch(setting, layout, NPU, [last_rows(n, 150 * n**2)] * n)
    wider = torch.empty(n * n, setting.topk + 3, dtype=torch.int32, device=NPU)
    batch.run(out=wider[:, 3:] if into else None)


def store_mla_kv(n, form):
    ops.store_mla_kv(
        *tokens_of(NPU, n),
        new_cache(NPU, form, n * ROWS),
        distinct_slots(NPU, n),
        **settings_of(form),
    )


def sparse_mla(n, heads, form, into=False, offsets=False):
    case = draw(NPU, n, heads, 70 * n + 1, form, rows=(n + 1) * ROWS)
    case.offsets = torch.zeros(n, dtype=torch.int64, device=NPU) if offsets else None
    case.run(out=case.q.new_empty(n, heads, 512) if into else None)


def sparse_mla_backward(n, form, **options):
    case = draw(NPU, n, 8, 70 * n + 1, form, rows=(n + 1) * ROWS)
    (case.with_q_rope() if n % 2 else case).with_gradients(case.grad_out(), **options)


def attention_mass(n, form):
    case = draw(NPU, n, 8, 70 * n + 1, form, rows=(n + 1) * ROWS)
    ops.attention_mass(**mass.arguments(case, mass.any_lse(case)))


def indexer_loss(n, **options):
    loss.draw(NPU, n, 70 * n + 1, 24, keys=50 * n + 1).with_gradients(**options)


def call(function, *args, **options):
    name = "-".join(map(str, [function.__name__, *args, *options]))
    return pytest.param(lambda n: function(n, *args, **options), id=name)


CALLS = up_to_level(
    [call(mhc_post)],
    [call(store_index_keys, "packed-tails")],
    [
        call(mhc_post, mixes=False),
        call(mhc_pre, fused=True, given_pre=True),
        call(mhc_pre, gates=1, norm=False, dtype=torch.float16),
        call(compress_kv, groups.CSA),
        call(compress_kv, groups.ODD),
        call(norm_and_rotation, heads.QUERIES),
        call(norm_and_rotation, heads.OUTPUT),
        call(quantize_fp8),
        call(quantize_fp8, power_of_two=True),
        call(store_index_keys, "split-tails", means=False, slots=torch.int32),
        call(pool_index_pages, "packed"),
        call(pool_index_pages, "split-tails"),
        call(hisa_indexer, SMALL),
        call(hisa_indexer, SMALL, sequences=True),
        call(hisa_indexer, ODD_EXACT),
        call(hisa_indexer, ODD_EXACT, sequences=True),
        call(hisa_indexer, ODD_CANDIDATES),
        call(hisa_indexer_paged, ODD_CANDIDATES, "packed-tails"),
        call(hisa_indexer_paged, SMALL, "packed-tails"),
        call(hisa_indexer_paged, SMALL, "split", into=True),
        call(hisa_indexer_paged, ODD, "packed"),
        call(hisa_indexer_paged, ODD_EXACT, "split-tails", into=True),
        call(store_mla_kv, "strided"),
        call(store_mla_kv, "fp8-strided"),
        call(sparse_mla, 8, "strided"),
        call(sparse_mla, 8, "split-strided", offsets=True),
        call(sparse_mla, 64, "fp8-strided", into=True),
        call(store_mla_kv, "vllm-ascend-strided"),
        call(sparse_mla, 64, "vllm-ascend"),
        call(sparse_mla_backward, "strided+extra"),
        call(sparse_mla_backward, "split-strided"),
        call(sparse_mla_backward, "flat", names=["q"]),
        call(attention_mass, "split-strided"),
        call(indexer_loss),
        call(indexer_loss, names=["k"]),
    ],
)


@pytest.mark.parametrize("run", CALLS)
def test_after_an_empty_call_any_length_launches_and_compiles_nothing(run, launches):
    run(0)
    compiled = list(runtime.compiled)
    for n in (1, 2, 9):
        launches.clear()
        with torch.npu.stream(stream := torch.npu.Stream()):
            run(n)
        assert {launch.stream for launch in launches} == {stream.npu_stream}
    assert runtime.compiled == compiled


if level() == 2:

    def test_the_calls_cover_every_op_that_has_ascend_kernels(monkeypatch):
        kernels = {each for each in library.OPS.values() if each._import_ascend}
        fill = library.Dispatch._fill

        def note(self, *args):
            kernels.discard(self)
            return fill(self, *args)

        monkeypatch.setattr(library.Dispatch, "_fill", note)
        for each in CALLS:
            each.values[0](1)
        assert [each.name for each in kernels] == []


def test_what_reaches_the_driver_from_another_device(launches):
    (x, residual, post, comb), _ = make([5], 4, 72, "npu:1")
    out = ops.mhc_post(x, residual, post, comb)
    tensors = {"out": out, "x": x, "post": post, "residual": residual, "comb": comb}
    arguments = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    assert launches == [
        runtime.Launch(
            "mhc_post",
            "__vector__",
            blocks=2 * runtime.CUBE_CORES,
            device=1,
            stream=torch.npu.current_stream(1).npu_stream,
            arguments=arguments | {"tokens": 5, "channels": 72},
        )
    ]
    assert torch.npu.current_device() == 0


def test_the_host_code_refuses_what_a_kernel_does_not_declare(monkeypatch, launches):
    """So a launcher that passed this would fail here."""
    monkeypatch.setattr(
        "cann_ops_tilelang.mhc.post.ascend.launcher.as_aligned", lambda tensor: tensor
    )
    (x, *others), _ = make([5], 4, 72, NPU)
    with pytest.raises(Exception, match="strides"):
        ops.mhc_post(x.repeat(1, 2)[:, :72], *others)
    assert not launches


def test_an_op_without_ascend_kernels_says_so():
    q = torch.ones(1, 1, 128, 64, dtype=torch.bfloat16, device=NPU)
    with pytest.raises(NotImplementedError, match="has no Ascend kernels"):
        ops.xattn_estimate(q, q)


@pytest.fixture
def first_call(monkeypatch):
    """On a machine that has compiled nothing."""
    for name in ("_npu", "_compiled"):
        monkeypatch.setattr(chip, name, functools.cache(getattr(chip, name).__wrapped__))
    tilelang.disable_cache()
    yield lambda: ops.mhc_post(*make([1], 1, 8, NPU, mixes=False)[0])
    tilelang.enable_cache()


def test_another_chip_is_refused(first_call, monkeypatch):
    monkeypatch.setattr(torch.npu, "name", "Ascend910B3")
    with pytest.raises(RuntimeError, match="need an Ascend 950, but npu:0 is Ascend910B3"):
        first_call()


def test_another_target_is_refused(first_call, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "cuda")
    with pytest.raises(ValueError, match="must be auto, ascend or pto on an NPU, got 'cuda'"):
        first_call()


def test_a_missing_cann_is_named(first_call, monkeypatch):
    monkeypatch.delenv("BISHENG_HOME")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match=r"need CANN's compiler, bisheng.*set_env\.sh"):
        first_call()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("asc_lock", r"^this CANN lacks asc_lock: .* newer than 9\.2\.0-beta\.1$"),
        ("channels", "Compiler output:\nerror: use of undeclared identifier 'channels'"),
    ],
)
def test_an_old_cann_is_told_from_other_errors(first_call, monkeypatch, name, message):
    monkeypatch.setenv("MOCK_CANN_LACKS", name)
    with pytest.raises(RuntimeError, match=message):
        first_call()
