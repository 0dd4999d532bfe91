// The cube and its operands. Rates and latencies are those of TileLang's scheduler.
//
// L1, L0A and L0B hold a matrix as strips of 32 bytes of each row, one strip after another. L0C
// holds it as strips of 16 floats. A strip has a multiple of 16 rows.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace model {
namespace {

constexpr int64_t kMaxSide = 4095;

Memory::Block& block_at(Space space, const void* address) {
  return this_core().memory[space].blocks[reinterpret_cast<uintptr_t>(address) / 32];
}

// Transposes `rows` rows of one strip of L1 into as many columns of L0.
template <class T>
void transpose_strip(Space space, const uint8_t* to, const uint8_t* from, int64_t rows,
                     int64_t dst_stride) {
  constexpr int64_t kStrip = kBlock / sizeof(T);
  auto* source = reinterpret_cast<const T*>(on_chip(0, L1, from, rows * kBlock, false));
  for (int64_t first = 0; first < rows; first += kStrip, to += dst_stride * kFractalBytes) {
    auto* square = reinterpret_cast<T*>(on_chip(0, space, to, kStrip * kBlock, true));
    int64_t defined = 0;
    while (defined < kStrip && block_at(L1, from + (first + defined) * kBlock).write.instruction)
      ++defined;
    for (int64_t row = 0; row < kStrip; ++row) {
      for (int64_t i = 0; i < kStrip; ++i)
        square[row * kStrip + i] = source[(first + i) * kStrip + row];
      block_at(space, to + row * kBlock).defined = defined * sizeof(T);
    }
  }
}

void copy_strip(Space space, const uint8_t* to, const uint8_t* from, int64_t size) {
  memcpy(on_chip(0, space, to, size, true), on_chip(0, L1, from, size, false), size);
  for (int64_t byte = 0; byte < size; byte += kBlock)
    block_at(space, to + byte).defined = block_at(L1, from + byte).write.instruction ? kBlock : 0;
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
      if (block.defined < std::min(kStrip, k - i) * sizeof(T)) {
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

}  // namespace

void load_l0(const char* name, bool is_left, int64_t transposed_bytes, void* dst, const void* src,
             int64_t m_start, int64_t k_start, int64_t m_step, int64_t k_step, int64_t src_stride,
             int64_t dst_stride) {
  decode(name, kCubeCore);
  require_range("m_step", m_step, 0, UINT8_MAX);
  require_range("k_step", k_step, 0, UINT8_MAX);
  require_aligned(src, kBlock);
  require_aligned(dst, kFractalBytes);
  if ((transposed_bytes == 1 && m_step % 2) || (transposed_bytes == 4 && k_step % 2)) {
    fault("bad operand: %ld by %ld fractals don't transpose into whole ones", m_step, k_step);
  }
  issue(PIPE_MTE1, [=] {
    const Space space = is_left ? L0A : L0B;
    const auto transpose = transposed_bytes == 1   ? transpose_strip<uint8_t>
                           : transposed_bytes == 2 ? transpose_strip<uint16_t>
                                                   : transpose_strip<uint32_t>;
    for (int64_t k = 0; k < k_step; ++k) {
      const uint8_t* from = at(src, ((k_start + k) * src_stride + m_start) * kFractalBytes);
      if (transposed_bytes) {
        const int64_t first_row = k * kBlock / transposed_bytes;
        transpose(space, at(dst, first_row * kBlock), from, m_step * kFractalRows, dst_stride);
      } else {
        copy_strip(space, at(dst, k * dst_stride * kFractalBytes), from, m_step * kFractalBytes);
      }
    }
    occupy(3 + k_step * m_step * kFractalBytes / 256.0, 5);
  });
}

// Sums in FP32, in the order of k. The manual gives neither the chip's order nor its precision.
template <class T>
void mmad(float* c, const T* a, const T* b, int64_t m, int64_t k, int64_t n, int unit_flag,
          bool disable_gemv, bool from_bias, bool clear) {
  decode("asc_mmad", kCubeCore);
  if (from_bias || (m == 1 && !disable_gemv)) {
    fault("unknown intrinsic: the model has no bias table or GEMV mode");
  }
  for (int64_t side : {m, k, n}) require_range("each side of the product", side, 0, kMaxSide);
  require_aligned(c, 4 * kFractalRows * kStripFloats);
  if (m == 0 || k == 0 || n == 0) return;
  const int64_t rows = round_up(m, kFractalRows), columns = round_up(n, kStripFloats);
  const double operations_per_cycle = sizeof(T) == 4 ? 512 : 16384 / sizeof(T);
  const double cycles = 2 * rows * columns * round_up(k, kBlock / sizeof(T)) / operations_per_cycle;
  issue_on_tile(PIPE_M, {c, rows, columns, rows, unit_flag}, cycles, 8, [=] {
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
