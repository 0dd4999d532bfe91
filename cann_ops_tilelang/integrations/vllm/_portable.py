"""The indexer of vLLM's portable model, without the Triton kernels that some GPUs can't run."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import Indexer
from vllm.utils.torch_utils import direct_register_custom_op

from cann_ops_tilelang.integrations.vllm._queries import quantize

PICK = "vllm::cann_pick"


class PortableIndexer(Indexer):
    def forward(
        self,
        hidden_states: Tensor,
        q_latent: Tensor,
        positions: Tensor,
        rotate: Callable[..., tuple[Tensor, Tensor]],
    ) -> Tensor:
        q = self.wq_b(q_latent)[0].view(-1, self.n_head, self.head_dim)
        k, weights = self.wk_weights_proj(hidden_states)[0].split([self.head_dim, self.n_head], -1)
        parts = [self.rope_dim, self.head_dim - self.rope_dim]
        (q_rope, q_rest), (k_rope, k_rest) = q.split(parts, -1), self.k_norm(k).split(parts, -1)
        q_turned, k_turned = rotate(positions, q_rope, k_rope.unsqueeze(1))
        q = torch.cat((q_turned.reshape(q_rope.shape), q_rest), -1)
        k = torch.cat((k_turned.reshape(k_rope.shape), k_rest), -1)
        q, weights = quantize(q, weights, self.softmax_scale * self.n_head_scale)
        torch.ops.vllm.cann_pick(q, k, weights, self.topk_indices_buffer, self.k_cache.prefix)
        return self.topk_indices_buffer


@eager_break_during_capture
def _pick(q: Tensor, k: Tensor, weights: Tensor, picks: Tensor, prefix: str) -> None:
    get_forward_context().no_compile_layers[prefix].pick(q, k, weights, picks)


direct_register_custom_op("cann_pick", _pick, mutates_args=["picks"], fake_impl=lambda *_: None)
