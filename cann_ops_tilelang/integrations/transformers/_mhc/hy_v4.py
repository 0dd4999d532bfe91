"""HY-V4."""

from transformers.models.hy_v4 import modeling_hy_v4 as stock

from cann_ops_tilelang.integrations.transformers._mhc.connections import Head, IdentityConnection
from cann_ops_tilelang.integrations.transformers._mhc.layers import IndexedLayer


class HYV4HyperConnection(IdentityConnection, stock.HYV4HyperConnection):
    pass


class HYV4HyperHead(Head, stock.HYV4HyperHead):
    pass


class HYV4DecoderLayer(IndexedLayer, stock.HYV4DecoderLayer):
    stock_norm = stock.HYV4RMSNorm


SUBCLASSES = HYV4HyperConnection, HYV4HyperHead, HYV4DecoderLayer
