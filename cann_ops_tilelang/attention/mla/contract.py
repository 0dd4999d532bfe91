"""What sparse MLA and its writer accept on every back end, and the shapes of the results."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    INDEX_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_factor,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang._torch.layouts import describe_layout, require_aligned
from cann_ops_tilelang.attention.mla.cache import (
    MAX_SLOTS,
    check_format,
    check_layout,
    check_rows_apart,
    float_dtypes,
    has_kernel_limits,
    require_named_order,
    slot_count,
)
from cann_ops_tilelang.attention.mla.formats import (
    KEY_DIM,
    LATENT_DIM,
    QUANTIZED_DTYPES,
    ROPE_DIM,
    CacheFormat,
)

MAX_HEADS = 128
MAX_INDICES = 8192

# `statistics` is FP32 [PLANES, T, H], and its plane LSE is the log-sum-exp. A back end keeps in the
# other planes what its backward pass needs. The log-sum-exp alone would not do: at logits of 1e8,
# it has rounded away the logarithm of the softmax's sum.
LSE, PLANES = 0, 3


def sparse_mla_forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    value_dim: int,
    cache_format: str | None,
    kv_scale: float,
) -> tuple[Tensor, Tensor]:
    check_attention(
        q,
        kv,
        indices,
        softmax_scale,
        rope,
        offsets,
        sinks,
        q_rope,
        value_dim,
        cache_format,
        kv_scale,
    )
    check_layouts(kv, rope)
    _check_extra(q, kv, rope, extra_kv, extra_indices)
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, value_dim), new_statistics(q)


def query_dim(q: Tensor, q_rope: Tensor | None) -> int:
    """D, the columns of a whole query."""
    return q.shape[2] if q_rope is None else q.shape[2] + q_rope.shape[2]


def new_statistics(q: Tensor) -> Tensor:
    return q.new_empty(PLANES, *q.shape[:2], dtype=torch.float32)


def sparse_mla_into(
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    value_dim: int,
    cache_format: str | None,
    kv_scale: float,
) -> None:
    check_attention(
        q,
        kv,
        indices,
        softmax_scale,
        rope,
        offsets,
        sinks,
        q_rope,
        value_dim,
        cache_format,
        kv_scale,
    )
    check_layouts(kv, rope)
    _check_extra(q, kv, rope, extra_kv, extra_indices)
    _check_results(q, value_dim, out, statistics)


def sparse_mla_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    key_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `q`, `kv`, `rope`, `sinks`, `q_rope` and `extra_kv`.

    An unwanted one is empty.
    """
    require_rank("out", out, "T", "H", "value_dim")
    value_dim = out.shape[2]
    check_attention(q, kv, indices, softmax_scale, rope, offsets, sinks, q_rope, value_dim)
    check_layouts(kv, rope)
    _check_extra(q, kv, rope, extra_kv, extra_indices)
    _check_results(q, value_dim, out, statistics)
    require_dtype("kv", kv, q.dtype)
    if extra_kv is not None:
        rows, why = slot_count(kv) + slot_count(extra_kv), " for a backward pass"
        require_range("the number of rows in kv and extra_kv", rows, 0, MAX_SLOTS, why)
    require_dtype("grad_out", grad_out, q.dtype)
    require_device("q", q, grad_out=grad_out, grad_lse=grad_lse)
    require_shape("grad_out", grad_out, "[T, H, value_dim]", *out.shape)
    if grad_lse is not None:
        require_dtype("grad_lse", grad_lse, torch.float32)
        require_shape("grad_lse", grad_lse, "[T, H]", *out.shape[:2])
    return (
        q.new_empty(q.shape),
        q.new_empty(kv.shape if key_gradients else 0),
        q.new_empty(rope.shape if key_gradients and rope is not None else 0),
        q.new_empty(0 if sinks is None else sinks.shape, dtype=torch.float32),
        q.new_empty(0 if q_rope is None else q_rope.shape),
        q.new_empty(extra_kv.shape if key_gradients and extra_kv is not None else 0),
    )


