"""Each back end takes its outputs and then its contract's arguments, which it gets by position."""

import inspect

import pytest

from cann_ops_tilelang._torch.library import OPS

# A schema does not say how long a list is.
LISTS_OF_OUTPUTS = {"nsa_branch_gradients": 5}

BACK_ENDS = [
    pytest.param(op, dispatch, back_end, id=f"{dispatch.name}-{back_end}")
    for op, dispatch in OPS.items()
    if dispatch.contract.__module__.startswith("cann_ops_tilelang.")
    for back_end in ("reference", "cuda_launcher", "ascend_launcher")
    if back_end != "ascend_launcher" or dispatch._import_ascend
]


@pytest.mark.parametrize(("op", "dispatch", "back_end"), BACK_ENDS)
def test_a_back_end_has_the_signature_of_its_contract(op, dispatch, back_end):
    function = getattr(getattr(dispatch, back_end), dispatch.name)
    wanted = list(inspect.signature(dispatch.contract).parameters.values())
    outputs = LISTS_OF_OUTPUTS.get(dispatch.name, len(op._schema.returns))
    after_outputs = list(inspect.signature(function).parameters.values())[outputs:]
    taken, further = after_outputs[: len(wanted)], after_outputs[len(wanted) :]
    # An underscore marks a parameter that this back end has no use for.
    assert [(each.name.removeprefix("_"), each.annotation) for each in taken] == [
        (each.name, each.annotation) for each in wanted
    ]
    assert all(each.kind is each.POSITIONAL_OR_KEYWORD for each in taken)
    assert all(each.default is not each.empty for each in further)
