// Instructions between registers and UB. Offsets and indices count elements.
#pragma once

#include "model/registers.h"

// Within a vector function, loads and stores are out of order unless a barrier lies between.
enum MemoryBarrier { VV_ALL, VST_VLD, VLD_VST, VST_VST };
void asc_mem_bar(MemoryBarrier barrier);

namespace model {

// The register that the running load or store goes through, or 0 if the source doesn't name one.
extern uint32_t named_register;

// The host address of bytes in UB, after every check.
const void* vector_load(const void* address, size_t size, size_t alignment);
void* vector_store(void* address, size_t size, size_t alignment);
void require_aligned(const void* address, size_t alignment);

// Fills dst with element(bytes, i), from `size` bytes at src.
template <class T, class Element>
void load_lanes(Vector<T>& dst, const T* src, size_t size, size_t alignment, Element element) {
  vector_work.load += (size + kRegisterBytes - 1) / kRegisterBytes;
  const T* bytes = static_cast<const T*>(vector_load(src, size, alignment));
  for (int i = 0; i < kLanes<T>; ++i) dst[i] = element(bytes, i);
}

// Stores the low `Stored` of each active lane from `begin` to `limit`, one after another.
template <class Stored, class T>
void store_lanes(void* dst, const Vector<T>& src, const Mask& mask, int begin = 0,
                 int limit = kLanes<T>) {
  require_aligned(dst, kBlockBytes);
  const auto& lanes = reinterpret_cast<const Vector<Unsigned<sizeof(T)>>&>(src);
  for (int first = begin, end; first < limit; first = end + 1) {
    for (end = first; end < limit && mask.active<T>(end);) ++end;
    if (end == first) continue;
    Stored* address = static_cast<Stored*>(dst) + first - begin;
    auto* run = static_cast<Stored*>(vector_store(address, (end - first) * sizeof(Stored), 1));
    for (int i = first; i < end; ++i) run[i - first] = Stored(lanes[i]);
  }
}

template <Movable T>
void asc_loadalign(Vector<T>& dst, const T* src, int32_t offset) {
  load_lanes(dst, src + offset, kRegisterBytes, kBlockBytes, [](auto p, int i) { return p[i]; });
}

template <Movable T>
void asc_loadalign_brc_elem(Vector<T>& dst, const T* src, int32_t offset) {
  load_lanes(dst, src + offset, sizeof(T), sizeof(T), [](auto p, int) { return p[0]; });
}

template <Movable T>
void asc_loadalign_brc_datablock(Vector<T>& dst, const T* src, int32_t offset) {
  load_lanes(dst, src + offset, kBlockBytes, kBlockBytes,
             [](auto p, int i) { return p[i % (kBlockBytes / sizeof(T))]; });
}

template <Multipliable T>
void asc_loadalign_brc_elem2datablock(Vector<T>& dst, const T* src, int32_t offset) {
  constexpr size_t kSize = kRegisterBytes / kBlockBytes * sizeof(T);
  load_lanes(dst, src + offset, kSize, kSize,
             [](auto p, int i) { return p[i / (kBlockBytes / sizeof(T))]; });
}

// Each element goes to the bottom of a lane twice as wide, over zeros.
template <Movable T>
void asc_loadalign_unpack(Vector<T>& dst, const T* src, int32_t offset) {
  load_lanes(dst, src + offset, kRegisterBytes / 2, kBlockBytes,
             [](auto p, int i) { return i % 2 ? T{} : p[i / 2]; });
}

template <class T>
  requires(sizeof(T) == 1)
void asc_loadalign_unpack4(Vector<T>& dst, const T* src, int32_t offset) {
  load_lanes(dst, src + offset, kRegisterBytes / 4, kBlockBytes,
             [](auto p, int i) { return i % 4 ? T{} : p[i / 4]; });
}

template <Movable T>
  requires(sizeof(T) <= 2)
void asc_loadalign_upsample(Vector<T>& dst, const T* src, int32_t offset) {
  load_lanes(dst, src + offset, kRegisterBytes / 2, kBlockBytes,
             [](auto p, int i) { return p[i / 2]; });
}

template <Movable T>
  requires(sizeof(T) <= 2)
void asc_loadalign_downsample(Vector<T>& dst, const T* src, int32_t offset) {
  load_lanes(dst, src + offset, 2 * kRegisterBytes, kBlockBytes,
             [](auto p, int i) { return p[2 * i]; });
}

// Each loads from src, and then moves it on.
#define MODEL_POST_UPDATE(name)                                   \
  template <class T>                                              \
  void name##_postupdate(Vector<T>& dst, T*& src, int32_t step) { \
    name(dst, src, 0);                                            \
    src += step;                                                  \
  }
