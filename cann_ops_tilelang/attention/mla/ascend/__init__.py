"""Sparse MLA's two passes and its cache's writer on an Ascend 950. Start at `attend`."""
