"""What is particular to sparse MLA on Ascend. The contract's own tests run there too."""

import re

import pytest
import torch

from cann_ops_tilelang._ascend.lowering import lower
from cann_ops_tilelang.attention.mla.ascend import launcher, plan, programs
from cann_ops_tilelang.attention.mla.splitting import MAX_SPLITS
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.attention.mla import oracle
from tests.attention.mla.caches import write
from tests.attention.mla.inputs import ROWS, Case, Random, draw, poison, same_bits
from tests.backends import MODEL_CORES, MODEL_SEEDS

pytestmark = pytest.mark.ascend


@pytest.fixture(params=MODEL_SEEDS)
def model(request):
    with ascend_model(request.param, cores=MODEL_CORES) as model:
        yield model


def launched(model):
    return [each.kernel.partition("_")[2] for each in model.estimates]


@pytest.mark.parametrize(("heads", "form"), [(16, "fp8"), (100, "split-strided")])
def test_a_stream_of_lists_of_every_kind(model, heads, form):
    """Each core meets empty, short and long lists in many orders, and reuses every stage."""
    lengths = [0, 0, 1, 300, 128, 0, 129, 5, 0, 520, 0, 256, 7, 0, 0, 0, 0, 130]
    random = Random("cpu")
    indices = random.integers(0, 2 * ROWS, len(lengths), 520)
    indices[torch.arange(520) >= torch.tensor(lengths)[:, None]] = -1
    q, keys = random.normal(len(lengths), heads, 576), random.normal(2 * ROWS, 576)
    Case.of(q, keys, indices, form, sinks=random.normal(heads, dtype=torch.float32)).check()
    assert launched(model)[:2] == ["lists", "attend"]


def test_a_stream_of_two_lists_of_every_kind(model):
    """Either may be empty, end with a tile, or end in either vector core's half of one."""
    pairs = [(0, 0), (1, 1), (128, 130), (0, 129), (129, 0), (0, 0), (70, 64), (33, 200), (256, 5)]
    random, lengths = Random("cpu"), torch.tensor(pairs)
    indices = random.integers(0, ROWS, len(pairs), 2, 256)
    indices[torch.arange(256) >= lengths[..., None]] = -1
    q, keys = random.normal(len(pairs), 64, 576), random.normal(ROWS, 576)
    Case.of(q, keys, indices.flatten(1), "paged+extra").check()
    assert launched(model)[:3] == ["lists", "lists", "attend"]


def test_two_lists_in_splits_and_in_chunks(model, monkeypatch):
    case = draw("cpu", 3, 64, 600, "strided+extra")
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "best_splits", lambda *_: 4)
        oracle.check(case, *case.run())
    assert launched(model)[-1] == "combine"
    monkeypatch.setattr(launcher, "best_splits", lambda *_: 1)
    for limit in ("max_queries", "max_training_queries"):
        monkeypatch.setattr(plan, limit, lambda *_: 2)
    case.but(indices=case.indices[:, :70], extra_indices=case.extra_indices[:, :9]).check()
    assert launched(model).count("gradients") == 2


@pytest.mark.parametrize(("heads", "form"), [(12, "fp8"), (40, "paged")])
def test_one_list_is_split_and_some_splits_are_empty(model, heads, form):
    case = draw("cpu", 1, heads, 1100, form)
    for length in (1100, 100, 0):
        case.indices[0, length:] = -1
        case.check()
    assert launched(model).count("combine") == 3


@pytest.mark.parametrize(("splits", "count"), [(3, 900), (MAX_SPLITS, 4200)])
def test_any_number_of_splits(model, monkeypatch, splits, count):
    monkeypatch.setattr(launcher, "best_splits", lambda *_: splits)
    draw("cpu", 3, 9, count, "fp8").check()
    assert launched(model)[-1] == "combine"


def test_chunks_give_the_same_bits(model, monkeypatch):
    case = draw("cpu", 11, 9, 70, "split", offsets=torch.arange(11))
    whole = case.run()
    monkeypatch.setattr(plan, "max_queries", lambda _: 4)
    assert all(map(same_bits, whole, case.run()))
    assert launched(model) == ["lists", "attend"] * 4


def test_holes_and_the_end_of_a_list_cost_no_tile(model):
    case = draw("cpu", 4, 16, 100, "fp8")
    spread = torch.full((4, 2000), -1, dtype=torch.int32)
    spread[:, :1000:10] = case.indices
    assert all(map(same_bits, case.run(), case.but(indices=spread).run()))
    _, short, _, long = model.estimates
    assert short.busy["cube M"] == long.busy["cube M"]


