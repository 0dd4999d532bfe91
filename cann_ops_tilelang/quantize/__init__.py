"""Quantisation to E4M3 with a factor for each vector, as the indexer takes its inputs."""
