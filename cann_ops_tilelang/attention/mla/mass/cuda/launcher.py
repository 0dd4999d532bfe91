"""`attention_mass` on a GPU."""

from torch import Tensor

from cann_ops_tilelang._cuda import lists
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang.attention.mla.cache import as_pages, divider
from cann_ops_tilelang.attention.mla.contract import query_dim
from cann_ops_tilelang.attention.mla.cuda.operands import query_parts
from cann_ops_tilelang.attention.mla.mass.cuda import plan, programs


def attention_mass(
    mass: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    q_rope: Tensor | None,
) -> None:
    gpu, (tokens, heads, _) = gpu_of(q), q.shape
    shape = plan.shape_for(heads, gpu.arch)
    kernels = gpu.load(programs.mass, shape, query_dim(q, q_rope))
    mass.zero_()
    if not indices.numel() or not kv.numel():
        return

    waves = plan.waves(tokens, heads, indices.shape[-1], shape, gpu.sms)
    (q, q_rope), latent, indices = query_parts(q, q_rope), as_pages(kv), lists.as_matrix(indices)
    offsets, words_per_offset = lists.as_words(offsets, indices)
    page_factor, page_shift = divider(latent.shape[1])
    kernels.mass(
        q=q,
        q_rope=q_rope,
        latent=latent,
        rope=latent if rope is None else as_pages(rope),
        page_factor=page_factor,
        page_shift=page_shift,
        indices=indices,
        offsets=offsets,
        words_per_offset=words_per_offset,
        lse=lse.contiguous(),
        scale=softmax_scale,
        mass=mass,
        ctas=waves.ctas,
        whole_lists=waves.whole_lists,
        splits=waves.splits,
    )
