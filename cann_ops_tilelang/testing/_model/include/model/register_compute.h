// Instructions that work lane by lane. Unless it says otherwise, one zeroes inactive lanes.
#pragma once

#include "model/registers.h"

namespace model {

// Integers wrap. The narrow floats are computed in FP32 and rounded once.
template <class T>
using Wide = std::conditional_t<Integer<T>, uint32_t, float>;

// Of arithmetic, only FP16's can saturate.
template <class T>
T finished(T value) {
  if constexpr (OneOf<T, half>)
    return vector_control.narrow<half>(value);
  else
    return value;
}

// As in the manual, max(-0, +0) = +0, and NaN propagates.
template <class T>
T maximum(T a, T b) {
  if constexpr (Integer<T>) {
    return max(a, b);
  } else {
    const float x = a, y = b;
    const float either =
        std::bit_cast<float>(std::bit_cast<uint32_t>(x) & std::bit_cast<uint32_t>(y));
    const float larger = x < y || y != y ? y : x;
    return x == y ? either : larger;
  }
}

template <class T>
T minimum(T a, T b) {
  if constexpr (Integer<T>)
    return min(a, b);
  else
    return -maximum<float>(-a, -b);
}

inline float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
}

template <class T>
T multiply_add(T a, T b, T c) {
  if constexpr (Integer<T>)
    return uint32_t(a) * uint32_t(b) + uint32_t(c);
  else
    return __builtin_fmaf(a, b, c);
}

inline int shift_count(int count) {
  if (count < 0) fault("bad operand: a shift by %d", count);
  return min(count, 32);
}

}  // namespace model

// Each defines the instruction on two registers and on a register and a scalar, as C API calls and
// as the compiler's built-ins, which TileLang uses to keep inactive lanes.
#define MODEL_BINARY(name, builtin, Types, cost, expression)                                       \
  template <model::Types T>                                                                        \
  void name(model::Vector<T>& dst, const model::Vector<T>& left, const model::Vector<T>& right,    \
            const vector_bool& mask) {                                                             \
    model::zeroing(dst, mask, model::cost, [&](int i) {                                            \
      const T a = left[i], b = right[i];                                                           \
      return model::finished<T>(expression);                                                       \
    });                                                                                            \
  }                                                                                                \
  template <model::Types T>                                                                        \
  void builtin(model::Vector<T>& dst, const model::Vector<T>& left, const model::Vector<T>& right, \
               const vector_bool& mask, decltype(MODE_MERGING)) {                                  \
    model::Vector<T> result;                                                                       \
    name(result, left, right, mask);                                                               \
    model::merge(dst, result, mask);                                                               \
  }

#define MODEL_WITH_SCALAR(name, builtin, Types)                                                 \
  template <model::Types T>                                                                     \
  void name##_scalar(model::Vector<T>& dst, const model::Vector<T>& left, model::Same<T> right, \
                     const vector_bool& mask) {                                                 \
    name(dst, left, model::splat(right), mask);                                                 \
  }                                                                                             \
  template <model::Types T>                                                                     \
  void builtin##s(model::Vector<T>& dst, const model::Vector<T>& left, model::Same<T> right,    \
                  const vector_bool& mask, decltype(MODE_MERGING) mode) {                       \
    builtin(dst, left, model::splat(right), mask, mode);                                        \
  }

#define MODEL_UNARY(name, Types, cost, expression)                                         \
  template <Types T>                                                                       \
  void name(model::Vector<T>& dst, const model::Vector<T>& src, const vector_bool& mask) { \
    model::zeroing(dst, mask, model::cost, [&](int i) {                                    \
      const T a = src[i];                                                                  \
      return model::finished<T>(expression);                                               \
    });                                                                                    \
  }

