"""What a workload is timed against: other libraries, and plain PyTorch."""
