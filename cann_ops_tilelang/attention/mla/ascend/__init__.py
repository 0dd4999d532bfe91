"""Sparse MLA's forward pass and its writer on an Ascend 950."""
