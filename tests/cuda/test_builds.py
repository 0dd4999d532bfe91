"""Every listed CUDA program lowers, and compiles where there is nvcc. No GPU is needed."""

import ast
import shutil
from functools import partial

import pytest

from cann_ops_tilelang._cuda import ADA, AMPERE, HOPPER, compiler
from cann_ops_tilelang._jit import programs as jit_programs
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import programs as hisa
from cann_ops_tilelang.attention.mla.cuda import programs as mla
from cann_ops_tilelang.attention.mla.cuda.plan import group_heads
from cann_ops_tilelang.attention.mla.formats import FP8_DS_MLA, KEY_DIM
from cann_ops_tilelang.attention.xattention.cuda import programs as xattention
from cann_ops_tilelang.attention.xattention.cuda.plan import AttentionForm
from cann_ops_tilelang.mhc.post.cuda import programs as mhc
from cann_ops_tilelang.mhc.post.form import Form
from tests.cuda.dot_products import dot_products_program
from tests.cuda.listed import every, lowered, one_of_each_source, source_of
from tests.levels import up_to_level

BLACKWELL, BLACKWELL_RTX = "sm_100a", "sm_120a"


def builds(arch, listed, *names, label=""):
    return {f"{arch}-{label}{name}": (arch, listed[name]) for name in names or listed}.items()


def indexer(arch, heads, dim, settings, cached_dim=None):
    listed = hisa.indexer(heads, dim, settings, cached_dim, cached_dim is not None, arch)
    return builds(arch, listed, label=f"hisa_{heads}x{dim}_{'_'.join(map(str, settings))}_")


def both_passes(label, form, aligned):
    listed = mhc.forward(form, aligned, HOPPER) | mhc.backward(form, aligned, 128, HOPPER)
    return builds(HOPPER, listed, label=f"mhc_post_{label}_")


def wide_heads(arch, dim, value_dim, block_size):
    form = AttentionForm("bfloat16", dim, value_dim, block_size, capped=True)
    label = f"xattention_{dim}_{value_dim}_{block_size}_"
    return builds(arch, xattention.attention(form, arch), label=label)


BUILDS = dict(
    up_to_level(
        [
            *builds(HOPPER, every(HOPPER), "hisa_score_tokens", "nsa_selected_blocks_forward"),
            *builds(HOPPER, mhc.every(HOPPER), "forward", label="mhc_post_"),
        ],
        [
            *builds(HOPPER, every(HOPPER), *one_of_each_source(every(HOPPER))),
            # Sparse MLA's forms share too little to stand for each other.
            *builds(HOPPER, mla.every(HOPPER), label="mla_"),
            # These differ most between architectures.
            *builds(ADA, every(ADA), "hisa_score_lists", "nsa_selected_blocks_key_gradients"),
            *builds(AMPERE, every(AMPERE), "xattention_block_masses", "hisa_score_lists"),
            *builds("sm_86", every("sm_86"), "hisa_paged_pool_pages", "mla_attend_fp8_few_heads"),
            *builds(HOPPER, {"dots_of_72": partial(dot_products_program, 72, 128, HOPPER)}),
        ],
        [
            *indexer(HOPPER, 16, 64, Settings(32, 37, 333)),
            *indexer(HOPPER, 64, 128, Settings(64, None), 128),
            *both_passes("unaligned", Form(1, True, "float16", "float16"), False),
            *both_passes("fp32_streams", Form(4, True, "bfloat16", "float32"), True),
        ]
        + [
            build
            for arch in (HOPPER, AMPERE, "sm_86", ADA, BLACKWELL, BLACKWELL_RTX)
            for build in builds(arch, every(arch))
        ]
        + [
            build
            for arch in (AMPERE, ADA, BLACKWELL)
            for shape in [(16, 64, Settings(32, 37, 333)), (32, 64, Settings(128, None, 8192), 32)]
            for build in indexer(arch, *shape)
        ]
        + [
            build
            for arch in (HOPPER, AMPERE, BLACKWELL, BLACKWELL_RTX)
            for shape in [(96, 32, 128), (192, 192, 64), (256, 256, 128)]
            for build in wide_heads(arch, *shape)
        ],
    )
)


@pytest.mark.parametrize("name", BUILDS)
def test_a_program_builds(name):
    arch, trace = BUILDS[name]
    if shutil.which("nvcc"):
        assert callable(compiler.build({name: trace}, arch)[name].entry_point.call)
    else:
        assert "__global__" in compiler.source(trace(), arch)


def test_every_program_in_the_source_is_listed():
    written = {
        node.name
        for path in jit_programs.PACKAGE.glob("**/*cuda/**/*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.endswith("_program")
    }
    listed = {source_of(trace).__name__ for trace in every(HOPPER).values()}
    assert listed == written


@pytest.mark.parametrize("arch", [AMPERE, "sm_86", "sm_87"])
def test_ampere_has_every_kernel_that_ada_has(arch):
    assert every(arch).keys() == every(ADA).keys()


def largest(arch):
    """The kernels for FP8 that take the most shared memory."""
    listed = hisa.indexer(64, 128, Settings(256, 128, 8192), None, False, arch)
    listed |= hisa.indexer(64, 128, Settings(128, None, 8192), None, False, arch)
    listed |= hisa.indexer(64, 128, Settings(128, None, 8192, 16_384), None, False, arch)
    attention = mla.forward(group_heads(128, arch), KEY_DIM, FP8_DS_MLA, True, arch)
    return listed | attention


@pytest.mark.parametrize(
    ("arch", "kib", "name"),
    up_to_level(
        [],
        [("sm_86", 99, name) for name in ("score_tokens", "filter_keys", "stored_rows")],
        [
            (arch, kib, name)
            for arch, kib in [(AMPERE, 163), ("sm_87", 99)]
            for name in largest(arch)
        ],
    ),
)
def test_a_kernel_fits_the_shared_memory_of_ampere(arch, kib, name):
    """Hopper has more, so running the kernel there would not tell."""
    kernel = lowered(largest(arch)[name](), arch)
    assert int(kernel.attrs.get("dyn_shared_memory_buf", 0)) <= kib * 1024
