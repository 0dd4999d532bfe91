// SIMT functions on PIPE_V. Each thread runs until it must meet its warp, or all the threads.
#include "model/simt.h"

#include <algorithm>

#include "machine.h"

cce::dim3 threadIdx;

namespace model {
namespace {

constexpr int kMaxThreads = 2048;

struct Thread {
  cce::dim3 index;
  std::unique_ptr<Fiber> fiber;
  int number;
  std::optional<uint64_t> offer;  // to its warp, while it waits for that
  Line line;
};

Thread* this_thread;
std::vector<Offers> warps;

// Returns the threads that wait for their warps, which now hold what each of them offers.
std::vector<Thread*> run_until_they_wait(std::vector<Thread*> threads) {
  std::shuffle(threads.begin(), threads.end(), machine->random);
  for (Thread* thread : threads) {
    this_thread = thread;
    threadIdx = thread->index;
    thread->offer.reset();
    thread->fiber->resume();
  }
  std::erase_if(threads, [](Thread* thread) { return !thread->offer; });
  std::ranges::fill(warps, Offers{});
  for (Thread* thread : threads) {
    Offers& warp = warps[thread->number / kWarp];
    if (warp.active && warp.line != thread->line)
      fault("unknown intrinsic: the threads of a warp are in different warp functions");
    warp.line = thread->line;
    warp.active |= 1u << thread->number % kWarp;
    warp.bits[thread->number % kWarp] = *thread->offer;
  }
  return threads;
}

void run_threads(cce::dim3 shape, const Closure& function) {
  std::vector<Thread> threads(shape.x * shape.y * shape.z);
  std::vector<Thread*> all;
  for (int i = 0; i < int(threads.size()); ++i) {
    const cce::dim3 index(i % shape.x, i / shape.x % shape.y, i / shape.x / shape.y);
    threads[i] = {index, std::make_unique<Fiber>([&] { function(); }), i};
    all.push_back(&threads[i]);
  }
  warps.resize(round_up(threads.size(), kWarp) / kWarp);
  for (size_t ended = 0; ended < threads.size();) {
    if (ended) fault("deadlock: some threads end while others wait for them");
    for (auto running = all; !running.empty();) running = run_until_they_wait(running);
    ended = std::ranges::count_if(threads, [](Thread& thread) { return thread.fiber->done(); });
  }
}

}  // namespace

int lane() { return this_thread->number % kWarp; }

const Offers& offer(uint64_t bits, Line line) {
  this_thread->line = line;
  this_thread->offer = bits;
  Fiber::yield();
  return warps[this_thread->number / kWarp];
}

// The estimate doesn't cover SIMT: a region costs only its call.
void issue_simt(cce::dim3 threads, Closure* function) {
  decode("a SIMT function", kVectorCore);
  require_range("the number of threads", threads.x * threads.y * threads.z, 1, kMaxThreads);
  issue(PIPE_V, [threads, function = std::shared_ptr<Closure>(function), at_issue = control()] {
    vector_control = at_issue;
    run_threads(threads, *function);
    occupy(kCallCycles, 0);
  });
}

}  // namespace model

void asc_syncthreads() { model::Fiber::yield(); }
