import pytest
import torch


@pytest.fixture(autouse=True)
def early_filter(monkeypatch):
    """With `candidate_topk`, a GPU's filter then takes about 400 rows in a chunk of 600.

    It would otherwise wait for five times as many, and these tests would take that much longer.
    """
    if torch.cuda.is_available():
        from cann_ops_tilelang.attention.hisa.cuda import launcher
        from cann_ops_tilelang.attention.hisa.paged.cuda import launcher as paged

        for function in (launcher.hisa_indexer, paged.hisa_indexer_paged):
            monkeypatch.setattr(
                function, "__defaults__", (launcher.Schedule(min_filtered_rows=600),)
            )
