"""Launches the CUDA kernels of `mhc_pre`'s backward pass."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned, untracked_views
from cann_ops_tilelang.mhc.pre.backward.cuda import programs
from cann_ops_tilelang.mhc.pre.backward.cuda.form import Form, Given, Wanted
from cann_ops_tilelang.mhc.pre.backward.cuda.plan import plan_for


def mhc_pre_backward(
    grad_residual: Tensor,
    grad_weight: Tensor,
    grad_scale: Tensor,
    grad_bias: Tensor,
    grad_norm_weight: Tensor,
    grad_pre: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    new_pre: Tensor,
    stats: Tensor,
    grad_streams: Tensor | None,
    grad_x: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    grad_new_pre: Tensor | None,
    wanted: Sequence[bool],
    iterations: int,
    eps: float,
    rms_eps: float,
    post_scale: float,
) -> None:
    streams, channels = residual.shape[-2:]
    tokens = new_pre.numel() // streams
    grads = grad_streams, grad_x, grad_post, grad_comb, grad_new_pre
    norm_weight = None if grad_x is None else norm_weight
    form = Form(
        streams,
        gates=len(scale),
        dtype=dtype_name(residual),
        weight_dtype=dtype_name(weight),
        norm_dtype=None if norm_weight is None else dtype_name(norm_weight),
        has_pre=pre is not None,
        given=Given(*[each is not None for each in grads]),
        wanted=Wanted(*wanted),
    )
    gpu = gpu_of(residual)
    kernels = gpu.load(programs.backward, form)
    if not tokens:
        for gradient in grad_weight, grad_scale, grad_bias, grad_norm_weight:
            gradient.zero_()
        return

    rows = _Rows(channels)
    plan = plan_for(form, tokens, rows.padded, gpu.arch, gpu.sms)
    scratch = plan.workspace.allocate(stats)
    # Any copy comes before the first launch, since the later ones read ahead.
    with untracked_views():
        r = rows.read(residual, tokens, streams)
        w = rows.read(weight, form.rows, streams)
        gains = rows.read(norm_weight, 1)
        grad_x = rows.read(grad_x, tokens)
        grad_streams = rows.read(grad_streams, tokens, streams)
        mix = _viewed(new_pre if pre is None else pre, tokens, streams)
        grad_post = _viewed(grad_post, tokens, streams)
        grad_comb = _viewed(grad_comb, tokens, streams, streams)
        grad_new_pre = _viewed(grad_new_pre, tokens, streams)
        by_token = _viewed(stats, tokens, form.rows + 1)
        scale, bias = as_aligned(scale), as_aligned(bias)

        if form.given.comb:
            kernels.sinkhorn(
                stats=by_token,
                scale=scale,
                bias=bias,
                grad_comb=grad_comb,
                grad_logits=scratch.grad_comb_logits,
                iterations=iterations,
                eps=eps,
            )
        if form.runs_dots:
            kernels.dots(residual=r, grad_x=grad_x, mix=mix, norm_weight=gains, dots=scratch.dots)
        kernels.gates(
            stats=by_token,
            scale=scale,
            bias=bias,
            mix=mix,
            dots=scratch.dots,
            grad_post=grad_post,
            grad_comb_logits=scratch.grad_comb_logits,
            grad_new_pre=grad_new_pre,
            grad_pre=grad_pre.view(tokens, streams) if form.wanted.pre else None,
            factors=scratch.factors,
            gate_parts=scratch.gate_parts,
            rms_eps=rms_eps,
            post_scale=post_scale,
            per_channel=1 / channels,
        )
        if form.runs_project:
            kernels.project(
                residual=r,
                factors=scratch.factors,
                weight=w,
                norm_weight=gains,
                grad_x=grad_x,
                grad_streams=grad_streams,
                grad_residual=rows.written(grad_residual, tokens, streams),
                weight_parts=scratch.weight_parts,
                norm_parts=scratch.norm_parts,
                split_count=plan.splits,
            )
        if form.runs_sums:
            kernels.sums(
                weight_parts=scratch.weight_parts,
                norm_parts=scratch.norm_parts,
                gate_parts=scratch.gate_parts,
                grad_weight=rows.written(grad_weight, form.rows, streams),
                grad_norm_weight=rows.written(grad_norm_weight, 1),
                grad_bias=grad_bias if form.wanted.bias else None,
                grad_scale=grad_scale if form.wanted.scale else None,
            )
        rows.copy_back()


class _Rows:
    """The kernels take rows of whole vectors. Others go through copies that end in zeros."""

    def __init__(self, channels: int) -> None:
        self.channels, self.padded = channels, channels + -channels % VECTOR
        self._copies: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor | None, *leading: int) -> Tensor | None:
        if tensor is None or self.padded == self.channels:
            return _viewed(tensor, *leading, self.channels)
        copy = tensor.new_zeros(*leading, self.padded)
        copy[..., : self.channels] = tensor.reshape(*leading, self.channels)
        return copy

    def written(self, gradient: Tensor, *leading: int) -> Tensor | None:
        """None for one that is not wanted."""
        if not gradient.numel():
            return None
        gradient = gradient.view(*leading, self.channels)
        if self.padded == self.channels:
            return gradient
        self._copies.append((gradient, copy := gradient.new_empty(*leading, self.padded)))
        return copy

    def copy_back(self) -> None:
        for gradient, copy in self._copies:
            gradient.copy_(copy[..., : self.channels])


def _viewed(tensor: Tensor | None, *shape: int) -> Tensor | None:
    return None if tensor is None else as_aligned(tensor).view(shape)
