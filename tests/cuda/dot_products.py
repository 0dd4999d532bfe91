"""A kernel of nothing but the indexer's GEMM, which shows its dot products."""

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import warp_index
from cann_ops_tilelang.attention.hisa.cuda.score import dots

SLAB, SLABS = 64, 2


def dot_products_program(width, dim, arch):
    """A CTA multiplies its own two slabs by its own `width` queries."""
    ctas = T.dynamic("ctas")

    @T.prim_func
    def dot_products(
        q: T.Tensor((ctas, width, dim), T.float8_e4m3fn),
        k: T.Tensor((ctas, SLABS, SLAB, dim), T.float8_e4m3fn),
        out: T.Tensor((ctas, SLABS, SLAB, width), T.float32),
    ):
        with T.Kernel(ctas, threads=2 * SLAB) as cta:
            queries = tiles.operand(2, width, dim, T.float8_e4m3fn)
            staged = tiles.operand(SLABS, SLAB, dim, T.float8_e4m3fn)
            slabs = [dots.allocate_slab(SLAB, dim) for _ in range(SLABS)]
            products = [tiles.accumulator(SLAB, width) for _ in range(SLABS)]
            row = T.get_thread_binding()
            for column in T.serial(dim):
                staged[row // SLAB, row % SLAB, column] = k[cta, row // SLAB, row % SLAB, column]
                if row < width:
                    queries[cta % 2, row, column] = q[cta, row, column]
            tiles.fence_and_sync(arch)
            for s, slab in enumerate(slabs):
                dots.load_slab(slab, staged, s, warp_index() * 16)
            dots.start_gemms(slabs, queries, cta % 2, products, arch)
            tiles.finish_gemms(arch, *products)
            for s, product in enumerate(products):
                T.copy(product, out[cta, s, :, :])

    return dot_products
