// Accesses on chip: their bounds, their alignment, and whether anything orders each after the last.
#include "machine.h"

namespace model {
namespace {

const char* const kSpaceNames[] = {"UB", "L1", "L0A", "L0B", "L0C", "the SSBuffer"};

// No host allocation lies this low, and no on-chip address this high.
constexpr uintptr_t kOnChipLimit = 2 * kSsbufBase;

// A guess at a scalar load or store, which usually hits the data cache.
constexpr double kScalarAccessCycles = 6;

}  // namespace

Memory::Access this_access() { return {this_pipe().started, uint8_t(machine->running)}; }

bool is_ordered(Memory::Access earlier) {
  const Pipe& pipe = this_pipe();
  return earlier.instruction <= pipe.clock[earlier.entry] ||
         (pipe_of(earlier.entry) == machine->running && earlier.instruction == pipe.started);
}

void race(bool is_write, const std::string& where, const char* earlier, int entry) {
  fault("race: nothing orders this %s of %s after a %s by %s", is_write ? "write" : "read",
        where.c_str(), earlier, pipe_name(pipe_of(entry)).c_str());
}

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
  const int shift = space == SSBUF ? 2 : 5;
  for (int64_t index = first >> shift; index << shift < first + size; ++index) {
    Memory::Block& block = memory.blocks[index];
    auto follow = [&](Memory::Access earlier, const char* kind) {
      if (is_ordered(earlier)) return;
      race(is_write, kSpaceNames[space] + (" at " + std::to_string(index << shift)), kind,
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

void* scalar_access(const void* address, size_t size, bool is_write, bool is_atomic) {
  if (machine->running % kPipesPerCore == PIPE_S) {
    machine->instruction = is_write ? "a scalar store" : "a scalar load";
    occupy(kScalarAccessCycles, 0);
  }
  require_aligned(address, size);
  const uintptr_t number = reinterpret_cast<uintptr_t>(address);
  if (number >= kOnChipLimit)
    return in_global(address, size, is_atomic ? kAtomic : Use(is_write), 0);
  if (number >= kSsbufBase) return on_chip(0, SSBUF, at(address, -kSsbufBase), size, is_write);
  return on_chip(core(), UB, address, size, is_write);
}

}  // namespace model
