"""HY-V4."""

from transformers.models.hy_v4 import modeling_hy_v4 as stock

from cann_ops_tilelang.integrations.transformers._dsa.families._hy import HyIndexer, HyLayer


class HYV4Attention(HyLayer, stock.HYV4Attention):
    pass


class HYV4Indexer(HyIndexer, stock.HYV4Indexer):
    compact = staticmethod(stock.prepare_indexer_keys)


SUBCLASSES = HYV4Attention, HYV4Indexer
