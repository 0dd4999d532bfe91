"""transformers' hyper-connections and their heads, on `mhc_pre`. Each keeps its signature."""

from typing import Any

from torch import Tensor, nn

from cann_ops_tilelang import mhc_pre


class Connection(nn.Module):
    """mHC, as DeepSeek-V4 and GLM-5.3 have it."""

    fn: Tensor
    scale: Tensor
    base: Tensor
    input_norm: Any
    hc_eps: float
    hc_sinkhorn_iters: int

    def arguments(self) -> dict[str, Any]:
        """Those of `mhc_pre` and `mhc_post_pre` that this module holds."""
        return {
            "weight": self.fn,
            "scale": self.scale,
            "bias": self.base,
            "eps": self.hc_eps,
            "rms_eps": self.input_norm.variance_epsilon,
            **self.settings(),
        }

    def settings(self) -> dict[str, Any]:
        # The stock code runs one round even if it is asked for none.
        return {"iterations": max(self.hc_sinkhorn_iters, 1)}

    def forward(self, hidden_streams: Tensor) -> tuple[Any, ...]:
        x, post, comb, _ = mhc_pre(hidden_streams, **self.arguments())
        return (post, x) if comb is None else (post, comb, x)


class IdentityConnection(Connection):
    """HY-V4's, which does not mix the streams."""

    hc_post_magnitude: float

    def settings(self) -> dict[str, Any]:
        return {"post_scale": self.hc_post_magnitude, "post_eps": self.hc_eps}


class Head(nn.Module):
    """Sums the streams after the last layer."""

    hc_fn: Tensor
    hc_scale: Tensor
    hc_base: Tensor
    input_norm: Any
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        parameters = self.hc_fn, self.hc_scale, self.hc_base
        return mhc_pre(x, *parameters, eps=self.eps, rms_eps=self.input_norm.variance_epsilon)[0]