@remembered
def check_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    value_dim: int,
    cache_format: str | None = None,
    kv_scale: float = 1.0,
) -> None:
    require_device("q", q, kv=kv, indices=indices, rope=rope, offsets=offsets, sinks=sinks)
    require_named_order("kv", kv, cache_format)
    require_dtype("kv", kv, *float_dtypes(q), *QUANTIZED_DTYPES)
    require_dtype("q", q, *float_dtypes(q))
    require_rank("q", q, "T", "H", "D")
    tokens, heads, _ = q.shape
    require_range("H, the second size of q,", heads, 1, MAX_HEADS)
    kv_format = check_format("kv", kv, cache_format, kv_scale)
    standard_widths = has_kernel_limits(q) or kv_format.quantized
    if q_rope is not None:
        _check_q_rope(q, q_rope, standard_widths)
    dim = query_dim(q, q_rope)
    if standard_widths:
        require_one_of("D, the last size of q,", dim, (LATENT_DIM, KEY_DIM))
    if has_kernel_limits(q):
        require_one_of("value_dim", value_dim, [LATENT_DIM])
    _check_keys(q, dim, kv, rope, kv_format)
    require_range("value_dim", value_dim, 1, dim, " (D)")
    require_factor("softmax_scale", softmax_scale)
    require_factor("softmax_scale * kv_scale", softmax_scale * kv_scale)

    check_lists(tokens, indices, offsets)
    if sinks is not None:
        require_dtype("sinks", sinks, torch.float32)
        require_shape("sinks", sinks, "[H]", heads)


def check_lists(tokens: int, indices: Tensor, offsets: Tensor | None) -> None:
    _check_indices("indices", indices, tokens)
    if offsets is not None:
        require_dtype("offsets", offsets, *INDEX_DTYPES)
        require_shape("offsets", offsets, "[T]", tokens)


def _check_indices(name: str, indices: Tensor, tokens: int) -> None:
    require_dtype(name, indices, torch.int32)
    if indices.dim() == 3:
        require_shape(name, indices, "[T, 1, K]", tokens, 1, indices.shape[2])
    else:
        require_rank(name, indices, "T", "K")
        require_shape(name, indices, "[T, K]", tokens, indices.shape[1])
    require_range(f"K, the last size of {name},", indices.shape[-1], 0, MAX_INDICES)


def _check_q_rope(q: Tensor, q_rope: Tensor, standard_widths: bool) -> None:
    require_device("q", q, q_rope=q_rope)
    require_dtype("q_rope", q_rope, q.dtype)
    require_rank("q_rope", q_rope, "T", "H", "RoPE")
    if standard_widths:
        require_one_of("the last size of q, with q_rope,", q.shape[2], [LATENT_DIM])
    rope_dim = ROPE_DIM if standard_widths else q_rope.shape[2]
    require_shape("q_rope", q_rope, "[T, H, RoPE]", *q.shape[:2], rope_dim)


def _check_keys(
    q: Tensor, dim: int, kv: Tensor, rope: Tensor | None, kv_format: CacheFormat
) -> None:
    if kv_format.quantized and rope is not None:
        raise ValueError("rope must be None with a quantised kv, which holds its own RoPE values")
    if kv_format.scale_group:
        name = f"D, the last size of q, with {kv_format.token_bytes} bytes for a key,"
        return require_one_of(name, dim, sorted({LATENT_DIM, kv_format.key_dim}))
    require_dtype("kv", kv, q.dtype, *QUANTIZED_DTYPES)
    *rows, width = kv.shape
    if rope is None:
        require_one_of("the last size of kv, without rope,", width, _row_widths(dim))
        return
    require_dtype("rope", rope, kv.dtype)
    if has_kernel_limits(q):
        require_one_of("D, the last size of q, with rope,", dim, [KEY_DIM])
        require_one_of("the last size of kv, with rope,", width, [LATENT_DIM])
    require_range("the last size of kv, with rope,", width, 1, dim - 1, " (less than D)")
    require_shape("rope", rope, "[kv's rows, the rest of D]", *rows, dim - width)


def _row_widths(dim: int) -> list[int]:
    """A model without RoPE may keep the usual rows, and leave their ends unused."""
    return [LATENT_DIM, KEY_DIM] if dim == LATENT_DIM else [dim]


