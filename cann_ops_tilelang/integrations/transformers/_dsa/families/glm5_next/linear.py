"""Keeps packed documents apart in the layers of linear attention."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as stock
from transformers.utils.deprecation import deprecate_kwarg

from cann_ops_tilelang.integrations.transformers._dsa.keywords import refuse_cache, rows_to_unpack
from cann_ops_tilelang.integrations.transformers._dsa.roles import Subclass
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows

# The keyword under which the layers get, for each row, where its documents begin and end.
_DOCUMENTS = "dsa_documents"


def with_documents(decoder: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    rows = rows_to_unpack(decoder.config, keywords)
    if rows is None or (documents := _documents(rows)) is None:
        return keywords
    refuse_cache("for packed documents in glm5_next", keywords)
    return keywords | {_DOCUMENTS: documents, "use_cache": False}


@torch.compiler.disable
def _documents(rows: Rows) -> list[list[int]] | None:
    """This waits for the device."""
    begins = rows.later_documents().cpu()
    if not begins.any():
        return None
    return [[0, *row.nonzero()[:, 0].tolist(), rows.length] for row in begins]


class Glm5NextTextLinearAttention(Subclass, stock.Glm5NextTextLinearAttention):
    """The stock code on one document at a time, as it would carry its state into the next."""

    @deprecate_kwarg("cache_params", "5.40.0", new_name="cache")
    def forward(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        forward = super().forward
        if (documents := keywords.pop(_DOCUMENTS, None)) is None:
            return forward(hidden_states, cache=cache, attention_mask=attention_mask, **keywords)
        masked = stock.apply_mask_to_padding_states(hidden_states, attention_mask)
        lengths = [end - start for row in documents for start, end in pairwise(row)]
        parts = masked.flatten(0, 1)[None].split(lengths, 1)
        return torch.cat([forward(part) for part in parts], 1).view(hidden_states.shape)
