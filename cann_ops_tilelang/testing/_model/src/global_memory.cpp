// Accesses to GM: their bounds, races between pipes and between blocks, and their way through L2.
#include <cstring>
#include <utility>

#include "machine.h"

namespace model {
namespace {

constexpr int64_t kSector = 128;  // bytes, as in l2.py

// Writes are remembered, reads are not. A read that a later write overtakes shows under the seeds
// that run the write first. Atomic adds may come in any order, but nothing else may come between.
void order_global(uintptr_t first, uintptr_t end, Use use, auto where) {
  auto& writes = machine->global_writes;
  auto write = writes.upper_bound(first);
  if (write != writes.begin() && std::prev(write)->second.end > first) --write;
  int64_t block = block_idx;
  while (write != writes.end() && write->first < end) {
    auto [start, earlier] = std::pair<uintptr_t, GlobalWrite>(*write);
    if (use == kAtomic && earlier.is_atomic) {
      if (earlier.block != block_idx) block = kSeveralBlocks;
    } else if (earlier.block == kSeveralBlocks) {
      fault("race: other blocks add to %s", where().c_str());
    } else if (earlier.block != block_idx) {
      fault("race: block %ld also writes %s", earlier.block, where().c_str());
    } else if (!is_ordered(earlier.access)) {
      race(use != kRead, where(), "write", earlier.access.entry);
    }
    if (use == kRead) {
      ++write;
      continue;
    }
    write = writes.erase(write);
    if (earlier.end > end) writes[end] = earlier;
    earlier.end = first;
    if (start < first) writes[start] = earlier;
  }
  if (use != kRead) writes[first] = {end, block, this_access(), use == kAtomic};
}

// Whether the sectors are still in L2 depends on all that the launch touches, so l2.py decides.
void count_sectors(const Argument& argument, int64_t offset, int64_t size, Use use, bool bypasses) {
  Launch& launch = *machine->launch;
  const int64_t first = argument.storage_offset + offset;
  const void*& last = this_pipe().last_sector[use != kRead];
  for (int64_t sector = first / kSector; sector * kSector < first + size; ++sector) {
    int32_t& stamp = argument.stamps[sector];
    if (std::exchange(last, &stamp) == &stamp) continue;  // short neighbours share one transfer
    if (use == kRead && bypasses) {
      ++launch.from_gm;
      continue;
    }
    if (use != kWrite) ++(stamp ? launch.reread[stamp] : launch.from_gm);
    if (use != kRead) ++(bypasses ? launch.past_l2 : launch.into_l2);
    --launch.resident[stamp];
    stamp = bypasses ? 0 : launch.stamp;
    ++launch.resident[stamp];
  }
}

}  // namespace

uint8_t* in_global(const void* address, int64_t size, Use use, int cache_mode) {
  Launch& launch = *machine->launch;
  const uintptr_t first = reinterpret_cast<uintptr_t>(address);
  for (int i = 0; i < launch.argument_count; ++i) {
    const Argument& argument = launch.arguments[i];
    const uintptr_t offset = first - launch.values[i], bytes = argument.bytes;
    if (offset >= bytes) continue;
    auto where = [&] { return "byte " + std::to_string(offset) + " of " + argument.name; };
    if (offset + size > bytes) {
      fault("out of bounds: %ld bytes from %s, which has %lu", size, where().c_str(), bytes);
    }
    order_global(first, first + size, use, where);
    const bool is_notalloc = 4 <= cache_mode && cache_mode <= 7;
    count_sectors(argument, offset, size, use, is_notalloc);
    (use == kRead ? launch.bytes_read : launch.bytes_written) += size;
    return reinterpret_cast<uint8_t*>(first);
  }
  fault("out of bounds: %ld bytes of GM that lie in no argument", size);
}

void store_global(const void* dst, const void* src, int64_t size, Accumulate* accumulate,
                  asc_store_l2_cache_mode mode) {
  uint8_t* to = in_global(dst, size, accumulate ? kAtomic : kWrite, int(mode));
  if (accumulate)
    accumulate(to, src, size);
  else
    memcpy(to, src, size);
}

void set_atomic(Accumulate* accumulate) { this_core().accumulate = accumulate; }

}  // namespace model
