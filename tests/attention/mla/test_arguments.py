"""What `sparse_mla` and `store_mla_kv` refuse."""

import inspect
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode

from cann_ops_tilelang import sparse_mla, store_mla_kv
from cann_ops_tilelang.testing import ascend_model
from tests.attention.mla.inputs import draw
from tests.levels import slow_on_model
from tests.tensors import becomes, elsewhere, transposed, unaligned

ATTEND, STORE = sparse_mla, store_mla_kv
BF16, FP8, UINT8 = torch.bfloat16, torch.float8_e4m3fn, torch.uint8


def good_arguments(function, device):
    def zeros(*shape, dtype=BF16):
        return torch.zeros(shape, dtype=dtype, device=device)

    if function is STORE:
        tokens = {"latent": zeros(3, 512), "rope": zeros(3, 64)}
        places = {"cache": zeros(5, 4, 576), "slot_mapping": zeros(3, dtype=torch.int64)}
        return tokens | places | {"cache_format": None, "kv_scale": 1.0}
    return {
        "q": zeros(3, 8, 576),
        "kv": zeros(5, 4, 512),
        "indices": zeros(3, 6, dtype=torch.int32),
        "softmax_scale": 0.1,
        "q_rope": None,
        "rope": zeros(5, 4, 64),
        "offsets": zeros(3, dtype=torch.int32),
        "sinks": zeros(8, dtype=torch.float32),
        "extra_kv": None,
        "extra_indices": None,
        "cache_format": None,
        "kv_scale": 1.0,
        "value_dim": 512,
        "return_lse": True,
        "out": zeros(3, 8, 512),
    }


def like(*shape, strides=None, dtype=None):
    def make(x):
        if strides is None:
            return x.new_empty(shape, dtype=dtype)
        return x.new_empty_strided(shape, strides, dtype=dtype)

    return make


def check_refusal(device, error, function, changes, message):
    arguments = good_arguments(function, device)
    arguments |= {name: change(arguments[name]) for name, change in changes.items()}
    allocates = function is ATTEND and "out" not in changes
    for each in [arguments, arguments | {"out": None}][: 1 + allocates]:
        with pytest.raises(error, match=re.escape(message)):
            function(**each)


def each_of(cases):
    ids = [f"{function.__name__}-{'-'.join(changes)}" for function, changes, _ in cases]
    return pytest.mark.parametrize(("function", "changes", "message"), cases, ids=ids)


HALF, NO_ROPE = torch.Tensor.half, {"rope": becomes(None)}
QUANTIZED, V4 = like(5, 4, 656, dtype=UINT8), like(5, 4, 584, dtype=UINT8)
PLAIN = like(5, 4, 576, dtype=FP8)
READS_V4, WRITES_V4 = {"q": like(3, 8, 512)} | NO_ROPE, {"latent": like(3, 448)}

WRONG_TYPES = [
    (ATTEND, {"q": becomes(None)}, "q must be a torch.Tensor, got NoneType"),
    (ATTEND, {"q": HALF}, "q must have dtype torch.bfloat16"),
    (ATTEND, {"kv": HALF}, "torch.uint8 or torch.float8_e4m3fn, got torch.float16"),
    (ATTEND, {"kv": torch.Tensor.float}, "kv must have dtype torch.bfloat16, torch.uint8 or"),
    (ATTEND, {"rope": HALF}, "rope must have dtype torch.bfloat16, got torch.float16"),
    (
        ATTEND,
        {"indices": torch.Tensor.long},
        "indices must have dtype torch.int32, got torch.int64",
    ),
    (ATTEND, {"softmax_scale": becomes(None)}, "softmax_scale must be a number, got NoneType"),
    (ATTEND, {"offsets": becomes(0)}, "offsets must be Tensor or None, got int"),
    (ATTEND, {"offsets": HALF}, "offsets must have dtype torch.int32 or torch.int64, got"),
    (ATTEND, {"sinks": HALF}, "sinks must have dtype torch.float32, got torch.float16"),
    (ATTEND, {"value_dim": float}, "value_dim must be an int, got float"),
    (ATTEND, {"return_lse": int}, "return_lse must be True or False, got int"),
    (ATTEND, {"out": HALF}, "out must have dtype torch.bfloat16, got torch.float16"),
    *[
        case
        for function in (ATTEND, STORE)
        for case in [
            (function, {"cache_format": becomes(656)}, "cache_format must be str or None, got int"),
            (
                function,
                {"kv_scale": becomes(torch.ones(()))},
                "kv_scale must be a number, got Tensor",
            ),
        ]
    ],
    (ATTEND, {"extra_kv": becomes([])}, "extra_kv must be Tensor or None, got list"),
    (ATTEND, {"extra_indices": becomes(0)}, "extra_indices must be Tensor or None, got int"),
    (STORE, {"latent": HALF}, "latent must have dtype torch.bfloat16"),
    (STORE, {"rope": becomes([])}, "rope must be Tensor or None, got list"),
    (STORE, {"rope": HALF}, "rope must have dtype torch.bfloat16, got torch.float16"),
    (STORE, {"cache": becomes(None)}, "cache must be a torch.Tensor, got NoneType"),
    (STORE, {"cache": HALF}, "cache must have dtype torch.bfloat16, torch.uint8 or"),
    (STORE, {"slot_mapping": HALF}, "slot_mapping must have dtype torch.int32 or torch.int64"),
]

