"""Plans rows whose keys lie in pages. `hisa/ascend/plan.py` explains the fields. For each row:

ORIGIN       = the request r with cu_seqlens_q[r] <= row < cu_seqlens_q[r + 1]
FIRST_COLUMN = 0
FIRST_MEAN   = table_width * min(r, the request's first row in this batch)
length       = min(context_lens[row], table_width * page_size), or 0 if no request has the row

With `per_request`, context_lens[r] less the request's later rows stands for context_lens[row].
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import LANES, materialize, on_pipe, schedule_by_hand, share
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.boundaries import BoundarySearch
from cann_ops_tilelang.attention.hisa.ascend.plan import FIELDS, WINDOWS, BlockSize, Counts, Planner


@functools.cache
def plan_requests(cores: int) -> Program:
    """Plans the batch of rows that begins at the call's row `first_row`.

    Each request with rows in the batch needs `table_width` entries for its means. Its number and
    its first row both rise from one such request to the next, so their minimum is unique to it. It
    is also below both the number of requests and the number of rows, which bounds the workspace.
    """
    rows, length_count, boundary_count = T.dynamic("rows, length_count, boundary_count")

    @T.prim_func
    def hisa_plan_requests(
        plan: T.Tensor((FIELDS, rows), "int32"),
        context_lens: T.Tensor((length_count,), "int32"),
        cu_seqlens_q: T.Tensor((boundary_count,), "int32"),
        per_request: T.int32,
        first_row: T.int32,
        total_rows: T.int32,
        table_width: T.int32,
        page_size: T.int32,
        page_bits: T.int32,
        block_topk: T.int32,
        topk_tokens: T.int32,
        candidate_topk: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            lengths = T.alloc_shared((LANES,), "int32")
            requests = BoundarySearch(cu_seqlens_q, boundary_count)
            counts = Counts(block_topk, topk_tokens, candidate_topk)
            planner = Planner(plan, BlockSize(page_size, page_bits), counts)

            for turn in T.serial(share(T.ceildiv(rows, LANES), core, cores)):
                row = materialize((turn * cores + core) * LANES)
                if per_request == 0:
                    with on_pipe("MTE2", WINDOWS):
                        T.copy(context_lens[first_row + row], lengths)
                with T.SimdVF():
                    requests.set_points(S.vci(first_row + row, "int32"), total_rows)
                requests.search()
                if per_request != 0:
                    requests.look_up(context_lens, lengths)
                    with T.SimdVF():
                        later_rows = S.vsub(
                            requests.spans().end, S.vci(first_row + row + 1, "int32")
                        )
                        S.vsts(lengths[0], S.vsub(S.vmaxs(S.vld(lengths[0]), 0), later_rows))

                with planner.filling(), T.SimdVF():
                    span = requests.spans()
                    request = S.vadds(span.passed, -1)
                    is_owned = S.vcmps(
                        span.passed, boundary_count, S.vcmps(request, 0, op="ge"), "lt"
                    )
                    length = S.vmins(S.vld(lengths[0]), table_width * page_size, is_owned)
                    own_first_row = S.vmaxs(S.vadds(span.begin, -first_row), 0)
                    first_mean = S.vmuls(S.vmin(request, own_first_row), table_width)
                    planner.fill(row, request, first_mean, S.vdup(0, "int32"), length)
                planner.write(row)

    return hisa_plan_requests
