"""The attention that each listed key got, summed over the heads: the indexer's target."""