WRONG_VALUES = [
    (ATTEND, {"q": like(3, 576)}, "q must have shape [T, H, D], got [3, 576]"),
    (ATTEND, {"q": like(3, 0, 576)}, "H, the second size of q, must be from 1 to 128, got 0"),
    (ATTEND, {"q": like(3, 129, 576)}, "must be from 1 to 128, got 129"),
    (ATTEND, {"q": like(3, 8, 64), "kv": QUANTIZED}, "of q, must be 512 or 576, got 64"),
    (ATTEND, {"kv": like(512)}, "kv must have shape [N, row], [pages, page, row] or"),
    (ATTEND, {"kv": like(5, 4, 2, 512)}, "[pages, page, 1, row], got [5, 4, 2, 512]"),
    (ATTEND, {"kv": like(5, 4, 576)}, "the last size of kv, with rope, must be"),
    (ATTEND, NO_ROPE, "the last size of kv, without rope, must be 576, got 512"),
    (ATTEND, {"kv": like(5, 4, 576, dtype=UINT8)}, "of a uint8 kv must be 584 or 656, got 576"),
    (ATTEND, {"kv": QUANTIZED}, "rope must be None with a quantised kv"),
    (
        ATTEND,
        {"kv": like(2**25, 64, 512, strides=(0, 512, 1))},
        "the number of rows in kv must be from 0 to 2147483647 (a slot's number is an int32), got",
    ),
    (ATTEND, {"rope": like(20, 64)}, "the rest of D] = [5, 4, 64], got [20, 64]"),
    (ATTEND, {"indices": like(3)}, "indices must have shape [T, K], got [3]"),
    (ATTEND, {"indices": like(4, 6)}, "indices must have shape [T, K] = [3, 6], got [4, 6]"),
    (ATTEND, {"indices": like(3, 2, 6)}, "[T, 1, K] = [3, 1, 6], got [3, 2, 6]"),
    (ATTEND, {"indices": like(3, 8193)}, "size of indices, must be from 0 to 8192, got 8193"),
    (ATTEND, {"offsets": like(4)}, "offsets must have shape [T] = [3], got [4]"),
    (ATTEND, {"sinks": like(1, 8)}, "sinks must have shape [H] = [8], got [1, 8]"),
    *[
        (ATTEND, {"softmax_scale": becomes(scale)}, "softmax_scale must be positive, from 1e-30")
        for scale in (0, -1.0, torch.nan, torch.inf)
    ],
    *[(ATTEND, {"value_dim": becomes(dim)}, "value_dim must be") for dim in (0, 577)],
    (ATTEND, {"out": like(4, 8, 512)}, "[T, H, value_dim] = [3, 8, 512], got [4, 8, 512]"),
    (ATTEND, {"out": transposed}, "out must be contiguous, got shape [3, 8, 512] with strides"),
    *[
        (ATTEND, {name: elsewhere}, f"{name} must be on")
        for name in ("kv", "indices", "rope", "offsets", "sinks", "out")
    ],
    (ATTEND, {"kv": like(5, 4, 640, dtype=FP8)}, "must be 512, 576, 584 or 656, got 640"),
    (ATTEND, {"kv": like(5, 4, 512, dtype=FP8)} | NO_ROPE, "without rope, must be 576, got 512"),
    (ATTEND, {"kv": PLAIN}, "rope must be None with a quantised kv"),
    (ATTEND, {"kv": V4} | NO_ROPE, "with 584 bytes for a key, must be 512, got 576"),
    (
        ATTEND,
        {"kv": PLAIN, "kv_scale": becomes(1e-30)} | NO_ROPE,
        "softmax_scale * kv_scale must be positive, from 1e-30 to 1e30",
    ),
    (STORE, {"cache": V4}, "the last size of latent must be 448, got 512"),
    (STORE, {"cache": like(5, 4, 512, dtype=FP8)}, "the last size of cache must be 576, got 512"),
    *[
        (function, changes, message)
        for function, name, for_v4 in [(ATTEND, "kv", READS_V4), (STORE, "cache", WRITES_V4)]
        for changes, message in [
            ({"cache_format": becomes("fp8")}, "must be 'fp8_ds_mla' or 'vllm_ascend', got 'fp8'"),
            ({"kv_scale": becomes(2)}, f"kv_scale must be 1 unless {name} holds plain"),
            ({name: QUANTIZED, "kv_scale": becomes(2)}, "kv_scale must be 1 unless"),
            ({name: PLAIN, "kv_scale": becomes(0)}, "kv_scale must be positive, from 1e-30"),
            ({name: PLAIN, "kv_scale": becomes(torch.nan)}, "kv_scale must be positive"),
            *[
                (for_v4 | {name: like(*pages, 584, dtype=UINT8)}, "of an even size from 2 to 256")
                for pages in [(20,), (5, 1), (5, 3), (5, 258)]
            ],
            (
                for_v4 | {name: like(5, 4, 584, strides=(2560, 640, 1), dtype=UINT8)},
                "at the end of each page, so a page must be contiguous, got shape",
            ),
        ]
    ],
    (STORE, {"latent": like(3, 1, 512)}, "latent must have shape [T, latent], got [3, 1, 512]"),
    (STORE, {"latent": like(3, 576), "cache": QUANTIZED}, "of latent must be 512, got 576"),
    (STORE, {"rope": like(2, 64)}, "rope must have shape [T, RoPE] = [3, 64], got [2, 64]"),
    (STORE, {"rope": like(3, 32), "cache": QUANTIZED}, "[T, RoPE] = [3, 64], got [3, 32]"),
    (STORE, {"cache": like(5, 4, 512)}, "the last size of cache must be 576, got 512"),
    (STORE, {"cache": like(5, 4, 640)} | NO_ROPE, "of cache must be 512 or 576, got 640"),
    (
        STORE,
        {"cache": like(5, 4, 528, dtype=UINT8)},
        "of a uint8 cache must be 584 or 656, got 528",
    ),
    *[
        (STORE, {"cache": like(5, 4, 576, strides=strides)}, "its rows must not overlap, got shape")
        for strides in [(0, 576, 1), (2304, 512, 1), (2296, 576, 1), (576, 576, 1)]
    ],
    (
        STORE,
        WRITES_V4 | {"cache": like(5, 4, 584, strides=(2304, 584, 1), dtype=UINT8)},
        "its rows must not overlap, got shape",
    ),
    (STORE, {"slot_mapping": like(3, 1)}, "slot_mapping must have shape [T], got [3, 1]"),
    (STORE, {"slot_mapping": like(4)}, "must be from 0 to 3 (the rows of latent), got 4"),
    *[(STORE, {name: elsewhere}, f"{name} must be on") for name in ("rope", "cache")],
]

