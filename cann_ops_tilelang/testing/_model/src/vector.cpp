// Vector functions on PIPE_V, SIMD and SIMT.
#include <algorithm>

#include "machine.h"
#include "model/register_memory.h"
#include "model/simt.h"

cce::dim3 threadIdx;

namespace model {

VectorWork vector_work;

namespace {

// Guesses at the cycles to fill and drain the pipeline, around a function and at a barrier.
constexpr double kCallCycles = 40;
constexpr double kBarrierCycles = 20;

constexpr int kMaxThreads = 2048;

// Stores are stamped with an epoch. A barrier starts a new one, and moves these marks up to it.
uint32_t epoch, loads_see, stores_follow;

void order_stores(bool before_loads, bool before_stores) {
  ++epoch;
  if (before_loads) loads_see = epoch;
  if (before_stores) stores_follow = epoch;
}

void charge(double overhead) {
  occupy(overhead + std::max({vector_work.compute, vector_work.load, vector_work.store}), 0);
  vector_work = {};
}

uint8_t* vector_access(const void* address, size_t size, size_t alignment, bool is_write) {
  require_aligned(address, alignment);
  uint8_t* bytes = on_chip(core(), UB, address, size, is_write);
  const int64_t first = reinterpret_cast<intptr_t>(address), end = first + size;
  for (int64_t start = first / 32 * 32; start < end; start += 32) {
    Memory::Block& block = this_core().memory[UB].blocks[start / 32];
    const int low = std::max(first - start, 0L), high = std::min(end - start, 32L);
    const uint32_t touched = (uint64_t(1) << high) - (uint64_t(1) << low);
    if (block.store_epoch >= (is_write ? stores_follow : loads_see) &&
        block.stored_bytes & touched) {
      fault("race: no asc_mem_bar orders this %s of UB at %ld after a store",
            is_write ? "store" : "load", start + low);
    }
    if (is_write) {
      if (block.store_epoch < std::min(loads_see, stores_follow)) block.stored_bytes = 0;
      block.store_epoch = epoch;
      block.stored_bytes |= touched;
    }
  }
  return bytes;
}

void run_threads(cce::dim3 shape, const Closure& function) {
  std::vector<std::pair<cce::dim3, std::unique_ptr<Fiber>>> threads;
  for (int i = 0; i < shape.x * shape.y * shape.z; ++i) {
    threads.emplace_back(cce::dim3(i % shape.x, i / shape.x % shape.y, i / shape.x / shape.y),
                         std::make_unique<Fiber>([&] { function(); }));
  }
  while (!threads.empty()) {
    std::shuffle(threads.begin(), threads.end(), machine->random);
    for (auto& [index, thread] : threads) {
      threadIdx = index;
      thread->resume();
    }
    const size_t ended = std::erase_if(threads, [](auto& thread) { return thread.second->done(); });
    if (ended && !threads.empty()) fault("deadlock: some threads end while others wait for them");
  }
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
  issue(PIPE_V, [function = std::shared_ptr<Closure>(function)] {
    order_stores(true, true);
    vector_work = {};
    (*function)();
    charge(kCallCycles);
  });
}

// The estimate doesn't cover SIMT: a region costs only its call.
void issue_simt(cce::dim3 threads, Closure* function) {
  decode("a SIMT function", kVectorCore);
  require_range("the number of threads", threads.x * threads.y * threads.z, 1, kMaxThreads);
  issue(PIPE_V, [threads, function = std::shared_ptr<Closure>(function)] {
    run_threads(threads, *function);
    occupy(kCallCycles, 0);
  });
}

}  // namespace model

void asc_mem_bar(MemoryBarrier barrier) {
  model::order_stores(barrier == VV_ALL || barrier == VST_VLD,
                      barrier == VV_ALL || barrier == VST_VST);
  model::charge(model::kBarrierCycles);
}

void asc_syncthreads() { model::Fiber::yield(); }
