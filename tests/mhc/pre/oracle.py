"""mHC pre in FP64, differentiated by autograd. It shares no code with the package."""

import torch

from tests.mhc.post.oracle import formula as post_formula

ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-24}
TF32_ROUNDING = 2.0**-11
RESULTS = ("new_residual", "new_x", "new_post", "new_comb", "new_pre")
SUMS_OVER_TOKENS = ("grad_weight", "grad_scale", "grad_bias", "grad_norm_weight")


def rms_norm(rows, eps):
    return rows / torch.sqrt((rows * rows).mean(-1, keepdim=True) + eps)


def formula(
    residual,
    weight,
    scale,
    bias,
    norm_weight=None,
    pre=None,
    iterations=20,
    eps=1e-6,
    rms_eps=1e-6,
    post_scale=2.0,
    post_eps=0.0,
):
    """`x`, `post`, `comb` and `pre`. Nothing is rounded."""
    n = residual.shape[-2]
    m = torch.einsum("...k,jk->...j", rms_norm(residual.flatten(-2), rms_eps), weight)
    new_pre = torch.sigmoid(scale[0] * m[..., :n] + bias[:n]) + eps
    post = comb = None
    if len(scale) > 1:
        post = post_scale * torch.sigmoid(scale[1] * m[..., n : 2 * n] + bias[n : 2 * n]) + post_eps
    if len(scale) > 2:
        logits = (scale[2] * m[..., 2 * n :] + bias[2 * n :]).unflatten(-1, (n, n))
        comb = torch.softmax(logits, -1) + eps
        for done in range(iterations):
            if done:
                comb = comb / (comb.sum(-1, keepdim=True) + eps)
            comb = comb / (comb.sum(-2, keepdim=True) + eps)
    x = torch.einsum("...i,...ic->...c", new_pre if pre is None else pre, residual)
    if norm_weight is not None:
        x = rms_norm(x, rms_eps) * norm_weight
    return x, post, comb, new_pre


def results(function, tensors, grads, frozen=(), **settings):
    """By name, the results and then the gradients. Those that are None are left out."""
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in tensors.items()
        if tensor is not None and name not in frozen
    }
    outputs = function(**tensors | leaves, **settings)
    found = dict(zip(RESULTS[-len(outputs) :], outputs, strict=True))
    pairs = zip(outputs, grads, strict=True)
    if given := [(end, grad) for end, grad in pairs if grad is not None and end.requires_grad]:
        ends, grad_ends = zip(*given, strict=True)
        gradients = torch.autograd.grad(ends, [*leaves.values()], grad_ends, allow_unused=True)
        found |= {f"grad_{name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: each.detach() for name, each in found.items() if each is not None}


def exact(tensors, grads, frozen=(), rounded_streams=None, **settings):
    """`results` in FP64. In `mhc_post_pre`, the second half sees the `rounded_streams`."""

    def fused(x, residual, post, comb, **others):
        streams = post_formula(x, residual, post, comb)
        rounding = (rounded_streams - streams).detach()
        return streams, *formula(streams + rounding, **others)

    def fp64(tensor):
        return None if tensor is None else tensor.double()

    tensors = {name: fp64(tensor) for name, tensor in tensors.items()}
    function = fused if "x" in tensors else formula
    return results(function, tensors, [*map(fp64, grads)], frozen, **settings)


def check(got, tensors, grads, frozen=(), **settings):
    """Each token's share of each tensor is within a few roundings, by its norm.

    That norm is averaged with the other tokens', since it may be small by cancellation.
    """
    expected = exact(tensors, grads, frozen, got.get("new_residual"), **settings)
    assert got.keys() == expected.keys()
    residual = tensors["residual"]
    for name, ours in got.items():
        right = expected[name]
        if name.startswith("grad_"):
            dtype = tensors[name.removeprefix("grad_")].dtype
        else:
            dtype = residual.dtype if name in ("new_residual", "new_x") else torch.float32
        assert (ours.shape, ours.dtype, ours.device) == (right.shape, dtype, residual.device), name
        if not ours.numel():
            continue
        rows = 1 if name in SUMS_OVER_TOKENS else residual.shape[:-2].numel()
        error, size = (each.reshape(rows, -1).norm(dim=1) for each in (ours - right, right))
        wrong = ~(error <= _allowed(name, dtype, residual.dtype) * (size + size.mean()) / 2)
        assert not wrong.any(), f"{name} is off by {(error / size)[wrong][:4].tolist()}"


def _allowed(name, dtype, streams_dtype):
    """The projection may have TF32's precision, and logits of several times 1 magnify that."""
    allowed = 4 * TF32_ROUNDING + ROUNDING[dtype]
    # These are made from something that was rounded to the streams' dtype on the way.
    if name in ("new_x", "grad_x", "grad_residual"):
        allowed += ROUNDING[streams_dtype]
    if name in ("grad_post", "grad_comb"):
        allowed += 4 * ROUNDING[streams_dtype]
    return allowed
