// Vector and mask registers, and what an instruction on them is taken to cost.
#pragma once

#include "model/control.h"

namespace model {

constexpr int kRegisterBytes = 256;
constexpr int kBlockBytes = 32;

template <class T>
constexpr int kLanes = kRegisterBytes / sizeof(T);
template <class T>
constexpr int kBlockLanes = kBlockBytes / sizeof(T);

template <class T>
struct alignas(32) Vector {
  T lane[kLanes<T>];
  T& operator[](int i) { return lane[i]; }
  const T& operator[](int i) const { return lane[i]; }
};

template <int kBytes>
using Unsigned =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

// One bit for each byte of a register, kept here as one byte each. An element obeys the bit of its
// lowest byte, so a mask made for wider elements leaves out some of the narrower ones.
struct alignas(32) Mask {
  uint8_t bit[kRegisterBytes];

  template <class T>
  bool active(int lane) const {
    return reinterpret_cast<const Unsigned<sizeof(T)>*>(bit)[lane] & 1;
  }
  template <class T>
  void set(int lane, bool value) {
    reinterpret_cast<Unsigned<sizeof(T)>*>(bit)[lane] = value;
  }
};

// Work of the running vector function, in cycles. Its units run side by side.
struct VectorWork {
  double compute, load, store;
};
extern VectorWork vector_work;

// Cycles for one register, from the manual's tables. They list many more instructions as issuing in
// pairs, but that is counted only for the simplest: a 950PR's vector core adds 211 FP32 elements a
// nanosecond, and multiplies 106.
constexpr double kSimple = 0.5;
constexpr double kSingle = 1;
constexpr double kDouble = 2;
constexpr double kDivide = 4;
constexpr double kPermute = 4;
constexpr double kSqueeze = 5;
constexpr double kHistogram = 8;

// dst[i] = value(i) in the active lanes, and 0 in the others.
template <class T, class Value>
void zeroing(Vector<T>& dst, const Mask& mask, double cost, Value value) {
  vector_work.compute += cost;
  Vector<T> result;
  for (int i = 0; i < kLanes<T>; ++i) {
    const auto bits = std::bit_cast<Unsigned<sizeof(T)>>(T(value(i)));
    result[i] = std::bit_cast<T>(decltype(bits)(bits & -decltype(bits)(mask.active<T>(i))));
  }
  dst = result;
}

// The element types that the vendor declares for each family of instructions.
template <class T>
concept Integer = OneOf<T, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t>;
template <class T>
concept Number = Integer<T> || OneOf<T, half, bfloat16_t, float>;
template <class T>
concept Multipliable = Number<T> && sizeof(T) > 1;
template <class T>
concept Signed = OneOf<T, int8_t, int16_t, int32_t, half, float>;
template <class T>
concept Movable = sizeof(T) <= 4;

template <class T>
constexpr double kAdd = Integer<T> ? kSingle : kSimple;
template <class T>
constexpr double kMultiply = Integer<T> ? kDouble : kSingle;

template <class T>
using Same = std::type_identity_t<T>;  // converts an argument instead of deducing from it

}  // namespace model

using vector_bool = model::Mask;
using vector_s8 = model::Vector<int8_t>;
using vector_u8 = model::Vector<uint8_t>;
using vector_s16 = model::Vector<int16_t>;
using vector_u16 = model::Vector<uint16_t>;
using vector_s32 = model::Vector<int32_t>;
using vector_u32 = model::Vector<uint32_t>;
using vector_s64 = model::Vector<int64_t>;
using vector_u64 = model::Vector<uint64_t>;
using vector_uint16_t = vector_u16;
using vector_uint32_t = vector_u32;
using vector_f16 = model::Vector<half>;
using vector_bf16 = model::Vector<bfloat16_t>;
using vector_f32 = model::Vector<float>;
using vector_f8e4m3 = model::Vector<float8_e4m3_t>;
using vector_f8e5m2 = model::Vector<float8_e5m2_t>;
using vector_f8e8m0 = model::Vector<float8_e8m0_t>;
using vector_f4e2m1x2 = model::Vector<float4_e2m1x2_t>;
using vector_f4e1m2x2 = model::Vector<float4_e1m2x2_t>;

// The compiler's tags for an instruction's modes are types, which TileLang compares as constants.
#define MODEL_TAG(name, value) \
  constexpr std::integral_constant<int, value> name {}
MODEL_TAG(MODE_ZEROING, 0);
MODEL_TAG(MODE_MERGING, 1);
MODEL_TAG(MODE_STORED, 0);
MODEL_TAG(MODE_NO_STORED, 1);
MODEL_TAG(LOWER, 0);
MODEL_TAG(HIGHER, 1);
MODEL_TAG(POS_LOWEST, 0);
MODEL_TAG(POS_HIGHEST, 1);
MODEL_TAG(INC_ORDER, 0);
MODEL_TAG(DEC_ORDER, 1);
MODEL_TAG(DINTLV_B8, 1);
MODEL_TAG(DINTLV_B16, 2);
MODEL_TAG(DINTLV_B32, 4);
MODEL_TAG(POST_UPDATE, 1);
MODEL_TAG(Bin_N0, 0);
MODEL_TAG(Bin_N1, 1);
#undef MODEL_TAG

