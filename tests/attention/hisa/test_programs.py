"""What the CUDA kernels' source must hold. No GPU is needed."""

import pytest

from cann_ops_tilelang._cuda import ADA, HOPPER, compiler
from cann_ops_tilelang.attention.hisa.cuda import programs


@pytest.mark.parametrize(("arch", "instruction"), [(HOPPER, "wgmma_rs"), (ADA, "mma_sync")])
def test_scores_come_from_fp8_tensor_cores(arch, instruction):
    source = compiler.source(programs.every(arch)["score_tokens"](), arch)
    assert f"{instruction}<tl::DataType::kFloat8_e4m3, tl::DataType::kFloat8_e4m3," in source
