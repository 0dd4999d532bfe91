"""Launches the CUDA kernels of `mhc_pre` and `mhc_post_pre`."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._cuda.workspace import new_rounded
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.layouts import as_aligned, by_token
from cann_ops_tilelang.mhc.post.cuda.launcher import mhc_post
from cann_ops_tilelang.mhc.post.form import Form as PostForm
from cann_ops_tilelang.mhc.pre.cuda import programs
from cann_ops_tilelang.mhc.pre.cuda.plan import SPLIT, Form, cluster_count, fits_one_pass


class _Results(NamedTuple):
    x: Tensor
    post: Tensor
    comb: Tensor
    pre: Tensor
    stats: Tensor


class _Parameters(NamedTuple):
    weight: Tensor
    scale: Tensor
    bias: Tensor
    norm_weight: Tensor | None
    pre: Tensor | None
    iterations: int
    eps: float
    rms_eps: float
    post_scale: float
    post_eps: float


class _Mixing(NamedTuple):
    """What `mhc_post` adds to a call."""

    new_residual: Tensor | None = None
    x: Tensor | None = None
    post: Tensor | None = None
    comb: Tensor | None = None


def mhc_pre(
    new_x: Tensor,
    new_post: Tensor,
    new_comb: Tensor,
    new_pre: Tensor,
    stats: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
    post_eps: float,
) -> None:
    results = _Results(new_x, new_post, new_comb, new_pre, stats)
    settings = iterations, eps, rms_eps, post_scale, post_eps
    parameters = _Parameters(weight, scale, bias, norm_weight, pre, *settings)
    _pre(Form.of(residual, weight, scale, norm_weight, pre), results, residual, parameters)


def mhc_post_pre(
    new_residual: Tensor,
    new_x: Tensor,
    new_post: Tensor,
    new_comb: Tensor,
    new_pre: Tensor,
    stats: Tensor,
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
    post_eps: float,
) -> None:
    results = _Results(new_x, new_post, new_comb, new_pre, stats)
    settings = iterations, eps, rms_eps, post_scale, post_eps
    parameters = _Parameters(weight, scale, bias, norm_weight, pre, *settings)
    form = Form.of(residual, weight, scale, norm_weight, pre)
    if x.dtype is residual.dtype and fits_one_pass(form, x.shape[-1], gpu_of(x)):
        mixing, post_form = _Mixing(new_residual, x, post, comb), PostForm.of(x, residual, comb)
        _one_pass(form, post_form, results, residual, parameters, mixing)
    else:
        mhc_post(new_residual, x, residual, post, comb)
        _pre(form, results, new_residual, parameters)


def _pre(form: Form, results: _Results, residual: Tensor, parameters: _Parameters) -> None:
    if fits_one_pass(form, residual.shape[-1], gpu_of(residual)):
        _one_pass(form, None, results, residual, parameters, _Mixing())
    else:
        _two_passes(form, results, residual, parameters)


def _one_pass(
    form: Form,
    post_form: PostForm | None,
    results: _Results,
    residual: Tensor,
    parameters: _Parameters,
    mixing: _Mixing,
) -> None:
    gpu, channels = gpu_of(residual), residual.shape[-1]
    kernels = gpu.load(programs.one_pass, form, post_form, channels)
    if not residual.numel():
        return
    leading = residual.dim() - 2
    residual = by_token(residual, leading)
    kernels.one_pass(
        x=by_token(mixing.x, leading),
        residual=residual,
        post=by_token(mixing.post, leading),
        comb=by_token(mixing.comb, leading),
        weight=as_aligned(parameters.weight),
        scale=as_aligned(parameters.scale),
        bias=as_aligned(parameters.bias),
        norm_weight=by_token(parameters.norm_weight, 1),
        pre=by_token(parameters.pre, leading),
        new_residual=by_token(mixing.new_residual, leading),
        new_x=by_token(results.x, leading),
        new_post=by_token(results.post, leading) if form.gates > 1 else None,
        new_comb=by_token(results.comb, leading) if form.gates > 2 else None,
        new_pre=by_token(results.pre, leading),
        stats=by_token(results.stats, leading),
        cluster_count=cluster_count(residual.shape[0], channels, gpu),
        iterations=parameters.iterations,
        eps=parameters.eps,
        rms_eps=parameters.rms_eps,
        post_scale=parameters.post_scale,
        post_eps=parameters.post_eps,
    )


def _two_passes(form: Form, results: _Results, residual: Tensor, parameters: _Parameters) -> None:
    kernels = gpu_of(residual).load(programs.two_passes, form, residual.shape[-1] % VECTOR == 0)
    if not residual.numel():
        return
    leading = residual.dim() - 2
    residual = by_token(residual, leading)
    tokens, depth = residual.shape[0], parameters.weight.shape[1]
    partials = new_rounded(results.stats, tokens, ceil_div(depth, SPLIT), form.rows + 1)
    kernels.project(
        streams=residual.view(tokens, depth),
        weight=as_aligned(parameters.weight),
        partials=partials,
    )
    kernels.finish(
        residual=residual,
        partials=partials,
        scale=as_aligned(parameters.scale),
        bias=as_aligned(parameters.bias),
        norm_weight=by_token(parameters.norm_weight, 0),
        pre=by_token(parameters.pre, leading),
        new_x=by_token(results.x, leading),
        new_post=by_token(results.post, leading) if form.gates > 1 else None,
        new_comb=by_token(results.comb, leading) if form.gates > 2 else None,
        new_pre=by_token(results.pre, leading),
        stats=by_token(results.stats, leading),
        iterations=parameters.iterations,
        eps=parameters.eps,
        rms_eps=parameters.rms_eps,
        post_scale=parameters.post_scale,
        post_eps=parameters.post_eps,
    )
