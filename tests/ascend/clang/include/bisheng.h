// What CANN's compiler has built in for dav-3510, in terms that a stock clang understands.
#pragma once

#include <cstdint>
#include <type_traits>

#define __NPU_ARCH__ 3510

#define __gm__ __attribute__((address_space(1)))
#define __ubuf__ __attribute__((address_space(2)))
#define __cbuf__ __attribute__((address_space(3)))
#define __ca__ __attribute__((address_space(4)))
#define __cb__ __attribute__((address_space(5)))
#define __cc__ __attribute__((address_space(6)))

#define __global__
#define __aicore__
#define __cube__
#define __vector__
#define __mix__(cubes, vectors)
#define __simd_vf__ __attribute__((noinline, used))
#define __simd_callee__ __attribute__((always_inline))

namespace bisheng {

template <class T, class... Allowed>
concept OneOf = (std::is_same_v<T, Allowed> || ...);

// A number that only the vector unit and the cube can compute with.
template <int kFormat>
struct Byte {
  uint8_t bits;
};

// A register is a pointer into an address space of its own. So LLVM's IR has one value for each,
// which `registers.py` knows by its type.
template <class T>
struct Vector {
  __attribute__((address_space(100))) char* value;
};
struct Mask {
  __attribute__((address_space(101))) char* value;
};

// It is never defined, so the optimiser can neither drop nor move a call.
template <class Result, class... Operands>
Result vector_instruction(Operands...);

__simd_callee__ inline auto operand(auto given) {
  if constexpr (requires { given.value; }) return given.value;
  else return given;
}

template <class Register>
__simd_callee__ inline void write(Register& result, auto... operands) {
  result.value = vector_instruction<decltype(result.value)>(operand(operands)...);
}

__simd_callee__ inline void execute(auto... operands) {
  vector_instruction<void>(operand(operands)...);
}

// An instruction's modes are types, which TileLang's wrappers compare as constants.
enum Family { kMode, kOrder, kPosition, kSide, kHalf, kQuarter, kRounding, kSaturation, kBin, kPost,
              kPattern, kBarrier, kDistribution };

template <Family kFamily, int kValue>
struct Tag {
  constexpr bool operator==(Tag) const { return true; }
  template <int kOther>
  constexpr bool operator==(Tag<kFamily, kOther>) const { return false; }
};

template <Family kFamily>
struct Any {
  template <int kValue>
  constexpr Any(Tag<kFamily, kValue>) {}
};

}  // namespace bisheng

#define BISHENG_TAG(family, name) constexpr bisheng::Tag<bisheng::family, __COUNTER__> name {};
BISHENG_TAG(kMode, MODE_ZEROING) BISHENG_TAG(kMode, MODE_MERGING)
BISHENG_TAG(kOrder, INC_ORDER) BISHENG_TAG(kOrder, DEC_ORDER)
BISHENG_TAG(kPosition, POS_LOWEST) BISHENG_TAG(kPosition, POS_HIGHEST)
BISHENG_TAG(kSide, LOWER) BISHENG_TAG(kSide, HIGHER)
BISHENG_TAG(kHalf, PART_EVEN) BISHENG_TAG(kHalf, PART_ODD)
BISHENG_TAG(kQuarter, PART_P0) BISHENG_TAG(kQuarter, PART_P1)
BISHENG_TAG(kQuarter, PART_P2) BISHENG_TAG(kQuarter, PART_P3)
BISHENG_TAG(kRounding, ROUND_R)
BISHENG_TAG(kSaturation, RS_DISABLE) BISHENG_TAG(kSaturation, RS_ENABLE)
BISHENG_TAG(kBin, Bin_N0) BISHENG_TAG(kBin, Bin_N1)
BISHENG_TAG(kPost, POST_UPDATE)
BISHENG_TAG(kPattern, PAT_ALL) BISHENG_TAG(kPattern, PAT_VL1) BISHENG_TAG(kPattern, PAT_VL2)
BISHENG_TAG(kPattern, PAT_VL3) BISHENG_TAG(kPattern, PAT_VL4) BISHENG_TAG(kPattern, PAT_VL8)
BISHENG_TAG(kPattern, PAT_VL16) BISHENG_TAG(kPattern, PAT_VL32) BISHENG_TAG(kPattern, PAT_VL64)
BISHENG_TAG(kPattern, PAT_VL128)
BISHENG_TAG(kBarrier, VV_ALL) BISHENG_TAG(kBarrier, VST_VLD) BISHENG_TAG(kBarrier, VLD_VST)
BISHENG_TAG(kDistribution, DINTLV_B8)
BISHENG_TAG(kDistribution, DINTLV_B32)

