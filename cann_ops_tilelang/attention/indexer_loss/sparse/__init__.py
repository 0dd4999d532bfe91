"""The indexer's loss over each query's picks, against a given target."""