def test_later_slots_may_lie_earlier(model):
    """Pages interleave, and those of `rope` in another way."""
    case = draw("cpu", 3, 8, 150, "split")
    latent, rope = case.kv.view(8, -1, 512), case.rope.view(8, -1, 64)
    interleaved = latent.transpose(0, 1).contiguous().transpose(0, 1)
    case.but(kv=interleaved, rope=rope).check()
    case.but(kv=latent, rope=rope.transpose(0, 1).contiguous().transpose(0, 1)).check()


def far_apart(pages, stride):
    """Only the pages are ever touched, so the rest takes no memory."""
    memory = pages.new_empty(stride + pages[0].numel())
    return memory.as_strided(pages.shape, (stride, *pages.stride()[1:])).copy_(pages)


def test_byte_offsets_past_32_bits(model):
    case = draw("cpu", 3, 16, 150, "fp8")
    case.kv = case.kv.view(2, ROWS, 656)
    oracle.check(case, *case.but(kv=far_apart(case.kv, 2**32 + 16)).run())


def test_a_cache_whose_places_int32_cannot_number_is_refused():
    kv = torch.empty_strided((2, 64, 656), (2**35 + 16, 656, 1), dtype=torch.uint8, device="meta")
    message = "the span of kv on Ascend, in its strides' common divisor of 16 bytes, must be from"
    with pytest.raises(ValueError, match=message):
        plan.CacheRows.of("kv", kv)


def test_chunks_of_the_backward_pass_add_up(model, monkeypatch):
    case = draw("cpu", 7, 9, 70, "split", offsets=torch.arange(7)).with_q_rope()
    monkeypatch.setattr(plan, "max_training_queries", lambda *_: 3)
    case.check()
    assert launched(model).count("gradients") == 3


@pytest.mark.nan_in_cube
@pytest.mark.parametrize("name", ["q", "grad_out"])
def test_nan_in_one_query_reaches_only_its_own_gradients_and_keys(model, name):
    """Its rows stay in L1, under those that pad the next query's second group of heads."""
    random, indices = Random("cpu"), torch.arange(5 * 20, dtype=torch.int32).view(5, 20)
    case = Case(random.normal(5, 70, 576), random.normal(100, 576), indices)
    grad_out = case.grad_out()
    (case.q if name == "q" else grad_out)[0] = torch.nan
    *_, grads = case.with_gradients(grad_out)
    for gradient, own in ((grads["q"], 1), (grads["kv"], 20)):
        assert gradient[:own].isnan().all()
        assert gradient[own:].isfinite().all()


def test_the_keys_gradient_refuses_to_be_deterministic(model):
    case = draw("cpu", 3, 8, 70)
    torch.use_deterministic_algorithms(True)
    try:
        case.check(names=("q", "sinks"))
        with pytest.raises(RuntimeError, match="keys on Ascend does not have a deterministic"):
            case.check()
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_keys_gradient_may_pass_32_bits():
    source = lower(programs.backward(576, False, MODEL_CORES)["gradients"]()).source
    (index,) = re.findall(r"grad_keys\[(.*?)\]", source)
    assert "(int64_t)576" in index


def test_stale_results_do_not_reach_an_empty_list(model):
    case = draw("cpu", 4, 16, 9, "fp8")
    case.indices[2:] = -1
    out, _ = case.run(out=poison(case.q.new_empty(4, 16, 512)))
    assert same_bits(out[2:], torch.zeros_like(out[2:]))


@pytest.mark.parametrize("form", ["e4m3", "v4", "v4+extra"])
def test_what_has_no_kernel_is_refused_before_any_launch(model, form):
    for tokens in (0, 3):
        with pytest.raises(NotImplementedError, match="sparse_mla has Ascend kernels only"):
            draw("cpu", tokens, 16, 9, form).run()
        with pytest.raises(NotImplementedError, match="store_mla_kv has Ascend kernels only"):
            write("cpu", form, tokens)
    assert not launched(model)


def without_semaphore(semaphore, kernel):
    """An `edit` for the model."""
    calls = rf"asc_sync_intra_(arrive|wait)\(\w+, ({semaphore}|{semaphore + 16})\);"
    return lambda source: re.sub(calls, "", source) if kernel in source else source


@pytest.mark.slow_on_model
@pytest.mark.parametrize(
    ("kernel", "semaphore"),
    [*(("mla_attend", n) for n in range(6)), *(("mla_gradients", n) for n in range(10))],
)
def test_each_semaphore_is_needed(kernel, semaphore):
    case = draw("cpu", 6, 16, 400, "fp8") if kernel == "mla_attend" else draw("cpu", 12, 16, 60)
    edit = without_semaphore(semaphore, kernel)
    with ascend_model(cores=MODEL_CORES, edit=edit), pytest.raises(AscendModelError):
        case.with_gradients(case.grad_out())
