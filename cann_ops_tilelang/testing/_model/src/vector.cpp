// SIMD functions on PIPE_V, and the order of the loads and stores within one.
#include <algorithm>

#include "machine.h"
#include "model/register_memory.h"

namespace model {

VectorWork vector_work;
Control vector_control;
uint32_t named_register;

namespace {

// A guess at the cycles to drain and fill the pipeline.
constexpr double kBarrierCycles = 20;

// Stores are stamped with an epoch. A barrier starts a new one, and moves these marks up to it.
uint64_t epoch, loads_see, stores_follow;

// The latest stores to a block of UB, and the bytes that a load or a store could still get to
// first.
struct Stores {
  uint64_t epoch;
  uint32_t from_register, ahead_of_loads, ahead_of_stores;
};
std::array<Stores, (256 << 10) / kBlock> stores;

void order_stores(bool before_loads, bool before_stores) {
  ++epoch;
  if (before_loads) loads_see = epoch;
  if (before_stores) stores_follow = epoch;
}

void charge(double overhead) {
  occupy(overhead + std::max({vector_work.compute, vector_work.load, vector_work.store}), 0);
  vector_work = {};
}

// By the manual, accesses through one register keep their order. A store is also taken to follow a
// load of the same block, as it does if it uses the value, and so to follow what that load saw.
uint8_t* vector_access(const void* address, size_t size, size_t alignment, bool is_write) {
  require_aligned(address, alignment);
  uint8_t* bytes = on_chip(core(), UB, address, size, is_write);
  const int64_t first = reinterpret_cast<intptr_t>(address), end = first + size;
  for (int64_t start = first / kBlock * kBlock; start < end; start += kBlock) {
    Stores& block = stores[start / kBlock];
    if (block.epoch < loads_see) block.ahead_of_loads = 0;
    if (block.epoch < stores_follow) block.ahead_of_stores = 0;
    const int low = std::max(first - start, 0L), high = std::min(end - start, kBlock);
    const uint32_t touched = (uint64_t(1) << high) - (uint64_t(1) << low);
    const bool is_same_register = named_register && named_register == block.from_register;
    if (!is_same_register && touched & (is_write ? block.ahead_of_stores : block.ahead_of_loads)) {
      fault("race: no asc_mem_bar orders this %s of UB at %ld after a store",
            is_write ? "store" : "load", start + low);
    }
    if (is_write) {
      const bool has_others = (block.ahead_of_loads | block.ahead_of_stores) & ~touched;
      block = {epoch, has_others && !is_same_register ? 0 : named_register,
               block.ahead_of_loads | touched, block.ahead_of_stores | touched};
    } else {
      block.ahead_of_stores &= block.ahead_of_loads & ~touched;
    }
  }
  return bytes;
}

}  // namespace

const void* vector_load(const void* address, size_t size, size_t alignment) {
  return vector_access(address, size, alignment, false);
}

void* vector_store(void* address, size_t size, size_t alignment) {
  return vector_access(address, size, alignment, true);
}

void issue_simd(Closure* function) {
  decode("a SIMD function", kVectorCore);
  issue(PIPE_V, [function = std::shared_ptr<Closure>(function), at_issue = control()] {
    order_stores(true, true);
    vector_work = {};
    vector_control = at_issue;
    named_register = 0;
    (*function)();
    charge(kCallCycles);
  });
}

}  // namespace model

void asc_mem_bar(MemoryBarrier barrier) {
  model::order_stores(barrier == VV_ALL || barrier == VST_VLD,
                      barrier == VV_ALL || barrier == VST_VST);
  model::charge(model::kBarrierCycles);
}
