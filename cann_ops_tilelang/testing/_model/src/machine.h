// One AI core, a cube core and two vector cores, as queues of instructions.
//
// Each scalar unit runs the kernel's code and queues instructions on its pipes. A seeded scheduler
// interleaves the pipes, held back only by the kernel's own synchronisation. Beside the data, every
// pipe carries a vector clock, which finds a race in whichever order the pipes ran, and a count of
// cycles, which gives the estimate.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"
#include "model/pipes.h"

namespace model {

constexpr int kCores = 3;
constexpr int kPipesPerCore = PIPE_ALL;
constexpr int kPipes = kCores * kPipesPerCore;

struct Fault {
  std::string message;
};

// For each pipe, how many of its instructions are known to have finished. A scalar unit has a
// second entry for its loads, which end before its next issue. Its stores need a flag.
using Clock = std::array<uint32_t, kPipes + kCores>;
constexpr int scalar_loads(int core) { return kPipes + core; }
constexpr int pipe_of(int entry) {
  return entry < kPipes ? entry : (entry - kPipes) * kPipesPerCore;
}

// What a pipe hands on when it sets a flag or releases a mutex.
struct Signal {
  Clock clock;
  double cycle;
};

struct Instruction {
  const char* name;
  std::function<void()> run;
  std::function<bool()> is_ready;  // empty if it waits for nothing
  Signal issue;                    // the scalar unit's, when it queued this
};

struct Pipe {
  std::deque<Instruction> queue;
  Clock clock{};
  uint32_t started = 0;
  double free_at = 0;  // when it can start another instruction
  double done_at = 0;  // when all that it has started will have finished
  double busy = 0;
};

enum Space { UB, L1, L0A, L0B, L0C, kSpaces };

// An on-chip memory, with the last accesses to each 32 bytes of it.
struct Memory {
  struct Access {
    uint32_t instruction;  // 0 if there was none
    uint8_t entry;         // in a clock
  };
  struct Block {
    Access write;
    Access reads[3];  // latest first; no memory has more pipes that read it
    bool is_stale;    // in L0: a copy of L1 that the kernel never wrote
    // Stores since the last barrier in the running vector function.
    uint32_t store_epoch, stored_bytes;
  };
  std::vector<uint8_t> bytes;
  std::vector<Block> blocks;
};

struct Mutex {
  int holder = -1, last_holder = -1;
  std::shared_ptr<std::optional<Signal>> release;  // of the last holder, once it has happened
};

struct Core {
  std::unique_ptr<Fiber> scalar;
  std::array<Memory, kSpaces> memory;
  std::map<std::array<int, 3>, std::deque<Signal>> flags;  // by source pipe, target pipe and id
  std::array<std::deque<Signal>, 32> semaphores;
  std::array<Mutex, 32> mutexes;
  uint32_t pad_word = 0;
  std::optional<std::array<int64_t, 4>> nz_parameters;
};

// What Python passes in and reads back.
struct Launch {
  void (*kernel)(const int64_t* arguments);
  const int64_t* arguments;
  const int64_t* argument_bytes;  // 0 for a scalar
  const char* const* argument_names;
  int64_t argument_count;
  int64_t blocks, first_core, last_core;
  int64_t memory_bytes[kSpaces];
  int64_t seed, poison;

  // Of the block that ends last: its end, and the busiest of each kind of pipe in its cube core and
  // in its vector cores.
  double cycles, busy[2][kPipesPerCore];
  int64_t bytes_read, bytes_written;  // GM, by all blocks
};

struct GlobalWrite {
  uintptr_t end;
  int64_t block;
  Memory::Access access;
};

struct Machine {
  Launch* launch;
  std::mt19937_64 random;
  std::map<uintptr_t, GlobalWrite> global_writes;  // by first byte; disjoint

  std::array<Core, kCores> cores;
  std::array<Pipe, kPipes> pipes;
  int running = 0;  // the pipe whose instruction this is, scalar units included
  const char* instruction = "";
};

extern Machine* machine;

inline Core& this_core() { return machine->cores[core()]; }
inline Pipe& this_pipe() { return machine->pipes[machine->running]; }
std::string pipe_name(int pipe);

// Names the instruction being decoded, and checks that this kind of core has it.
enum CoreKind { kCubeCore, kVectorCore, kAnyCore };
void decode(const char* name, CoreKind kind);
void require_range(const char* operand, int64_t value, int64_t low, int64_t high);

// Queues the decoded instruction. On PIPE_S, the scalar unit waits until it has run.
void issue(pipe_t pipe, std::function<void()> run, std::function<bool()> is_ready = {});

// Keeps the running pipe busy for `cycles`. The result lands `latency` later.
void occupy(double cycles, double latency);

Signal signal();
void receive(const Signal& signal);
void require_nothing_pending();

// The host address of bytes, after checking their bounds, their alignment and for a race.
uint8_t* on_chip(int core, Space space, const void* address, int64_t size, bool is_write);
uint8_t* in_global(const void* address, int64_t size, bool is_write);
void require_aligned(const void* address, size_t alignment);

}  // namespace model
