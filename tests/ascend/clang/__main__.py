import argparse
import sys
from pathlib import Path

from cann_ops_tilelang._ascend.lowering import lower
from cann_ops_tilelang._jit.programs import every
from tests.ascend.clang import check, compiler

parser = argparse.ArgumentParser(description="Check every listed Ascend kernel with clang.")
parser.add_argument(
    "--headers", type=Path, metavar="FOLDER", help="also parse with CANN's c_api in this folder"
)
headers = parser.parse_args().headers
if headers and not (headers / "c_api/asc_simd.h").is_file():
    parser.error(f"--headers must be a folder that holds c_api/asc_simd.h, got {headers}")
if not compiler.find():
    parser.error(compiler.NEEDS_CLANG)

failed = False
print(f"{'kernel':36} vectors masks loops depth")
for name, trace in every("ascend", 32).items():
    source = lower(trace()).source
    faults, registers, depths = check(source)
    if headers:
        try:
            compiler.parse_with_vendor_headers(source, headers)
        except compiler.CompileError as error:
            faults += [f"with CANN's headers: {each}" for each in error.args]
    vectors, masks = (registers.get(kind, "") for kind in ("vector", "mask"))
    print(f"{name:36} {vectors:7} {masks:5} {len(depths):5} {max(depths, default=0):5}")
    for fault in faults:
        print(f"    {fault}")
    failed |= bool(faults)
sys.exit(failed)