#define MODEL_COMPARE(name, op)                                                     \
  template <model::Number T>                                                        \
  void name(vector_bool& dst, const model::Vector<T>& a, const model::Vector<T>& b, \
            const vector_bool& mask) {                                              \
    model::vector_work.compute += model::kSimple;                                   \
    vector_bool result;                                                             \
    for (int i = 0; i < model::kLanes<T>; ++i)                                      \
      result.set<T>(i, mask.active<T>(i) & (a[i] op b[i]));                         \
    dst = result;                                                                   \
  }                                                                                 \
  template <model::Number T>                                                        \
  void name##_scalar(vector_bool& dst, const model::Vector<T>& a, model::Same<T> b, \
                     const vector_bool& mask) {                                     \
    name(dst, a, model::splat(b), mask);                                            \
  }

namespace model {

template <class T>
concept Real = OneOf<T, half, float>;

template <class T>
Vector<T> splat(T value) {
  Vector<T> result;
  for (T& lane : result.lane) lane = value;
  return result;
}

template <class T>
void merge(Vector<T>& dst, const Vector<T>& result, const Mask& mask) {
  for (int i = 0; i < kLanes<T>; ++i) {
    const T fresh = result[i], old = dst[i];
    dst[i] = mask.active<T>(i) ? fresh : old;
  }
}

}  // namespace model

MODEL_BINARY(asc_add, vadd, Number, kAdd<T>, model::Wide<T>(a) + model::Wide<T>(b))
MODEL_BINARY(asc_sub, vsub, Number, kAdd<T>, model::Wide<T>(a) - model::Wide<T>(b))
MODEL_BINARY(asc_mul, vmul, Multipliable, kMultiply<T>, model::Wide<T>(a) * model::Wide<T>(b))
MODEL_BINARY(asc_div, vdiv, Real, kDivide, model::flushed(model::flushed(a) / model::flushed(b)))
MODEL_BINARY(asc_max, vmax, Number, kSimple, model::maximum(a, b))
MODEL_BINARY(asc_min, vmin, Number, kSimple, model::minimum(a, b))
MODEL_BINARY(asc_and, vand, Integer, kSimple, a& b)
MODEL_BINARY(asc_or, vor, Integer, kSimple, a | b)
MODEL_BINARY(asc_xor, vxor, Integer, kSimple, a ^ b)
MODEL_WITH_SCALAR(asc_add, vadd, Number)
MODEL_WITH_SCALAR(asc_mul, vmul, Multipliable)
MODEL_WITH_SCALAR(asc_max, vmax, Number)
MODEL_WITH_SCALAR(asc_min, vmin, Number)

MODEL_UNARY(asc_not, model::Integer, kSimple, ~a)
MODEL_UNARY(asc_neg, model::Signed, kSimple, -model::Wide<T>(a))
MODEL_UNARY(asc_abs, model::Signed, kSimple, model::maximum(a, T(-model::Wide<T>(a))))
MODEL_UNARY(asc_relu, model::Real, kSimple, model::maximum(a, T(0)))
// The chip's are within one unit in the last place of these.
MODEL_UNARY(asc_exp, model::Real, kDivide, model::flushed(__builtin_expf(a)))
MODEL_UNARY(asc_ln, model::Real, kDivide, __builtin_logf(model::flushed(a)))
MODEL_UNARY(asc_sqrt, model::Real, kDivide, __builtin_sqrtf(model::flushed(a)))

MODEL_COMPARE(asc_eq, ==)
MODEL_COMPARE(asc_ne, !=)
MODEL_COMPARE(asc_lt, <)
MODEL_COMPARE(asc_le, <=)
MODEL_COMPARE(asc_gt, >)
MODEL_COMPARE(asc_ge, >=)

#undef MODEL_BINARY
#undef MODEL_WITH_SCALAR
#undef MODEL_UNARY
#undef MODEL_COMPARE

