"""For kernels in which each query has a list of keys, as in sparse MLA and the indexer's loss.

`lists.py` removes a list's invalid entries. An AI core then walks over its queries' tiles of keys
(`steps.py`), which its vector cores gather (`keys.py`) for its cube core (`operands.py`).
"""
