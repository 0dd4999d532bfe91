// The cube and the pipes around it. Rates and latencies are those of TileLang's scheduler.
//
// L1, L0A and L0B hold a matrix as strips of 32 bytes of each row, one strip after another. L0C
// holds it as strips of 16 floats. A strip has a multiple of 16 rows.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace model {
namespace {

constexpr int64_t kFractalRows = 16;
constexpr int64_t kFractalBytes = 512;
constexpr int64_t kStripFloats = 16;
constexpr int64_t kMaxSide = 4095;

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

Memory::Block& block_at(Space space, const void* address) {
  return this_core().memory[space].blocks[reinterpret_cast<uintptr_t>(address) / 32];
}

void load_l0(const char* name, Space space, void* dst, const void* src, int64_t m_start,
             int64_t k_start, int64_t m_step, int64_t k_step, int64_t src_stride,
             int64_t dst_stride) {
  decode(name, kCubeCore);
  require_range("m_step", m_step, 0, UINT8_MAX);
  require_range("k_step", k_step, 0, UINT8_MAX);
  require_aligned(src, 32);
  require_aligned(dst, kFractalBytes);
  issue(PIPE_MTE1, [=] {
    const int64_t size = m_step * kFractalBytes;
    for (int64_t k = 0; k < k_step; ++k) {
      auto* from =
          static_cast<const char*>(src) + ((k_start + k) * src_stride + m_start) * kFractalBytes;
      auto* to = static_cast<char*>(dst) + k * dst_stride * kFractalBytes;
      memcpy(on_chip(0, space, to, size, true), on_chip(0, L1, from, size, false), size);
      for (int64_t byte = 0; byte < size; byte += 32) {
        block_at(space, to + byte).is_stale = !block_at(L1, from + byte).write.instruction;
      }
    }
    occupy(3 + k_step * size / 256.0, 5);
  });
}

// An operand in FP32, as [rows / 16][k][16].
template <class T>
const float* widen(Space space, const T* address, int64_t used_rows, int64_t k) {
  static const std::vector<float> values = [] {
    std::vector<float> table;
    if constexpr (sizeof(T) < 4) {
      for (uint32_t bits = 0; bits < 1u << 8 * sizeof(T); ++bits) {
        table.push_back(std::bit_cast<T>(decltype(T::bits)(bits)));
      }
    }
    return table;
  }();
  static std::vector<float> operands[kSpaces];

  constexpr int64_t kStrip = 32 / sizeof(T);
  const int64_t rows = round_up(used_rows, kFractalRows);
  require_aligned(address, kFractalBytes);
  auto* stored = reinterpret_cast<const T*>(
      on_chip(0, space, address, rows * round_up(k, kStrip) * sizeof(T), false));
  // What another kernel left may be NaN, and the manual warns that NaN can fault the cube.
  for (int64_t i = 0; i < k; i += kStrip) {
    for (int64_t row = 0; row < used_rows; ++row) {
      const Memory::Block& block = block_at(space, address + i * rows + row * kStrip);
      if (block.is_stale || !block.write.instruction) {
        fault("uninitialised: row %ld of an operand was never written", row);
      }
    }
  }
  operands[space].resize(rows * k);
  float* wide = operands[space].data();
  for (int64_t first = 0; first < rows; first += kFractalRows) {
    for (int64_t i = 0; i < k; ++i) {
      const T* column = stored + (i / kStrip * rows + first) * kStrip + i % kStrip;
      for (int row = 0; row < kFractalRows; ++row) {
        if constexpr (sizeof(T) < 4)
          *wide++ = values[column[row * kStrip].bits];
        else
          *wide++ = column[row * kStrip];
      }
    }
  }
  return operands[space].data();
}

// Four rows of one strip of the product, which fit the host's registers.
void multiply_rows(float* c, const float* a, const float* b, int64_t k, bool clear) {
  using Eight = float __attribute__((vector_size(32)));
  Eight sums[4][2] = {};
  if (!clear) memcpy(sums, c, sizeof sums);
  for (int64_t i = 0; i < k; ++i) {
    Eight columns[2];
    for (int half : {0, 1}) memcpy(&columns[half], b + i * kStripFloats + 8 * half, sizeof(Eight));
    for (int row = 0; row < 4; ++row) {
      for (int half : {0, 1}) sums[row][half] += a[i * kFractalRows + row] * columns[half];
    }
  }
  memcpy(c, sums, sizeof sums);
}

void decode_fixpipe(const char* name, const float* src, int64_t columns, int64_t rows,
                    bool is_plain) {
  decode(name, kCubeCore);
  if (!is_plain) fault("unknown intrinsic: the model copies L0C only as it is, into rows");
  require_range("n_size", columns, 1, kMaxSide);
  require_range("m_size", rows, 1, UINT16_MAX);
  require_aligned(src, 64);
}

// Copies part of one row out of L0C. `column` is a multiple of 16.
void read_row(void* dst, const float* src, int64_t src_stride, int64_t row, int64_t column,
              int64_t count) {
  for (int64_t done = 0; done < count; done += kStripFloats) {
    const int64_t size = std::min(kStripFloats, count - done) * sizeof(float);
    const float* strip = src + (column + done) * src_stride + row * kStripFloats;
    memcpy(static_cast<float*>(dst) + done, on_chip(0, L0C, strip, size, false), size);
  }
}

}  // namespace

