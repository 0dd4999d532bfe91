"""What `mhc_pre` and `mhc_post_pre` compute in both passes."""

from tests.mhc.pre.checks import both_ops, check, each_variant
from tests.mhc.pre.inputs import make


@both_ops
@each_variant
def test_each_variant_matches_fp64(device, variant, fused):
    check(*make([37], 4, 1096, device, fused=fused, **variant))
