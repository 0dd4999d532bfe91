"""One step of an engine: store the new tokens' keys, pool some pages, and index into a buffer."""

import torch

from cann_ops_tilelang import hisa_indexer_paged, pool_index_pages, store_index_keys
from tests.attention.hisa.inputs import FP8
from tests.attention.hisa.paged.engine import Batch, last_rows


class Step:
    """A batch whose cache has lost some keys and means, which the step must put back."""

    BATCH = "q", "weights", "block_table", "cu_seqlens_q", "context_lens"
    STORED_PAGES, POOLED_PAGES = 6, 10

    def __init__(self, setting, layout, device, requests, **options):
        """`requests` holds the rows and the length of each."""
        self.batch = Batch(
            setting, layout, device, [last_rows(*each) for each in requests], **options
        )
        self.settings, cache = setting.paged, self.batch.cache
        self.held = cache.cache, cache.page_means, cache.k_scale

        full = cache.factors.isfinite().nonzero().flatten()
        self.stored, pooled, _ = full.tensor_split(
            [self.STORED_PAGES, self.STORED_PAGES + self.POOLED_PAGES]
        )
        offsets = torch.arange(cache.page, device=device)
        self.inputs = {name: getattr(self.batch, name) for name in self.BATCH} | {
            "k": self._values().flatten(0, 1).bfloat16(),
            "slots": (self.stored[:, None] * cache.page + offsets).flatten(),
            "pages": pooled.clone(),
            "out": torch.empty(
                len(self.batch.q) + 5, setting.topk, dtype=torch.int32, device=device
            ),
        }
        self.means = cache.page_means.clone()
        self.undo()

    def _values(self):
        cache = self.batch.cache
        return cache.keys[self.stored].view(FP8).float() * cache.scales[self.stored][..., None]

    def undo(self):
        cache = self.batch.cache
        cache.keys[self.stored], cache.scales[self.stored] = 0xFF, torch.nan
        cache.page_means[torch.cat([self.stored, self.inputs["pages"]])] = 0xFF
        self.inputs["out"].fill_(-7)

    def run(self, inputs, cache, page_means, k_scale):
        store_index_keys(inputs["k"], cache, inputs["slots"], page_means, k_scale=k_scale)
        pool_index_pages(cache, page_means, inputs["pages"], k_scale=k_scale)
        batch, out = {name: inputs[name] for name in self.BATCH}, inputs["out"][: len(inputs["q"])]
        return hisa_indexer_paged(
            **batch, cache=cache, page_means=page_means, k_scale=k_scale, out=out, **self.settings
        )

    def check(self, out):
        assert torch.equal(self._values().flatten(0, 1), self.inputs["k"].float())
        assert torch.equal(self.batch.cache.page_means, self.means)
        assert (self.inputs["out"][len(out) :] == -7).all()
        self.batch.check(out, most_rows=40)
