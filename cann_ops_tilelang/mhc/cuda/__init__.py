"""mHC post on NVIDIA GPUs."""
