import torch


def make(
    leading, streams, channels, device="cpu", mixes=True, seed=0, dtypes=(torch.bfloat16,) * 2
):
    """The op's arguments, and a gradient of its output. `dtypes` are for `x` and the streams."""
    rng = torch.Generator().manual_seed(seed)

    def normal(dtype, *shape):
        return torch.randn(*leading, *shape, generator=rng).to(device, dtype)

    inputs = [
        normal(dtypes[0], channels),
        normal(dtypes[1], streams, channels),
        normal(torch.float32, streams),
        normal(torch.float32, streams, streams),
    ]
    return inputs[: 3 + mixes], normal(dtypes[1], streams, channels)


def assert_identical(got, expected):
    for ours, right in zip(got, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), right.cpu(), rtol=0, atol=0, equal_nan=True)
