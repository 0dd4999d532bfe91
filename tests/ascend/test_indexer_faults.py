"""The model catches faults that are put into the indexer's generated source."""

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.ascend.edits import replacing, without
from tests.attention.hisa.calls import SMALL
from tests.attention.hisa.inputs import causal, integers
from tests.attention.hisa.oracle import Oracle
from tests.backends import MODEL_CORES
from tests.levels import up_to_level

pytestmark = pytest.mark.ascend


def mutexes(first, stages):
    """The locks and unlocks of `first + stage`, as the scorer's source spells them."""
    stage = rf"\(\w+ & {stages - 1}\)"
    return rf"lock\(\w+, \({stage} \+ {first}\), "


# Each is an edit of one kernel, and the report that it must cause. None means a wrong answer.
FAULTS = dict(
    up_to_level(
        {
            "removed flag: keys in L1": (without(mutexes(12, 4), "score_tokens"), "race"),
            "shifted address: scores": (
                replacing(r"&\(scores\[", "&(scores[32 + ", "score_tokens"),
                "out of bounds|race",
            ),
            "wrong mask: half the lanes of the head sum": (
                replacing("b32\\(PAT_ALL", "b32(PAT_VL32", "score_tokens"),
                None,
            ),
        }.items(),
        {
            "removed flag: keys in L0B": (
                without(mutexes(8, 2), "score_tokens"),
                "race: .* L0B|uninitialised",
            ),
            "removed fill": (without("asc_fill_l1", "score_blocks"), "uninitialised"),
            "removed flag: L0C": (without(mutexes(16, 4), "score_tokens"), "race: .* L0C"),
            "removed flag: dot products ready": (
                without(r"(intra_wait\(PIPE_V|intra_arrive\(PIPE_FIX)", "score_tokens"),
                "race: .* UB",
            ),
            "removed flag: one side of a semaphore": (
                without(r"intra_arrive\(PIPE_FIX, 16", "score_tokens"),
                "deadlock",
            ),
            "removed flag: a barrier": (
                without(r"mem_bar\(VST_VLD", "select_tokens"),
                "race: no asc_mem_bar",
            ),
            "shifted address: keys": (
                replacing(r"&\(k\[", "&(k[64 + ", "pool_keys"),
                "out of bounds",
            ),
            "shifted address: one element of UB": (
                replacing(r"(vsts_norm.*?buf_dyn_shmem\)\[)", r"\g<1>1 + ", "plan_rows"),
                "misaligned",
            ),
            "shifted address: scores, by a block of UB": (
                replacing(r"(vscatter.*?buf_dyn_shmem\)\[)", r"\g<1>8 + ", "score_tokens"),
                None,
            ),
            "wrong mask: words for bytes": (
                replacing("mask_b8", "mask_b32", "select_tokens"),
                None,
            ),
            "wrong mask: every lane is scattered": (
                replacing(r"(vscatter.*), is_taken", r"\1, words", "choose_blocks"),
                "race: no asc_mem_bar",
            ),
        }.items(),
    )
)


def on_the_model(inputs, seed=0, edit=None):
    with ascend_model(seed, cores=MODEL_CORES, edit=edit):
        return hisa_indexer(*inputs, **SMALL)


@pytest.mark.parametrize("name", FAULTS)
def test_the_model_catches_a_fault_in_the_generated_source(name):
    edit, report = FAULTS[name]
    inputs = integers([(0, 2048), (5, 1500), *causal(6, 384)], 2048, 64, 16, 64)
    expected = on_the_model(inputs)
    Oracle(inputs, **SMALL).assert_equal(expected)
    for seed in range(3):
        if report is None:
            assert not torch.equal(on_the_model(inputs, seed, edit), expected)
        else:
            with pytest.raises(AscendModelError, match=report):
                on_the_model(inputs, seed, edit)
