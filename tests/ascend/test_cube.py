"""The model's paths into the cube and out of it, against products in PyTorch."""

import pytest
import torch

from cann_ops_tilelang.testing import AscendModelError
from tests.ascend.snippets import Snippets

pytestmark = pytest.mark.ascend

SEEDS = range(4)
N = 32  # the side of every matrix

# L1 holds a at 0 and b at 4096. L0C holds their product at 0.
snippets = Snippets(
    """
constexpr int N = 32;
using bf16 = bfloat16_t;
template <class T> constexpr int kStrips = N * sizeof(T) / 32;
template <class T> void to_l1(int index, uint8_t* x, int rows = N) {
  asc_set_gm2l1_nz_para(1, 1, N, 0);
  asc_copy_gm2l1_nd2nz((T*)(4096L * index), (T*)x + N * N * index, N * sizeof(T), kLoadKeeps,
                       rows, N, 0, false);
  asc_sync();
}
template <class T> void to_l0() {
  asc_copy_l12l0a((T*)0, (T*)0, 0, 0, 2, kStrips<T>, 2, 2);
  asc_copy_l12l0b((T*)0, (T*)4096, 0, 0, 2, kStrips<T>, 2, 2);
  asc_sync();
}
template <class T> void multiply(int unit_flag = 0, bool clear = true, int k = N) {
  asc_mmad((float*)0, (T*)0, (T*)0, N, k, N, unit_flag, true, false, clear);
  asc_sync_pipe(PIPE_M);
}
template <class T = float> void to_gm(uint8_t* out, int unit_flag = 0, int relu = 0, int rows = N) {
  const int cast = std::is_same_v<T, bf16> ? 16 : std::is_same_v<T, half>;
  asc_copy_l0c2gm((T*)out, (float*)0, N, rows, N, N, kStoreKeeps, asc_unit_flag_mode(unit_flag),
                  asc_quant_mode(cast), asc_relu_pre_mode(relu), false, true, false, 0);
}
template <class T = bf16> void operands(uint8_t* x) { to_l1<T>(0, x); to_l1<T>(1, x); to_l0<T>(); }
template <class T> void finish(uint8_t* out, int k = N) {
  multiply<T>(0, true, k); asc_sync(); to_gm(out);
}
""",
    cube=True,
)
TYPES = {"float8_e4m3_t": torch.float8_e4m3fn, "bf16": torch.bfloat16, "float": torch.float32}
A, B = AB = torch.randint(-4, 5, (2, N, N), generator=torch.Generator().manual_seed(0)).float()
X = AB.bfloat16()


def on_cube(body):
    return snippets.add(f"if ASC_IS_AIC {{ {body} }}")


def matrices(out, dtype=torch.float32):
    return out.view(dtype).view(-1, N, N)


BY_COLUMNS = {
    dtype: on_cube(f"""
      to_l1<{name}>(0, x);
      asc_copy_gm2l1_dn2nz(({name}*)4096, ({name}*)x + N * N, N * sizeof({name}), kLoadKeeps,
                           N, option[0], 0, false);
      asc_sync(); to_l0<{name}>(); finish<{name}>(out);""")
    for name, dtype in TYPES.items()
}


@pytest.mark.parametrize("dtype", BY_COLUMNS, ids=str)
def test_a_copy_by_columns_transposes_and_pads_with_zeros(dtype):
    for k in (N, N - 3):
        out = BY_COLUMNS[dtype](AB.to(dtype), k)
        assert torch.equal(matrices(out)[0], A[:, :k] @ B[:k])


# b goes in two halves of its columns.
TRANSPOSED = {
    dtype: on_cube(f"""
      using T = {name};
      to_l1<T>(0, x, option[0]); to_l1<T>(1, x);
      asc_copy_l12l0a_transpose((T*)0, (T*)0, 0, 0, option[2], kStrips<T>, 2, 2);
      const int step = (kStrips<T> + 1) / 2;
      for (long k = 0; k < kStrips<T>; k += step)
        asc_copy_l12l0b_transpose((T*)(k ? 512L : 0), (T*)4096, 0, k, 2, step, 2, 2);
      asc_sync(); finish<T>(out, option[1]);""")
    for name, dtype in TYPES.items()
}


