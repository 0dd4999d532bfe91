"""The text decoder of HY-V4-VL."""

from transformers.models.hy_v4_vl import modeling_hy_v4_vl as stock

from cann_ops_tilelang.integrations.transformers._mhc.connections import Head, IdentityConnection
from cann_ops_tilelang.integrations.transformers._mhc.layers import IndexedLayer


class HYV4VLHyperConnection(IdentityConnection, stock.HYV4VLHyperConnection):
    pass


class HYV4VLHyperHead(Head, stock.HYV4VLHyperHead):
    pass


class HYV4VLDecoderLayer(IndexedLayer, stock.HYV4VLDecoderLayer):
    stock_norm = stock.HYV4VLRMSNorm


SUBCLASSES = HYV4VLHyperConnection, HYV4VLHyperHead, HYV4VLDecoderLayer
