// Instructions that the scalar unit queues on a pipe: synchronisation and copies.
#pragma once

#include "model/kernel.h"

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum event_t : int {};
enum ascMutexExecuteMode { ASC_LOCK_BLOCK, ASC_LOCK_NON_BLOCK };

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
void asc_copy_ub2l1(void* dst, const void* src, int64_t bursts, int64_t burst_blocks,
                    int64_t src_gap, int64_t dst_gap);

struct asc_fill_value_config {
  uint64_t repeat, blk_num, dst_gap;
};

void asc_set_gm2l1_nz_para(int64_t matrices, int64_t row_stride, int64_t strip_stride,
                           int64_t matrix_stride);

namespace model {

void copy_gm2ub(void* dst, const void* src, int64_t element_bytes, int64_t bursts,
                int64_t burst_bytes, int64_t left_padding, int64_t right_padding,
                bool constant_padding, asc_load_l2_cache_mode, int64_t src_stride,
                int64_t dst_stride);
void copy_gm2l1(void* dst, const void* src, int64_t element_bytes, bool by_columns,
                int64_t src_stride, asc_load_l2_cache_mode, int64_t rows, int64_t columns,
                int64_t src_matrix_stride, bool small_c0);
void fill_l1(void* dst, uint32_t word, asc_fill_value_config config);

using Accumulate = void(void* sums, const void* terms, int64_t bytes);
void set_atomic(Accumulate* accumulate);

template <class T>
void add_to(void* sums, const void* terms, int64_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); ++i)
    static_cast<T*>(sums)[i] = static_cast<T*>(sums)[i] + static_cast<const T*>(terms)[i];
}

}  // namespace model

template <class T>
void asc_copy_gm2ub_align(T* dst, const T* src, auto... operands) {
  model::copy_gm2ub(dst, src, sizeof(T), operands...);
}

template <class T>
void asc_copy_gm2l1_nd2nz(T* dst, const T* src, auto... operands) {
  model::copy_gm2l1(dst, src, sizeof(T), false, operands...);
}

template <class T>
void asc_copy_gm2l1_dn2nz(T* dst, const T* src, auto... operands) {
  model::copy_gm2l1(dst, src, sizeof(T), true, operands...);
}

template <model::OneOf<uint16_t, uint32_t> T>
void asc_fill_l1(T* dst, uint32_t value, asc_fill_value_config config) {
  model::fill_l1(dst, sizeof(T) == 2 ? (value & 0xffff) * 0x10001 : value, config);
}

// From here on, copies add to GM.
inline void asc_set_atomic_add_float() { model::set_atomic(model::add_to<float>); }
inline void asc_set_atomic_add_bfloat() { model::set_atomic(model::add_to<bfloat16_t>); }
inline void asc_set_atomic_add_int32() { model::set_atomic(model::add_to<int32_t>); }
inline void asc_set_atomic_none() { model::set_atomic(nullptr); }
