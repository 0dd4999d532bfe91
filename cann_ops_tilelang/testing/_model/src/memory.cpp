// Every access to memory: its bounds, its alignment, and whether anything orders it after the last.
#include "machine.h"

namespace model {
namespace {

const char* const kSpaceNames[] = {"UB", "L1", "L0A", "L0B", "L0C"};

// No host allocation lies this low, and no on-chip address this high.
constexpr uintptr_t kOnChipLimit = 1 << 20;

// A guess at a scalar load or store, which usually hits the data cache.
constexpr double kScalarAccessCycles = 6;

Memory::Access this_access() { return {this_pipe().started, uint8_t(machine->running)}; }

bool is_ordered(Memory::Access earlier) {
  const Pipe& pipe = this_pipe();
  return earlier.instruction <= pipe.clock[earlier.entry] ||
         (pipe_of(earlier.entry) == machine->running && earlier.instruction == pipe.started);
}

[[noreturn]] void race(bool is_write, const std::string& where, const char* earlier, int entry) {
  fault("race: nothing orders this %s of %s after a %s by %s", is_write ? "write" : "read",
        where.c_str(), earlier, pipe_name(pipe_of(entry)).c_str());
}

// Writes are remembered, reads are not. A read that a later write overtakes shows under the seeds
// that run the write first.
void order_global(uintptr_t first, uintptr_t end, bool is_write, auto where) {
  auto& writes = machine->global_writes;
  auto write = writes.upper_bound(first);
  if (write != writes.begin() && std::prev(write)->second.end > first) --write;
  while (write != writes.end() && write->first < end) {
    const auto [start, earlier] = *write;
    if (earlier.block != block_idx) {
      fault("race: block %ld also writes %s", earlier.block, where().c_str());
    }
    if (!is_ordered(earlier.access)) race(is_write, where(), "write", earlier.access.entry);
    if (!is_write) {
      ++write;
      continue;
    }
    write = writes.erase(write);
    if (start < first) writes[start] = {first, earlier.block, earlier.access};
    if (earlier.end > end) writes[end] = earlier;
  }
  if (is_write) writes[first] = {end, block_idx, this_access()};
}

}  // namespace

void require_aligned(const void* address, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(address) % alignment) {
    fault("misaligned: address %ld is not a multiple of %zu", intptr_t(address), alignment);
  }
}

uint8_t* on_chip(int core, Space space, const void* address, int64_t size, bool is_write) {
  Memory& memory = machine->cores[core].memory[space];
  const int64_t first = reinterpret_cast<intptr_t>(address), limit = memory.bytes.size();
  if (first < 0 || first > limit - size) {
    fault("out of bounds: %ld bytes at %ld of %s, where the kernel has %ld", size, first,
          kSpaceNames[space], limit);
  }
  Memory::Access access = this_access();
  if (!is_write && machine->running % kPipesPerCore == PIPE_S) access.entry = scalar_loads(core);
  for (int64_t index = first / 32; index * 32 < first + size; ++index) {
    Memory::Block& block = memory.blocks[index];
    auto follow = [&](Memory::Access earlier, const char* kind) {
      if (is_ordered(earlier)) return;
      race(is_write, kSpaceNames[space] + (" at " + std::to_string(index * 32)), kind,
           earlier.entry);
    };
    follow(block.write, "write");
    if (is_write) {
      for (Memory::Access read : block.reads) follow(read, "read");
      block.write = access;
    } else {
      int slot = 0;
      while (slot < 2 && block.reads[slot].entry != access.entry) ++slot;
      for (; slot > 0; --slot) block.reads[slot] = block.reads[slot - 1];
      block.reads[0] = access;
    }
  }
  return memory.bytes.data() + first;
}

uint8_t* in_global(const void* address, int64_t size, bool is_write) {
  Launch& launch = *machine->launch;
  const uintptr_t first = reinterpret_cast<uintptr_t>(address);
  for (int i = 0; i < launch.argument_count; ++i) {
    const uintptr_t offset = first - launch.arguments[i], bytes = launch.argument_bytes[i];
    if (offset >= bytes) continue;
    auto where = [&] {
      return "byte " + std::to_string(offset) + " of " + launch.argument_names[i];
    };
    if (offset + size > bytes) {
      fault("out of bounds: %ld bytes from %s, which has %lu", size, where().c_str(), bytes);
    }
    order_global(first, first + size, is_write, where);
    (is_write ? launch.bytes_written : launch.bytes_read) += size;
    return reinterpret_cast<uint8_t*>(first);
  }
  fault("out of bounds: %ld bytes of GM that lie in no argument", size);
}

void* scalar_access(const void* address, size_t size, bool is_write) {
  if (machine->running % kPipesPerCore == PIPE_S) {
    machine->instruction = is_write ? "a scalar store" : "a scalar load";
    occupy(kScalarAccessCycles, 0);
  }
  require_aligned(address, size);
  if (reinterpret_cast<uintptr_t>(address) >= kOnChipLimit)
    return in_global(address, size, is_write);
  return on_chip(core(), UB, address, size, is_write);
}

}  // namespace model