def check_layouts(kv: Tensor, rope: Tensor | None) -> None:
    check_layout("kv", kv)
    if rope is not None:
        check_layout("rope", rope)


def _check_extra(
    q: Tensor,
    kv: Tensor,
    rope: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
) -> None:
    if extra_kv is None and extra_indices is None:
        return
    if extra_kv is None or extra_indices is None:
        given = "extra_indices" if extra_kv is None else "extra_kv"
        raise ValueError(f"extra_kv and extra_indices must be given together, got only {given}")
    if rope is not None:
        raise ValueError("rope must be None with extra_kv: keep whole keys in both caches")
    _check_second_list(q, kv, extra_kv, extra_indices)
    check_layout("extra_kv", extra_kv)


@remembered
def _check_second_list(q: Tensor, kv: Tensor, extra_kv: Tensor, extra_indices: Tensor) -> None:
    require_device("q", q, extra_kv=extra_kv, extra_indices=extra_indices)
    if extra_kv.dtype != kv.dtype:
        raise TypeError(
            f"extra_kv must be in the format of kv, whose dtype is {kv.dtype}, got {extra_kv.dtype}"
        )
    check_format("extra_kv", extra_kv, None, 1.0)
    require_one_of("the last size of extra_kv, like kv's,", extra_kv.shape[-1], [int(kv.shape[-1])])
    _check_indices("extra_indices", extra_indices, q.shape[0])


def _check_results(q: Tensor, value_dim: int, out: Tensor, statistics: Tensor) -> None:
    _check_result_shapes(q, value_dim, out, statistics)
    for name, tensor in (("out", out), ("statistics", statistics)):
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got {describe_layout(tensor)}")
    if has_kernel_limits(out):
        require_aligned("out", out)


@remembered
def _check_result_shapes(q: Tensor, value_dim: int, out: Tensor, statistics: Tensor) -> None:
    tokens, heads, _ = q.shape
    require_device("q", q, out=out, statistics=statistics)
    require_dtype("out", out, q.dtype)
    require_shape("out", out, "[T, H, value_dim]", tokens, heads, value_dim)
    require_dtype("statistics", statistics, torch.float32)
    require_shape("statistics", statistics, f"[{PLANES}, T, H]", PLANES, tokens, heads)


def store_mla_kv(
    latent: Tensor,
    rope: Tensor | None,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_format: str | None = None,
    kv_scale: float = 1.0,
) -> None:
    _check_store(latent, rope, cache, slot_mapping, cache_format, kv_scale)
    check_layout("cache", cache)
    check_rows_apart("cache", cache)


@remembered
def _check_store(
    latent: Tensor,
    rope: Tensor | None,
    cache: Tensor,
    slot_mapping: Tensor,
    cache_format: str | None,
    kv_scale: float,
) -> None:
    require_device("latent", latent, rope=rope, cache=cache, slot_mapping=slot_mapping)
    require_dtype("latent", latent, *float_dtypes(latent))
    require_named_order("cache", cache, cache_format)
    require_dtype("cache", cache, latent.dtype, *QUANTIZED_DTYPES)
    require_dtype("slot_mapping", slot_mapping, *INDEX_DTYPES)
    require_rank("latent", latent, "T", "latent")
    require_rank("slot_mapping", slot_mapping, "T")
    kv_format = check_format("cache", cache, cache_format, kv_scale)

    tokens, dim = latent.shape
    why = " (the rows of latent)"
    require_range("the size of slot_mapping", slot_mapping.shape[0], 0, tokens, why)
    standard_widths = has_kernel_limits(latent) or kv_format.quantized
    if standard_widths:
        require_one_of("the last size of latent", dim, [kv_format.latent_dim])
    if rope is not None:
        require_dtype("rope", rope, latent.dtype)
        require_rank("rope", rope, "T", "RoPE")
        rope_dim = kv_format.rope_dim if standard_widths else rope.shape[1]
        require_shape("rope", rope, "[T, RoPE]", tokens, rope_dim)
    if not kv_format.scale_group:
        widths = _row_widths(dim) if rope is None else [dim + rope.shape[1]]
        require_one_of("the last size of cache", cache.shape[-1], widths)
