"""The kernels that score blocks and tokens, and those that prepare their keys and their work.

`query_major` is the main loop of `row_groups` and `decode`, and `key_major` that of `lists` and
`stripes`. Both get their scores from `dots`, and so give the same bits.
"""
