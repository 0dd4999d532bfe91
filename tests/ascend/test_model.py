"""The model runs other authors' kernels, and reports each kind of fault."""

import threading

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from cann_ops_tilelang.testing._model import build
from tests.ascend.edits import replacing, without
from tests.ascend.kernels import WIDTH, gemm_relu, running_sum, scalar_lookup
from tests.attention.hisa.inputs import integers
from tests.levels import up_to_level

pytestmark = pytest.mark.ascend

SEEDS = range(4)


def small_integers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(shape[0])).float()


def running_sum_is_right(seed=0, edit=None):
    x = small_integers(9, WIDTH)
    with ascend_model(seed, edit=edit) as model:
        out = model.empty(x.shape, x.dtype)
        model.launch(running_sum(), x, out)
    registers = x.view(9, -1, 64)
    return torch.equal(out.view_as(registers), registers.cumsum(1) + registers[:, :1])


def gemm_is_right(dtype="bfloat16", seed=0, edit=None):
    a, b = small_integers(128, 200), small_integers(48, 200)
    with ascend_model(seed, edit=edit) as model:
        out = model.empty((128, 48), torch.float32)
        narrow = getattr(torch, dtype)
        model.launch(gemm_relu(dtype, 128, 48, 200), a.to(narrow), b.to(narrow), out)
    return torch.equal(out, (a @ b.T).relu())


def look_up(indices, seed=0, edit=None):
    with ascend_model(seed, edit=edit) as model:
        out = model.empty((len(indices),), torch.float32)
        index = torch.tensor(indices, dtype=torch.int32)
        model.launch(scalar_lookup(), torch.arange(8.0), index, 0.5, out)
    return out.tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pipelined_simd_kernel(seed):
    assert running_sum_is_right(seed)


@pytest.mark.parametrize(
    "dtype", up_to_level(["bfloat16"], ["float8_e4m3fn"], ["float16", "float32"])
)
def test_a_gemm_with_a_simt_epilogue(dtype):
    assert all(gemm_is_right(dtype, seed) for seed in SEEDS)


def test_a_scalar_kernel_on_a_dynamic_grid():
    assert look_up([7, 0, 3]) == [3.5, 0.0, 1.5]


