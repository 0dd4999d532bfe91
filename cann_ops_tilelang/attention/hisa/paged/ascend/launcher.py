"""The paged ops on an NPU."""
