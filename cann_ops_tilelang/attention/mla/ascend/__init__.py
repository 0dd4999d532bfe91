"""Sparse MLA's forward pass and its cache's writer on an Ascend 950. Start at `attend`."""
