"""What the manual lets a kernel leave unordered passes, and the fault next to it is reported."""

import pytest
import tilelang.ascend.language as T
import torch

from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.ascend.snippets import UB_BYTES, Snippets

pytestmark = pytest.mark.ascend

SEEDS = range(4)
snippets = Snippets("""
__simt_vf__ inline void add_one(__gm__ float* sum, bool is_atomic) {
  if (is_atomic) asc_atomic_add(sum, 1.f); else sum[0] = 1.f;
}
inline void lock_and_unlock(pipe_t pipe, ascMutexExecuteMode mode) {
  asc_lock(pipe, 3, mode);
  asc_unlock(pipe, 3, mode);
}
""")


def in_order(*steps):
    """A vector function on registers a, b and r[]. Each step is on a line, as TileLang has it."""

    def line(step):
        verb, name, block = [*step.split(), 0, 0][:3]
        address = f"(float*)ub + {8 * int(block)}"
        return {
            "load": f"{name} = simd_inst::vlds_norm<float>({address}, 0);",
            "store": f"simd_inst::vsts_norm({name}, {address}, 0, all);",
            "first": f"simd_inst::vsts_1st({name}, (float*)ub + {block}, 0, all);",
            "bar": f"mem_bar({name});",
        }[verb]

    return snippets.simd("vector_f32 a{}, b{}, r[2]{};\n" + "\n".join(map(line, steps)))


LOAD, STORE = "no asc_mem_bar orders this load", "no asc_mem_bar orders this store"
ORDERS = {
    ("store a", "bar VST_VLD", "load b", "store b"): None,
    ("store a", "bar VST_VLD", "store b"): STORE,
    ("store a", "bar VST_VLD", "load b 8", "store b"): STORE,
    ("store a", "bar VST_VLD", "load b", "store b", "store a"): STORE,
    ("store a", "bar VST_VLD", "load b", "store b", "load a"): LOAD,
    ("store a", "bar VST_VST", "store b"): None,
    ("store a", "bar VST_VST", "load b"): LOAD,
    ("store a", "load a", "store b"): None,
    ("store a", "store a"): None,
    ("store a", "load b"): LOAD,
    ("store a", "load a", "load b"): LOAD,
    ("store r[1]", "load r[1]"): None,
    ("store r[1]", "load r[0]"): LOAD,
    ("first b 0", "first a 1", "load a"): LOAD,
}
FUNCTIONS = {steps: in_order(*steps) for steps in ORDERS}


@pytest.mark.parametrize("steps", ORDERS, ids=", ".join)
def test_loads_and_stores_in_a_vector_function(steps):
    if ORDERS[steps] is None:
        FUNCTIONS[steps]()
    else:
        with pytest.raises(AscendModelError, match=ORDERS[steps]):
            FUNCTIONS[steps]()


def test_tilelangs_own_loops_may_read_back_only_the_address_that_they_wrote():
    @T.prim_func
    def add_filled(x: T.Tensor((2, 64), "float32"), row: T.int32, again: T.int32):
        with T.Kernel(1):
            x_ub, ones = T.alloc_shared((2, 64), "float32"), T.alloc_shared((64,), "float32")
            T.copy(x, x_ub)
            with T.SimdVF():
                T.fill(ones, 1.0)
                for i in T.Parallel(64):
                    x_ub[row, i] = x_ub[row, i] + ones[i]
                for i in T.Parallel(64):
                    x_ub[again, i] = x_ub[again, i] * 3
            T.copy(x_ub, x)

    x = torch.ones(2, 64)
    with ascend_model() as model:
        model.launch(add_filled, x, 0, 1)
        assert x.unique().tolist() == [2, 3]
        with pytest.raises(AscendModelError, match=LOAD):
            model.launch(add_filled, x, 0, 0)


copy_in = snippets.add("""
  asc_copy_gm2ub_align(ub + option[0], x + option[1], option[2], option[3], 0, 0, false,
                       kLoadKeeps, option[3], option[3]);""")
