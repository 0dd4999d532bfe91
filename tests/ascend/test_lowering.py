"""Every kernel lowers for both targets, fits on chip and passes clang. PTO is never run."""

import ast
import itertools
import re

import pytest
import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import schedule_by_hand
from cann_ops_tilelang._ascend.lowering import CAPACITY, lower
from cann_ops_tilelang._jit import programs as jit_programs
from cann_ops_tilelang.attention.compressor.ascend import programs as compressor
from cann_ops_tilelang.attention.hisa.ascend import programs as hisa
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, HEAD_DIMS
from cann_ops_tilelang.attention.hisa.paged.ascend import programs as paged
from cann_ops_tilelang.attention.hisa.paged.cache import PAGE_SIZES
from cann_ops_tilelang.attention.hisa.widening import KERNEL_HEADS
from cann_ops_tilelang.attention.indexer_loss.scaling.ascend import programs as scaling
from cann_ops_tilelang.attention.indexer_loss.sparse.ascend import programs as loss
from cann_ops_tilelang.attention.mla.ascend import programs as mla
from cann_ops_tilelang.attention.mla.formats import BF16, FP8_DS_MLA, VLLM_ASCEND
from cann_ops_tilelang.attention.mla.mass.ascend import programs as mass
from cann_ops_tilelang.attention.norm_rope.ascend import programs as norm_rope
from cann_ops_tilelang.mhc.post.ascend import programs as mhc
from cann_ops_tilelang.mhc.post.form import Form
from cann_ops_tilelang.mhc.pre.ascend import plan as pre_plan
from cann_ops_tilelang.mhc.pre.ascend import programs as pre
from cann_ops_tilelang.mhc.pre.backward.ascend import programs as pre_backward
from cann_ops_tilelang.quantize.ascend import programs as quantize
from tests.ascend import clang
from tests.levels import up_to_level

pytestmark = pytest.mark.ascend

# Lengths and the other settings are arguments of the kernels, so level 2 covers all that can be
# compiled. Programs are cached, so none is lowered twice.
BUFFERS = dict.fromkeys(
    up_to_level([(16, 32, 32)], [], itertools.product(KERNEL_HEADS, HEAD_DIMS, BLOCK_SIZES))
)
CACHES = up_to_level([(64, 128, 64)], [], itertools.product(KERNEL_HEADS, HEAD_DIMS, PAGE_SIZES))
FLOATS, INDICES = ("bfloat16", "float16", "float32"), ("int32", "int64")
WRITERS = up_to_level(
    [(quantize.quantizer, 33, "float16")],
    [],
    [
        *itertools.product([quantize.quantizer], (1, 128, 7168, 8192, 70_001), FLOATS),
        *itertools.product([paged.writer], HEAD_DIMS, PAGE_SIZES, FLOATS, INDICES),
        *itertools.product([mla.writer], (BF16, FP8_DS_MLA, VLLM_ASCEND), INDICES),
    ],
)


def assert_lower_and_fit(programs):
    for name, trace in programs.items():
        program = trace()
        ascendc, pto = lower(program, "ascend"), lower(program, "pto")
        for lowered in (ascendc, pto):
            assert any(lowered.memory.values()), name
            assert all(lowered.memory[key] <= size for key, size in CAPACITY.items()), name
        vector_functions = ascendc.source.split('extern "C"')[0]
        assert "int64_t" not in vector_functions, name
        assert "for (int32_t" not in vector_functions, name
        # These are legal there, but no kernel of the vendor's has them.
        assert not re.search(r"\b(min\(|max\(|block_idx)", vector_functions), name
        defined = [node.name for node in ast.parse(pto.source).body if hasattr(node, "name")]
        assert f"{pto.name}_kernel" in defined


def assert_pass_clang(programs):
    for name, trace in programs.items():
        assert clang.check(lower(trace(), "ascend").source).faults == [], name


@pytest.fixture(params=["lowers and fits", pytest.param("clang", marks=clang.needed)])
def check(request):
    return assert_pass_clang if request.param == "clang" else assert_lower_and_fit


def test_every_listed_program(check):
    check(jit_programs.every("ascend", 32))


@pytest.mark.parametrize(("heads", "dim", "block_size"), BUFFERS)
def test_hisa(check, heads, dim, block_size):
    check(hisa.every(32, heads, dim, block_size))


@pytest.mark.parametrize(("heads", "dim", "page_size"), dict.fromkeys(CACHES))
def test_paged_hisa(check, heads, dim, page_size):
    check(paged.every(32, heads, dim, page_size))


@pytest.mark.slow_on_model
@pytest.mark.parametrize("group", [16, 32, 64])
@pytest.mark.parametrize("dim", [512, 576])
@pytest.mark.parametrize(
    "cache_format", [BF16, FP8_DS_MLA, VLLM_ASCEND], ids=["bf16", "fp8", "vllm_ascend"]
)
@pytest.mark.parametrize("has_extra", [False, True], ids=["one list", "two lists"])
def test_sparse_mla(check, group, dim, cache_format, has_extra):
    check(mla.forward(group, dim, cache_format, has_extra, 32))


