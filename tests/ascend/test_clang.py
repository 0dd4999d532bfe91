"""The clang check finds each kind of fault, and counts registers rightly."""

import shutil
from pathlib import Path

import pytest

from cann_ops_tilelang._ascend.chip import NEEDED_CANN, explain_old_cann
from tests.ascend import clang
from tests.ascend.clang import compiler

pytestmark = [pytest.mark.ascend, clang.needed]

COPY = "asc_copy_gm2ub_align({}, {}, 1, 256, {}, 0, 0, asc_load_l2_cache_mode(0), 256, 256);"


def kernel(vector="", scalar="", parameter="int32_t n", argument="1"):
    """`vector` is the body of a vector function, and `scalar` follows the call of that."""
    return f"""
        #include <tl_templates/ascend/common.h>
        using namespace simd_inst;
        __simd_vf__ inline void kernel_simd_vf_0(__ubuf__ float* ub, {parameter}) {{
          vector_bool all = asc_create_mask_b32(PAT_ALL);
          auto x = vlds_norm<float>(ub, 0);
          {vector}
          vsts_norm(x, ub, 0, all);
        }}
        extern "C" __global__ __vector__ void kernel(__gm__ uint8_t* gm) {{
          __ubuf__ uint8_t* ub = 0;
          kernel_simd_vf_0((__ubuf__ float*)ub, {argument});
          {scalar}
        }}"""


def loop(body, header="uint16_t i = 0; i < uint16_t(n); ++i"):
    return f"for ({header}) {{ {body} }}"


def nested(depth, body):
    return loop(nested(depth - 1, body)) if depth else body


DOUBLE = "x = vadd(x, x, all, MODE_ZEROING);"


def holding(count, kind):
    """So many registers beside `x` and `all` are written, and only then read."""
    write, read = {
        "vector": ("vlds_norm<float>(ub, {})", "x = vadd(x, r{}, all, MODE_ZEROING);"),
        "mask": ("vcmps_gt(x, {}, all)", "x = vadd(x, x, r{}, MODE_ZEROING);"),
    }[kind]
    written = "".join(f"auto r{i} = {write.format(i)};" for i in range(count))
    return written, "".join(map(read.format, range(count)))


def test_a_sound_kernel_has_no_fault():
    found = clang.check(kernel(nested(4, DOUBLE) + loop(DOUBLE), COPY.format("ub", "gm", 0)))
    assert found == ([], {"vector": 1, "mask": 1}, [1, 2, 3, 4, 1])


