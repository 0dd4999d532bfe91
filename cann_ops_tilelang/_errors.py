"""Errors that the command line reports in one line."""

import re

import torch

# Only an accelerator's caching allocator has a class of its own. The others raise a RuntimeError.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|std::bad_alloc")


class UserError(Exception):
    """Something that the user can put right, in a file, a flag or the machine's set-up."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
