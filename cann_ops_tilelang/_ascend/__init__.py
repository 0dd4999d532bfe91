"""What the Ascend 950 kernels of every op share."""