copy_out = snippets.add("asc_copy_ub2gm_align(out - 1, ub, option[0], 32, kStoreKeeps, 32, 32);")


def test_a_copy_may_pad_the_last_block_of_ub_but_not_pass_it():
    last = UB_BYTES - 16
    copy_in(None, last, 0, 4, 4)
    with pytest.raises(AscendModelError, match=r"out of bounds: .* of UB"):
        copy_in(None, last, 0, 9, 4)


def test_an_empty_copy_touches_nothing():
    for bursts, size in [(0, 32), (2, 0)]:
        copy_in(None, 1 << 19, -64, bursts, size)
    copy_out(None, 0)
    for run, options in [(copy_in, (0, -64, 1, 32)), (copy_out, (1,))]:
        with pytest.raises(AscendModelError, match="out of bounds"):
            run(None, *options)
    for bursts in (-1, 4096):
        with pytest.raises(AscendModelError, match="bursts must be from 0 to 4095"):
            copy_in(None, 0, 0, bursts, 32)


threads_add = snippets.add("""
  asc_vf_call<add_one>(cce::dim3(8), (float*)out, block_idx != option[0]);
  asc_sync();
  if (block_idx == option[1]) load(ub, out, 4);""")


def test_blocks_may_share_bytes_only_if_all_add_atomically():
    for seed in SEEDS:
        assert threads_add(None, -1, -1, blocks=3, seed=seed).view(torch.float32)[0] == 24
        with pytest.raises(AscendModelError, match=r"race: .* byte 0 of out"):
            threads_add(None, 1, -1, blocks=3, seed=seed)


def test_a_sum_that_other_blocks_add_to_cannot_be_read():
    def is_reported(reader):
        try:
            threads_add(None, -1, reader, blocks=3)
        except AscendModelError as error:
            return "race: other blocks add to byte 0" in str(error)
        return False

    assert sum(map(is_reported, range(3))) == 2  # all but the block that ran first


copies_add = snippets.add("""
  load(ub, x, 64);
  if (option[0] == 0) asc_set_atomic_add_float();
  if (option[0] == 1) asc_set_atomic_add_bfloat();
  if (option[0] == 2) asc_set_atomic_add_int32();
  store(out, ub, 64);
  if (option[1]) asc_set_atomic_none();""")


@pytest.mark.parametrize(
    ("kind", "dtype"), [(0, torch.float32), (1, torch.bfloat16), (2, torch.int32)]
)
def test_atomic_copies(kind, dtype):
    x = torch.arange(64 // dtype.itemsize).to(dtype)
    assert torch.equal(copies_add(x, kind, True, blocks=3)[:64].view(dtype), 3 * x)
    with pytest.raises(AscendModelError, match=r"left pending: .* atomic mode"):
        copies_add(x, kind, False)


passed_by_mutex = snippets.add("""
  asc_copy_gm2ub_align(ub, x, 1, 32, 0, 0, false, kLoadKeeps, 32, 32);
  asc_lock(PIPE_MTE2, 3, ASC_LOCK_NON_BLOCK);
  asc_unlock(PIPE_MTE2, 3, ascMutexExecuteMode(option[0]));
  lock_and_unlock(PIPE_V, ASC_LOCK_NON_BLOCK);
  lock_and_unlock(PIPE_MTE3, ascMutexExecuteMode(option[1]));
  asc_copy_ub2gm_align(out, ub, 1, 32, kStoreKeeps, 32, 32);""")


@pytest.mark.parametrize("seed", SEEDS)
def test_only_a_lock_that_blocks_waits_and_it_waits_for_every_unlock(seed):
    block, non_block, x = 0, 1, torch.arange(32, dtype=torch.uint8)
    assert torch.equal(passed_by_mutex(x, non_block, block, seed=seed)[:32], x)
    with pytest.raises(AscendModelError, match=r"race: .* UB"):
        passed_by_mutex(x, non_block, non_block, seed=seed)
    with pytest.raises(AscendModelError, match="mutex 3 was locked in the other mode"):
        passed_by_mutex(x, block, block, seed=seed)