MODEL_POST_UPDATE(asc_loadalign)
MODEL_POST_UPDATE(asc_loadalign_brc_elem)
MODEL_POST_UPDATE(asc_loadalign_brc_datablock)
MODEL_POST_UPDATE(asc_loadalign_brc_elem2datablock)
MODEL_POST_UPDATE(asc_loadalign_unpack)
MODEL_POST_UPDATE(asc_loadalign_unpack4)
MODEL_POST_UPDATE(asc_loadalign_upsample)
MODEL_POST_UPDATE(asc_loadalign_downsample)
#undef MODEL_POST_UPDATE

template <Movable T>
void asc_loadalign_deintlv(Vector<T>& even, Vector<T>& odd, const T* src, int32_t offset = 0) {
  vector_work.load += 2;
  auto* both = static_cast<const T*>(vector_load(src + offset, 2 * kRegisterBytes, kBlockBytes));
  for (int i = 0; i < kLanes<T>; ++i) even[i] = both[2 * i], odd[i] = both[2 * i + 1];
}

template <class Stored, class T>
void gather(Vector<T>& dst, const void* base, const Vector<Unsigned<sizeof(T)>>& index,
            const Mask& mask) {
  vector_work.load += kDouble;
  require_aligned(base, kBlockBytes);
  for (int i = 0; i < kLanes<T>; ++i) {
    const Stored* address = static_cast<const Stored*>(base) + index[i];
    if (mask.active<T>(i))
      dst[i] = *static_cast<const Stored*>(vector_load(address, sizeof(Stored), 1));
    else
      dst[i] = {};
  }
}

template <Multipliable T>
void asc_gather(Vector<T>& dst, const T* base, const Vector<Unsigned<sizeof(T)>>& index,
                const Mask& mask) {
  gather<T>(dst, base, index, mask);
}

// Each byte goes into 16 bits, under zeros even if it is negative.
template <OneOf<int16_t, uint16_t> T>
void asc_gather(Vector<T>& dst, const OneOf<int8_t, uint8_t> auto* base, const vector_u16& index,
                const Mask& mask) {
  gather<uint8_t>(dst, base, index, mask);
}

template <Movable T>
void asc_storealign(T* dst, const Vector<T>& src, int32_t offset, const Mask& mask) {
  vector_work.store += 1;
  store_lanes<Unsigned<sizeof(T)>>(dst + offset, src, mask);
}

// The register's blocks go `block_stride` apart. That and the offset count blocks.
template <Movable T>
void asc_storealign(T* dst, const Vector<T>& src, uint16_t block_stride, uint16_t offset,
                    const Mask& mask) {
  vector_work.store += kDouble;
  for (int block = 0; block < kRegisterBytes / kBlockBytes; ++block) {
    store_lanes<Unsigned<sizeof(T)>>(dst + (offset + block * block_stride) * kBlockLanes<T>, src,
                                     mask, block * kBlockLanes<T>, (block + 1) * kBlockLanes<T>);
  }
}

template <Movable T>
void asc_storealign_postupdate(T*& dst, const Vector<T>& src, uint16_t block_stride, uint16_t step,
                               const Mask& mask) {
  asc_storealign(dst, src, block_stride, 0, mask);
  dst += step * kBlockLanes<T>;
}

template <OneOf<uint16_t, uint32_t> T>
void asc_storealign_pack(T* dst, const Vector<T>& src, int32_t offset, const Mask& mask) {
  vector_work.store += 1;
  store_lanes<Unsigned<sizeof(T) / 2>>(dst + offset, src, mask);
}

template <OneOf<int32_t, uint32_t, float> T>
void asc_storealign_pack_quarter(T* dst, const Vector<T>& src, int32_t offset, const Mask& mask) {
  vector_work.store += 1;
  store_lanes<uint8_t>(dst + offset, src, mask);
}

template <Movable T>
void asc_storealign_1st(T* dst, const Vector<T>& src, int32_t offset) {
  vector_work.store += 1;
  *static_cast<T*>(vector_store(dst + offset, sizeof(T), sizeof(T))) = src[0];
}

template <Movable T>
void asc_storealign_intlv(T* dst, const Vector<T>& even, const Vector<T>& odd) {
  vector_work.store += 2;
  T* both = static_cast<T*>(vector_store(dst, 2 * kRegisterBytes, kBlockBytes));
  for (int i = 0; i < kLanes<T>; ++i) both[2 * i] = even[i], both[2 * i + 1] = odd[i];
}

// Which of two equal indices wins is undefined, and is reported as two unordered stores.
template <Multipliable T>
void asc_scatter(T* base, const Vector<T>& src, const Vector<Unsigned<sizeof(T)>>& index,
                 const Mask& mask) {
  vector_work.store += kDouble;
  require_aligned(base, kBlockBytes);
  for (int i = 0; i < kLanes<T>; ++i) {
    if (mask.active<T>(i)) *static_cast<T*>(vector_store(base + index[i], sizeof(T), 1)) = src[i];
  }
}

}  // namespace model