// Sums in FP32, in the order of k. The manual gives neither the chip's order nor its precision.
template <class T>
void mmad(float* c, const T* a, const T* b, int64_t m, int64_t k, int64_t n, int unit_flag,
          bool disable_gemv, bool from_bias, bool clear) {
  decode("asc_mmad", kCubeCore);
  if (unit_flag || from_bias || (m == 1 && !disable_gemv)) {
    fault("unknown intrinsic: the model has no unit flags, bias table or GEMV mode");
  }
  for (int64_t side : {m, k, n}) require_range("each side of the product", side, 0, kMaxSide);
  require_aligned(c, 4 * kFractalRows * kStripFloats);
  if (m == 0 || k == 0 || n == 0) return;
  issue(PIPE_M, [=] {
    const int64_t rows = round_up(m, kFractalRows), columns = round_up(n, kStripFloats);
    // Products finish in order, except that a small one can overtake the sum that it adds to.
    if (clear || (m / 16) * (n / 16) >= 10)
      this_pipe().clock[machine->running] = this_pipe().started - 1;
    const float *left = widen(L0A, a, m, k), *right = widen(L0B, b, n, k);
    auto* product = reinterpret_cast<float*>(on_chip(0, L0C, c, 4 * rows * columns, true));
    for (int64_t column = 0; column < columns; column += kStripFloats) {
      for (int64_t row = 0; row < rows; row += 4) {
        multiply_rows(product + column * rows + row * kStripFloats,
                      left + (row - row % kFractalRows) * k + row % kFractalRows,
                      right + column * k, k, clear);
      }
    }
    const double operations_per_cycle = sizeof(T) == 4 ? 512 : 16384 / sizeof(T);
    occupy(2 * rows * columns * k / operations_per_cycle, 8);
  });
}

#define INSTANTIATE(T) \
  template void mmad(float*, const T*, const T*, int64_t, int64_t, int64_t, int, bool, bool, bool)
INSTANTIATE(float8_e4m3_t);
INSTANTIATE(half);
INSTANTIATE(bfloat16_t);
INSTANTIATE(float);
#undef INSTANTIATE

}  // namespace model

using namespace model;

void asc_copy_l12l0a(void* dst, const void* src, int64_t m_start, int64_t k_start, int64_t m_step,
                     int64_t k_step, int64_t src_stride, int64_t dst_stride) {
  load_l0(__func__, L0A, dst, src, m_start, k_start, m_step, k_step, src_stride, dst_stride);
}

void asc_copy_l12l0b(void* dst, const void* src, int64_t m_start, int64_t k_start, int64_t m_step,
                     int64_t k_step, int64_t src_stride, int64_t dst_stride) {
  load_l0(__func__, L0B, dst, src, m_start, k_start, m_step, k_step, src_stride, dst_stride);
}

void asc_set_l0c_copy_nz_para(int64_t matrices, int64_t, int64_t) {
  decode(__func__, kCubeCore);
  if (matrices != 1) fault("unknown intrinsic: the model copies one matrix out of L0C at a time");
}

// Dual mode 1 gives each vector core half the rows, and mode 2 half the columns.
void asc_copy_l0c2ub(float* dst, const float* src, int64_t columns, int64_t rows,
                     int64_t dst_stride, int64_t src_stride, int vector_core,
                     asc_dual_dst_mode dual_mode, asc_unit_flag_mode unit_flag,
                     asc_quant_mode quantise, asc_relu_pre_mode relu, bool split_channels,
                     bool nz2nd, bool nz2dn, int clip_relu) {
  const bool has_options = int(unit_flag) || int(quantise) || int(relu) || clip_relu;
  decode_fixpipe(__func__, src, columns, rows, !has_options && !split_channels && nz2nd && !nz2dn);
  const int dual = int(dual_mode);
  require_range("the dual mode", dual, 0, 2);
  require_range("the vector core", vector_core, 0, 1);
  if ((dual == 1 && rows % 2) || (dual == 2 && columns % 32)) {
    fault("bad operand: %ld by %ld doesn't split between the vector cores", rows, columns);
  }
  require_aligned(dst, 32);
  if (columns % 8 || dst_stride % 8) fault("misaligned: rows in UB must be whole blocks");
  issue(PIPE_FIX, [=] {
    const int64_t height = dual == 1 ? rows / 2 : rows, width = dual == 2 ? columns / 2 : columns;
    for (int half = 0; half < (dual ? 2 : 1); ++half) {
      for (int64_t row = 0; row < height; ++row) {
        const int target = 1 + (dual ? half : vector_core);
        read_row(on_chip(target, UB, dst + row * dst_stride, 4 * width, true), src, src_stride,
                 (dual == 1) * half * height + row, (dual == 2) * half * width, width);
      }
    }
    const double rate = dual ? std::min<int64_t>(256, 2 * 4 * width) : 128;
    occupy(2 + 4 * rows * columns / rate, 58);
  });
}

void asc_copy_l0c2gm(float* dst, const float* src, int64_t columns, int64_t rows,
                     int64_t dst_stride, int64_t src_stride, asc_store_l2_cache_mode,
                     asc_unit_flag_mode unit_flag, asc_quant_mode quantise, asc_relu_pre_mode relu,
                     bool split_channels, bool nz2nd, bool nz2dn, int clip_relu) {
  const bool has_options = int(unit_flag) || int(quantise) || int(relu) || clip_relu;
  decode_fixpipe(__func__, src, columns, rows, !has_options && !split_channels && nz2nd && !nz2dn);
  issue(PIPE_FIX, [=] {
    for (int64_t row = 0; row < rows; ++row) {
      read_row(in_global(dst + row * dst_stride, 4 * columns, true), src, src_stride, row, 0,
               columns);
    }
    occupy(2 + 4 * rows * columns / 128.0, 200);
  });
}