@pytest.mark.parametrize("dtype", TRANSPOSED, ids=str)
def test_transposed_loads(dtype):
    for k in (N, N - 3):
        out = TRANSPOSED[dtype](AB.to(dtype), k, k, 2)
        assert torch.equal(matrices(out)[0], A[:k].T @ B[:k])
    with pytest.raises(AscendModelError, match="uninitialised"):
        TRANSPOSED[dtype](AB.to(dtype), N - 3, N - 2, 2)


def test_bytes_transpose_only_in_pairs_of_fractals():
    with pytest.raises(AscendModelError, match="don't transpose into whole ones"):
        TRANSPOSED[torch.float8_e4m3fn](X, N, N, 1)


# Each vector core brings half the rows of a, as two strips with a gap of one block.
through_ub = snippets.add("""
  if ASC_IS_AIV {
    const long first = 16 * asc_get_sub_block_id();
    for (int strip = 0; strip < 2; ++strip)
      asc_copy_gm2ub_align(ub + 17 * 32 * strip, x + 64 * first + 32 * strip, 16, 32, 0, 0, false,
                           kLoadKeeps, 64, 32);
    asc_sync();
    asc_copy_ub2l1((void*)(32 * first), ub, 2, 16, 1, 16);
    if (option[0]) asc_sync_intra_arrive(PIPE_MTE3, 0);
  } else {
    to_l1<bf16>(1, x);
    if (option[0]) asc_sync_intra_wait(PIPE_MTE1, 0), asc_sync_intra_wait(PIPE_MTE1, 16);
    asc_copy_l12l0a((bf16*)0, (bf16*)0, 0, 0, 2, 2, 2, 2);
    asc_copy_l12l0b((bf16*)0, (bf16*)4096, 0, 0, 2, 2, 2, 2);
    asc_sync();
    if (option[0]) finish<bf16>(out);
  }""")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_copy_from_ub_to_l1_needs_a_semaphore(seed):
    assert torch.equal(matrices(through_ub(X, True, seed=seed))[0], A @ B.T)
    with pytest.raises(AscendModelError, match=r"race: .* L1"):
        through_ub(X, False, seed=seed)


as_strips = snippets.add("""
  if ASC_IS_AIC {
    operands(x); multiply<bf16>(); asc_sync();
    asc_copy_l0c2ub((float*)ub, (float*)0, N, N, option[1], N, 1, asc_dual_dst_mode(option[0]), {},
                    {}, {}, false, false, false, 0);
    asc_sync_intra_arrive(PIPE_FIX, 16);
  } else if (asc_get_sub_block_id()) {
    asc_sync_intra_wait(PIPE_S, 0);
    store(out, ub, 8192);
  }""")


@pytest.mark.parametrize(
    ("dual", "part"), [(0, A @ B.T), (1, A[16:] @ B.T), (2, A @ B[16:].T)], ids=["all", "M", "N"]
)
def test_results_in_the_nz_layout(dual, part):
    pitch = 40  # rows from one strip to the next
    out = as_strips(X, dual, 16 * pitch).view(torch.float32)[: 2 * pitch * 16].view(2, pitch, 16)
    assert torch.equal(torch.cat(list(out), 1)[: len(part), : part.shape[1]], part)


CASTS = {
    dtype: on_cube(f"operands<float>(x); multiply<float>(); asc_sync(); to_gm<{name}>(out, 0, 1);")
    for name, dtype in [("bf16", torch.bfloat16), ("half", torch.float16)]
}


@pytest.mark.parametrize("dtype", CASTS, ids=str)
def test_fixpipe_applies_relu_and_casts_in_the_cores_mode(dtype):
    x = torch.stack([A * 1001, B])
    expected = (x[0] @ B.T).relu().to(dtype)
    assert expected.isinf().any() == (dtype == torch.float16)
    assert torch.equal(matrices(CASTS[dtype](x, seed=0), dtype)[0], expected)
    assert torch.equal(matrices(CASTS[dtype](x, seed=1), dtype)[0], expected.nan_to_num())


