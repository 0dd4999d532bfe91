// SIMT regions: threads of scalar code, run in a seeded order from one barrier to the next.
#pragma once

#include "model/control.h"

#define __simt_vf__
#define __simt_callee__
#define __launch_bounds__(threads)

namespace cce {

struct dim3 {
  int x, y, z;
  dim3(int x = 1, int y = 1, int z = 1) : x(x), y(y), z(z) {}
};

}  // namespace cce

extern cce::dim3 threadIdx;

void asc_syncthreads();

namespace model {

// Queues the threads on PIPE_V, and owns their function.
void issue_simt(cce::dim3 threads, Closure* function);

constexpr int kWarp = 32;
int lane();

enum class Line {};  // of the source

struct Offers {
  uint32_t active;
  Line line;
  uint64_t bits[kWarp];
};

// Waits for the rest of the warp. Threads that go to a barrier or end instead are inactive.
// Those that come from another `line` are refused: the model doesn't know where a branch ends.
const Offers& offer(uint64_t bits, Line line);

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// Over the active threads, neighbours first.
template <OneOf<int32_t, uint32_t, float> T>
T reduce_warp(T value, Line line, auto combine) {
  const Offers& warp = offer(std::bit_cast<uint32_t>(value), line);
  T values[kWarp];
  int count = 0;
  for (int i = 0; i < kWarp; ++i) {
    if (warp.active >> i & 1) values[count++] = std::bit_cast<T>(uint32_t(warp.bits[i]));
  }
  for (int step = 1; step < count; step *= 2) {
    for (int i = 0; i + step < count; i += 2 * step)
      values[i] = combine(values[i], values[i + step]);
  }
  return values[0];
}

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T x, y;
  friend Pair operator+(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
  friend Pair operator-(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
  friend Pair operator*(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
};

template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T x, y, z, w;
};

}  // namespace model

template <auto kFunction, class... Args>
void asc_vf_call(cce::dim3 threads, Args... args) {
  model::issue_simt(threads, model::closure([=] { kFunction(args...); }));
}

template <model::OneOf<int32_t, uint32_t, float> T>
T asc_atomic_add(T* address, std::type_identity_t<T> value) {
  T& target = *static_cast<T*>(model::scalar_access(address, sizeof(T), true, true));
  const T old = target;
  target += value;
  return old;
}

template <model::OneOf<int32_t, uint32_t, int64_t, uint64_t, float> T>
T asc_shfl_xor(T value, int lane_mask, model::Line line = model::Line(__builtin_LINE())) {
  const model::Offers& warp = model::offer(std::bit_cast<model::Bits<T>>(value), line);
  const unsigned other = model::lane() ^ lane_mask;
  if (other >= model::kWarp || !(warp.active >> other & 1))
    model::fault("uninitialised: a shuffle reads lane %u, which isn't active", other);
  return std::bit_cast<T>(model::Bits<T>(warp.bits[other]));
}

template <class T>
T asc_reduce_add(T value, model::Line line = model::Line(__builtin_LINE())) {
  return model::reduce_warp(value, line, [](T a, T b) { return a + b; });
}

template <class T>
T asc_reduce_max(T value, model::Line line = model::Line(__builtin_LINE())) {
  return model::reduce_warp(value, line, max<T>);
}

template <class T>
T asc_reduce_min(T value, model::Line line = model::Line(__builtin_LINE())) {
  return model::reduce_warp(value, line, min<T>);
}

// The host's, which may differ from the chip's in the last places.
extern "C" {
float expf(float) noexcept;
float fabsf(float) noexcept;
float logf(float) noexcept;
float sqrtf(float) noexcept;
void sincosf(float, float* sine, float* cosine) noexcept;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

using float2 = model::Pair<float>;
using float4 = model::Quad<float>;
using int2 = model::Pair<int32_t>;
using int4 = model::Quad<int32_t>;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int2 make_int2(int32_t x, int32_t y) { return {x, y}; }
inline int4 make_int4(int32_t x, int32_t y, int32_t z, int32_t w) { return {x, y, z, w}; }

enum __asc_saturation_t { __ASC_NOSAT, __ASC_SATFINITE };
enum __asc_fp8_interpretation_t { __ASC_E4M3 };

inline uint16_t __asc_cvt_float2_to_fp8x2(float2 pair, __asc_saturation_t wish,
                                          __asc_fp8_interpretation_t) {
  auto code = [=](float value) {
    return model::vector_control.narrow<float8_e4m3_t>(value, wish == __ASC_SATFINITE).bits;
  };
  return code(pair.x) | code(pair.y) << 8;
}