using half = _Float16;
using bfloat16_t = __bf16;
using float8_e4m3_t = bisheng::Byte<0>;
using float8_e5m2_t = bisheng::Byte<1>;
using float8_e8m0_t = bisheng::Byte<2>;
using float4_e2m1x2_t = bisheng::Byte<3>;
using float4_e1m2x2_t = bisheng::Byte<4>;

using vector_bool = bisheng::Mask;
using vector_s8 = bisheng::Vector<int8_t>;
using vector_u8 = bisheng::Vector<uint8_t>;
using vector_s16 = bisheng::Vector<int16_t>;
using vector_u16 = bisheng::Vector<uint16_t>;
using vector_s32 = bisheng::Vector<int32_t>;
using vector_u32 = bisheng::Vector<uint32_t>;
using vector_s64 = bisheng::Vector<int64_t>;
using vector_u64 = bisheng::Vector<uint64_t>;
using vector_f16 = bisheng::Vector<half>;
using vector_bf16 = bisheng::Vector<bfloat16_t>;
using vector_f32 = bisheng::Vector<float>;
using vector_f8e4m3 = bisheng::Vector<float8_e4m3_t>;
using vector_f8e5m2 = bisheng::Vector<float8_e5m2_t>;
using vector_f8e8m0 = bisheng::Vector<float8_e8m0_t>;
using vector_f4e2m1x2 = bisheng::Vector<float4_e2m1x2_t>;
using vector_f4e1m2x2 = bisheng::Vector<float4_e1m2x2_t>;
using vector_uint16_t = vector_u16;
using vector_uint32_t = vector_u32;

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };

extern const int64_t block_idx;
extern const bool is_cube_core;
#define ASC_IS_AIC (is_cube_core)
#define ASC_IS_AIV (!is_cube_core)

template <class T>
T min(T, T);
template <class T>
T max(T, T);

namespace AscendC {}

// The built-in instructions that TileLang calls without a wrapper of CANN's. There is no form with
// MODE_MERGING: nothing shows that the compiler takes it, and `vsel` does the same.
namespace bisheng {

using Zeroing = std::remove_const_t<decltype(MODE_ZEROING)>;
template <class T>
concept NarrowFloat = OneOf<T, half, bfloat16_t, float8_e4m3_t>;
template <class T>
using Part = Any<sizeof(T) == 2 ? kHalf : kQuarter>;  // of a 32-bit lane

}  // namespace bisheng

template <bisheng::OneOf<half, bfloat16_t, float> T>
__simd_callee__ inline void vmula(bisheng::Vector<T>& sum, bisheng::Vector<T> a,
                                  bisheng::Vector<T> b, vector_bool mask, bisheng::Zeroing) {
  bisheng::write(sum, sum, a, b, mask);
}

// TileLang's header names it, but no kernel may call it until it is declared here.
void vmadd(auto...) = delete;

template <bisheng::NarrowFloat T>
__simd_callee__ inline void vcvt(vector_f32& wide, bisheng::Vector<T> narrow, vector_bool mask,
                                 bisheng::Part<T>, bisheng::Zeroing) {
  bisheng::write(wide, narrow, mask);
}

template <bisheng::NarrowFloat T>
__simd_callee__ inline void vcvt(bisheng::Vector<T>& narrow, vector_f32 wide, vector_bool mask,
                                 bisheng::Any<bisheng::kRounding>,
                                 bisheng::Any<bisheng::kSaturation>, bisheng::Part<T>,
                                 bisheng::Zeroing) {
  bisheng::write(narrow, wide, mask);
}

__simd_callee__ inline void vcvt(vector_f32& result, vector_s32 integers, vector_bool mask,
                                 bisheng::Any<bisheng::kRounding>, bisheng::Zeroing) {
  bisheng::write(result, integers, mask);
}
