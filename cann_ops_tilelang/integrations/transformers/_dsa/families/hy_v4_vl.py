"""The text decoder of HY-V4-VL."""

from transformers.models.hy_v4_vl import modeling_hy_v4_vl as stock

from cann_ops_tilelang.integrations.transformers._dsa.families._hy import HyIndexer, HyLayer


class HYV4VLAttention(HyLayer, stock.HYV4VLAttention):
    pass


class HYV4VLIndexer(HyIndexer, stock.HYV4VLIndexer):
    compact = staticmethod(stock.prepare_indexer_keys)


SUBCLASSES = HYV4VLAttention, HYV4VLIndexer
