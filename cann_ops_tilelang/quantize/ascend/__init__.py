"""The quantiser's kernel for the Ascend 950, and its launcher."""
