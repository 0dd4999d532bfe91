"""The quantiser's contract."""

import re

import pytest
import torch

from cann_ops_tilelang import quantize_fp8
from cann_ops_tilelang._cuda import ADA
from cann_ops_tilelang.testing import ascend_model
from tests.backends import MODEL_CORES, compiler_for
from tests.levels import slow_on_model, up_to_level
from tests.quantize import oracle
from tests.quantize.inputs import special, wide_range

FP8 = torch.float8_e4m3fn
DTYPES = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, slow_on_model(torch.float16), torch.float32], ids=str
)
ROUNDINGS = pytest.mark.parametrize("power_of_two", [False, True])


def assert_quantized(result, x, power_of_two=False):
    values, scale = result
    assert (values.dtype, scale.dtype) == (FP8, torch.float32)
    got = values.detach().cpu().view(torch.uint8), scale.detach().cpu().view(torch.int32)
    torch.testing.assert_close(got, oracle.quantize(x, power_of_two), rtol=0, atol=0)


def check(x, power_of_two=False):
    assert_quantized(quantize_fp8(x, power_of_two=power_of_two), x, power_of_two)


@DTYPES
@ROUNDINGS
def test_every_byte_is_the_oracles(backend, dtype, power_of_two):
    rows = 20_001 if backend.large else 701
    x = torch.cat([wide_range(rows, 128, dtype=dtype), special(128, dtype)])
    check(x.to(backend.device), power_of_two)


@pytest.mark.parametrize(
    "dim",
    up_to_level(
        map(slow_on_model, [1, 64]),
        [33, slow_on_model(7168), 16_500],
        [2, 32, 100, 576, 8192, 8193, 70_001],
    ),
)
def test_any_length_of_vector(backend, dim):
    check(torch.cat([wide_range(37, dim), special(dim, torch.bfloat16)]).to(backend.device))


@pytest.mark.parametrize("dtype", up_to_level([torch.bfloat16], [], [torch.float32]), ids=str)
@ROUNDINGS
def test_the_peak_of_a_long_vector_may_lie_anywhere(backend, dtype, power_of_two):
    places = [0, 63, 64, 8191, 8192, 16_383, 16_384, 16_499]
    x = wide_range(len(places), 16_500, dtype=dtype)
    x[range(len(places)), places] = -3 * x.abs().amax(1)
    check(x.to(backend.device), power_of_two)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (5, 7, 3)], ids=str)
def test_any_leading_shape(backend, shape):
    check(wide_range(*shape, 128).to(backend.device))


@ROUNDINGS
def test_quotients_at_and_beside_every_tie_round_to_nearest_even(backend, power_of_two):
    """Multiplying by a reciprocal, or rounding twice, would move some of them across."""
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2, torch.tensor([0.0, 448.0])])
    scales = torch.cat([2.0 ** torch.arange(-20, 20), torch.linspace(1, 2, 200)])
    x = ties * scales[:, None]
    beside = [(x.view(torch.int32) + step).view(torch.float32).nan_to_num() for step in (-1, 1)]
    check(torch.cat([x, -x, *beside]).to(backend.device), power_of_two)


@ROUNDINGS
def test_zero_keeps_its_sign_under_any_scale(backend, power_of_two):
    x = torch.zeros(3, 128)
    x[:, :5] = torch.tensor([-0.0, 1e-44, -1e-44, 1e-30, -1e-30])
    x[:, 5] = torch.tensor([0.3, 3e38, torch.inf])
    check(x.to(backend.device), power_of_two)


def test_an_exact_power_of_two_stays_and_the_next_number_doubles(backend):
    x = torch.zeros(3, 128)
    x[:, 5] = torch.tensor([56 - 2**-18, 56, 56 + 2**-17])
    assert quantize_fp8(x.to(backend.device), power_of_two=True)[1].tolist() == [0.125, 0.125, 0.25]


