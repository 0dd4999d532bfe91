"""GLM-5.3: no RoPE, an indexer that picks pools of tokens, and layers of linear attention."""

from cann_ops_tilelang.integrations.transformers._dsa.families.glm5_next.attention import (
    Glm5NextTextAttention,
    Glm5NextTextIndexer,
)
from cann_ops_tilelang.integrations.transformers._dsa.families.glm5_next.linear import (
    Glm5NextTextLinearAttention,
)

SUBCLASSES = Glm5NextTextAttention, Glm5NextTextIndexer, Glm5NextTextLinearAttention