namespace model {

// By the manual, a signed value keeps its sign bit.
template <Integer T>
T shifted_left(T value, int count) {
  constexpr uint32_t kSign = std::is_signed_v<T> ? 1u << (8 * sizeof(T) - 1) : 0;
  return (value & kSign) | (uint64_t(value) << count & ~kSign);
}

template <Integer T>
void asc_shiftleft_scalar(Vector<T>& dst, const Vector<T>& src, int16_t count, const Mask& mask) {
  const int bits = shift_count(count);
  zeroing(dst, mask, kSimple, [&](int i) { return shifted_left(src[i], bits); });
}

// Arithmetic for the signed types, logical for the unsigned.
template <Integer T>
void asc_shiftright_scalar(Vector<T>& dst, const Vector<T>& src, int16_t count, const Mask& mask) {
  const int bits = shift_count(count);
  zeroing(dst, mask, kSimple, [&](int i) { return int64_t(src[i]) >> bits; });
}

template <Integer T>
void asc_shiftleft(Vector<T>& dst, const Vector<T>& src,
                   const Vector<std::make_signed_t<T>>& counts, const Mask& mask) {
  zeroing(dst, mask, kSimple, [&](int i) {
    return shifted_left(src[i], mask.active<T>(i) ? shift_count(counts[i]) : 0);
  });
}

template <Integer T>
void asc_shiftright(Vector<T>& dst, const Vector<T>& src,
                    const Vector<std::make_signed_t<T>>& counts, const Mask& mask) {
  zeroing(dst, mask, kSimple, [&](int i) {
    return int64_t(src[i]) >> (mask.active<T>(i) ? shift_count(counts[i]) : 0);
  });
}

inline void asc_exp_sub(vector_f32& dst, const vector_f32& a, const vector_f32& b,
                        const Mask& mask) {
  zeroing(dst, mask, kDivide, [&](int i) { return flushed(__builtin_expf(a[i] - b[i])); });
}

template <Movable T>
void asc_select(Vector<T>& dst, const Vector<T>& active, const Vector<T>& other, const Mask& mask) {
  vector_work.compute += kSimple;
  Vector<T> result = other;
  merge(result, active, mask);
  dst = result;
}

template <Movable T>
void asc_duplicate_scalar(Vector<T>& dst, Same<T> value, const Mask& mask) {
  zeroing(dst, mask, kSimple, [&](int) { return value; });
}

template <Signed T>
void asc_arange(Vector<T>& dst, Same<T> first) {
  vector_work.compute += kMultiply<T>;
  for (int i = 0; i < kLanes<T>; ++i) dst[i] = Wide<T>(first) + i;
}

template <class T>
void fused(Vector<T>& dst, const Vector<T>& a, const Vector<T>& b, const Vector<T>& addend,
           const Mask& mask, int mode) {
  Vector<T> result;
  zeroing(result, mask, kMultiply<T>,
          [&](int i) { return finished<T>(multiply_add(a[i], b[i], addend[i])); });
  if (mode == MODE_MERGING)
    merge(dst, result, mask);
  else
    dst = result;
}

// The two halves of each whole product.
template <OneOf<int32_t, uint32_t> T>
void asc_mull(Vector<T>& low, Vector<T>& high, Vector<T> a, Vector<T> b, const Mask& mask) {
  auto product = [&](int i) { return uint64_t(a[i]) * uint64_t(b[i]); };
  zeroing(low, mask, kMultiply<T>, [&](int i) { return T(product(i)); });
  zeroing(high, mask, 0, [&](int i) { return T(product(i) >> 32); });
}

template <Real T>
void asc_axpy(Vector<T>& dst, const Vector<T>& src, Same<T> factor, const Mask& mask) {
  fused(dst, src, splat(factor), dst, mask, MODE_ZEROING);
}

}  // namespace model

// dst += a * b, rounded once.
template <model::Multipliable T>
void vmula(model::Vector<T>& dst, const model::Vector<T>& a, const model::Vector<T>& b,
           const vector_bool& mask, int mode) {
  model::fused(dst, a, b, dst, mask, mode);
}

// dst = dst * a + b, rounded once.
template <model::OneOf<half, bfloat16_t, float> T>
void vmadd(model::Vector<T>& dst, const model::Vector<T>& a, const model::Vector<T>& b,
           const vector_bool& mask, int mode) {
  model::fused(dst, dst, a, b, mask, mode);
}
