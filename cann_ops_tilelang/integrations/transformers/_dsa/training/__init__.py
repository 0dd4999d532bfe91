"""`train_indexer` and `context_parallel`. Nothing here knows a family of models."""
