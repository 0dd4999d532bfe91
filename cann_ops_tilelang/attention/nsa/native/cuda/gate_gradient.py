"""The gradient of the gates.

grad_gates[t, h, b] = grad_out[t, h] . branches[b, t, h]
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import BRANCHES
from cann_ops_tilelang.attention.nsa.cuda.vectors import THREADS, dot, load_vector, own_vector


def gate_gradient_program(dim: int, dtype: str) -> Program:
    (tokens, heads), across = T.dynamic("tokens, heads"), dim // VECTOR

    @T.prim_func
    def nsa_gate_gradient(
        branches: T.Tensor((BRANCHES, tokens, heads, dim), dtype),
        grad_out: T.Tensor((tokens, heads, dim), dtype),
        grad_gates: T.Tensor((tokens, heads, BRANCHES), T.float32),
    ) -> None:
        with T.Kernel(T.ceildiv(tokens * heads, THREADS // across), threads=THREADS) as cta:
            row, column = own_vector(cta, across, grad_out)
            gradients = load_vector(grad_out, row, column)
            outputs = [load_vector(branches, (b, *row), column) for b in range(BRANCHES)]
            for branch, output in enumerate(outputs):
                total = dot(output, gradients, across)
                if column == 0:
                    grad_gates[(*row, branch)] = total

    return nsa_gate_gradient
