"""GLM-5, in which several layers may share an indexer."""

from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as stock

from cann_ops_tilelang.integrations.transformers._dsa.attention import SharingLayer
from cann_ops_tilelang.integrations.transformers._dsa.indexer import TokenIndexer


class GlmMoeDsaAttention(SharingLayer, stock.GlmMoeDsaAttention):
    pass


class GlmMoeDsaIndexer(TokenIndexer, stock.GlmMoeDsaIndexer):
    compact = staticmethod(stock.prepare_indexer_keys)


SUBCLASSES = GlmMoeDsaAttention, GlmMoeDsaIndexer