def test_any_layout_is_accepted_and_left_unchanged(backend):
    base = wide_range(260, 260).to(backend.device)
    before = base.clone()
    unaligned = base.flatten()[1 : 1 + 9 * 128].view(9, 128)
    for x in (base[:, :128], base[:, :256:2], base[:128].T, base[0, :128].expand(4, -1), unaligned):
        check(x)
    assert torch.equal(base, before)


@pytest.mark.large
def test_offsets_past_32_bits(backend):
    x = wide_range(64, 128).to(backend.device)
    values, scale = quantize_fp8(x.repeat(2**31 // x.numel() + 2, 1, 1))
    assert_quantized((values[-1], scale[-1]), x)
    assert (values.view(torch.int64) == values.view(torch.int64)[-1]).all()
    assert (scale == scale[-1]).all()


@pytest.mark.ascend
def test_on_ascend_the_rows_may_take_several_launches(monkeypatch):
    monkeypatch.setattr("cann_ops_tilelang.quantize.ascend.launcher._MAX_ROWS", 16)
    with ascend_model(cores=MODEL_CORES) as model:
        check(wide_range(37, 128))
    assert len(model.estimates) == 3


def test_autocast_changes_nothing(backend):
    with torch.autocast(backend.device, torch.bfloat16):
        check(wide_range(9, 128, dtype=torch.float32).to(backend.device))


@pytest.mark.slow_on_model
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_an_input_may_require_grad_but_a_backward_is_refused(backend, compiled):
    x = wide_range(9, 128).to(backend.device).requires_grad_()
    function = torch.compile(
        quantize_fp8, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    values, scale = function(x)
    assert_quantized((values, scale), x)
    with pytest.raises(NotImplementedError, match="quantize_fp8 is forward only"):
        (x.sum() + scale.sum()).backward()


@pytest.mark.slow_on_model
@pytest.mark.parametrize("rows", up_to_level([5], [], [0]))
def test_hisa_compile_opcheck(backend, rows, opcheck):
    opcheck(
        torch.ops.cann_ops_tilelang.quantize_fp8, wide_range(rows, 3, 128).to(backend.device), True
    )


@pytest.mark.slow_on_model
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_hisa_compile_fullgraph(backend, dynamic):
    compiled = torch.compile(
        quantize_fp8, backend=compiler_for(backend.device), fullgraph=True, dynamic=dynamic
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed, rows in enumerate([9, 21] if dynamic else [9, 9]):
            x = wide_range(rows, 128, seed=seed).to(backend.device)
            assert_quantized(compiled(x, power_of_two=True), x, True)


@pytest.mark.cuda
def test_hisa_compile_graph_replays_changed_values(device):
    x = wide_range(300, 128).to(device)
    quantize_fp8(x[:1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = quantize_fp8(x)
    x.copy_(wide_range(300, 128, seed=1))
    graph.replay()
    assert_quantized(result, x)


@pytest.mark.cuda
def test_new_lengths_compile_nothing(device, forbid_loading):
    check(wide_range(0, 128).to(device))
    forbid_loading()
    for shape in [(1,), (77,), (5000, 3)]:
        check(wide_range(*shape, 128).to(device))


@pytest.mark.cuda
def test_the_kernel_for_ada_is_right_on_this_gpu(device, run_as):
    run_as(ADA)
    check(torch.cat([wide_range(999, 128), special(128, torch.bfloat16)]).to(device))


BAD_ARGUMENTS = {
    "x must be a torch.Tensor, got list": (TypeError, {"x": [1.0]}),
    "power_of_two must be True or False, got int": (TypeError, {"power_of_two": 1}),
    "x must have dtype torch.bfloat16, torch.float16 or torch.float32, got torch.float64": (
        TypeError,
        {"x": torch.ones(3).double()},
    ),
    "x must have shape [..., D] with D at least 1, got []": (ValueError, {"x": torch.ones(())}),
    "with D at least 1, got [3, 0]": (ValueError, {"x": torch.ones(3, 0)}),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named(message):
    error, arguments = BAD_ARGUMENTS[message]
    with pytest.raises(error, match=re.escape(message)):
        quantize_fp8(**{"x": torch.ones(3)} | arguments)
