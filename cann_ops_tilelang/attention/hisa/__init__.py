"""The HISA indexer: the best key blocks by their mean, then the best tokens inside them."""
