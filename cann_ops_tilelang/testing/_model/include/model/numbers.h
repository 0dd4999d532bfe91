// The chip's number formats, and rounding to nearest even into them.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace model {

template <class T, class... Ts>
concept OneOf = (std::is_same_v<T, Ts> || ...);

// A binary float narrower than FP32. Without infinities, only the all-ones pattern is NaN.
template <class Bits, int kExponentBits, int kMantissaBits, bool kHasInfinity>
struct Narrow {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1u << (kExponentBits + kMantissaBits);
  static constexpr uint32_t kNan = kSign - 1;
  static constexpr uint32_t kOverflow = kHasInfinity ? kSign - (1u << kMantissaBits) : kNan;

  Bits bits;

  Narrow() = default;
  Narrow(float value, bool saturate = false) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    const int exponent = int(wide >> 23 & 255) - 127 + kBias;
    uint32_t code = 0;
    if (value != value) {
      code = saturate ? 0 : kNan;
    } else {
      if (exponent <= 0) {  // subnormal: a count of the smallest step
        code = uint32_t(__builtin_rint(__builtin_ldexp(__builtin_fabs(value), kSubnormalShift)));
      } else {
        constexpr int kDropped = 23 - kMantissaBits;
        const uint32_t rebiased = uint32_t(exponent) << 23 | (wide & 0x7fffff);
        code = (rebiased + (1u << (kDropped - 1)) - 1 + (rebiased >> kDropped & 1)) >> kDropped;
      }
      if (code >= kOverflow) code = saturate ? kOverflow - 1 : kOverflow;
      if (wide >> 31) code |= kSign;
    }
    bits = Bits(code);
  }

  operator float() const {
    const uint32_t code = bits & kNan;
    float magnitude;
    if (code >= kOverflow) {
      magnitude = kHasInfinity && code == kOverflow ? __builtin_inff() : __builtin_nanf("");
    } else if (code >> kMantissaBits == 0) {
      magnitude = __builtin_ldexpf(float(code), -kSubnormalShift);
    } else {
      magnitude = std::bit_cast<float>((code << (23 - kMantissaBits)) + ((127u - kBias) << 23));
    }
    return bits & kSign ? -magnitude : magnitude;
  }

 private:
  static constexpr int kSubnormalShift = kBias - 1 + kMantissaBits;
};

// A format that can be named and moved, but not computed with.
template <int>
struct Opaque {
  uint8_t bits;
};

}  // namespace model

using half = model::Narrow<uint16_t, 5, 10, true>;
using bfloat16_t = model::Narrow<uint16_t, 8, 7, true>;
using float8_e4m3_t = model::Narrow<uint8_t, 4, 3, false>;
using float8_e5m2_t = model::Opaque<1>;
using float8_e8m0_t = model::Opaque<2>;
using fp8_e8m0_t = float8_e8m0_t;
using float4_e2m1x2_t = model::Opaque<3>;
using float4_e1m2x2_t = model::Opaque<4>;
