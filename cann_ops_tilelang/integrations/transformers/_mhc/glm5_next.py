"""GLM-5.3, whose head is a plain mean and stays the stock one."""

from transformers.models.glm5_next import modeling_glm5_next as stock

from cann_ops_tilelang.integrations.transformers._mhc.connections import Connection
from cann_ops_tilelang.integrations.transformers._mhc.layers import IndexedLayer


class Glm5NextTextHyperConnection(Connection, stock.Glm5NextTextHyperConnection):
    pass


class Glm5NextTextDecoderLayer(IndexedLayer, stock.Glm5NextTextDecoderLayer):
    stock_norm = stock.Glm5NextTextRMSNorm


SUBCLASSES = Glm5NextTextHyperConnection, Glm5NextTextDecoderLayer
