"""mHC post in FP64, differentiated by autograd. It shares no code with the package."""

import torch

BF16_ROUNDING, FP16_ROUNDING, FP32_ROUNDING = 2.0**-8, 2.0**-11, 2.0**-24
NAMES = ("out", "grad_x", "grad_residual", "grad_post", "grad_comb")


def formula(x, residual, post, comb=None):
    mixed = residual if comb is None else torch.einsum("...io,...ih->...oh", comb, residual)
    return torch.einsum("...o,...h->...oh", post, x) + mixed


def results(function, inputs, grad_out):
    """The output, then each input's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out)


def exact(inputs, grad_out):
    *inputs, grad_out = (tensor.cpu().double() for tensor in (*inputs, grad_out))
    return results(formula, inputs, grad_out)


def check(got, inputs, grad_out):
    """Every element is within a few FP32 roundings of its terms, and one rounding to its dtype."""
    expected = exact(inputs, grad_out)
    magnitudes = exact([tensor.abs() for tensor in inputs], grad_out.abs())
    likes = inputs[1], *inputs
    for name, ours, right, magnitude, like in zip(
        NAMES[: len(likes)], got, expected, magnitudes, likes, strict=True
    ):
        assert (ours.shape, ours.dtype, ours.device) == (like.shape, like.dtype, like.device), name
        allowed = 10 * FP32_ROUNDING * magnitude
        if like.dtype == torch.bfloat16:
            allowed += BF16_ROUNDING * right.abs()
        if like.dtype == torch.float16:
            allowed += FP16_ROUNDING * right.abs().clamp(min=torch.finfo(like.dtype).tiny)
        wrong = ~((ours.cpu().double() - right).abs() <= allowed)
        assert not wrong.any(), f"{name} is wrong at {wrong.nonzero()[:4].tolist()}"
