"""vLLM's CPU worker, two repairs to Triton's interpreter, and RoPE, which is compiled code."""

from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.worker.cpu_worker import CPUWorker

from cann_ops_tilelang.integrations.vllm import _queries

_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
}


def _convert_float(values, source, target, _rounding):
    """The interpreter's own does not round to nearest even, as a GPU does."""
    tensor = torch.frombuffer(bytearray(values.tobytes()), dtype=_DTYPES[source.name])
    raw = tensor.to(_DTYPES[target.name]).view(torch.uint8).numpy()
    return raw.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)


def _load(self, pointers, mask, *others, stock=interpreter.InterpreterBuilder.create_masked_load):
    """A scalar condition turns into integers when it is broadcast."""
    return stock(
        self, pointers, interpreter.TensorHandle(mask.data.astype(np.bool_), mask.dtype), *others
    )


def _rotate(positions, q, k, head_size, cos_sin, by_halves):
    sizes = head_size, cos_sin.shape[1]
    q.copy_(RotaryEmbedding.forward_static(positions, q, k, *sizes, cos_sin, by_halves)[0])


_queries.MANY_TOKENS = 16  # The tests' chunks are short.
_custom_ops.rotary_embedding = _rotate
torch.cuda.get_device_capability = lambda *_: (9, 0)  # vLLM's TRITON_ATTN asks, to choose a tile
interpreter._convert_float = _convert_float
interpreter.InterpreterBuilder.create_masked_load = _load


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        # That op only binds a NUMA node.
        with mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True):
            super().__init__(*args, **kwargs)
