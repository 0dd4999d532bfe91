"""mHC's first half with its norm: in plain PyTorch, in vLLM's kernels and in Liger's.

Each takes `mhc_pre`'s defaults, and gives `x`, `post` and `comb`.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.bench.peers import installed

_EPS, _POST_SCALE, _ITERATIONS = 1e-6, 2.0, 20

Results = tuple[Tensor, ...]


class Parameters(NamedTuple):
    weight: Tensor
    scale: Tensor
    bias: Tensor
    norm_weight: Tensor


def in_pytorch(residual: Tensor, parameters: Parameters) -> Results:
    weight, scale, bias, norm_weight = parameters
    (_, n, channels), streams = residual.shape, residual.float()
    projected = (
        torch.nn.functional.rms_norm(streams.flatten(1), [n * channels], eps=_EPS) @ weight.T
    )
    parts = zip(scale, projected.split([n, n, n * n], 1), bias.split([n, n, n * n]), strict=True)
    pre, post, comb = (a * m + b for a, m, b in parts)
    comb = comb.unflatten(1, (n, n)).softmax(2) + _EPS
    for axis in [1] + [2, 1] * (_ITERATIONS - 1):
        comb = comb / (comb.sum(axis, keepdim=True) + _EPS)
    x = ((pre.sigmoid() + _EPS)[..., None] * streams).sum(1).to(residual.dtype)
    x = torch.nn.functional.rms_norm(x, [channels], norm_weight, _EPS)
    return x, _POST_SCALE * post.sigmoid(), comb


def vllm_for(residual: Tensor) -> ModuleType | None:
    """Its kernels are written for four streams and whole tiles."""
    _, n, channels = residual.shape
    fits = residual.is_cuda and n == 4 and channels % 1024 == 0
    return installed("vllm.model_executor.kernels.mhc.tilelang") if fits else None


def _vllms_arguments(parameters: Parameters) -> tuple[Tensor | float, ...]:
    return *parameters[:3], _EPS, _EPS, _EPS, _POST_SCALE, _ITERATIONS


def vllm_pre(vllm: ModuleType, residual: Tensor, parameters: Parameters) -> Results:
    post, comb, x = vllm.mhc_pre_tilelang(
        residual, *_vllms_arguments(parameters), norm_weight=parameters.norm_weight
    )
    return x, post[..., 0], comb


def vllm_post_pre(vllm: ModuleType, of_post: Results, parameters: Parameters) -> Results:
    """`of_post` are `mhc_post`'s arguments. The new streams come first."""
    residual, post, comb, x = vllm.mhc_fused_post_pre_tilelang(
        *of_post, *_vllms_arguments(parameters), norm_weight=parameters.norm_weight
    )
    return residual, x, post[..., 0], comb


def vllm_post_then_pre(vllm: ModuleType, of_post: Results, parameters: Parameters) -> Results:
    """For up to 32 tokens `vllm_post_pre` has a fused kernel, which can be slower than this."""
    x, residual, post, comb = of_post
    residual = vllm.mhc_post_tilelang(x, residual, post[..., None], comb)
    return residual, *vllm_pre(vllm, residual, parameters)


class Liger(NamedTuple):
    """Its projection is transposed, and in the streams' dtype. So it is less exact than ours."""

    mhc: ModuleType
    norm: Callable[..., Tensor]

    @staticmethod
    def converted(parameters: Parameters) -> list[Tensor]:
        """The parameters as its own layer holds them."""
        weight, scale, bias, norm_weight = parameters
        return [weight.T.contiguous().bfloat16(), bias, *scale.unbind(), norm_weight]

    def pre(self, residual: Tensor, converted: list[Tensor]) -> Results:
        *of_coefficients, norm_weight = converted
        settings = False, _ITERATIONS, _EPS, _EPS, _EPS, _POST_SCALE
        pre, post, comb = self.mhc.LigerMHCCoeffsFunction.apply(
            residual, *of_coefficients, *settings
        )
        x = self.mhc.LigerMHCPreFunction.apply(residual, pre)
        # Its norm would otherwise write over the gradient that it is given.
        return self.norm(x, norm_weight, _EPS, 0.0, "llama", False), post, comb

    def post(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        """It applies `comb` transposed."""
        return self.mhc.LigerMHCPostResFunction.apply(residual, x, post, comb.mT)


def liger_for(residual: Tensor) -> Liger | None:
    if not (residual.is_cuda and (mhc := installed("liger_kernel.ops.mhc"))):
        return None
    norm = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    return Liger(mhc, norm.apply)
