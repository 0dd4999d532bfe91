"""Programs and scripts that were written against a release still run."""

from pathlib import Path

import pytest
import torch

from cann_ops_tilelang import NativeSparseAttention, mhc_post
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.release import surface
from tests.release.compatibility import broken_flags, broken_signatures

each_release = pytest.mark.parametrize("release", ["v0_1_0", "a26c911"])


@each_release
def test_names_signatures_and_schemas(release):
    signatures, _ = surface.load(Path(__file__).with_name(release))
    assert broken_signatures(signatures, surface.signatures()) == []


@each_release
def test_commands_and_flags(release):
    _, flags = surface.load(Path(__file__).with_name(release))
    assert broken_flags(flags, surface.flags()) == []


def test_base_classes():
    assert issubclass(NativeSparseAttention, torch.nn.Module)
    assert issubclass(AscendModelError, RuntimeError)


@pytest.mark.ascend
def test_the_fields_of_the_models_estimates():
    x = torch.ones(1, 64, dtype=torch.bfloat16)
    with ascend_model(cores=1) as model:
        mhc_post(x, x.expand(4, 64)[None], torch.ones(1, 4))
    fields = {"kernel", "cycles", "busy", "bytes_read", "bytes_written"}
    assert fields <= set(dir(model.estimates[0]))
