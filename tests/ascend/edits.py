"""Faults to put into generated AscendC."""

import re


def replacing(pattern, replacement, kernel=""):
    """An `edit` for the model, which insists that it changes each kernel with that name."""

    def edit(source):
        if f"{kernel}_kernel(" not in source:
            return source
        edited, count = re.subn(pattern, replacement, source)
        assert count, f"the source has no {pattern}"
        return edited

    return edit


def without(pattern, kernel=""):
    return replacing(rf"(?m)^.*{pattern}.*\n", "", kernel)
