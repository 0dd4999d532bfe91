"""What HY-V4 and HY-V4-VL share: sinks, a gate on each column, and an indexer's norm in FP32."""

from typing import Any

from torch import Tensor

from cann_ops_tilelang.integrations.transformers._dsa.attention import SharingLayer
from cann_ops_tilelang.integrations.transformers._dsa.indexer import TokenIndexer


class HyLayer(SharingLayer):
    gate_projection = "gate_proj"

    def sink_logits(self: Any) -> Tensor:
        return self.sinks.float()


class HyIndexer(TokenIndexer):
    rope_comes_last = True

    def normed_keys(self: Any, hidden: Tensor) -> Tensor:
        return self.k_norm(self.wk(hidden).to(self.k_norm.weight.dtype)).to(hidden.dtype)
