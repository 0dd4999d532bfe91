"""`indexer_loss` on an Ascend 950, as three kernels: `scores`, `row_losses` and `gradients`.

A row's gradient needs all its scores first, and its keys don't fit on chip. So they are gathered
twice.
"""
