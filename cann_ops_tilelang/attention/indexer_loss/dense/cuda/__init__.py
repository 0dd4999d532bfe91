"""The CUDA kernels of `dense_indexer_loss`."""