# The CPU takes these.
NOT_FOR_KERNELS = [
    (ATTEND, {"q": like(3, 8, 544), "rope": like(5, 4, 32)}, "must be 512 or 576, got 544"),
    (ATTEND, {"kv": like(5, 4, 448), "rope": like(5, 4, 128)}, "with rope, must be 512, got 448"),
    (
        ATTEND,
        {"value_dim": becomes(576), "out": like(3, 8, 576)},
        "value_dim must be 512, got 576",
    ),
    (
        ATTEND,
        {"kv": like(5, 4, 512, strides=(4096, 1024, 2))},
        "kv is used in place, so its last stride must be 1, got shape [5, 4, 512] with strides",
    ),
    (
        ATTEND,
        {"kv": like(5, 4, 512, strides=(2052, 512, 1))},
        "kv is used in place, so its stride(0) must be a multiple of 16 bytes, got 4104",
    ),
    (
        ATTEND,
        {"rope": like(5, 4, 64, strides=(512, 68, 1))},
        "rope is used in place, so its stride(1) must be a multiple of 16 bytes, got 136",
    ),
    (STORE, {"latent": like(3, 448), "rope": like(3, 128)}, "of latent must be 512, got 448"),
    (
        STORE,
        {"cache": like(5, 4, 656, strides=(2632, 656, 1), dtype=UINT8)},
        "cache is used in place, so its stride(0) must be a multiple of 16 bytes, got 2632",
    ),
    (
        STORE,
        WRITES_V4 | {"cache": like(5, 4, 584, strides=(2344, 584, 1), dtype=UINT8)},
        "cache is used in place, so its stride(0) must be a multiple of 16 bytes, got 2344",
    ),
]


