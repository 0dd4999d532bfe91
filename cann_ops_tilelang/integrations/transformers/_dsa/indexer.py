"""DeepSeek-V3.2's indexer, with the stock cache and result, and `hisa_indexer` for its scores."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from cann_ops_tilelang.integrations.transformers._classes import renamed_cache
from cann_ops_tilelang.integrations.transformers._dsa.chunks import in_chunks, place
from cann_ops_tilelang.integrations.transformers._dsa.roles import Indexer, Options
from cann_ops_tilelang.integrations.transformers._dsa.rope import half_angles, rotated
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows, rows_of
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import Operands


class TokenIndexer(Indexer):
    """It has a key for each token. A family overrides what differs."""

    # The family's `prepare_indexer_keys`, which drops the padding.
    compact: ClassVar[Callable[..., Tensor]]
    interleaved_rope: ClassVar[bool] = True
    rope_comes_last: ClassVar[bool] = False

    @classmethod
    def check(cls, module: Any, options: Options) -> None:
        cls.check_sizes(module.n_heads, module.head_dim, module.index_topk, options)

    @torch.no_grad()
    @renamed_cache
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        """int32 `[batch, tokens, picks]`: places in each sequence's cache, and -1 for none."""
        rows = rows_of(hidden_states, attention_mask, position_ids, keywords)
        angles = half_angles(position_embeddings, hidden_states)
        pick, windows = self.picker(hidden_states, angles, rows, cache, keywords)
        queries, inputs = self._queries(q_resid, angles, position_ids)

        def of_chunk(weights: Tensor, *chunk: Any) -> Tensor:
            return pick(queries(*chunk[: len(inputs)]), weights, *chunk[len(inputs) :])

        return in_chunks(of_chunk, self._weights(hidden_states), *inputs, *windows)

    def operands(
        self: Any,
        hidden: Tensor,
        q_resid: Tensor,
        angles: list[Tensor],
        position_ids: Tensor | None,
        rows: Rows,
        dtype: torch.dtype,
    ) -> Operands:
        """Those of its loss, unrounded. Their gradients reach its own weights and no others."""
        hidden, q_resid, *angles = (x.detach() for x in (hidden, q_resid, *angles))
        # Autocast may have kept the copies that `forward` made of the weights, without a graph.
        torch.clear_autocast_cache()
        queries, inputs = self._queries(q_resid, angles, position_ids)
        return Operands(
            q=in_chunks(lambda *chunk: queries(*chunk).to(dtype), *inputs),
            k=rows.gather(self.keys(hidden, angles, rows).to(dtype)),
            weights=self._weights(hidden).float() * (self.n_heads * self.head_dim) ** -0.5,
        )

    def picker(
        self: Any,
        hidden: Tensor,
        angles: list[Tensor],
        rows: Rows,
        cache: Any,
        keywords: Mapping[str, Any],
    ) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
        """Stores the new keys. Returns what picks for a chunk, and the windows that this takes."""
        k = self.compact(rows.gather(self.keys(hidden, angles, rows)), rows.mask, **keywords)
        if cache is not None:
            k = cache.update_compressed_states(k, self.layer_idx, rows.mask, rows.length)
        (starts, ends), places = rows.windows(k.shape[1]), rows.places(k.shape[1])
        select = self.selector(k, starts, self.index_topk)

        def pick(q: Tensor, weights: Tensor, start: Tensor, end: Tensor) -> Tensor:
            ranks = select(q, weights, start, end)
            return places[ranks + start[..., None]].masked_fill_(ranks < 0, -1)

        return pick, (rows.own(starts), rows.own(ends))

    def keys(self: Any, hidden: Tensor, angles: list[Tensor], rows: Rows) -> Tensor:
        """This call's, `[batch, keys, D]`."""
        return self._with_rope(self.normed_keys(hidden), *angles).squeeze(2)

    def normed_keys(self: Any, hidden: Tensor) -> Tensor:
        return self.k_norm(self.wk(hidden))

    def query_inputs(self, q_resid: Tensor, position_ids: Any) -> tuple[Tensor, Tensor | None]:
        """That of `wq_b`, and any factors `[batch, tokens, heads, 1]` of its result."""
        return q_resid, None

    def _queries(
        self: Any, q_resid: Tensor, angles: list[Tensor], position_ids: Tensor | None
    ) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        """What gives a chunk's, and the tensors that this takes a chunk of."""
        x, factors = self.query_inputs(q_resid, position_ids)
        of_chunk, of_all = place(self.wq_b, x)

        def queries(x: Tensor, factors: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
            q = self._with_rope(of_chunk(x), cos, sin)
            return q if factors is None else q * factors

        return queries, (of_all(x), factors, *angles)

    def _weights(self: Any, hidden: Tensor) -> Tensor:
        """Without the stock code's two positive factors, which change no ranking."""
        return self.weights_proj(hidden.to(self.weights_proj.weight.dtype))

    def _with_rope(self: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, width = x.unflatten(2, (-1, self.head_dim)), 2 * cos.shape[3]
        if not width:
            return x
        if self.rope_comes_last:
            rest, rope = x.tensor_split([self.head_dim - width], 3)
            return torch.cat((rest, *rotated(rope, cos, sin, interleaved=self.interleaved_rope)), 3)
        rope, rest = x.tensor_split([width], 3)
        return torch.cat((*rotated(rope, cos, sin, interleaved=self.interleaved_rope), rest), 3)
