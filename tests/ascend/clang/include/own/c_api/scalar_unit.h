// What the scalar unit issues: synchronisation, copies and the cube's instructions.
#pragma once

void asc_init();
int64_t asc_get_sub_block_id();

enum LockMode { ASC_LOCK_BLOCK };
void asc_lock(pipe_t, uint8_t mutex, LockMode);
void asc_unlock(pipe_t, uint8_t mutex, LockMode);
void asc_sync();
void asc_sync_pipe(pipe_t);
void asc_sync_intra_arrive(pipe_t, uint64_t semaphore);
void asc_sync_intra_wait(pipe_t, uint64_t semaphore);

enum class asc_load_l2_cache_mode : uint8_t;
enum class asc_store_l2_cache_mode : uint8_t;
enum class asc_dual_dst_mode : uint8_t;
enum class asc_unit_flag_mode : uint8_t;
enum class asc_quant_mode : uint8_t;
enum class asc_relu_pre_mode : uint8_t;

void asc_set_atomic_add_float();
void asc_set_atomic_none();

// TileLang copies every type between GM and UB as bytes.
void asc_copy_gm2ub_align(__ubuf__ uint8_t* to, __gm__ uint8_t* from, uint16_t bursts,
                          uint32_t burst_bytes, uint8_t pad_before, uint8_t pad_after,
                          bool pads_with_constant, asc_load_l2_cache_mode, uint64_t from_stride,
                          uint32_t to_stride);
void asc_copy_ub2gm_align(__gm__ uint8_t* to, __ubuf__ uint8_t* from, uint16_t bursts,
                          uint32_t burst_bytes, asc_store_l2_cache_mode, uint64_t to_stride,
                          uint32_t from_stride);
void asc_copy_ub2l1(__cbuf__ void* to, __ubuf__ void* from, uint16_t bursts, uint16_t burst_blocks,
                    uint16_t from_gap, uint16_t to_gap);

struct asc_fill_value_config {
  uint64_t repeat : 15, blk_num : 15, dst_gap : 15;
};
template <bisheng::OneOf<uint16_t, uint32_t> T>
void asc_fill_l1(__cbuf__ T* to, uint32_t word, const asc_fill_value_config&);

namespace bisheng {

template <class T>
concept CubeInput = OneOf<T, float8_e4m3_t, half, bfloat16_t, float>;

}  // namespace bisheng

void asc_set_gm2l1_nz_para(uint16_t matrices, uint16_t row_stride, uint16_t strip_stride,
                           uint16_t matrix_stride);
template <bisheng::CubeInput T>
void asc_copy_gm2l1_nd2nz(__cbuf__ T* to, __gm__ T* from, uint64_t row_bytes,
                          asc_load_l2_cache_mode, uint16_t rows, uint32_t columns,
                          uint64_t matrix_bytes, bool small_c0);

#define BISHENG_LOAD_L0(name, space)                                                        \
  template <bisheng::CubeInput T>                                                           \
  void name(space T* to, __cbuf__ T* from, uint16_t m_start, uint16_t k_start, uint8_t m_step, \
            uint8_t k_step, int16_t from_stride, uint16_t to_stride);
BISHENG_LOAD_L0(asc_copy_l12l0a, __ca__)
BISHENG_LOAD_L0(asc_copy_l12l0a_transpose, __ca__)
BISHENG_LOAD_L0(asc_copy_l12l0b, __cb__)
BISHENG_LOAD_L0(asc_copy_l12l0b_transpose, __cb__)

template <bisheng::CubeInput T>
void asc_mmad(__cc__ float* c, __ca__ T* a, __cb__ T* b, uint16_t m, uint16_t k, uint16_t n,
              uint8_t unit_flag, bool disables_gemv, bool adds_bias, bool clears);

void asc_set_l0c_copy_nz_para(uint16_t matrices, uint16_t from_stride, uint32_t to_stride);
template <bisheng::OneOf<half, bfloat16_t, float> T>
void asc_copy_l0c2ub(__ubuf__ T* to, __cc__ float* from, uint16_t columns, uint16_t rows,
                     uint32_t to_stride, uint16_t from_stride, int8_t vector_core,
                     asc_dual_dst_mode, asc_unit_flag_mode, asc_quant_mode, asc_relu_pre_mode,
                     bool splits_channels, bool nz2nd, bool nz2dn, bool clips);
template <bisheng::OneOf<half, bfloat16_t, float> T>
void asc_copy_l0c2gm(__gm__ T* to, __cc__ float* from, uint16_t columns, uint16_t rows,
                     uint32_t to_stride, uint16_t from_stride, asc_store_l2_cache_mode,
                     asc_unit_flag_mode, asc_quant_mode, asc_relu_pre_mode, bool splits_channels,
                     bool nz2nd, bool nz2dn, bool clips);
