// Copies between GM, UB and L1. Rates and latencies are those of TileLang's scheduler.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace model {
namespace {

constexpr int64_t kMaxBursts = 4095;
constexpr int64_t kMaxL1Rows = 16384;
constexpr int64_t kMaxBurstBytes = (1 << 21) - 1;

// A copy of no bursts, or of empty ones, does nothing.
bool has_bursts(const void* ub, int64_t bursts, int64_t burst_bytes, int64_t ub_stride) {
  require_range("the number of bursts", bursts, 0, kMaxBursts);
  require_range("the bytes in a burst", burst_bytes, 0, kMaxBurstBytes);
  if (bursts == 0 || burst_bytes == 0) return false;
  require_aligned(ub, kBlock);
  if (ub_stride != burst_bytes && ub_stride % kBlock) {
    fault("misaligned: a stride of %ld bytes in UB is not a multiple of 32", ub_stride);
  }
  return true;
}

void fill(uint8_t* bytes, int64_t size, uint32_t word) {
  for (int64_t i = 0; i < size; ++i) bytes[i] = word >> 8 * (i % 4);
}

}  // namespace

// Each burst is padded to whole blocks, or only the last if they lie end to end in UB. Padding that
// wasn't asked for is a dummy value on the chip, and poison here.
void copy_gm2ub(void* dst, const void* src, int64_t element_bytes, int64_t bursts,
                int64_t burst_bytes, int64_t left_padding, int64_t right_padding,
                bool constant_padding, asc_load_l2_cache_mode mode, int64_t src_stride,
                int64_t dst_stride) {
  decode("asc_copy_gm2ub_align", kVectorCore);
  if (!has_bursts(dst, bursts, burst_bytes, dst_stride)) return;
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
      const int64_t size = (is_padded ? round_up(end, kBlock) : end) - offset;
      uint8_t* to = on_chip(core(), UB, at(dst, offset), size, true);
      const uint8_t* from = in_global(at(src, i * src_stride), burst_bytes, kRead, int(mode));
      fill(to, left, pad);
      memcpy(to + left, from, burst_bytes);
      fill(to + left + burst_bytes, size - left - burst_bytes, pad);
    }
    occupy(std::max(13.0, bursts * burst_bytes / 50.0), 90);
  });
}

// Row r of the c-th strip of 32 bytes lands at block c * strip_stride + r * row_stride. A short
// last strip is filled with zeros. GM holds the matrix by rows, or by columns.
void copy_gm2l1(void* dst, const void* src, int64_t element_bytes, bool by_columns,
                int64_t src_stride, asc_load_l2_cache_mode mode, int64_t rows, int64_t columns,
                int64_t src_matrix_stride, bool small_c0) {
  decode(by_columns ? "asc_copy_gm2l1_dn2nz" : "asc_copy_gm2l1_nd2nz", kCubeCore);
  if (small_c0) fault("unknown intrinsic: the model has no small C0 mode");
  if (!this_core().nz_parameters) fault("bad operand: asc_set_gm2l1_nz_para was never called");
  require_range("the number of rows", rows, 0, kMaxL1Rows);
  require_range("the number of columns", columns, 0, kMaxBurstBytes);
  if (rows == 0 || columns == 0) return;
  require_aligned(dst, kBlock);
  issue(PIPE_MTE2, [=, parameters = *this_core().nz_parameters] {
    const auto [matrices, row_stride, strip_stride, matrix_stride] = parameters;
    const int64_t row_bytes = columns * element_bytes;
    std::vector<uint8_t> transposed(by_columns * rows * row_bytes);
    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      auto line = [&](int64_t index, int64_t elements) {
        const uint8_t* start = at(src, matrix * src_matrix_stride + index * src_stride);
        return in_global(start, elements * element_bytes, kRead, int(mode));
      };
      for (int64_t column = 0; by_columns && column < columns; ++column) {
        const uint8_t* from = line(column, rows);
        for (int64_t row = 0; row < rows; ++row) {
          memcpy(&transposed[(row * columns + column) * element_bytes], from + row * element_bytes,
                 element_bytes);
        }
      }
      for (int64_t row = 0; row < rows; ++row) {
        const uint8_t* from = by_columns ? &transposed[row * row_bytes] : line(row, columns);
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
                          asc_store_l2_cache_mode mode, int64_t dst_stride, int64_t src_stride) {
  decode(__func__, kVectorCore);
  if (!has_bursts(src, bursts, burst_bytes, src_stride)) return;
  issue(PIPE_MTE3, [=, accumulate = this_core().accumulate] {
    for (int64_t i = 0; i < bursts; ++i) {
      const uint8_t* from = on_chip(core(), UB, at(src, i * src_stride), burst_bytes, false);
      store_global(at(dst, i * dst_stride), from, burst_bytes, accumulate, mode);
    }
    const bool is_wide = bursts == 1 || burst_bytes >= 512;
    const double rate = is_wide ? 57.5 : burst_bytes >= 256 ? 55 : burst_bytes >= 128 ? 43 : 20;
    occupy(std::max(10.0, bursts * burst_bytes / rate), 180);
  });
}

void asc_copy_ub2l1(void* dst, const void* src, int64_t bursts, int64_t burst_blocks,
                    int64_t src_gap, int64_t dst_gap) {
  decode(__func__, kVectorCore);
  for (int64_t blocks : {burst_blocks, src_gap, dst_gap})
    require_range("each count of blocks", blocks, 0, UINT16_MAX);
  const int64_t size = burst_blocks * kBlock;
  if (!has_bursts(src, bursts, size, size)) return;
  require_aligned(dst, kBlock);
  issue(PIPE_MTE3, [=] {
    for (int64_t i = 0; i < bursts; ++i) {
      memcpy(on_chip(0, L1, at(dst, i * (size + dst_gap * kBlock)), size, true),
             on_chip(core(), UB, at(src, i * (size + src_gap * kBlock)), size, false), size);
    }
    occupy(bursts * size / std::min(128.0, size / 2.0), 43);
  });
}
