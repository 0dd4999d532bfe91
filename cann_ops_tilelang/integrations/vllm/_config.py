"""The plugin's settings, and what it refuses before any worker starts."""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from cann_ops_tilelang._torch.arguments import (
    require_one_of,
    require_optional_integer,
    require_types,
)
from cann_ops_tilelang.attention.hisa.contract import check_settings
from cann_ops_tilelang.integrations.vllm import NAME

PAGE = 64  # tokens, in both caches
INDEX_DIM = 128  # the only size for which vLLM's index cache has room for a scale

_KEY = "cann_ops_tilelang"  # of the settings, in `additional_config`

# The architectures that are served, each with the class of vLLM's portable model for it.
_ARCHITECTURES = {
    "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.model_executor.models.deepseek_v2:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
}


class Settings(NamedTuple):
    """As in `hisa_indexer_paged`. With neither, the picks are exact."""

    block_topk: int | None = None
    candidate_topk: int | None = None


def settings_of(config: VllmConfig) -> Settings:
    extra = config.additional_config
    given = extra.get(_KEY, {}) if isinstance(extra, dict) else {}
    require_types(dict, **{f"additional_config[{_KEY!r}]": given})
    for key in given:
        require_one_of(f"a key of additional_config[{_KEY!r}]", str(key), Settings._fields)
    return Settings(**{key: require_optional_integer(key, value) for key, value in given.items()})


def is_chosen(config: VllmConfig) -> bool:
    attention = config.attention_config
    backends = attention.backend, *attention.backend_per_kind.values()
    return any(backend is not None and backend.name == NAME for backend in backends)


def check_and_update(config: VllmConfig) -> None:
    """For the engine's configuration, and again for that of its draft model."""
    model = config.model_config
    if model.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"{NAME} serves DeepSeek-V3.2 and GLM-5, got {model.architecture}: "
            "choose another attention back end"
        )
    for feature, is_used in _unsupported_features(config).items():
        if is_used:
            raise ValueError(f"{NAME} does not support {feature}")
    sizes, settings = model.hf_text_config, settings_of(config)
    require_one_of("the model's index_head_dim", sizes.index_head_dim, [INDEX_DIM])
    check_settings(
        PAGE, settings.block_topk, sizes.index_topk, settings.candidate_topk, "the page size"
    )

    if config.cache_config.cache_dtype in ("fp8", "fp8_e4m3"):
        config.cache_config.cache_dtype = "fp8_ds_mla"  # as for vLLM's FLASHMLA_SPARSE
    if _needs_portable_model():
        model.model_class_overrides = _ARCHITECTURES | model.model_class_overrides
    if (types := getattr(sizes, "indexer_types", None)) is not None:
        # The portable model knows only this way to say which layers share picks.
        sizes.index_topk_pattern = "".join("S" if each == "shared" else "F" for each in types)


def _unsupported_features(config: VllmConfig) -> dict[str, bool]:
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    return {
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "dual-batch overlap": parallel.use_ubatching,
        "HiSparse": config.attention_config.hisparse_config is not None,
        "KV connectors or KV offloading": config.cache_config.kv_offloading_size is not None
        or (transfer is not None and transfer.is_kv_transfer_instance),
    }


def _needs_portable_model() -> bool:
    """vLLM's model for NVIDIA GPUs writes the index cache from a Triton kernel of its own.

    Triton has no E4M3 before Ada, and on compute capability 10 that kernel stores E8M0 scales. The
    portable model leaves the writing to `store_index_keys`.
    """
    if not current_platform.is_cuda():
        return False
    capability = current_platform.get_device_capability()
    return capability.to_int() < 89 or capability.major == 10
