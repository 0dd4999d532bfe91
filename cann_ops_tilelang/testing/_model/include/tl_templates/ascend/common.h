// Stands in for TileLang's header of this name, which needs CANN. Its wrappers of the intrinsics
// are TileLang's own, so they run on the model just as they would on the chip.
#pragma once

#include "c_api/asc_simd.h"
#include "simt_api/asc_simt.h"

using fp8_e4_t = float8_e4m3_t;
using fp8_e5_t = model::Opaque<0>;
using fp8_e4_2_t = uint16_t;
using uint = unsigned int;

namespace tl {
using float_e4m3_t = model::Opaque<5>;
}

#include "tl_templates/ascend/numeric_limits.h"
#include "tl_templates/ascend/simd_inst.h"
