// Instructions that move values between lanes.
#pragma once

#include <limits>

#include "model/register_compute.h"

namespace model {

template <class T>
using Widened = std::conditional_t<std::is_signed_v<T>, std::make_signed_t<Unsigned<2 * sizeof(T)>>,
                                   Unsigned<2 * sizeof(T)>>;

template <Movable T>
void asc_duplicate(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  zeroing(dst, mask, kSingle, [&](int) { return src[0]; });
}

template <Movable T>
void asc_duplicate_highest(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  zeroing(dst, mask, kSingle, [&](int) { return src[kLanes<T> - 1]; });
}

// An index past the last lane wraps round.
template <Movable T>
void asc_gather(Vector<T>& dst, Vector<T> src, const Vector<Unsigned<sizeof(T)>>& index) {
  vector_work.compute += kPermute;
  for (int i = 0; i < kLanes<T>; ++i) dst[i] = src[index[i] % kLanes<T>];
}

template <class T>
concept Reducible = OneOf<T, int16_t, uint16_t, int32_t, uint32_t, half, float>;

// Reduces each run of `width` lanes, neighbours first, into the lowest lanes. The rest are zeroed.
template <class Result, class T, class Combine>
void reduce(Vector<Result>& dst, const Vector<T>& src, const Mask& mask, int width, Result identity,
            Combine combine) {
  vector_work.compute += kSingle;
  Result values[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) values[i] = mask.active<T>(i) ? Result(src[i]) : identity;
  const int results = kLanes<T> / width;
  for (int count = kLanes<T> / 2; count >= results; count /= 2) {
    for (int i = 0; i < count; ++i) values[i] = combine(values[2 * i], values[2 * i + 1]);
  }
  dst = {};
  for (int i = 0; i < results; ++i) dst[i] = finished<Result>(values[i]);
}

// 16-bit integers are summed in 32 bits.
template <class Sum, class T>
void sum(Vector<Sum>& dst, const Vector<T>& src, const Mask& mask, int width) {
  reduce(dst, src, mask, width, Sum(0), [](Wide<Sum> a, Wide<Sum> b) { return a + b; });
}

template <bool kIsMaximum, class T>
void extreme(Vector<T>& dst, const Vector<T>& src, const Mask& mask, int width) {
  T identity;
  if constexpr (Integer<T>) {
    identity = kIsMaximum ? std::numeric_limits<T>::min() : std::numeric_limits<T>::max();
  } else {
    identity = kIsMaximum ? -__builtin_inff() : __builtin_inff();
  }
  reduce(dst, src, mask, width, identity, kIsMaximum ? maximum<T> : minimum<T>);
}

// The extreme in lane 0, and in lane 1 the bits of its lowest index. A NaN wins.
template <bool kIsMaximum, class T>
void extreme_and_index(Vector<T>& dst, Vector<T> src, const Mask& mask) {
  using Bits = Unsigned<sizeof(T)>;
  extreme<kIsMaximum>(dst, src, mask, kLanes<T>);
  for (int i = kLanes<T> - 1; i >= 0; --i) {
    const bool is_same = std::bit_cast<Bits>(src[i]) == std::bit_cast<Bits>(dst[0]);
    if (mask.active<T>(i) && (is_same || src[i] != src[i])) dst[1] = std::bit_cast<T>(Bits(i));
  }
}

template <class Sum, Reducible T>
void asc_reduce_sum(Vector<Sum>& dst, const Vector<T>& src, const Mask& mask) {
  sum(dst, src, mask, kLanes<T>);
}

template <class Sum, Reducible T>
void asc_reduce_sum_datablock(Vector<Sum>& dst, const Vector<T>& src, const Mask& mask) {
  sum(dst, src, mask, kBlockLanes<T>);
}

template <Real T>
void asc_pair_reduce_sum(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  sum(dst, src, mask, 2);
}

template <Reducible T>
void asc_reduce_max(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  extreme_and_index<true>(dst, src, mask);
}

template <Reducible T>
void asc_reduce_min(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  extreme_and_index<false>(dst, src, mask);
}

template <Reducible T>
void asc_reduce_max_datablock(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  extreme<true>(dst, src, mask, kBlockLanes<T>);
}

template <Reducible T>
void asc_reduce_min_datablock(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  extreme<false>(dst, src, mask, kBlockLanes<T>);
}

// Packs the active lanes to the bottom.
template <Number T>
void asc_squeeze(Vector<T>& dst, const Vector<T>& src, const Mask& mask) {
  vector_work.compute += kSqueeze;
  Vector<T> result{};
  for (int i = 0, count = 0; i < kLanes<T>; ++i) {
    if (mask.active<T>(i)) result[count++] = src[i];
  }
  dst = result;
}

// In every lane, the number of active lanes below it.
template <Integer T>
void asc_unsqueeze(Vector<T>& dst, const Mask& mask) {
  vector_work.compute += kPermute;
  for (int i = 0, count = 0; i < kLanes<T>; count += mask.active<T>(i++)) dst[i] = count;
}

template <class T>
void unpack(Vector<Widened<T>>& dst, const Vector<T>& src, int first) {
  vector_work.compute += kSingle;
  for (int i = 0; i < kLanes<T> / 2; ++i) dst[i] = src[first + i];
}

template <OneOf<int8_t, uint8_t, int16_t, uint16_t> T>
void asc_unpack_lower(Vector<Widened<T>>& dst, const Vector<T>& src) {
  unpack(dst, src, 0);
}

template <OneOf<int8_t, uint8_t, int16_t, uint16_t> T>
void asc_unpack_upper(Vector<Widened<T>>& dst, const Vector<T>& src) {
  unpack(dst, src, kLanes<T> / 2);
}

// The low half of each lane goes into one half of dst, and the other half is zeroed.
template <class T>
void pack(Vector<Unsigned<sizeof(T) / 2>>& dst, const Vector<T>& src, int first) {
  vector_work.compute += kSingle;
  dst = {};
  for (int i = 0; i < kLanes<T>; ++i) dst[first + i] = src[i];
}

template <OneOf<int16_t, uint16_t, int32_t, uint32_t> T>
void asc_pack_to_low(Vector<Unsigned<sizeof(T) / 2>>& dst, Vector<T> src) {
  pack(dst, src, 0);
}

template <OneOf<int16_t, uint16_t, int32_t, uint32_t> T>
void asc_pack_to_high(Vector<Unsigned<sizeof(T) / 2>>& dst, Vector<T> src) {
  pack(dst, src, kLanes<T>);
}

template <Movable T>
void asc_intlv(Vector<T>& low, Vector<T>& high, Vector<T> even, Vector<T> odd) {
  vector_work.compute += kSingle;
  for (int i = 0; i < kLanes<T>; ++i) {
    const Vector<T>& src = i % 2 ? odd : even;
    low[i] = src[i / 2];
    high[i] = src[(kLanes<T> + i) / 2];
  }
}

template <Movable T>
void asc_deintlv(Vector<T>& even, Vector<T>& odd, Vector<T> low, Vector<T> high) {
  vector_work.compute += kSingle;
  for (int i = 0; i < kLanes<T>; ++i) {
    const Vector<T>& src = i < kLanes<T> / 2 ? low : high;
    even[i] = src[2 * i % kLanes<T>];
    odd[i] = src[2 * i % kLanes<T> + 1];
  }
}

// Adds to bin i the number of active bytes that equal `first + i` or, if cumulative, don't exceed
// it.
inline void histogram(vector_u16& bins, const vector_u8& src, const Mask& mask, int first,
                      bool cumulative) {
  vector_work.compute += kHistogram;
  uint16_t counts[256] = {};
  for (int i = 0; i < kRegisterBytes; ++i) counts[src[i]] += mask.bit[i];
  for (int i = 1; cumulative && i < first + 128; ++i) counts[i] += counts[i - 1];
  for (int i = 0; i < 128; ++i) bins[i] += counts[first + i];
}

}  // namespace model

#define MODEL_HISTOGRAM(name, first, cumulative)                                      \
  inline void name(vector_u16& bins, const vector_u8& src, const vector_bool& mask) { \
    model::histogram(bins, src, mask, first, cumulative);                             \
  }
MODEL_HISTOGRAM(asc_frequency_histogram_bin0, 0, false)
MODEL_HISTOGRAM(asc_frequency_histogram_bin1, 128, false)
MODEL_HISTOGRAM(asc_cumulative_histogram_bin0, 0, true)
MODEL_HISTOGRAM(asc_cumulative_histogram_bin1, 128, true)
#undef MODEL_HISTOGRAM
