"""The HISA indexer on the Ascend 950. `stages.py` shows the order of the kernels.

What does not depend on how the keys are stored also serves `paged/ascend`.
"""