// Masks.

enum Pattern {
  PAT_ALLF = 0,
  PAT_VL1 = 1,
  PAT_VL2 = 2,
  PAT_VL3 = 3,
  PAT_VL4 = 4,
  PAT_VL8 = 8,
  PAT_VL16 = 16,
  PAT_VL32 = 32,
  PAT_VL64 = 64,
  PAT_VL128 = 128,
  PAT_ALL = 256,
  PAT_H,
  PAT_Q,
  PAT_M3,
  PAT_M4,
};

namespace model {

template <class T>
Mask mask_of(uint32_t count, int every = 1) {
  Mask mask;
  for (int i = 0; i < kLanes<T>; ++i) mask.set<T>(i, uint32_t(i) < count && i % every == 0);
  return mask;
}

template <class T>
Mask mask_of(Pattern pattern) {
  if (pattern == PAT_H || pattern == PAT_Q)
    return mask_of<T>(kLanes<T> / (pattern == PAT_H ? 2 : 4));
  if (pattern == PAT_M3 || pattern == PAT_M4)
    return mask_of<T>(kLanes<T>, pattern == PAT_M3 ? 3 : 4);
  return mask_of<T>(uint32_t(pattern));
}

template <class T>
Mask update_mask(uint32_t& count) {
  const Mask mask = mask_of<T>(count);
  count -= min<uint32_t>(count, kLanes<T>);
  return mask;
}

}  // namespace model

inline vector_bool asc_create_mask_b8(Pattern p) { return model::mask_of<uint8_t>(p); }
inline vector_bool asc_create_mask_b16(Pattern p) { return model::mask_of<uint16_t>(p); }
inline vector_bool asc_create_mask_b32(Pattern p) { return model::mask_of<uint32_t>(p); }
inline vector_bool asc_update_mask_b8(uint32_t& n) { return model::update_mask<uint8_t>(n); }
inline vector_bool asc_update_mask_b16(uint32_t& n) { return model::update_mask<uint16_t>(n); }
inline vector_bool asc_update_mask_b32(uint32_t& n) { return model::update_mask<uint32_t>(n); }

#define MODEL_MASK_LOGIC(name, expression)                                       \
  inline void name(vector_bool& dst, const vector_bool& a, const vector_bool& b, \
                   const vector_bool& mask) {                                    \
    model::vector_work.compute += model::kSimple;                                \
    for (int i = 0; i < model::kRegisterBytes; ++i) dst.bit[i] = (expression);   \
  }
MODEL_MASK_LOGIC(asc_and, a.bit[i] & b.bit[i] & mask.bit[i])
MODEL_MASK_LOGIC(asc_or, (a.bit[i] | b.bit[i]) & mask.bit[i])
MODEL_MASK_LOGIC(asc_xor, (a.bit[i] ^ b.bit[i]) & mask.bit[i])
MODEL_MASK_LOGIC(asc_select, mask.bit[i] ? a.bit[i] : b.bit[i])
#undef MODEL_MASK_LOGIC

inline void asc_not(vector_bool& dst, const vector_bool& a, const vector_bool& mask) {
  asc_xor(dst, a, mask, mask);
}

// Not modelled, but TileLang's header doesn't compile unless they are declared.
#define MODEL_UNKNOWN_ON_MASKS(name)                                        \
  template <class... Args>                                                  \
  void name(vector_bool&, Args&&...) {                                      \
    model::fault("unknown intrinsic: the model has no " #name " of masks"); \
  }
MODEL_UNKNOWN_ON_MASKS(asc_loadalign)
MODEL_UNKNOWN_ON_MASKS(asc_loadalign_upsample)
MODEL_UNKNOWN_ON_MASKS(asc_loadalign_downsample)
MODEL_UNKNOWN_ON_MASKS(asc_pack_to_low)
MODEL_UNKNOWN_ON_MASKS(asc_pack_to_high)
MODEL_UNKNOWN_ON_MASKS(asc_unpack_lower)
MODEL_UNKNOWN_ON_MASKS(asc_unpack_upper)
MODEL_UNKNOWN_ON_MASKS(asc_intlv_b8)
MODEL_UNKNOWN_ON_MASKS(asc_intlv_b16)
MODEL_UNKNOWN_ON_MASKS(asc_intlv_b32)
MODEL_UNKNOWN_ON_MASKS(asc_deintlv_b8)
MODEL_UNKNOWN_ON_MASKS(asc_deintlv_b16)
MODEL_UNKNOWN_ON_MASKS(asc_deintlv_b32)
#undef MODEL_UNKNOWN_ON_MASKS

inline void asc_storealign(uint32_t*, const vector_bool&, int32_t) {
  model::fault("unknown intrinsic: the model has no asc_storealign of masks");
}
inline void asc_storealign_pack(uint32_t*, const vector_bool&, int32_t) {
  model::fault("unknown intrinsic: the model has no asc_storealign_pack of masks");
}
