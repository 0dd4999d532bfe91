"""Plan rows that see the first keys of a request."""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import LANES, materialize, on_pipe, schedule_by_hand, share
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.edges import Edges
from cann_ops_tilelang.attention.hisa.ascend.plan import FIELDS, WINDOWS, BlockSize, Planner


@functools.cache
def plan_requests(cores: int) -> Program:
    """For the call's rows from `first_row` on.

    Each request with rows here gets `table_width` places for its means. Its number and its first
    row both rise from request to request, so the lesser gives it places of its own.
    """
    rows, edge_count = T.dynamic("rows, edge_count")

    @T.prim_func
    def hisa_plan_requests(
        plan: T.Tensor((FIELDS, rows), "int32"),
        context_lens: T.Tensor((rows,), "int32"),
        cu_seqlens_q: T.Tensor((edge_count,), "int32"),
        first_row: T.int32,
        table_width: T.int32,
        page_size: T.int32,
        page_bits: T.int32,
        block_topk: T.int32,
        topk_tokens: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            lengths = T.alloc_shared((LANES,), "int32")
            requests = Edges(cu_seqlens_q, edge_count)
            planner = Planner(plan, BlockSize(page_size, page_bits), block_topk, topk_tokens)

            for turn in T.serial(share(T.ceildiv(rows, LANES), core, cores)):
                row = materialize((turn * cores + core) * LANES)
                with on_pipe("MTE2", WINDOWS):
                    T.copy(context_lens[row], lengths)
                with T.SimdVF():
                    requests.ask(S.vci(first_row + row, "int32"), first_row + rows)
                requests.search()

                with planner.filling(), T.SimdVF():
                    span = requests.answer()
                    request = S.vadds(span.passed, -1)
                    is_owned = S.vcmps(span.passed, edge_count, S.vcmps(request, 0, op="ge"), "lt")
                    length = S.vmins(S.vld(lengths[0]), table_width * page_size, is_owned)
                    own_first_row = S.vmaxs(S.vadds(span.begin, -first_row), 0)
                    first_mean = S.vmuls(S.vmin(request, own_first_row), table_width)
                    planner.fill(row, request, first_mean, S.vdup(0, "int32"), length)
                planner.write(row)

    return hisa_plan_requests
