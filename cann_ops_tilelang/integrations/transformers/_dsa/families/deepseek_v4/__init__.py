"""DeepSeek-V4, whose queries attend to a window of tokens and to compressed entries.

Its layers have only the window, or every entry of 128 tokens too (HCA), or the entries of 4 tokens
that an indexer picks (CSA). There is one head of keys, which are also the values.
"""

from cann_ops_tilelang.integrations.transformers._dsa.families.deepseek_v4.compressors import (
    DeepseekV4Compressor,
    DeepseekV4Indexer,
)
from cann_ops_tilelang.integrations.transformers._dsa.families.deepseek_v4.layer import (
    DeepseekV4Attention,
)

SUBCLASSES = DeepseekV4Attention, DeepseekV4Compressor, DeepseekV4Indexer
