"""`quantize_fp8`: E4M3 values with a scale for each vector, as the indexer takes its inputs."""
