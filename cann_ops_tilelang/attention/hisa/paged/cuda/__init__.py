"""The paged ops on NVIDIA GPUs. The indexer's own kernels are those of `hisa.cuda`."""