FAULTS = {
    "no flag from load to compute": (without("PIPE_MTE2, PIPE_V"), "race: .* UB"),
    "no flag from store to compute": (without("PIPE_MTE3, PIPE_V"), "race: .* UB"),
    "a flag never set": (without(r"notify\(PIPE_V, PIPE_MTE3"), "deadlock.*MTE3 of vector core 0"),
    "a flag never taken": (
        replacing(r"asc_init\(\);", "asc_sync_notify(PIPE_V, PIPE_S, 7);"),
        "left pending: .* flag 7",
    ),
    "a ninth flag": (
        replacing(r"asc_init\(\);", "asc_sync_notify(PIPE_V, PIPE_S, 8);"),
        "bad operand: the flag's id must be from 0 to 7, got 8",
    ),
    "no barrier": (without("mem_bar"), "race: no asc_mem_bar orders this load"),
    "a read past a tensor": (replacing(r"&\(x\[", "&(x[1 + "), "out of bounds: .* of x"),
    "a read before a tensor": (replacing(r"&\(x\[", "&(x[-1 + "), "out of bounds"),
    "UB off its alignment": (
        replacing(r"(vlds_norm.*?buf_dyn_shmem\)\[)", r"\g<1>1 + "),
        "misaligned: .* multiple of 32",
    ),
    "UB past its end": (
        replacing(r"(vlds_norm.*?buf_dyn_shmem\)\[)", r"\g<1>8192 + "),
        "out of bounds: .* of UB",
    ),
    "two blocks on one row": (
        replacing(r"&\(out\[", "&(out[-256 * block_idx + "),
        "race: block . also writes byte .* of out",
    ),
    "an unknown intrinsic": (
        replacing(r"asc_init\(\);", "asc_sync_inter_arrive(PIPE_MTE3, 0);"),
        "unknown intrinsic: .*asc_sync_inter_arrive",
    ),
    "the cube's pipe on a vector core": (
        replacing(r"asc_init\(\);", "asc_sync_pipe(PIPE_M);"),
        "bad operand: this core has no such pipe",
    ),
    "a mutex taken twice": (
        replacing(r"asc_init\(\);", "asc_lock(PIPE_V, 9); asc_lock(PIPE_MTE2, 9);"),
        "bad operand: mutex 9 is locked twice",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_under_every_seed(name):
    edit, report = FAULTS[name]
    for seed in SEEDS:
        with pytest.raises(AscendModelError, match=f"^running_sum: {report}"):
            running_sum_is_right(seed, edit)


def test_two_copies_to_one_place_need_a_barrier():
    copy = r"(?m)^.*asc_copy_gm2ub_align.*\n"
    with pytest.raises(AscendModelError, match=r"race: .* after a write by PIPE_MTE2"):
        running_sum_is_right(edit=replacing(copy, r"\g<0>\g<0>"))
    assert running_sum_is_right(edit=replacing(copy, r"\g<0>asc_sync_pipe(PIPE_MTE2);\g<0>"))


def test_a_barrier_on_all_pipes_does_the_work_of_flags():
    assert running_sum_is_right(edit=replacing(r"asc_sync_(notify|wait)\(.*", "asc_sync();"))


def test_a_missing_semaphore_between_cores_is_a_race():
    with pytest.raises(AscendModelError, match=r"race: .* of UB"):
        gemm_is_right(edit=without("asc_sync_intra"))


def test_small_products_into_one_sum_need_a_barrier():
    def twice(rows, between=""):
        product = f"asc_mmad((float*)0, (half*)0, (half*)0, {rows}, 16, 16, 0, true, false, false);"
        loads = "".join(f"asc_copy_l12l0{side}(0, 0, 0, 0, 10, 1, 10, 10);" for side in "ab")
        return replacing(
            r"if ASC_IS_AIC \{",
            rf"\g<0> asc_fill_l1((uint16_t*)0, 0, {{1, 160, 0}}); asc_sync(); {loads} asc_sync();"
            f"{product} {between} {product} asc_sync();",
        )

    with pytest.raises(AscendModelError, match=r"race: .* L0C"):
        gemm_is_right(edit=twice(144))
    assert gemm_is_right(edit=twice(144, "asc_sync_pipe(PIPE_M);"))
    assert gemm_is_right(edit=twice(160))


def test_scalar_accesses_are_checked():
    with pytest.raises(AscendModelError, match=r"out of bounds: 4 bytes at 32 of UB"):
        look_up([0, 8])
    with pytest.raises(AscendModelError, match=r"race: .* UB"):
        look_up([0], edit=without("PIPE_MTE2, PIPE_S"))


def test_memory_starts_poisoned_in_two_ways():
    unloaded = [look_up([0], seed, without("asc_copy_gm2ub"))[0] for seed in (0, 1)]
    assert unloaded[0] > 1e38
    assert unloaded[1] != unloaded[1]


def test_the_seed_orders_blocks_and_pipes():
    def first_fault(seed):
        with pytest.raises(AscendModelError) as fault:
            running_sum_is_right(seed, FAULTS["no flag from load to compute"][0])
        return str(fault.value)

    faults = [first_fault(seed) for seed in range(16)]
    assert faults == [first_fault(seed) for seed in range(16)]
    for event in ("block 0", "block 1", "this read", "this write"):
        assert any(event in fault for fault in faults)


def test_the_estimate_counts_cycles_and_bytes_whatever_the_seed():
    estimates = []
    for seed in (0, 1):
        with ascend_model(seed) as model:
            model.launch(running_sum(), torch.zeros(8, WIDTH), torch.empty(8, WIDTH))
        estimates += model.estimates
    estimate = estimates[0]
    assert estimate == estimates[1]
    assert estimate.bytes_read == estimate.bytes_written == 8 * WIDTH * 4
    assert estimate.busy["vector MTE2"] == pytest.approx(4 * WIDTH * 4 / 50)
    assert estimate.cycles > max(estimate.busy.values())


@pytest.mark.parametrize(
    "out",
    [torch.empty(8, WIDTH), torch.empty(9, WIDTH).int(), torch.empty(WIDTH, 9).T, torch.empty(9)],
    ids=["shape", "dtype", "strides", "rank"],
)
def test_arguments_are_checked(out):
    with ascend_model() as model, pytest.raises(ValueError, match="out must be a CPU tensor of"):
        model.launch(running_sum(), torch.zeros(9, WIDTH), out)


@pytest.mark.parametrize("options", [{"seed": -1}, {"cores": 0}])
def test_options_are_checked(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be from"):
        ascend_model(**options).__enter__()


def test_only_this_thread_and_only_inside_the_context_uses_the_model():
    inputs = integers([(0, 9)], 9, 64, 16, 64)
    with ascend_model(cores=2) as model:
        other = threading.Thread(target=hisa_indexer, args=inputs)
        other.start()
        other.join()
        assert not model.estimates
        hisa_indexer(*inputs)
    launches = len(model.estimates)
    hisa_indexer(*inputs)
    assert len(model.estimates) == launches > 0


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+20 compiler.*no-such-compiler"):
        build._compiler.__wrapped__()
