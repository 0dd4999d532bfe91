"""What the CUDA kernels of every op share."""

import math

AMPERE, ADA, HOPPER = "sm_80", "sm_89", "sm_90a"

# 16-bit elements in a 16-byte access.
VECTOR = 8
LOG2_E = math.log2(math.e)


def has_fp8(arch: str) -> bool:
    """From Ada on. Ampere is `sm_86` and `sm_87` too."""
    return int(arch.removeprefix("sm_").rstrip("af")) >= 89


def is_data_centre(arch: str) -> bool:
    """The others give a CTA at most 99 KiB of shared memory."""
    return arch in (AMPERE, HOPPER) or arch.startswith("sm_10")


def has_large_sms(arch: str) -> bool:
    """These give a CTA 227 KiB of shared memory, and have bulk prefetches."""
    return arch == HOPPER or arch.startswith("sm_10")