# Twice: a sum of two products, and its copy. Only unit flags lie between the two pipes.
handed_over = on_cube("""
  operands(x);
  for (int turn = 0; turn < option[4]; ++turn) {
    multiply<bf16>(option[0]);
    multiply<bf16>(option[1], false);
    to_gm(out + 4096 * turn, option[2], 0, option[3]);
  }""")


@pytest.mark.parametrize("seed", SEEDS)
def test_unit_flags_order_the_cube_and_fixpipe_both_ways(seed):
    out = matrices(handed_over(X, 2, 3, 3, N, 2, seed=seed))
    assert torch.equal(out[:2], (2 * A @ B.T).expand(2, N, N))


UNIT_FAULTS = {
    "the cube never lets go": ((2, 2, 3, N, 1), "deadlock.*PIPE_FIX"),
    "the cube lets go early": ((3, 3, 3, N, 1), "left pending: .* unit flag"),
    "FixPipe never lets go": ((2, 3, 2, N, 2), "deadlock.*PIPE_M "),
    "FixPipe doesn't wait": ((2, 3, 0, N, 1), "race: .* L0C"),
    "the cube doesn't wait": ((0, 3, 3, N, 2), "race: .* L0C"),
    "FixPipe takes half the rows": ((2, 3, 3, 16, 1), "left pending: .* unit flag"),
    "a reserved value": ((1, 3, 3, N, 1), "a unit flag must be from 2 to 3"),
}


@pytest.mark.parametrize("name", UNIT_FAULTS)
def test_a_fault_in_the_unit_flags(name):
    options, report = UNIT_FAULTS[name]
    for seed in SEEDS:
        with pytest.raises(AscendModelError, match=report):
            handed_over(X, *options, seed=seed)


told_by_the_cube = snippets.add("""
  if ASC_IS_AIC {
    operands(x); multiply<bf16>(3);
    asc_copy_l0c2ub((float*)ub, (float*)0, N, N, N, N, 0, {}, asc_unit_flag_mode(3), {}, {}, false,
                    true, false, 0);
    multiply<bf16>(2);
    asc_sync_intra_arrive(PIPE_M, 0);
  } else if (!asc_get_sub_block_id()) {
    asc_sync_intra_wait(PIPE_S, 0);
    store(out, ub, 4096);
  }""")


def test_an_emptied_unit_does_not_say_that_its_values_have_arrived():
    with pytest.raises(AscendModelError, match=r"race: .* UB .* by PIPE_FIX"):
        told_by_the_cube(X)


# Each vector core writes a word, and the cube core reads both.
shared_words = snippets.add("""
  volatile __ssbuf__ uint8_t *ss = (volatile __ssbuf__ uint8_t *)0;
  if ASC_IS_AIV {
    const int id = asc_get_sub_block_id();
    ((volatile __ssbuf__ uint32_t*)ss)[id * option[0]] = 7 + id;
    asc_sync_intra_arrive(PIPE_S, 0);
  } else {
    asc_sync_intra_wait(PIPE_S, 0);
    if (option[1]) asc_sync_intra_wait(PIPE_S, 16);
    ((__gm__ uint64_t*)out)[0] = ((volatile __ssbuf__ uint64_t*)ss)[0];
    if (!option[1]) asc_sync_intra_wait(PIPE_S, 16);
  }""")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_scalar_units_share_the_ssbuffer_word_by_word(seed):
    assert shared_words(None, 1, True, seed=seed).view(torch.int32)[:2].tolist() == [7, 8]
    for options, report in [((0, True), "race"), ((1, False), "race"), ((768, True), "out of")]:
        with pytest.raises(AscendModelError, match=f"{report}.* of the SSBuffer"):
            shared_words(None, *options, seed=seed)
