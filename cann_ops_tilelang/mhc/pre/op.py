"""`mhc_pre` and `mhc_post_pre`, and their registration."""

from types import ModuleType

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_number,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.mhc.post.op import as_fp32
from cann_ops_tilelang.mhc.pre import contract, reference
from cann_ops_tilelang.mhc.pre.backward import op as backward


def mhc_pre(
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    norm_weight: Tensor | None = None,
    pre: Tensor | None = None,
    iterations: int = 20,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """Make a layer's input and its gates from n residual streams (mHC, arXiv 2512.24880).

    For one token, with ``r`` the n * C values of its streams::

        m    = weight @ r / sqrt(mean(r ** 2) + rms_eps)
        pre  = sigmoid(scale[0] * m[:n] + bias[:n]) + eps
        post = post_scale * sigmoid(scale[1] * m[n:2n] + bias[n:2n]) + post_eps
        comb = sinkhorn(softmax(scale[2] * m[2n:] + bias[2n:], as [n, n] by rows) + eps)
        x    = sum over i of pre[i] * residual[i]

    Every tensor may be bfloat16, float16 or float32.

    Args:
        residual: ``[..., n, C]`` streams. n is from 1 to 8.
        weight: ``[n * (n + 2), n * C]`` projection. With 2n rows there is no ``comb``, and with
            n rows no ``post`` either.
        scale: One factor for each gate that ``weight`` has: ``[3]``, ``[2]`` or ``[1]``.
        bias: One value for each row of ``weight``.
        norm_weight: ``[C]``. If given, ``x`` goes through an RMSNorm with it and ``rms_eps``.
        pre: ``[..., n]``. If given, it makes ``x`` in place of the new ``pre``.
        iterations: Sinkhorn's rounds. The first divides the columns by their sums plus ``eps``,
            and each further one the rows and then the columns.
        eps: Keeps ``pre`` and ``comb`` positive.
        rms_eps: Added to the mean squares.
        post_scale: The factor of ``post``.
        post_eps: Added to ``post``.

    Returns:
        ``x`` as ``[..., C]`` in the streams' dtype, and in float32 ``post`` as ``[..., n]``,
        ``comb`` as ``[..., n, n]`` and the new ``pre`` as ``[..., n]``. ``post`` and ``comb`` are
        for `mhc_post`, and None if ``weight`` lacks their rows.
    """
    require_tensors(residual=residual)
    parameters = _parameters(weight, scale, bias, norm_weight, pre)
    settings = _settings(iterations, eps, rms_eps, post_scale, post_eps)
    return _public(scale, *_PRE(residual, *parameters, *settings))


def mhc_post_pre(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    norm_weight: Tensor | None = None,
    pre: Tensor | None = None,
    iterations: int = 20,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor]:
    """`mhc_post` after one layer and `mhc_pre` before the next, with the bits of those two calls.

    The first four arguments are those of `mhc_post`, and the others those of `mhc_pre`.

    Returns:
        The new streams, and then the ``x``, ``post``, ``comb`` and ``pre`` of `mhc_pre` for them.
    """
    require_tensors(x=x, residual=residual, post=post)
    require_optional_tensors(comb=comb)
    gates = as_fp32("post", post), None if comb is None else as_fp32("comb", comb)
    parameters = _parameters(weight, scale, bias, norm_weight, pre)
    settings = _settings(iterations, eps, rms_eps, post_scale, post_eps)
    streams, *results = _POST_PRE(x, residual, *gates, *parameters, *settings)
    return streams, *_public(scale, *results)


def _parameters(
    weight: Tensor, scale: Tensor, bias: Tensor, norm_weight: Tensor | None, pre: Tensor | None
) -> tuple[Tensor | None, ...]:
    require_tensors(weight=weight, scale=scale, bias=bias)
    require_optional_tensors(norm_weight=norm_weight, pre=pre)
    pre = None if pre is None else as_fp32("pre", pre)
    return weight, as_fp32("scale", scale), as_fp32("bias", bias), norm_weight, pre


def _settings(
    iterations: int, eps: float, rms_eps: float, post_scale: float, post_eps: float
) -> tuple[float, ...]:
    return (
        *require_integers(iterations=iterations),
        require_number("eps", eps),
        require_number("rms_eps", rms_eps),
        require_number("post_scale", post_scale),
        require_number("post_eps", post_eps),
    )


def _public(
    scale: Tensor, x: Tensor, post: Tensor, comb: Tensor, pre: Tensor, _stats: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    gates = scale.shape[0]
    return x, post if gates > 1 else None, comb if gates > 2 else None, pre


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.mhc.pre.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.mhc.pre.ascend import launcher

    return launcher


_PRE = define(contract.mhc_pre, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher)
_POST_PRE = define(
    contract.mhc_post_pre, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher
)
define_backward(_PRE, backward.save_pre, backward.pre_gradients)
define_backward(_POST_PRE, backward.save_post_pre, backward.post_pre_gradients)
