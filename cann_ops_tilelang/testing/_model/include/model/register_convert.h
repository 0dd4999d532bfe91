// Conversions between formats, rounding to nearest even.
//
// Where the widths differ, each wide lane lies over two or four narrow ones. `part` picks one of
// them, the others are zeroed, and the mask applies to the source.
#pragma once

#include "model/registers.h"

enum Rounding { ROUND_R };
enum Saturation { RS_DISABLE, RS_ENABLE };
enum Half { PART_EVEN, PART_ODD };
enum Quarter { PART_P0, PART_P1, PART_P2, PART_P3 };

namespace model {

template <class T>
concept NarrowFloat = OneOf<T, half, bfloat16_t, float8_e4m3_t>;

template <class T>
using Part = std::conditional_t<sizeof(T) == 2, Half, Quarter>;

}  // namespace model

template <model::NarrowFloat T>
void vcvt(vector_f32& dst, const model::Vector<T>& src, const vector_bool& mask,
          model::Part<T> part, decltype(MODE_ZEROING)) {
  model::vector_work.compute += model::kMultiply;
  for (int i = 0; i < model::kLanes<float>; ++i) {
    const int lane = i * (4 / sizeof(T)) + part;
    dst[i] = mask.active<T>(lane) ? float(src[lane]) : 0;
  }
}

// Saturation takes an overflow to the largest finite value, and NaN to 0.
template <model::NarrowFloat T>
void vcvt(model::Vector<T>& dst, const vector_f32& src, const vector_bool& mask, Rounding,
          Saturation saturation, model::Part<T> part, decltype(MODE_ZEROING)) {
  model::vector_work.compute += model::kMultiply;
  dst = {};
  for (int i = 0; i < model::kLanes<float>; ++i) {
    if (mask.active<float>(i)) dst[i * (4 / sizeof(T)) + part] = T(src[i], saturation == RS_ENABLE);
  }
}

inline void vcvt(vector_f32& dst, const vector_s32& src, const vector_bool& mask, Rounding,
                 decltype(MODE_ZEROING)) {
  model::zeroing(dst, mask, model::kMultiply, [&](int i) { return float(src[i]); });
}
