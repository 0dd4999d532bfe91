// What a kernel's scalar code sees of the model.
//
// An on-chip pointer is what it is on the chip, an offset from 0, and is never dereferenced: each
// intrinsic knows which memory its operands are in. Scalar loads and stores are rewritten to `load`
// and `store` before the source is compiled.
#pragma once

#include <cstddef>

#include "model/numbers.h"

extern int64_t block_idx;

#define ASC_IS_AIC (model::core() == 0)
#define ASC_IS_AIV (model::core() != 0)

namespace model {

// In its AI core: 0 is the cube core, 1 and 2 are the vector cores.
int core();

[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

// The SSBuffer's addresses are moved up by this much, to tell them from UB's.
constexpr int64_t kSsbufBase = 1 << 20;

// The host address of a scalar in UB, the SSBuffer or GM, after every check.
void* scalar_access(const void* address, size_t size, bool is_write, bool is_atomic = false);

template <class T>
T load(const T* address) {
  return *static_cast<T*>(scalar_access(address, sizeof(T), false));
}

template <class T>
T& store(T* address) {
  return *static_cast<T*>(scalar_access(address, sizeof(T), true));
}

struct Closure {
  virtual ~Closure() = default;
  virtual void operator()() const = 0;
};

template <class Function>
Closure* closure(Function function) {
  struct Bound : Closure {
    Function function;
    explicit Bound(Function function) : function(function) {}
    void operator()() const override { function(); }
  };
  return new Bound(function);
}

// Queues a vector function on PIPE_V, and owns it.
void issue_simd(Closure* function);

template <auto kFunction, class... Args>
void simd_call(Args... args) {
  issue_simd(closure([=] { kFunction(args...); }));
}

}  // namespace model

inline int64_t asc_get_sub_block_id() { return model::core() == 2; }

template <class T>
T asc_load_dev(T* address) {
  return model::load(address);
}

template <class T>
void asc_store_dev(T* address, T value) {
  model::store(address) = value;
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
