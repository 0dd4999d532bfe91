"""The steps for which vLLM 0.36 has no extension point. Each has a test that its target is there.

Only the first is taken in a process where another back end is chosen, and there it does nothing.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config

from cann_ops_tilelang.integrations.vllm._config import check_and_update, is_chosen, settings_of


def check_configs() -> None:
    """A back end hears only of the layers that ask for it, and DeepSeek-V4's never do."""
    stock = VllmConfig.try_verify_and_update_config

    @functools.wraps(stock)
    def verify(config: VllmConfig) -> None:
        stock(config)
        if config.model_config is not None and is_chosen(config):
            check_and_update(config)

    VllmConfig.try_verify_and_update_config = verify


def adopt_indexer(indexer: Any, result_bytes: int) -> None:
    """Give one layer's indexer our cache, and have it ask that cache for the picks.

    `register_oot` would replace the layer for every model in the process, whatever its back end.
    """
    from vllm.model_executor.models.deepseek_v2 import Indexer

    from cann_ops_tilelang.integrations.vllm._indexer import IndexCache

    config = get_current_vllm_config()
    compilation, prefix = config.compilation_config, indexer.k_cache.prefix
    del compilation.static_forward_context[prefix]
    cache = IndexCache(prefix, config.cache_config, settings_of(config), result_bytes)
    indexer.k_cache = indexer.indexer_op.k_cache = cache
    if type(indexer) is not Indexer:
        _redirect_cuda_model()
        return

    from cann_ops_tilelang.integrations.vllm._portable import PICK, PortableIndexer

    indexer.__class__ = PortableIndexer
    # The picks depend on the step's metadata, so a piecewise graph must end before them.
    if compilation.splitting_ops and PICK not in compilation.splitting_ops:
        compilation.splitting_ops.append(PICK)


def group_apart(layers: Iterable[Any], attention: Any, backend: type) -> None:
    """Give the layer of `attention` this back end, if it divides a prefill among the ranks.

    Layers with one class of back end share their metadata, and follow whatever division it has. But
    MTP's layer must not divide, as its later drafts may look up the picks by their token's row.
    """
    for layer in layers:
        if getattr(layer, "impl", None) is attention and layer.use_shardq:
            layer.attn_backend = backend


@functools.cache
def _redirect_cuda_model() -> None:
    """vLLM's model for NVIDIA GPUs calls two plain functions. Other back ends keep vLLM's."""
    from vllm.forward_context import get_forward_context
    from vllm.models.deepseek_v32 import attention

    from cann_ops_tilelang.integrations.vllm import _queries
    from cann_ops_tilelang.integrations.vllm._indexer import IndexCache

    stock_pick, stock_prepare = attention.sparse_attn_indexer, attention.fused_q

    def pick(*args: Any, **kwargs: Any) -> None:
        _, prefix, _, q, _, _, weights, *_, picks = args
        cache = get_forward_context().no_compile_layers[prefix]
        if isinstance(cache, IndexCache):
            cache.pick(q, None, weights, picks)
        else:
            stock_pick(*args, **kwargs)

    def prepare(positions: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(positions) >= _queries.MANY_TOKENS and not kwargs["quantize_mqa"]:
            layers = get_forward_context().no_compile_layers.values()
            if any(isinstance(layer, IndexCache) for layer in layers):
                return _queries.prepare_many(positions, *args, **kwargs)
        return stock_prepare(positions, *args, **kwargs)

    attention.sparse_attn_indexer, attention.fused_q = pick, prepare
