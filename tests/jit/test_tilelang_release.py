"""The kernels need one release of TileLang, and an engine may have installed another."""

import subprocess
import sys

from cann_ops_tilelang._jit import programs


def test_the_release_of_tilelang_that_is_asked_for_is_the_pinned_one():
    pinned = (programs.PACKAGE.parent / "pyproject.toml").read_text()
    assert f'"tilelang=={programs.TILELANG_RELEASE}"' in pinned


OTHER_RELEASE = """
import pytest, torch
from cann_ops_tilelang import quantize_fp8
from cann_ops_tilelang._torch.library import OPS
from cann_ops_tilelang.testing import ascend_model

assert quantize_fp8(torch.full((1, 4), 448.0))[1].item() == 1
mhc = OPS[torch.ops.cann_ops_tilelang.mhc_post.default]
for use in (ascend_model().__enter__, lambda: mhc.cuda_launcher):
    with pytest.raises(RuntimeError, match="need TileLang 0.1.16, got 0.1.12: pip install"):
        use()
"""


def test_another_release_of_tilelang_is_named_and_the_cpu_still_works(tmp_path):
    (tmp_path / "tilelang.py").write_text("__version__ = '0.1.12'")
    (tmp_path / "tilelang-0.1.12.dist-info").mkdir()
    (tmp_path / "tilelang-0.1.12.dist-info/METADATA").write_text("Name: tilelang\nVersion: 0.1.12")
    result = subprocess.run(
        [sys.executable, "-c", OTHER_RELEASE], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
