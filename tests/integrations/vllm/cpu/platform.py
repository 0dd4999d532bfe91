import os

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, config):
        """The parent takes from MLA what its own kernels can't do. Give that back."""
        scheduler, cache = config.scheduler_config, config.cache_config
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = f"{__package__}.worker.Worker"
        chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        pages = (
            cache.enable_prefix_caching,
            cache.block_size if cache.user_specified_block_size else 64,
        )
        mode = config.compilation_config.mode
        super().check_and_update_config(config)
        config.compilation_config.mode = mode
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
        cache.enable_prefix_caching, cache.block_size = pages
        cache.user_specified_block_size = True
        config.compilation_config.custom_ops[:] = ["none"]  # norms and RoPE in PyTorch
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # or each process imports vLLM again
