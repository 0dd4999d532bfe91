"""What the indexer's contracts allow, and its Ascend kernels don't do."""


def refuse_candidate_topk(candidate_topk: int | None) -> None:
    if candidate_topk is not None:
        raise NotImplementedError(
            f"candidate_topk must be None on Ascend, got {candidate_topk}: "
            "that mode runs on NVIDIA GPUs and the CPU"
        )
