// SIMT regions: threads of scalar code, run in a seeded order from one barrier to the next.
#pragma once

#include "model/kernel.h"

#define __simt_vf__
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

// The host's, which may differ from the chip's in the last places.
extern "C" float expf(float) noexcept;
extern "C" float fabsf(float) noexcept;

using float2 = model::Pair<float>;
using float4 = model::Quad<float>;
using int2 = model::Pair<int32_t>;
using int4 = model::Quad<int32_t>;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int2 make_int2(int32_t x, int32_t y) { return {x, y}; }
inline int4 make_int4(int32_t x, int32_t y, int32_t z, int32_t w) { return {x, y, z, w}; }
