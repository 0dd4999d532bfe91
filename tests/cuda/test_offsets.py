"""An offset into a tensor may pass 2**31 elements, and TileLang leaves some products in 32 bits.

Only a GPU with much memory could show that by running, so this reads the lowered kernels.
"""

import pytest
import tilelang.language as T
from tilelang import tvm

from cann_ops_tilelang._cuda import HOPPER
from tests.cuda.listed import every, lowered, one_of_each_source
from tests.levels import up_to_level

tirx = tvm.tirx

PROGRAMS = every(HOPPER)
FIRST = sorted(one_of_each_source(PROGRAMS))

# The arguments that a kernel may multiply in 32 bits, though by no second one.
BOUNDED = {
    # These count rows of 512 values, so 2**31 of them are 2 TiB.
    **dict.fromkeys(
        ["mla_attend", "mla_combine", "mla_gradients", "mla_key_bounds", "mla_sink_gradient"],
        ("heads", "group_heads"),
    ),
    "indexer_loss": ("width",),  # within the workspace
    "indexer_loss_dense_teacher_lse": ("height",),  # a number of rows
}


def nodes_of(root, *kinds):
    found = []
    tirx.stmt_functor.post_order_visit(root, found.append)
    return [node for node in found if isinstance(node, kinds)]


def offsets_of(kernel):
    """Those into its arguments, whether it loads, stores or takes an address."""
    for access in nodes_of(kernel.body, tirx.BufferLoad, tirx.BufferStore):
        if access.buffer.data in set(kernel.params):
            yield from access.indices
    for call in nodes_of(kernel.body, tirx.Call):
        if call.op.name.endswith("tvm_access_ptr") and call.args[1] in set(kernel.params):
            yield call.args[2]


def narrow_products(kernel):
    """For each 32-bit product in an offset, the names of the arguments among its factors."""
    arguments = set(kernel.params)
    return {
        tuple(sorted(each.name for each in factors_of(product) if each in arguments))
        for offset in offsets_of(kernel)
        for product in nodes_of(offset, tirx.Mul)
        if product.dtype == "int32"
    } - {()}


def factors_of(value):
    return [*factors_of(value.a), *factors_of(value.b)] if isinstance(value, tirx.Mul) else [value]


@pytest.mark.parametrize(
    "name", up_to_level([], FIRST, [name for name in PROGRAMS if name not in FIRST])
)
def test_no_offset_multiplies_by_a_size_in_32_bits(name):
    program = PROGRAMS[name]()
    allowed = {(each,) for each in BOUNDED.get(str(program.attrs["global_symbol"]), ())}
    assert narrow_products(lowered(program, HOPPER)) <= allowed


@pytest.mark.parametrize(("dtype", "expected"), [("int32", {("heads", "width")}), ("int64", set())])
def test_such_a_product_is_found(dtype, expected):
    tokens, (heads, width) = T.dynamic("tokens", T.int64), T.dynamic("heads, width", dtype)

    @T.prim_func
    def prefetch(x: T.Tensor((tokens, heads, width), T.float32), count: T.int32):
        with T.Kernel(count, threads=32) as token:
            T.call_extern("handle", "prefetch", T.access_ptr(x[token, 0, 0], "r", 1))

    assert expected <= (found := narrow_products(lowered(prefetch, HOPPER)))
    assert bool(found) == bool(expected)
