"""What the indexer's contracts allow, and its Ascend kernels don't do."""

PAGE_SIZES = (64, 128)


def refuse_candidate_topk(candidate_topk: int | None) -> None:
    if candidate_topk is not None:
        raise NotImplementedError(
            f"candidate_topk must be None on Ascend, got {candidate_topk}: "
            "that mode runs on NVIDIA GPUs and the CPU"
        )


def require_page_size(page_size: int) -> None:
    if page_size not in PAGE_SIZES:
        raise NotImplementedError(
            f"page, the second size of cache, must be 64 or 128 on Ascend, got {page_size}: "
            "such pages work on NVIDIA GPUs and the CPU"
        )
