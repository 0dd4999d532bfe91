// Instructions that the scalar unit queues on a pipe: synchronisation, copies and the cube.
#pragma once

#include "model/kernel.h"

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum event_t : int {};
enum ascMutexExecuteMode { ASC_LOCK_BLOCK };

void asc_sync_notify(pipe_t from, pipe_t to, int id);
void asc_sync_wait(pipe_t from, pipe_t to, int id);
void asc_lock(pipe_t pipe, int id, ascMutexExecuteMode mode = ASC_LOCK_BLOCK);
void asc_unlock(pipe_t pipe, int id, ascMutexExecuteMode mode = ASC_LOCK_BLOCK);
void asc_sync_intra_arrive(pipe_t pipe, int id);
void asc_sync_intra_wait(pipe_t pipe, int id);
void asc_sync_pipe(pipe_t pipe);
inline void asc_sync() { asc_sync_pipe(PIPE_ALL); }

// Sizes are wider here than in the vendor's declarations, so that a value which the chip would
// truncate is seen and refused.
enum class asc_load_l2_cache_mode {};
enum class asc_store_l2_cache_mode {};

void asc_set_copy_pad_val(uint8_t bits);
void asc_set_copy_pad_val(uint16_t bits);
void asc_set_copy_pad_val(uint32_t bits);
void asc_copy_ub2gm_align(void* dst, const void* src, int64_t bursts, int64_t burst_bytes,
                          asc_store_l2_cache_mode, int64_t dst_stride, int64_t src_stride);

struct asc_fill_value_config {
  uint64_t repeat, blk_num, dst_gap;
};

void asc_set_gm2l1_nz_para(int64_t matrices, int64_t row_stride, int64_t strip_stride,
                           int64_t matrix_stride);

enum class asc_dual_dst_mode {};
enum class asc_unit_flag_mode {};
enum class asc_quant_mode {};
enum class asc_relu_pre_mode {};

void asc_set_l0c_copy_nz_para(int64_t matrices, int64_t src_stride, int64_t dst_stride);
void asc_copy_l0c2ub(float* dst, const float* src, int64_t columns, int64_t rows,
                     int64_t dst_stride, int64_t src_stride, int vector_core, asc_dual_dst_mode,
                     asc_unit_flag_mode, asc_quant_mode, asc_relu_pre_mode, bool split_channels,
                     bool nz2nd, bool nz2dn, int clip_relu);
void asc_copy_l0c2gm(float* dst, const float* src, int64_t columns, int64_t rows,
                     int64_t dst_stride, int64_t src_stride, asc_store_l2_cache_mode,
                     asc_unit_flag_mode, asc_quant_mode, asc_relu_pre_mode, bool split_channels,
                     bool nz2nd, bool nz2dn, int clip_relu);

// Starts and steps count fractals, of 16 rows by 32 bytes. Strides are between columns of them.
void asc_copy_l12l0a(void* dst, const void* src, int64_t m_start, int64_t k_start, int64_t m_step,
                     int64_t k_step, int64_t src_stride, int64_t dst_stride);
void asc_copy_l12l0b(void* dst, const void* src, int64_t m_start, int64_t k_start, int64_t m_step,
                     int64_t k_step, int64_t src_stride, int64_t dst_stride);

// Not modelled, but TileLang's GEMM header doesn't compile unless they are declared.
inline void asc_copy_l12l0a_mx(...) {
  model::fault("unknown intrinsic: the model has no MX scales");
}
inline void asc_copy_l12l0b_mx(...) { asc_copy_l12l0a_mx(); }

namespace model {

void copy_gm2ub(void* dst, const void* src, int64_t element_bytes, int64_t bursts,
                int64_t burst_bytes, int64_t left_padding, int64_t right_padding,
                bool constant_padding, int64_t src_stride, int64_t dst_stride);
void copy_gm2l1(void* dst, const void* src, int64_t src_stride, int64_t rows, int64_t row_bytes,
                int64_t src_matrix_stride, bool small_c0);
void fill_l1(void* dst, uint32_t word, asc_fill_value_config config);

template <class T>
void mmad(float* c, const T* a, const T* b, int64_t m, int64_t k, int64_t n, int unit_flag,
          bool disable_gemv, bool from_bias, bool clear);

}  // namespace model

template <class T>
void asc_copy_gm2ub_align(T* dst, const T* src, int64_t bursts, int64_t burst_bytes,
                          int64_t left_padding, int64_t right_padding, bool constant_padding,
                          asc_load_l2_cache_mode, int64_t src_stride, int64_t dst_stride) {
  model::copy_gm2ub(dst, src, sizeof(T), bursts, burst_bytes, left_padding, right_padding,
                    constant_padding, src_stride, dst_stride);
}

template <class T>
void asc_copy_gm2l1_nd2nz(T* dst, const T* src, int64_t src_stride, asc_load_l2_cache_mode,
                          int64_t rows, int64_t columns, int64_t src_matrix_stride, bool small_c0) {
  model::copy_gm2l1(dst, src, src_stride, rows, columns * sizeof(T), src_matrix_stride, small_c0);
}

template <model::OneOf<uint16_t, uint32_t> T>
void asc_fill_l1(T* dst, uint32_t value, asc_fill_value_config config) {
  model::fill_l1(dst, sizeof(T) == 2 ? (value & 0xffff) * 0x10001 : value, config);
}

template <model::OneOf<float8_e4m3_t, half, bfloat16_t, float> T>
void asc_mmad(float* c, const T* a, const T* b, int64_t m, int64_t k, int64_t n, int unit_flag,
              bool disable_gemv, bool from_bias, bool clear) {
  model::mmad(c, a, b, m, k, n, unit_flag, disable_gemv, from_bias, clear);
}
