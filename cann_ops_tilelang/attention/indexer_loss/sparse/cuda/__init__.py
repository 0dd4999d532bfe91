"""The CUDA kernels of `indexer_loss`."""