@pytest.mark.parametrize("function", [ATTEND, STORE])
def test_the_good_arguments_are_all_there_and_accepted(device, function):
    arguments = good_arguments(function, device)
    assert list(arguments) == list(inspect.signature(function).parameters)
    function(**arguments)


@each_of(WRONG_TYPES)
def test_wrong_types(device, function, changes, message):
    check_refusal(device, TypeError, function, changes, message)


@each_of(WRONG_VALUES)
def test_wrong_values(device, function, changes, message):
    check_refusal(device, ValueError, function, changes, message)


@pytest.mark.parametrize(
    ("error", "q_width", "q_rope", "message"),
    [
        (TypeError, 512, becomes(0), "q_rope must be Tensor or None, got int"),
        (TypeError, 512, HALF, "q_rope must have dtype torch.bfloat16, got torch.float16"),
        (ValueError, 512, elsewhere, "q_rope must be on"),
        (ValueError, 512, like(3, 64), "q_rope must have shape [T, H, RoPE], got [3, 64]"),
        (ValueError, 512, like(3, 1, 64), "[T, H, RoPE] = [3, 8, 64], got [3, 1, 64]"),
        (ValueError, 512, like(3, 8, 32), "[T, H, RoPE] = [3, 8, 64], got [3, 8, 32]"),
        (ValueError, 576, like(3, 8, 64), "of q, with q_rope, must be 512, got 576"),
    ],
)
def test_a_wrong_q_rope(device, error, q_width, q_rope, message):
    q_rope = q_rope(torch.zeros(3, 8, 64, dtype=BF16, device=device))
    changes = {"q": like(3, 8, q_width), "q_rope": becomes(q_rope), "kv": QUANTIZED} | NO_ROPE
    check_refusal(device, error, ATTEND, changes, message)


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (ValueError, {"extra_kv": becomes(None)}, "given together, got only extra_indices"),
        (ValueError, {"extra_indices": becomes(None)}, "given together, got only extra_kv"),
        (ValueError, {"extra_kv": elsewhere}, "extra_kv must be on"),
        (ValueError, {"extra_indices": elsewhere}, "extra_indices must be on"),
        (TypeError, {"extra_kv": PLAIN}, "the format of kv, whose dtype is torch.uint8, got"),
        (ValueError, {"extra_kv": QUANTIZED}, "of extra_kv, like kv's, must be 584, got 656"),
        (ValueError, {"extra_kv": like(584)}, "extra_kv must have shape [N, row], [pages,"),
        (ValueError, {"extra_kv": like(5, 3, 584)}, "extra_kv has 584 bytes for a token, so it"),
        (ValueError, {"extra_kv": transposed}, "extra_kv keeps its scales at the end of each page"),
        (TypeError, {"extra_indices": torch.Tensor.long}, "extra_indices must have dtype"),
        (ValueError, {"extra_indices": like(4, 6)}, "extra_indices must have shape [T, K] = [3,"),
        (ValueError, {"extra_indices": like(3, 8193)}, "extra_indices, must be from 0 to 8192"),
    ],
)
def test_a_wrong_second_list(device, error, changes, message):
    case = draw(device, 3, 16, 9, "v4+extra")
    with pytest.raises(error, match=re.escape(message)):
        case.but(**{name: change(getattr(case, name)) for name, change in changes.items()}).run()


def test_a_second_list_does_not_go_with_rope(device):
    case = draw(device, 3, 16, 9, "split")
    with pytest.raises(ValueError, match="rope must be None with extra_kv"):
        case.but(extra_kv=case.kv, extra_indices=case.indices).run()


def test_a_backward_pass_numbers_both_caches_rows_in_int32():
    with FakeTensorMode():
        q, kv = torch.empty(1, 8, 512, requires_grad=True), torch.empty(2**30, 512)
        indices = torch.empty(1, 9, dtype=torch.int32)
        out = sparse_mla(q, kv, indices, 0.1, extra_kv=kv, extra_indices=indices)
        with pytest.raises(
            ValueError, match="rows in kv and extra_kv must be from 0 to 2147483647"
        ):
            out.sum().backward()


