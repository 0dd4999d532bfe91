// The copy pipes into and out of GM. Rates and latencies are those of TileLang's scheduler.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace model {
namespace {

constexpr int64_t kBlock = 32;
constexpr int64_t kMaxBursts = 4095;
constexpr int64_t kMaxBurstBytes = (1 << 21) - 1;

const uint8_t* at(const void* base, int64_t offset) {
  return static_cast<const uint8_t*>(base) + offset;
}

int64_t whole_blocks(int64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }

void require_bursts(const void* ub, int64_t bursts, int64_t burst_bytes, int64_t ub_stride) {
  require_range("the number of bursts", bursts, 1, kMaxBursts);
  require_range("the bytes in a burst", burst_bytes, 1, kMaxBurstBytes);
  require_aligned(ub, kBlock);
  if (ub_stride != burst_bytes && ub_stride % kBlock) {
    fault("misaligned: a stride of %ld bytes in UB is not a multiple of 32", ub_stride);
  }
}

void fill(uint8_t* bytes, int64_t size, uint32_t word) {
  for (int64_t i = 0; i < size; ++i) bytes[i] = word >> 8 * (i % 4);
}

}  // namespace

// Each burst is padded to whole blocks, or only the last if they lie end to end in UB. Padding that
// wasn't asked for is a dummy value on the chip, and poison here.
void copy_gm2ub(void* dst, const void* src, int64_t element_bytes, int64_t bursts,
                int64_t burst_bytes, int64_t left_padding, int64_t right_padding,
                bool constant_padding, int64_t src_stride, int64_t dst_stride) {
  decode("asc_copy_gm2ub_align", kVectorCore);
  require_bursts(dst, bursts, burst_bytes, dst_stride);
  require_aligned(src, element_bytes);
  require_range("the bytes of left padding", left_padding * element_bytes, 0, kBlock);
  require_range("the bytes of right padding", right_padding * element_bytes, 0, kBlock);
  const int64_t left = left_padding * element_bytes, right = right_padding * element_bytes;
  const bool is_asked_for = constant_padding || left + right > 0;
  const uint32_t pad = is_asked_for ? this_core().pad_word : machine->launch->poison * 0x01010101u;
  issue(PIPE_MTE2, [=] {
    for (int64_t i = 0; i < bursts; ++i) {
      const int64_t offset = i * dst_stride, end = offset + left + burst_bytes + right;
      const bool is_padded = dst_stride != burst_bytes || i == bursts - 1;
      const int64_t size = (is_padded ? whole_blocks(end) : end) - offset;
      uint8_t* to = on_chip(core(), UB, at(dst, offset), size, true);
      fill(to, left, pad);
      memcpy(to + left, in_global(at(src, i * src_stride), burst_bytes, false), burst_bytes);
      fill(to + left + burst_bytes, size - left - burst_bytes, pad);
    }
    occupy(std::max(13.0, bursts * burst_bytes / 50.0), 90);
  });
}

// Row r of the c-th strip of 32 bytes lands at block c * strip_stride + r * row_stride. A short
// last strip is filled with zeros.
void copy_gm2l1(void* dst, const void* src, int64_t src_stride, int64_t rows, int64_t row_bytes,
                int64_t src_matrix_stride, bool small_c0) {
  decode("asc_copy_gm2l1_nd2nz", kCubeCore);
  if (small_c0) fault("unknown intrinsic: the model has no small C0 mode");
  if (!this_core().nz_parameters) fault("bad operand: asc_set_gm2l1_nz_para was never called");
  require_range("the number of rows", rows, 1, UINT16_MAX);
  require_aligned(dst, kBlock);
  issue(PIPE_MTE2, [=, parameters = *this_core().nz_parameters] {
    const auto [matrices, row_stride, strip_stride, matrix_stride] = parameters;
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      for (int64_t row = 0; row < rows; ++row) {
        const uint8_t* from =
            in_global(at(src, matrix * src_matrix_stride + row * src_stride), row_bytes, false);
        for (int64_t byte = 0; byte < row_bytes; byte += kBlock) {
          const int64_t block =
              matrix * matrix_stride + byte / kBlock * strip_stride + row * row_stride;
          uint8_t* to = on_chip(0, L1, at(dst, block * kBlock), kBlock, true);
          memset(to, 0, kBlock);
          memcpy(to, from + byte, std::min(kBlock, row_bytes - byte));
        }
      }
    }
    occupy(std::max(64.0, matrices * rows * row_bytes / 100.0), 190);
  });
}

// On MTE2, as TileLang schedules it.
void fill_l1(void* dst, uint32_t word, asc_fill_value_config config) {
  decode("asc_fill_l1", kCubeCore);
  for (uint64_t field : {config.repeat, config.blk_num, config.dst_gap}) {
    require_range("each field of the configuration", field, 0, INT16_MAX);
  }
  require_aligned(dst, kBlock);
  issue(PIPE_MTE2, [=] {
    const int64_t size = config.blk_num * kBlock, stride = size + config.dst_gap * kBlock;
    for (uint64_t i = 0; size > 0 && i < config.repeat; ++i) {
      fill(on_chip(0, L1, at(dst, i * stride), size, true), size, word);
    }
    occupy(config.repeat * size / 256.0, 5);
  });
}

}  // namespace model

using namespace model;

void asc_set_copy_pad_val(uint8_t bits) { this_core().pad_word = bits * 0x01010101u; }
void asc_set_copy_pad_val(uint16_t bits) { this_core().pad_word = bits * 0x00010001u; }
void asc_set_copy_pad_val(uint32_t bits) { this_core().pad_word = bits; }

void asc_set_gm2l1_nz_para(int64_t matrices, int64_t row_stride, int64_t strip_stride,
                           int64_t matrix_stride) {
  decode(__func__, kCubeCore);
  this_core().nz_parameters = {matrices, row_stride, strip_stride, matrix_stride};
  for (int64_t field : *this_core().nz_parameters)
    require_range("each field", field, 0, UINT16_MAX);
}

void asc_copy_ub2gm_align(void* dst, const void* src, int64_t bursts, int64_t burst_bytes,
                          asc_store_l2_cache_mode, int64_t dst_stride, int64_t src_stride) {
  decode(__func__, kVectorCore);
  require_bursts(src, bursts, burst_bytes, src_stride);
  issue(PIPE_MTE3, [=] {
    for (int64_t i = 0; i < bursts; ++i) {
      const uint8_t* from = on_chip(core(), UB, at(src, i * src_stride), burst_bytes, false);
      memcpy(in_global(at(dst, i * dst_stride), burst_bytes, true), from, burst_bytes);
    }
    const double rate = bursts == 1 ? 57.5 : burst_bytes >= 128 ? 43 : 20;
    occupy(std::max(10.0, bursts * burst_bytes / rate), 180);
  });
}
