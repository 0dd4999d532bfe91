"""The indexer on a serving engine's paged cache, and the ops that write that cache."""
