from torch import Tensor


def toy_accumulate(
    x: Tensor, total: Tensor, count: Tensor | None = None, *, times: int = 1
) -> None:
    if x.shape != total.shape:
        raise ValueError("total must have the shape of x")
