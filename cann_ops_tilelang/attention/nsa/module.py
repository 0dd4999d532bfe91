"""NSA as a layer: projections, RoPE, learned compression and gates."""

from typing import Any

import torch
from torch import Tensor, nn

from cann_ops_tilelang._torch.arguments import (
    require_device,
    require_dtype,
    require_factor,
    require_integers,
    require_one_of,
    require_optional_number,
    require_range,
    require_rank,
    require_shape,
    require_tensors,
    require_types,
)
from cann_ops_tilelang.attention.nsa import contract
from cann_ops_tilelang.attention.nsa.cache import NSACache
from cann_ops_tilelang.attention.nsa.compression import positions
from cann_ops_tilelang.attention.nsa.compression.op import compress_windows
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, DEFAULTS, Settings
from cann_ops_tilelang.attention.nsa.decode import op as decode
from cann_ops_tilelang.attention.nsa.decode.contract import INFO_COLUMNS
from cann_ops_tilelang.attention.nsa.native import op as native


class NativeSparseAttention(nn.Module):
    """A causal self-attention layer built on `native_sparse_attention`, which has the settings.

    Args:
        hidden_size: The width of the input and the output.
        num_q_heads: 1 to 32 times ``num_kv_heads``.
        num_kv_heads: The branches share one key and one value projection.
        head_dim: 64 or 128.
        rope_theta: The base of Llama-style RoPE, or None for none.
    """

    def __init__(
        self,
        hidden_size: int,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        rope_theta: float | None = None,
        kernel_size: int = DEFAULTS.kernel_size,
        kernel_stride: int = DEFAULTS.kernel_stride,
        block_size: int = DEFAULTS.block_size,
        topk: int = DEFAULTS.topk,
        init_blocks: int = DEFAULTS.init_blocks,
        local_blocks: int = DEFAULTS.local_blocks,
        window_size: int = DEFAULTS.window_size,
        softmax_scale: float | None = None,
        schedule: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        settings = Settings(
            kernel_size, kernel_stride, block_size, topk, init_blocks, local_blocks, window_size
        )
        hidden_size, num_q_heads, num_kv_heads, head_dim = require_integers(
            hidden_size=hidden_size,
            num_q_heads=num_q_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
        )
        settings = Settings(*require_integers(**settings._asdict()))
        rope_theta = require_optional_number("rope_theta", rope_theta)
        softmax_scale = contract.require_option_types(softmax_scale, schedule)
        require_range("hidden_size", hidden_size, 1, 2**31 - 1)
        contract.check_heads("num_q_heads", num_q_heads, "num_kv_heads", num_kv_heads)
        require_one_of("head_dim", head_dim, contract.HEAD_DIMS)
        require_factor("rope_theta", rope_theta)
        contract.check_options(softmax_scale, schedule)
        contract.check_settings(settings)
        self.schedule = schedule
        self._settings, self._rope_theta, self._softmax_scale = settings, rope_theta, softmax_scale
        self._head_dim = head_dim

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        def parameter(rows: int) -> nn.Parameter:
            return nn.Parameter(
                torch.empty(num_kv_heads, rows, head_dim, device=device, dtype=dtype)
            )

        self.q_proj = linear(hidden_size, num_q_heads * head_dim)
        self.k_proj = linear(hidden_size, num_kv_heads * head_dim)
        self.v_proj = linear(hidden_size, num_kv_heads * head_dim)
        self.gate_proj = linear(hidden_size, num_q_heads * BRANCHES)
        self.o_proj = linear(num_q_heads * head_dim, hidden_size)
        self.k_compress_weight = parameter(settings.kernel_size * head_dim)
        self.v_compress_weight = parameter(settings.kernel_size * head_dim)
        self.k_compress_position = parameter(settings.kernel_size)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start compression as the mean of its tokens. The projections reset themselves."""
        size = self._settings.kernel_size
        for weight in (self.k_compress_weight, self.v_compress_weight):
            mean = torch.eye(self._head_dim, device=weight.device).repeat(size, 1) / size
            weight.copy_(_placed_like(weight, mean.expand(weight.shape)))
        self.k_compress_position.zero_()

    def new_cache(
        self, sequences: int, max_length: int, *, dtype: torch.dtype | None = None
    ) -> NSACache:
        """An empty cache on this layer's device. Under autocast, give that as the `dtype`."""
        require_types((torch.dtype, type(None)), dtype=dtype)
        like = self.k_compress_position  # under FSDP2, a DTensor
        row = torch.empty(len(like), self._head_dim, dtype=dtype or like.dtype, device=like.device)
        return NSACache(sequences, max_length, self._settings, row)

    def forward(self, x: Tensor, cu_seqlens: Tensor, cache: NSACache | None = None) -> Tensor:
        """Map ``[T, hidden_size]`` packed tokens to the same shape.

        With a cache, each sequence continues the one in its place there, by any number of tokens
        or by none, and the cache grows, unless the call raises. That form records no gradient.
        """
        require_tensors(x=x, cu_seqlens=cu_seqlens)
        require_types((NSACache, type(None)), cache=cache)
        require_rank("x", x, "T", "hidden_size")
        require_shape("x", x, "[T, hidden_size]", x.shape[0], self.q_proj.in_features)
        require_device("the module", self.k_compress_position, x=x, cu_seqlens=cu_seqlens)
        if not contract.autocasts(x):
            require_dtype("x", x, self.k_compress_position.dtype)
        contract.check_bounds(cu_seqlens)
        if cache is None:
            return self._attend(x, cu_seqlens)
        with torch.no_grad():
            return self._attend_with_cache(x, cu_seqlens, cache)

    def _attend(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        q, k, v, gates = self._project(x)
        size, stride = self._kernel
        position, starts, entry_positions = positions.locate(cu_seqlens, x.shape[0], size, stride)
        k_entries = compress_windows(
            k, starts, self.k_compress_weight, self.k_compress_position, size, stride
        )
        v_entries = compress_windows(v, starts, self.v_compress_weight, None, size, stride)
        q, k = self._rotate(q, position), self._rotate(k, position)
        out = native.attend(
            q=q,
            k=k,
            v=v,
            k_compressed=self._rotate(k_entries, entry_positions),
            v_compressed=v_entries,
            gates=gates,
            cu_seqlens=cu_seqlens,
            settings=list(self._settings),
            softmax_scale=self._softmax_scale,
            schedule=self.schedule,
        )
        return self.o_proj(out.flatten(1))

    def _attend_with_cache(self, x: Tensor, cu_seqlens: Tensor, cache: NSACache) -> Tensor:
        q, k, v, gates = self._project(x)
        contents = cache._contents(cu_seqlens, v, self._kernel)
        out, token_info = q.new_empty(q.shape), cu_seqlens.new_empty(q.shape[0], INFO_COLUMNS)
        decode.EXTEND(
            out,
            token_info,
            q,
            k,
            v,
            gates.to(q.dtype),
            cu_seqlens,
            self.k_compress_weight,
            self.v_compress_weight,
            self.k_compress_position,
            contents.k,
            contents.v,
            contents.k_compressed,
            contents.v_compressed,
            contents.recent_keys,
            contents.lengths,
            cache.max_length,
            list(self._settings),
            self._rope_theta,
            self._softmax_scale,
            self.schedule,
        )
        result = self.o_proj(out.flatten(1)).contiguous()
        decode.COMMIT(
            result, token_info, k, contents.recent_keys, contents.lengths, cache.max_length
        )
        return result

    @property
    def _kernel(self) -> tuple[int, int]:
        return self._settings.kernel_size, self._settings.kernel_stride

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        heads = -1, self._head_dim
        q = torch.unflatten(self.q_proj(x), 1, heads)
        k = torch.unflatten(self.k_proj(x), 1, heads)
        v = torch.unflatten(self.v_proj(x), 1, heads)
        contract.check_packed("x", q, "T", "Hq", "D")
        return q, k, v, torch.unflatten(self.gate_proj(x), 1, (-1, BRANCHES)).sigmoid()

    def _rotate(self, x: Tensor, position: Tensor) -> Tensor:
        return positions.rotate(x, position, self._rope_theta)


def _placed_like(parameter: Any, whole: Tensor) -> Tensor:
    """A parameter that is a DTensor takes only another one. Every rank has the `whole` value."""
    if not hasattr(parameter, "device_mesh"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