FAULTS = {
    "swapped memories": (kernel(scalar=COPY.format("gm", "ub", 0)), "no matching function"),
    "a cast that hides a wrong memory": (
        kernel(scalar=COPY.format("ub", "(__gm__ uint8_t*)(ub + 32)", 0)),
        "a pointer is cast to another memory",
    ),
    "a constant too wide for its field": (
        kernel(scalar=COPY.format("ub", "gm", 256)),
        "changes value from 256 to 0",
    ),
    "operands of two types": (
        kernel("x = vadd(x, vdup<int32_t>(1, all, MODE_ZEROING), all, MODE_ZEROING);"),
        "no matching function for call to 'asc_add'",
    ),
    "a type that the instruction lacks": (
        kernel("x = vxor(x, x, all, MODE_ZEROING);"),
        "no matching function for call to 'asc_xor'",
    ),
    "a part that the conversion lacks": (
        kernel("simd_inst::vcvt<bfloat16_t>(x, all, ROUND_R, RS_ENABLE, PART_P2, MODE_ZEROING);"),
        "no matching function for call to 'vcvt'",
    ),
    "merging": (kernel("::vmula(x, x, x, all, MODE_MERGING);"), "no matching function"),
    "an unknown instruction": (kernel("x = vrelu(x, all, MODE_ZEROING);"), "asc_relu"),
    "a counter of int32": (kernel(loop(DOUBLE, "int32_t i = 0; i < n; ++i")), "not a uint16_t"),
    "a start at 1": (kernel(loop(DOUBLE, "uint16_t i = 1; i < n; ++i")), "does not start at 0"),
    "a step of 2": (kernel(loop(DOUBLE, "uint16_t i = 0; i < n; i += 2")), "does not step by 1"),
    "if in a loop": (kernel(loop(f"if (i & 1) {{ {DOUBLE} }}")), "has a branch inside"),
    "?: in a loop": (kernel(loop("x = vlds_norm<float>(ub, i ? 0 : 64);")), "has a branch inside"),
    "five loops": (kernel(nested(5, DOUBLE)), "nested more than 4 deep"),
    "while": (kernel(f"while (n--) {{ {DOUBLE} }}"), "has a while statement"),
    "a pointer into GM": (
        kernel(parameter="__gm__ uint8_t* gm", argument="gm"),
        "its parameter gm is neither",
    ),
    "a register as a parameter": (
        kernel(parameter="vector_f32 y", argument="{}"),
        "its parameter y is neither",
    ),
    "registers by a variable index": (
        kernel("vector_f32 two[2] = {x, vneg(x, all, MODE_ZEROING)}; x = two[n];"),
        "a register's address is taken",
    ),
    "a scalar instruction in a vector function": (
        kernel("asc_sync_pipe(PIPE_V);"),
        "which is no vector instruction",
    ),
    "a vector instruction outside one": (
        kernel(scalar="vlds_norm<uint8_t>(ub, 0);"),
        "stands outside a vector function",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    source, message = FAULTS[name]
    (fault,) = clang.check(source).faults
    assert message in fault


@pytest.mark.parametrize(("kind", "limit"), clang.LIMITS.items())
def test_one_register_more_than_there_are_is_a_fault(kind, limit):
    assert not clang.check(kernel("".join(holding(limit - 1, kind)))).faults
    (fault,) = clang.check(kernel("".join(holding(limit, kind)))).faults
    assert fault.endswith(f"holds {limit + 1} {kind} registers at once, but there are {limit}")


def test_a_register_is_free_after_its_last_read():
    one_after_another = f"{{ {''.join(holding(20, 'vector'))} }}" * 3
    assert clang.check(kernel(one_after_another)).registers["vector"] == 21


def test_a_register_that_a_loop_reads_is_held_through_all_of_it():
    """Its last read in the text comes before the others are written."""
    write, read = holding(10, "vector")
    others = f"{{ {''.join(holding(5, 'vector'))} }}"
    assert clang.check(kernel(write + read + others)).registers["vector"] == 11
    assert clang.check(kernel(write + loop(read + others))).registers["vector"] == 16


def test_headers_at_a_path_take_the_place_of_ours(tmp_path):
    """Ours stand in for CANN's here, less one instruction."""
    shutil.copytree(Path(clang.__file__).with_name("include") / "own", tmp_path, dirs_exist_ok=True)
    (tmp_path / "c_api/utils_intf.h").write_text('#include "impl/c_api/left_out.h"')
    source = kernel(scalar=COPY.format("ub", "gm", 0))
    compiler.parse_with_vendor_headers(source, tmp_path)

    header = tmp_path / "c_api/scalar_unit.h"
    header.write_text(header.read_text().replace("asc_copy_gm2ub_align", "asc_other"))
    with pytest.raises(compiler.CompileError, match="undeclared identifier 'asc_copy_gm2ub_align'"):
        compiler.parse_with_vendor_headers(source, tmp_path)


@pytest.mark.parametrize(
    ("fault", "missing"),
    [
        ("swapped memories", "an overload of asc_copy_gm2ub_align"),
        ("an unknown instruction", "asc_relu"),
        ("a constant too wide for its field", None),
    ],
)
def test_an_old_cann_is_recognised_from_a_real_clangs_errors(fault, missing):
    """bisheng is a clang too."""
    advice = explain_old_cann("\n".join(clang.check(FAULTS[fault][0]).faults))
    assert advice == (
        missing and f"this CANN lacks {missing}: the Ascend kernels need {NEEDED_CANN}"
    )
