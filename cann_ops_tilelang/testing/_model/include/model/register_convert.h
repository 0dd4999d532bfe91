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
constexpr double kConvert = sizeof(T) == 2 ? kSingle : kDouble;

template <class T>
using Part = std::conditional_t<sizeof(T) == 2, Half, Quarter>;

}  // namespace model

template <model::NarrowFloat T>
void vcvt(vector_f32& dst, const model::Vector<T>& src, const vector_bool& mask,
          model::Part<T> part, decltype(MODE_ZEROING)) {
  model::vector_work.compute += model::kSingle;
  for (int i = 0; i < model::kLanes<float>; ++i) {
    const int lane = i * (4 / sizeof(T)) + part;
    dst[i] = mask.active<T>(lane) ? float(src[lane]) : 0;
  }
}

// Each chosen byte holds two values, the first in its low bits.
inline void vcvt(vector_bf16& dst, const vector_f4e2m1x2& src, const vector_bool& mask,
                 Quarter part, decltype(MODE_ZEROING)) {
  constexpr uint16_t kMagnitudes[] = {0, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0};
  model::vector_work.compute += model::kDouble;
  for (int i = 0; i < model::kLanes<bfloat16_t>; ++i) {
    const int byte = i / 2 * 4 + part, code = src[byte].bits >> 4 * (i % 2);
    dst[i].bits = mask.active<uint8_t>(byte) ? kMagnitudes[code & 7] | (code & 8) << 12 : 0;
  }
}

template <model::NarrowFloat T>
void vcvt(model::Vector<T>& dst, const vector_f32& src, const vector_bool& mask, Rounding,
          Saturation wish, model::Part<T> part, decltype(MODE_ZEROING)) {
  model::vector_work.compute += model::kConvert<T>;
  dst = {};
  for (int i = 0; i < model::kLanes<float>; ++i) {
    if (!mask.active<float>(i)) continue;
    dst[i * (4 / sizeof(T)) + part] = model::vector_control.narrow<T>(src[i], wish == RS_ENABLE);
  }
}

inline void vcvt(vector_f32& dst, const vector_s32& src, const vector_bool& mask, Rounding,
                 decltype(MODE_ZEROING)) {
  model::zeroing(dst, mask, model::kDouble, [&](int i) { return float(src[i]); });
}
