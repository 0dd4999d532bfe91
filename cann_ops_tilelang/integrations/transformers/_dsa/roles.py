"""What `enable_dsa` asks of a family's subclasses.

It asks before any module changes, so its questions are class methods that take the stock module.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from cann_ops_tilelang import hisa_indexer, quantize_fp8
from cann_ops_tilelang._torch.arguments import require_one_of, require_range
from cann_ops_tilelang.attention.hisa import contract as hisa
from cann_ops_tilelang.integrations.transformers import _refusals
from cann_ops_tilelang.integrations.transformers._config import attention_of
from cann_ops_tilelang.integrations.transformers._dsa.hadamard import hadamard

CALL = "enable_dsa"


# From the decoder and its call's arguments, all by name, to those that its stock forward gets.
Prepare = Callable[[Any, dict[str, Any]], dict[str, Any]]


class Options(NamedTuple):
    """Those of `enable_dsa`."""

    block_topk: int | None
    k_block_size: int
    candidate_topk: int | None
    train_indexer: str | None
    context_parallel: DeviceMesh | None

    def refuse_context_parallel(self, reason: str) -> None:
        if self.context_parallel is not None:
            raise ValueError(f"context_parallel must be None for {reason}, got a mesh")


class Subclass(nn.Module):
    """Its last base is the stock class."""

    @classmethod
    def replaces(cls, module: Any) -> bool:
        """A module that it does not replace keeps the stock code."""
        return True

    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        """Raises `ValueError` if it can't compute this module."""


class Layer(Subclass):
    """An attention layer."""

    # For a family whose decoder would make the wrong masks, or for which `generate` would.
    prepare: ClassVar[Any] = None  # a `Prepare`, as a static method
    masks_for_generate: ClassVar[Any] = None

    @classmethod
    def borrows_picks(cls, module: Any) -> bool:
        """Whether it attends to the picks of the layer before it."""
        return False

    def check_call(self: Any, keywords: Mapping[str, Any]) -> None:
        _refusals.check_outputs(CALL, self.config, keywords)
        _refusals.check_dropout(CALL, self.attention_dropout if self.training else 0)
        _refusals.check_whole_sequences(CALL, attention_of(self.config))
        if keywords.get("token_indices") is not None:
            raise ValueError(
                f"token_indices must be None unless {CALL} has a context_parallel mesh"
            )

    def check_all_heads(self: Any, heads: int) -> None:
        """For `train_indexer`, as each rank's copy of the indexer would learn from other heads."""
        if heads != self.num_heads:
            raise ValueError(
                f"train_indexer needs all {self.num_heads} heads on each rank, got {heads}: it "
                "does not work with tensor parallelism"
            )


class Indexer(Subclass):
    block_topk: int | None
    k_block_size: int
    candidate_topk: int | None

    @staticmethod
    def check_sizes(heads: int, dim: int, topk: int, options: Options) -> None:
        prefix = f"for {CALL},"
        require_range(f"{prefix} index_n_heads", heads, 1, hisa.MAX_HEADS)
        require_one_of(f"{prefix} index_head_dim", dim, hisa.HEAD_DIMS)
        require_range(f"{prefix} index_topk", topk, 1, hisa.MAX_TOPK_TOKENS)
        hisa.check_settings(options.k_block_size, options.block_topk, topk, options.candidate_topk)

    def selector(self, k: Tensor, starts: Tensor, topk: int) -> Callable[..., Tensor]:
        """`hisa_indexer` on the keys `[batch, keys, D]`, for one chunk of queries at a time.

        `starts` are those of every token's window, `[batch, tokens]`, counted through the batch.
        """
        keys, offsets = quantize_fp8(hadamard(k.flatten(0, 1))), None
        if self.block_topk is not None:
            # Blocks start with each sequence, so that its picks don't depend on its neighbours. One
            # that is too short to be among these keeps all its blocks, wherever they start.
            offsets = starts[:, :: (self.block_topk - 1) * self.k_block_size].flatten()

        def select(q: Tensor, weights: Tensor, start: Tensor, end: Tensor) -> Tensor:
            """int32 `[batch, tokens, topk]`: the best keys, counted from `start`, then -1."""
            q, q_scale = quantize_fp8(hadamard(q.flatten(0, 1)))
            return hisa_indexer(
                q,
                *keys,
                weights.flatten(0, 1) * q_scale,
                start.flatten(),
                end.flatten(),
                offsets,
                k_block_size=self.k_block_size,
                block_topk=self.block_topk,
                topk_tokens=topk,
                candidate_topk=self.candidate_topk,
            ).unflatten(0, start.shape)

        return select
