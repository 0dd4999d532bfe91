"""`norm_rope` in FP64, as a product of complex numbers, with autograd for its gradient."""

import torch


def normed_and_rotated(x, cos, sin, *, eps, inverse):
    if eps is not None:
        x = x / (x.norm(dim=2, keepdim=True) ** 2 / x.shape[2] + eps).sqrt()
    kept, turned = x.split([x.shape[2] - cos.shape[1], cos.shape[1]], 2)
    turn = torch.complex(cos, -sin if inverse else sin)[:, None, ::2]
    product = torch.complex(turned[..., ::2], turned[..., 1::2]) * turn
    return torch.cat((kept, torch.view_as_real(product).flatten(2)), 2)


def results(op, case):
    x = case.x.detach().requires_grad_()
    out = case._replace(x=x).call(op)
    return out.detach(), *torch.autograd.grad(out, x, case.grad)


def check(got, case):
    """Each result is rounded once, from sums with FP32's error."""
    wide = case._make(t.cpu().double() if torch.is_tensor(t) else t for t in case)
    for mine, theirs in zip(got, results(normed_and_rotated, wide), strict=True):
        assert (mine.dtype, mine.shape) == (case.x.dtype, case.x.shape)
        error = (mine.cpu().double() - theirs).abs()
        allowed = torch.finfo(mine.dtype).eps / 2 * theirs.abs()
        assert (error <= allowed + 1e-6 * theirs.abs().amax(2, keepdim=True)).all()
