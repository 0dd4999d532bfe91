"""Context parallelism: a rank keeps its own queries, and gathers every rank's keys.

A token's keys are 704 numbers, where its queries are 73,728.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from cann_ops_tilelang._torch.arguments import INDEX_DTYPES, require_dtype, require_types
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows, take


class Shard(Rows):
    """Whole rows, of which this rank has some tokens."""

    def __init__(
        self,
        mesh: DeviceMesh,
        inputs: Tensor,
        mask: Tensor | None,
        position_ids: Tensor,
        token_indices: Tensor | None,
    ) -> None:
        (batch, tokens), self.group = inputs.shape[:2], mesh.get_group()
        first = mesh.get_local_rank() * tokens
        if token_indices is None:
            token_indices = torch.arange(first, first + tokens, device=inputs.device)
        if mask is None:
            mask = inputs.new_ones(1, tokens)
        require_types(Tensor, position_ids=position_ids)
        axes = list(position_ids) if position_ids.dim() == 3 else [position_ids]
        given = {"attention_mask": mask, "position_ids": axes[0], "token_indices": token_indices}
        for name, value in given.items():
            _check(name, value, batch, tokens)
        require_dtype("token_indices", token_indices, *INDEX_DTYPES)

        columns = (x.to(inputs.device, torch.long) for x in (mask, token_indices, *axes))
        facts = _all_gather(torch.stack([x.expand(batch, tokens) for x in columns], 2), self.group)
        # Sorting makes a permutation of any `token_indices`, so none can point outside a row.
        self.order = facts[..., 1].argsort(dim=1, stable=True)
        self.inverse = self.order.argsort(dim=1)
        self._own = self.inverse[:, first : first + tokens]
        facts = take(facts, self.order).permute(2, 0, 1)
        super().__init__(pad(facts[0].cumsum(1), (1, 0)), facts[2:], facts.shape[2])

    @torch.compiler.disable
    def gather(self, x: Tensor) -> Tensor:
        return _Gather.apply(self, x)

    def own(self, x: Tensor) -> Tensor:
        return x.gather(1, self._own)


def _check(name: str, value: Any, batch: int, tokens: int) -> None:
    require_types(Tensor, **{name: value})
    if value.shape not in ((batch, tokens), (1, tokens), (tokens,)):
        raise ValueError(
            f"with context_parallel, {name} must cover this rank's own tokens, [{batch}, {tokens}],"
            f" got {list(value.shape)}"
        )


def _all_gather(x: Tensor, group: Any) -> Tensor:
    """Along the tokens, in rank order."""
    parts = x.new_empty(group.size(), *x.shape)
    dist.all_gather(list(parts), x.contiguous(), group)
    return parts.transpose(0, 1).flatten(1, 2)


class _Gather(torch.autograd.Function):
    """A key's gradient is the sum over all ranks' queries, which is taken in FP32."""

    @staticmethod
    def forward(ctx: Any, shard: Shard, x: Tensor) -> Tensor:
        ctx.shard = shard
        ctx.set_materialize_grads(False)
        return take(_all_gather(x, shard.group), shard.order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        if grad is None:  # on every rank, as their graphs are alike
            return None, None
        group = ctx.shard.group
        by_rank = take(grad, ctx.shard.inverse).chunk(group.size(), 1)
        parts = [part.float().contiguous() for part in by_rank]
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=group)
        return None, own.to(grad.dtype)