@pytest.mark.slow_on_model
@pytest.mark.parametrize("has_extra", [False, True], ids=["one list", "two lists"])
def test_sparse_mla_backward_without_rope(check, has_extra):
    check(mla.backward(512, has_extra, 32))


@pytest.mark.slow_on_model
@pytest.mark.parametrize("group", [64, 128])
@pytest.mark.parametrize("dim", [512, 576])
def test_attention_mass(check, group, dim):
    check(mass.mass(group, dim, 32))


@pytest.mark.slow_on_model
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_indexer_loss(check, dim):
    check(loss.loss(dim, 32))


@pytest.mark.slow_on_model
@pytest.mark.parametrize("dtypes", list(itertools.product(("bfloat16", "float32"), repeat=2)))
def test_the_losses_backward_pass(check, dtypes):
    check(scaling.scale(*dtypes, 32))


@pytest.mark.slow_on_model
@pytest.mark.parametrize(
    "form",
    [
        (128, False, 512),
        (2, False, 1, "float16", "float32", "bfloat16"),
        (5, True, 38, "float32", "float32", None),
        (128, True, 2**14, "float32", "float32"),
    ],
    ids=str,
)
def test_compress_kv(check, form):
    form = compressor.Form(*form)
    check(compressor.forward(form, 32) | compressor.backward(form, 32))


@pytest.mark.slow_on_model
@pytest.mark.parametrize(
    "form",
    [(512, 64, False), (2, 2, True, "float16"), (1024, 1022, True, "float32", "float32")],
    ids=str,
)
def test_norm_rope(check, form):
    form = norm_rope.Form(*form)
    check(norm_rope.forward(form, True, 32))
    check(norm_rope.backward(form, 32) if form.norms else norm_rope.forward(form, False, 32))


@pytest.mark.parametrize("form", WRITERS, ids=lambda form: "-".join(map(str, form[1:])))
def test_the_quantiser_and_the_writers(check, form):
    listing, *settings = form
    check(listing(*settings, 32))


@pytest.mark.parametrize("streams", up_to_level([4], [8], [1, 2, 3, 5, 6, 7]))
@pytest.mark.parametrize("mixes", [True, False])
@pytest.mark.parametrize(
    "dtypes",
    up_to_level(
        [("bfloat16",) * 2], [], [("float16",) * 2, ("float32",) * 2, ("bfloat16", "float32")]
    ),
    ids=str,
)
def test_mhc_post(check, streams, mixes, dtypes):
    form = Form(streams, mixes, *dtypes)
    check(mhc.forward(form, 32) | mhc.backward(form, 32))


@pytest.mark.slow_on_model
@pytest.mark.parametrize(
    ("streams", "gates", "dtype"),
    [
        *itertools.product(range(1, 9), [3], FLOATS),
        *itertools.product((1, 4, 8), (1, 2), ["bfloat16"]),
    ],
)
def test_mhc_pre(check, streams, gates, dtype):
    """The backward pass needs more of UB where it adds another gradient."""
    form = pre_plan.Form(streams, gates, dtype)
    check(pre.split(dtype, 32) | pre.forward(form, 32))
    check(pre_backward.backward(form, gates == 3, 32))


def using(ub=1, l1=1, l0a=1, l0b=1, l0c=1, simt=False):
    """A kernel with so many KiB of each memory."""
    ub_floats = ub * 256

    @T.prim_func
    def hungry(a: T.Tensor((4096, 32), "bfloat16"), x: T.Tensor((ub_floats,), "float32")):
        schedule_by_hand()
        with T.Kernel(1):
            x_ub = T.alloc_shared((ub_floats,), "float32")
            a_l1 = T.alloc_l1((l1, 16, 32), "bfloat16")
            a_l0 = T.alloc_l0a((l0a, 16, 32), "bfloat16")
            b_l0 = T.alloc_l0b((l0b, 16, 32), "bfloat16")
            c_l0 = T.alloc_l0c((l0c, 16, 16), "float32")
            with T.Cube():
                T.copy(a[:16, :], a_l1[0, :, :])
                T.copy(a_l1[0, :, :], a_l0[0, :, :])
                T.copy(a_l1[0, :, :], b_l0[0, :, :])
                T.gemm(a_l0[0, :, :], b_l0[0, :, :], c_l0[0, :, :], False, True, clear_accum=True)
            with T.Vector():
                T.copy(x, x_ub)
                if simt:
                    with T.SimtVF(threads=32):
                        x_ub[T.get_thread_binding()] = 0

    return hungry


FULL = {"ub": 248, "l1": 512, "l0a": 64, "l0b": 64, "l0c": 256}


def test_a_kernel_may_fill_every_memory():
    assert lower(using(**FULL)).memory == CAPACITY


@pytest.mark.parametrize("memory", FULL)
def test_one_kib_more_is_refused(memory):
    size = FULL[memory] * 1024
    message = f"hungry needs {size + 1024} bytes of {memory.upper()}, but a core has {size}"
    with pytest.raises(ValueError, match=message):
        lower(using(**{memory: FULL[memory] + 1}))


def test_simt_leaves_less_of_ub():
    assert lower(using(ub=216, simt=True)).memory["UB"] == 216 * 1024
    with pytest.raises(ValueError, match=f"of UB, but a core has {216 * 1024}"):
        lower(using(ub=217, simt=True))
