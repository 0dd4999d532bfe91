// The instructions of a vector function. Each only says which registers it reads and writes.
#pragma once

namespace bisheng {

// The element types for which the vendor declares each family of instructions.
template <class T>
concept Integer = OneOf<T, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t>;
template <class T>
concept Float = OneOf<T, half, float>;
template <class T>
concept NoBf16 = Integer<T> || Float<T>;
template <class T>
concept Number = NoBf16<T> || OneOf<T, bfloat16_t>;
template <class T>
concept Wide = Number<T> && sizeof(T) > 1;
template <class T>
concept WideNoBf16 = Wide<T> && NoBf16<T>;
template <class T>
concept Signed = Float<T> || OneOf<T, int8_t, int16_t, int32_t>;
template <class T>
concept Word = OneOf<T, int32_t, uint32_t>;
template <class T>
concept Movable = Number<T> || OneOf<T, float8_e4m3_t>;
template <class T>
concept Narrow = Movable<T> && sizeof(T) == 1;

template <class T>
using Scalar = std::type_identity_t<T>;  // converts its argument, as a plain overload would
template <int kBytes>
using Unsigned =
    std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
template <class T>
using Index = Vector<Unsigned<sizeof(T) == 1 ? 2 : sizeof(T)>>;  // of an element in UB

}  // namespace bisheng

using bisheng::Mask;
using bisheng::Vector;

#define INSTRUCTION __simd_callee__ inline void
#define FOR(Types) template <bisheng::Types T> INSTRUCTION

#define UNARY(name, Types) \
  FOR(Types) name(Vector<T>& r, Vector<T> a, Mask m) { bisheng::write(r, a, m); }
UNARY(asc_abs, Signed)
UNARY(asc_neg, Signed)
UNARY(asc_not, NoBf16)
UNARY(asc_exp, Float)
UNARY(asc_sqrt, Float)
UNARY(asc_ln, Float)
UNARY(asc_duplicate, Movable)
UNARY(asc_reduce_max, WideNoBf16)
UNARY(asc_reduce_min, WideNoBf16)
UNARY(asc_reduce_sum, Word)
UNARY(asc_reduce_sum, Float)
INSTRUCTION asc_reduce_sum(vector_s32& r, vector_s16 a, Mask m) { bisheng::write(r, a, m); }

#define BINARY(name, Types) \
  FOR(Types) name(Vector<T>& r, Vector<T> a, Vector<T> b, Mask m) { bisheng::write(r, a, b, m); }
BINARY(asc_add, Number)
BINARY(asc_sub, Number)
BINARY(asc_mul, Wide)
BINARY(asc_div, WideNoBf16)
BINARY(asc_max, Number)
BINARY(asc_min, Number)
BINARY(asc_and, Movable)
BINARY(asc_or, NoBf16)
BINARY(asc_xor, Integer)
BINARY(asc_select, Movable)

#define WITH_SCALAR(name, Types, Type) \
  FOR(Types) name(Vector<T>& r, Vector<T> a, Type b, Mask m) { bisheng::write(r, a, b, m); }
WITH_SCALAR(asc_add_scalar, Number, bisheng::Scalar<T>)
WITH_SCALAR(asc_mul_scalar, WideNoBf16, bisheng::Scalar<T>)
WITH_SCALAR(asc_max_scalar, Number, bisheng::Scalar<T>)
WITH_SCALAR(asc_min_scalar, NoBf16, bisheng::Scalar<T>)
WITH_SCALAR(asc_shiftleft_scalar, Integer, int16_t)
WITH_SCALAR(asc_shiftright_scalar, Integer, int16_t)

#define COMPARE(name, Types)                                                                 \
  FOR(Types) name(Mask& r, Vector<T> a, Vector<T> b, Mask m) { bisheng::write(r, a, b, m); } \
  FOR(Number) name##_scalar(Mask& r, Vector<T> a, bisheng::Scalar<T> b, Mask m) {            \
    bisheng::write(r, a, b, m);                                                              \
  }
COMPARE(asc_eq, Number)
COMPARE(asc_ne, NoBf16)
COMPARE(asc_lt, Number)
COMPARE(asc_le, Number)
COMPARE(asc_gt, Number)
COMPARE(asc_ge, Number)

FOR(Integer) asc_shiftright(Vector<T>& r, Vector<T> a, Vector<std::make_signed_t<T>> by, Mask m) {
  bisheng::write(r, a, by, m);
}
FOR(Float) asc_axpy(Vector<T>& sum, Vector<T> a, bisheng::Scalar<T> factor, Mask m) {
  bisheng::write(sum, sum, a, factor, m);
}
FOR(Word) asc_mull(Vector<T>& low, Vector<T>& high, Vector<T> a, Vector<T> b, Mask m) {
  bisheng::write(low, a, b, m);
  bisheng::write(high, a, b, m);
}

// Across lanes.
FOR(Signed) asc_arange(Vector<T>& r, bisheng::Scalar<T> first) { bisheng::write(r, first); }
FOR(Movable) asc_duplicate_scalar(Vector<T>& r, bisheng::Scalar<T> value, Mask m) {
  bisheng::write(r, value, m);
}
FOR(Integer) asc_unsqueeze(Vector<T>& r, Mask m) { bisheng::write(r, r, m); }
template <bisheng::Movable T>
  requires(!std::is_same_v<T, float>)
