// Copies out of L0C. Rates and latencies are those of the manual and of TileLang's scheduler.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace model {
namespace {

constexpr int64_t kMaxColumns = 4095;

template <class T>
constexpr int kQuantMode = OneOf<T, bfloat16_t> ? 16
                           : OneOf<T, half>     ? 1
                                                : 0;

// What FixPipe does to the values on their way.
struct Finish {
  bool relu;
  Control control;
};

// Returns nothing if there is nothing to copy.
template <class T>
std::optional<Finish> decode_fixpipe(const char* name, const Tile& tile, asc_quant_mode quantise,
                                     asc_relu_pre_mode relu, bool has_other_options) {
  decode(name, kCubeCore);
  if (has_other_options || int(quantise) != kQuantMode<T> || int(relu) > 1) {
    fault("unknown intrinsic: FixPipe in the model has only ReLU and casts to 16 bits");
  }
  require_range("n_size", tile.columns, 0, kMaxColumns);
  require_range("m_size", tile.rows, 0, UINT16_MAX);
  require_aligned(tile.first, 64);
  if (tile.rows == 0 || tile.columns == 0) return {};
  return Finish{int(relu) == 1, control()};
}

// Reads part of one row. `column` is a multiple of 16.
template <class T>
void read_row(T* dst, const Tile& tile, Finish finish, int64_t row, int64_t column, int64_t count) {
  for (int64_t done = 0; done < count; done += kStripFloats) {
    const int64_t floats = std::min(kStripFloats, count - done);
    const float* strip = tile.first + (column + done) * tile.strip_rows + row * kStripFloats;
    auto* from = reinterpret_cast<float*>(on_chip(0, L0C, strip, floats * sizeof(float), false));
    for (int64_t i = 0; i < floats; ++i) {
      const float value = finish.relu && from[i] <= 0 ? 0 : from[i];
      if constexpr (OneOf<T, float>)
        dst[done + i] = value;
      else
        dst[done + i] = finish.control.narrow<T>(value);
    }
  }
}

// Calls `write(offset, row, column, count)` for each run of elements that lie together in the
// destination: a whole row, or in the NZ layout 16 elements of one.
void for_each_run(int64_t rows, int64_t columns, int64_t dst_stride, bool nz2nd, auto write) {
  if (!nz2nd && columns % kStripFloats) fault("bad operand: NZ needs a multiple of 16 columns");
  const int64_t run = nz2nd ? columns : kStripFloats;
  for (int64_t column = 0; column < columns; column += run) {
    for (int64_t row = 0; row < rows; ++row)
      write(nz2nd ? row * dst_stride : column / run * dst_stride + row * run, row, column, run);
  }
}

}  // namespace
}  // namespace model

using namespace model;

void asc_set_l0c_copy_nz_para(int64_t matrices, int64_t, int64_t) {
  decode(__func__, kCubeCore);
  if (matrices != 1) fault("unknown intrinsic: the model copies one matrix out of L0C at a time");
}

// Dual mode 1 gives each vector core half the rows, and mode 2 half the columns.
template <FixPipeResult T>
void asc_copy_l0c2ub(T* dst, const float* src, int64_t columns, int64_t rows, int64_t dst_stride,
                     int64_t src_stride, int vector_core, asc_dual_dst_mode dual_mode,
                     asc_unit_flag_mode unit_flag, asc_quant_mode quantise, asc_relu_pre_mode relu,
                     bool split_channels, bool nz2nd, bool nz2dn, int clip_relu) {
  const Tile tile{src, rows, columns, src_stride, int(unit_flag)};
  const auto finish =
      decode_fixpipe<T>(__func__, tile, quantise, relu, split_channels || nz2dn || clip_relu);
  if (!finish) return;
  const int dual = int(dual_mode);
  require_range("the dual mode", dual, 0, int(quantise) || int(relu) ? 0 : 2);
  require_range("the vector core", vector_core, 0, 1);
  if ((dual == 1 && rows % 2) || (dual == 2 && columns % 32)) {
    fault("bad operand: %ld by %ld doesn't split between the vector cores", rows, columns);
  }
  require_aligned(dst, kBlock);
  if (columns * sizeof(T) % kBlock || dst_stride * sizeof(T) % kBlock)
    fault("misaligned: rows in UB must be whole blocks");
  const int64_t height = dual == 1 ? rows / 2 : rows, width = dual == 2 ? columns / 2 : columns;
  const double rate = dual ? std::min<int64_t>(256, 2 * sizeof(T) * width) : 128;
  issue_on_tile(PIPE_FIX, tile, 2 + sizeof(T) * rows * columns / rate, 58, [=] {
    for (int half = 0; half < (dual ? 2 : 1); ++half) {
      const int target = 1 + (dual ? half : vector_core);
      const int64_t top = (dual == 1) * half * height, left = (dual == 2) * half * width;
      auto write = [&](int64_t offset, int64_t row, int64_t column, int64_t count) {
        T* to = reinterpret_cast<T*>(on_chip(target, UB, dst + offset, count * sizeof(T), true));
        read_row(to, tile, *finish, top + row, left + column, count);
      };
      for_each_run(height, width, dst_stride, nz2nd, write);
    }
  });
}

template <FixPipeResult T>
void asc_copy_l0c2gm(T* dst, const float* src, int64_t columns, int64_t rows, int64_t dst_stride,
                     int64_t src_stride, asc_store_l2_cache_mode mode, asc_unit_flag_mode unit_flag,
                     asc_quant_mode quantise, asc_relu_pre_mode relu, bool split_channels,
                     bool nz2nd, bool nz2dn, int clip_relu) {
  const Tile tile{src, rows, columns, src_stride, int(unit_flag)};
  const auto finish =
      decode_fixpipe<T>(__func__, tile, quantise, relu, split_channels || nz2dn || clip_relu);
  if (!finish) return;
  Accumulate* accumulate = this_core().accumulate;
  issue_on_tile(PIPE_FIX, tile, 2 + sizeof(T) * rows * columns / 128.0, 200, [=] {
    T values[kMaxColumns];
    auto write = [&](int64_t offset, int64_t row, int64_t column, int64_t count) {
      read_row(values, tile, *finish, row, column, count);
      store_global(dst + offset, values, count * sizeof(T), accumulate, mode);
    };
    for_each_run(rows, columns, dst_stride, nz2nd, write);
  });
}

#define INSTANTIATE(T)                                                                       \
  template void asc_copy_l0c2ub(T*, const float*, int64_t, int64_t, int64_t, int64_t, int,   \
                                asc_dual_dst_mode, asc_unit_flag_mode, asc_quant_mode,       \
                                asc_relu_pre_mode, bool, bool, bool, int);                   \
  template void asc_copy_l0c2gm(T*, const float*, int64_t, int64_t, int64_t, int64_t,        \
                                asc_store_l2_cache_mode, asc_unit_flag_mode, asc_quant_mode, \
                                asc_relu_pre_mode, bool, bool, bool, int)
INSTANTIATE(float);
INSTANTIATE(half);
INSTANTIATE(bfloat16_t);
#undef INSTANTIATE
