// What CANN's own headers need beyond `bisheng.h`. Only their declarations are read: the folder
// `impl`, which defines them through thousands of built-in instructions, is left out.
#pragma once

#include "c_api/utils_intf.h"

#define __fbuf__ __attribute__((address_space(7)))
using ub_addr8_t = uint64_t;

using fp8_e4m3fn_t = float8_e4m3_t;
using fp8_e5m2_t = float8_e5m2_t;
using fp8_e8m0_t = float8_e8m0_t;
using fp4x2_e2m1_t = float4_e2m1x2_t;
using fp4x2_e1m2_t = float4_e1m2x2_t;
using hifloat8_t = bisheng::Byte<6>;
using int4b_t = bisheng::Byte<7>;

using vector_int8_t = vector_s8;
using vector_uint8_t = vector_u8;
using vector_int16_t = vector_s16;
using vector_int32_t = vector_s32;
using vector_int64_t = vector_s64;
using vector_uint64_t = vector_u64;
using vector_half = vector_f16;
using vector_bfloat16_t = vector_bf16;
using vector_float = vector_f32;
using vector_fp8_e4m3fn_t = vector_f8e4m3;
using vector_fp8_e5m2_t = vector_f8e5m2;
using vector_fp8_e8m0_t = vector_f8e8m0;
using vector_fp4x2_e2m1_t = vector_f4e2m1x2;
using vector_fp4x2_e1m2_t = vector_f4e1m2x2;
using vector_hifloat8_t = bisheng::Vector<hifloat8_t>;
using vector_int4x2_t = bisheng::Vector<int4b_t>;

struct vector_align {};
struct addr_reg {};
using vector_load_unalign = vector_align;
using vector_store_unalign = vector_align;
using iter_reg = addr_reg;

// Some of the API are macros for these.
vector_bool pset_b8(bisheng::Any<bisheng::kPattern>);
vector_bool pset_b16(bisheng::Any<bisheng::kPattern>);
vector_bool pset_b32(bisheng::Any<bisheng::kPattern>);
void mem_bar(bisheng::Any<bisheng::kBarrier>);
void asc_lock_impl(pipe_t, uint8_t, int);
void asc_unlock_impl(pipe_t, uint8_t, int);
void asc_sync_pipe_impl(pipe_t);
void set_intra_block(pipe_t, uint64_t);
void wait_intra_block(pipe_t, uint64_t);
