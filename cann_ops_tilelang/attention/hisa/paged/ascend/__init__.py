"""The paged ops on the Ascend 950. The indexer's stages are those of `hisa.ascend`."""