@each_of(NOT_FOR_KERNELS)
def test_what_only_an_accelerator_refuses(function, changes, message):
    arguments = good_arguments(function, "cpu")
    function(**arguments | {name: change(arguments[name]) for name, change in changes.items()})
    with FakeTensorMode():
        check_refusal("cuda", ValueError, function, changes, message)
    with ascend_model():
        check_refusal("cpu", ValueError, function, changes, message)


def test_a_gpu_refuses_rows_4_gib_apart():
    with FakeTensorMode():
        changes = {"kv": like(5, 4, 512, strides=(512, 2**31, 1))}
        message = "the bytes between the rows of a page of kv must be from 0 to 4294967295"
        check_refusal("cuda", ValueError, ATTEND, changes, message)


def test_a_gpu_refuses_fp32():
    with FakeTensorMode():
        changes = {"q": like(3, 8, 576, dtype=torch.float32), "kv": QUANTIZED} | NO_ROPE
        message = "q must have dtype torch.bfloat16, got torch.float32"
        check_refusal("cuda", TypeError, ATTEND, changes, message)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("function", "name"), [(ATTEND, "kv"), (ATTEND, "rope"), (ATTEND, "out"), (STORE, "cache")]
)
def test_an_address_that_is_not_aligned(device, function, name):
    message = f"{name} is used in place, so its address must be a multiple of 16 bytes"
    check_refusal(device, ValueError, function, {name: unaligned}, message)


@pytest.mark.parametrize("name", ["q", "q_rope", "sinks"])
def test_a_quantised_cache_is_forward_only(device, name):
    case = draw(device, 2, 16, 9, "fp8").with_q_rope()
    getattr(case, name).requires_grad_()
    out, _ = case.run()
    case.kv.zero_()
    with pytest.raises(NotImplementedError, match="sparse_mla on a uint8 cache is forward only"):
        out.sum().backward()


@pytest.mark.no_ascend
@pytest.mark.parametrize(("form", "name"), [("v4+extra", "q"), ("e4m3", "q"), ("e4m3", "kv")])
def test_so_are_the_other_quantised_caches(device, form, name):
    case = draw(device, 2, 16, 9, form)
    getattr(case, name).requires_grad_()
    with pytest.raises(NotImplementedError, match=r"sparse_mla on a \w+ cache is forward only"):
        case.run()[0].sum().backward()


def test_there_is_no_second_derivative(device):
    case = draw(device, 2, 8, 9)
    case.q.requires_grad_()
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        torch.autograd.grad(case.run()[0].sum(), case.q, create_graph=True)


@pytest.mark.parametrize(
    "name", ["q", "q_rope", "kv", "rope", "sinks", "out", slow_on_model("extra_kv")]
)
def test_out_refuses_to_drop_a_gradient(device, name):
    case = draw(device, 2, 16, 9, "flat+extra" if name == "extra_kv" else "split").with_q_rope()
    arguments = case.arguments() | {"out": case.q.new_zeros(2, 16, 512)}
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match=f"out= has no gradient, so {name} must not require one"):
        sparse_mla(**arguments)
    assert not arguments["out"].any()
    with torch.no_grad():
        assert torch.equal(sparse_mla(**arguments), sparse_mla(**case.arguments()))


def test_a_cache_that_requires_a_gradient_is_not_written(device):
    cache = torch.zeros(4, 512, dtype=torch.bfloat16, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="store_mla_kv has no gradient, so cache must not"):
        store_mla_kv(torch.ones_like(cache), None, cache, torch.arange(4, device=device))


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (torch.float8_e4m3fn, r"cache_format must be named.* bytes lie in another order"),
        (torch.int8, "A view as another dtype would not convert them"),
    ],
    ids=["float8_e4m3fn", "int8"],
)
def test_656_bytes_of_another_dtype_are_not_taken_for_uint8(device, dtype, message):
    case = draw(device, 2, 16, 9, "fp8")
    cache, slots = case.kv.view(dtype), torch.arange(2, device=device)
    for call in (
        case.but(kv=cache).run,
        lambda: store_mla_kv(case.q[:, 0, :512], None, cache, slots),
    ):
        with pytest.raises(TypeError, match=message) as error:
            call()
        assert "uint8" not in str(error.value)