INSTRUCTION asc_gather(Vector<T>& r, Vector<T> a, Vector<bisheng::Unsigned<sizeof(T)>> lanes) {
  bisheng::write(r, a, lanes);
}

#define TWO_RESULTS(name)                                                          \
  FOR(Movable) name(Vector<T>& first, Vector<T>& second, Vector<T> a, Vector<T> b) { \
    bisheng::write(first, a, b);                                                   \
    bisheng::write(second, a, b);                                                  \
  }
TWO_RESULTS(asc_intlv)
TWO_RESULTS(asc_deintlv)

#define UNPACK(name)                                                             \
  INSTRUCTION name(vector_u16& r, vector_u8 a) { bisheng::write(r, a); }         \
  INSTRUCTION name(vector_s16& r, vector_s8 a) { bisheng::write(r, a); }         \
  INSTRUCTION name(vector_u32& r, vector_u16 a) { bisheng::write(r, a); }        \
  INSTRUCTION name(vector_s32& r, vector_s16 a) { bisheng::write(r, a); }        \
  INSTRUCTION name(Mask& r, Mask a) { bisheng::write(r, a); }
UNPACK(asc_unpack_lower)
UNPACK(asc_unpack_upper)

#define HISTOGRAM(name) \
  INSTRUCTION name(vector_u16& bins, vector_u8 a, Mask m) { bisheng::write(bins, bins, a, m); }
HISTOGRAM(asc_cumulative_histogram_bin0)
HISTOGRAM(asc_cumulative_histogram_bin1)
HISTOGRAM(asc_frequency_histogram_bin0)
HISTOGRAM(asc_frequency_histogram_bin1)

// Masks.
#define MASKS(width)                                                                      \
  __simd_callee__ inline Mask asc_create_mask_##width(bisheng::Any<bisheng::kPattern>) {  \
    Mask r;                                                                               \
    return bisheng::write(r), r;                                                          \
  }                                                                                       \
  __simd_callee__ inline Mask asc_update_mask_##width(uint32_t& lanes) {                  \
    Mask r;                                                                               \
    return bisheng::write(r, lanes), r;                                                   \
  }                                                                                       \
  void asc_intlv_##width(Mask&, Mask&, Mask, Mask);                                       \
  void asc_deintlv_##width(Mask&, Mask&, Mask, Mask);
MASKS(b8)
MASKS(b16)
MASKS(b32)

#define OF_MASKS(name) \
  INSTRUCTION name(Mask& r, Mask a, Mask b, Mask m) { bisheng::write(r, a, b, m); }
OF_MASKS(asc_and)
OF_MASKS(asc_or)
OF_MASKS(asc_xor)
OF_MASKS(asc_select)
INSTRUCTION asc_not(Mask& r, Mask a, Mask m) { bisheng::write(r, a, m); }

// Loads and stores.
#define LOAD(name, Types) \
  FOR(Types) name(Vector<T>& r, __ubuf__ T* from, int32_t at) { bisheng::write(r, from, at); }
LOAD(asc_loadalign, Movable)
LOAD(asc_loadalign_brc_elem, Movable)
LOAD(asc_loadalign_unpack, Movable)
LOAD(asc_loadalign_unpack4, Narrow)

FOR(Movable) asc_loadalign_deintlv(Vector<T>& even, Vector<T>& odd, __ubuf__ T* from) {
  bisheng::write(even, from);
  bisheng::write(odd, from);
}
FOR(Wide) asc_gather(Vector<T>& r, __ubuf__ T* from, bisheng::Index<T> index, Mask m) {
  bisheng::write(r, from, index, m);
}
FOR(Number) asc_scatter(__ubuf__ T* to, Vector<T> a, bisheng::Index<T> index, Mask m) {
  bisheng::execute(to, a, index, m);
}

#define STORE(name, Types)                                             \
  FOR(Types) name(__ubuf__ T* to, Vector<T> a, int32_t offset, Mask m) { \
    bisheng::execute(to, a, offset, m);                                \
  }
STORE(asc_storealign, Movable)
STORE(asc_storealign_pack, Wide)
STORE(asc_storealign_pack_quarter, Word)

FOR(Movable) asc_storealign(__ubuf__ T* to, Vector<T> a, uint16_t block_stride,
                            uint16_t repeat_stride, Mask m) {
  bisheng::execute(to, a, block_stride, repeat_stride, m);
}
FOR(Movable) asc_storealign_1st(__ubuf__ T* to, Vector<T> a, int32_t offset) {
  bisheng::execute(to, a, offset);
}
INSTRUCTION asc_mem_bar(bisheng::Any<bisheng::kBarrier>) { bisheng::execute(); }

// TileLang's header must find these, though no kernel calls them. One that did would be refused for
// a call that is no vector instruction.
void asc_loadalign(Mask&, __ubuf__ uint32_t*, int32_t);
void asc_loadalign_upsample(Mask&, __ubuf__ uint32_t*, int32_t);
void asc_loadalign_downsample(Mask&, __ubuf__ uint32_t*, int32_t);
void asc_storealign(__ubuf__ uint32_t*, Mask, int32_t);
void asc_storealign_pack(__ubuf__ uint32_t*, Mask, int32_t);
void asc_storealign_intlv(__ubuf__ uint32_t*, vector_u32, vector_u32);
void asc_pack_to_low(Mask&, Mask);
void asc_pack_to_high(Mask&, Mask);
