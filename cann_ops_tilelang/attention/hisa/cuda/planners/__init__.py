"""Divides a call into chunks of rows whose workspace is bounded. Each mode has a file."""

from cann_ops_tilelang._cuda.workspace import bytes_of
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import Plan, Schedule, Sizes
from cann_ops_tilelang.attention.hisa.cuda.planners.blocks import plan_blocks
from cann_ops_tilelang.attention.hisa.cuda.planners.candidates import plan_candidates, plan_step
from cann_ops_tilelang.attention.hisa.cuda.planners.exact import plan_exact
from cann_ops_tilelang.attention.hisa.widening import Widths


def make_plan(
    sizes: Sizes, widths: Widths, settings: Settings, schedule: Schedule, arch: str, sms: int
) -> Plan:
    budget = schedule.chunk_mib * 2**20
    budget = max(budget - bytes_of(*widths.key_copies(sizes.keys)), budget // 4)
    if settings.candidates and (step := plan_step(sizes, widths, settings, budget, arch, sms)):
        return step
    if settings.candidates and sizes.keys > settings.exact_keys:
        return plan_candidates(sizes, widths, settings, schedule, budget, arch, sms)
    if settings.block_topk is None:
        return plan_exact(sizes, widths, settings, budget, arch, sms)
    return plan_blocks(sizes, widths, settings, schedule, budget, arch, sms)
