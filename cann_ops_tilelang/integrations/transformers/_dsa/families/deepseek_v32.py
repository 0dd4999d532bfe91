"""DeepSeek-V3.2, whose indexer turns halves where its attention turns neighbours."""

from transformers.models.deepseek_v32 import modeling_deepseek_v32 as stock

from cann_ops_tilelang.integrations.transformers._dsa.attention import LatentLayer
from cann_ops_tilelang.integrations.transformers._dsa.indexer import TokenIndexer


class DeepseekV32Attention(LatentLayer, stock.DeepseekV32Attention):
    pass


class DeepseekV32Indexer(TokenIndexer, stock.DeepseekV32Indexer):
    compact = staticmethod(stock.prepare_indexer_keys)
    interleaved_rope = False


SUBCLASSES = DeepseekV32Attention, DeepseekV32Indexer
