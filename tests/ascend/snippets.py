"""AscendC written by hand, for what TileLang wouldn't write. A file's snippets share one build."""

import functools

import tilelang.ascend.language as T
import torch

from cann_ops_tilelang.testing import ascend_model

UB_BYTES = 8176  # not whole blocks

_HEAD = """#include <tl_templates/ascend/common.h>
using namespace simd_inst;
constexpr asc_load_l2_cache_mode kLoadKeeps{0}, kLoadBypasses{4};
constexpr asc_store_l2_cache_mode kStoreKeeps{0}, kStoreBypasses{4};
inline void load(uint8_t* ub, uint8_t* gm, int bytes, asc_load_l2_cache_mode mode = kLoadKeeps) {
  asc_copy_gm2ub_align(ub, gm, 1, bytes, 0, 0, false, mode, bytes, bytes);
  asc_sync();
}
inline void store(uint8_t* gm, uint8_t* ub, int bytes, asc_store_l2_cache_mode mode = kStoreKeeps) {
  asc_sync();
  asc_copy_ub2gm_align(gm, ub, 1, bytes, mode, bytes, bytes);
}
"""


@functools.cache
def _blank():
    """Only its parameters, its grid and its memories are used."""
    inputs, outputs, options = T.dynamic("inputs"), T.dynamic("outputs"), T.dynamic("options")

    @T.prim_func
    def snippet(
        x: T.Tensor((inputs,), "uint8"),
        out: T.Tensor((outputs,), "uint8"),
        option: T.Tensor((options,), "int32"),
        which: T.int32,
        blocks: T.int32,
    ):
        with T.Kernel(blocks):
            l1 = T.alloc_l1((128, 64), "bfloat16")
            l0c = T.alloc_l0c((128, 128), "float32")
            ub = T.alloc_shared((UB_BYTES,), "uint8")
            T.gemm(l1, l1, l0c, transpose_B=True, clear_accum=True)
            T.copy(x[:UB_BYTES], ub)
            T.copy(ub, out[:UB_BYTES])

    return snippet


class Snippets:
    """Each runs on a whole AI core, or on one vector core, with `x`, `out`, `ub` and `option[]`."""

    def __init__(self, shared="", *, cube=False):
        self._shared, self._bodies = shared, []
        self._kind = "__mix__(1, 2)" if cube else "__vector__"

    def add(self, body):
        """Returns a function of `x`, the options, and the model or its seed, which gives `out`."""
        self._bodies.append(body)
        return functools.partial(self._run, len(self._bodies) - 1)

    def simd(self, body):
        """As `add`, for a vector function. UB holds `x` before it, and `out` after."""
        name = f"function_{len(self._bodies)}"
        self._shared += f"""
__simd_vf__ inline void {name}(__ubuf__ uint8_t* ub, int option) {{
  vector_bool all = asc_create_mask_b8(PAT_ALL);
  {body}
}}
"""
        return self.add(f"load(ub, x, 4096);  {name}(ub, option[0]); store(out, ub, 4096);")

    def model(self, seed=0, cores=32):
        return ascend_model(seed, cores=cores, edit=lambda _: self._source())

    def _source(self):
        cases = "".join(
            f"if (which == {i}) {{\n{body}\n}}\n" for i, body in enumerate(self._bodies)
        )
        parameters = "__gm__ uint8_t* x, __gm__ uint8_t* out, __gm__ int32_t* option, int32_t which"
        return (
            f'{_HEAD}{self._shared}extern "C" __global__ {self._kind} void snippet({parameters}) {{'
            f"\nasc_init(); __ubuf__ uint8_t *ub = (__ubuf__ uint8_t *)0;\n{cases}}}\n"
        )

    def _run(self, which, x=None, *options, seed=0, blocks=1, model=None, out=None):
        if model is None:
            with self.model(seed) as model:
                return self._run(which, x, *options, blocks=blocks, model=model, out=out)
        x = torch.zeros(1024) if x is None else x
        out = torch.zeros(16384, dtype=torch.uint8) if out is None else out
        option = torch.tensor(options or [0], dtype=torch.int32)
        model.launch(_blank(), x.flatten().view(torch.uint8), out, option, which, blocks)
        return out
