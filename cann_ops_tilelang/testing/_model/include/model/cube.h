// The cube's instructions: loading its operands, multiplying, and copying out of L0C.
#pragma once

#include "model/pipes.h"

namespace model {

// Starts and steps count fractals, of 16 rows by 32 bytes. Strides are between columns of them.
// `transposed_bytes` is the size of an element, or 0 to copy the fractals as they are.
void load_l0(const char* name, bool is_left, int64_t transposed_bytes, void* dst, const void* src,
             int64_t m_start, int64_t k_start, int64_t m_step, int64_t k_step, int64_t src_stride,
             int64_t dst_stride);

template <class T>
void mmad(float* c, const T* a, const T* b, int64_t m, int64_t k, int64_t n, int unit_flag,
          bool disable_gemv, bool from_bias, bool clear);

template <class T>
concept FixPipeResult = OneOf<T, float, half, bfloat16_t>;

}  // namespace model

void asc_copy_l12l0a(void* dst, const void* src, auto... operands) {
  model::load_l0("asc_copy_l12l0a", true, 0, dst, src, operands...);
}

void asc_copy_l12l0b(void* dst, const void* src, auto... operands) {
  model::load_l0("asc_copy_l12l0b", false, 0, dst, src, operands...);
}

template <class T>
void asc_copy_l12l0a_transpose(T* dst, const T* src, auto... operands) {
  model::load_l0("asc_copy_l12l0a_transpose", true, sizeof(T), dst, src, operands...);
}

template <class T>
void asc_copy_l12l0b_transpose(T* dst, const T* src, auto... operands) {
  model::load_l0("asc_copy_l12l0b_transpose", false, sizeof(T), dst, src, operands...);
}

// Not modelled, but TileLang's GEMM header doesn't compile unless they are declared.
inline void asc_copy_l12l0a_mx(...) {
  model::fault("unknown intrinsic: the model has no MX scales");
}
inline void asc_copy_l12l0b_mx(...) { asc_copy_l12l0a_mx(); }

template <model::OneOf<float8_e4m3_t, half, bfloat16_t, float> T>
void asc_mmad(float* c, const T* a, const T* b, auto... operands) {
  model::mmad(c, a, b, operands...);
}

// The order in which the cube makes a product's fractals changes no result. The estimate takes it
// to be the order in which FixPipe reads them.
inline void asc_set_mmad_direction_m() {}
inline void asc_set_mmad_direction_n() {}

enum class asc_dual_dst_mode {};
enum class asc_unit_flag_mode {};
enum class asc_quant_mode {};
enum class asc_relu_pre_mode {};

void asc_set_l0c_copy_nz_para(int64_t matrices, int64_t src_stride, int64_t dst_stride);

template <model::FixPipeResult T>
void asc_copy_l0c2ub(T* dst, const float* src, int64_t columns, int64_t rows, int64_t dst_stride,
                     int64_t src_stride, int vector_core, asc_dual_dst_mode, asc_unit_flag_mode,
                     asc_quant_mode, asc_relu_pre_mode, bool split_channels, bool nz2nd, bool nz2dn,
                     int clip_relu);

template <model::FixPipeResult T>
void asc_copy_l0c2gm(T* dst, const float* src, int64_t columns, int64_t rows, int64_t dst_stride,
                     int64_t src_stride, asc_store_l2_cache_mode, asc_unit_flag_mode,
                     asc_quant_mode, asc_relu_pre_mode, bool split_channels, bool nz2nd, bool nz2dn,
                     int clip_relu);
