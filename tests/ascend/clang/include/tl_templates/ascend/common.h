// Stands in for TileLang's header of this name, which needs all of CANN. Its wrappers of the vector
// instructions are TileLang's own, so they are checked too.
#pragma once

#include "c_api/asc_simd.h"

using fp8_e4_t = float8_e4m3_t;
using fp8_e5_t = bisheng::Byte<5>;

#include "tl_templates/ascend/numeric_limits.h"
#include "tl_templates/ascend/simd_inst.h"
