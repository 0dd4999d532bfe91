// The part of CANN's C API for dav-3510 that the model knows. Anything else fails to compile.
#pragma once

#define __NPU_ARCH__ 3510
#define __aicore__
#define __global__
#define __cube__
#define __vector__
#define __mix__(cubes, vectors)
#define __schedmode__(mode)
#define __simd_vf__
#define __simd_callee__
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__

namespace AscendC {}  // namespace AscendC

#include "model/control.h"
#include "model/cube.h"
#include "model/kernel.h"
#include "model/pipes.h"
#include "model/register_compute.h"
#include "model/register_convert.h"
#include "model/register_lanes.h"
#include "model/register_memory.h"
