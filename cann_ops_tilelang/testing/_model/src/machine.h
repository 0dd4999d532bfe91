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
#include "model/control.h"
#include "model/cube.h"

namespace model {

constexpr int kCores = 3;
constexpr int kPipesPerCore = PIPE_ALL;
constexpr int kPipes = kCores * kPipesPerCore;

constexpr int64_t kBlock = 32;  // bytes: what on-chip memories are addressed and copied in
constexpr int64_t kFractalRows = 16;
constexpr int64_t kFractalBytes = kFractalRows * kBlock;
constexpr int64_t kStripFloats = 16;  // of each row, in L0C

// A guess at the cycles to fill and drain the pipeline around a vector function.
constexpr double kCallCycles = 40;

inline int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }
inline const uint8_t* at(const void* base, int64_t offset) {
  return static_cast<const uint8_t*>(base) + offset;
}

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
  const void* last_sector[2] = {};  // of GM, read and written
};

// The three scalar units share the SSBuffer, which is kept with the cube core here.
enum Space { UB, L1, L0A, L0B, L0C, SSBUF, kSpaces };

// An on-chip memory, with the last accesses to each block of it, or each word of the SSBuffer.
struct Memory {
  struct Access {
    uint32_t instruction;  // 0 if there was none
    uint8_t entry;         // in a clock
  };
  struct Block {
    Access write;
    Access reads[3];  // latest first; no memory has more pipes that read it
    uint8_t defined;  // in L0: how many of its first bytes come from L1 that the kernel wrote
  };
  std::vector<uint8_t> bytes;
  std::vector<Block> blocks;
};

struct Mutex {
  int holder = -1, last_holder = -1;
  ascMutexExecuteMode mode;
  // Each pipe's last unlock since a lock that blocked. It has a value once it has happened.
  std::array<std::shared_ptr<std::optional<Signal>>, kPipesPerCore> releases;
};

// 512 bytes of L0C, which the cube and FixPipe hand to each other without a flag of the kernel's.
struct Unit {
  struct Handover {
    Clock clock;
    double start, end;
  };
  bool is_full;
  std::shared_ptr<const Handover> handover;
};

struct Core {
  std::unique_ptr<Fiber> scalar;
  std::array<Memory, kSpaces> memory;
  std::map<std::array<int, 3>, std::deque<Signal>> flags;  // by source pipe, target pipe and id
  std::array<std::deque<Signal>, 32> semaphores;
  std::array<Mutex, 32> mutexes;
  std::vector<Unit> units;
  Control control;
  Accumulate* accumulate = nullptr;  // set while copies to GM are atomic
  uint32_t pad_word = 0;
  std::optional<std::array<int64_t, 4>> nz_parameters;
};

struct Argument {
  const char* name;
  int64_t bytes;  // 0 for a scalar
  // For each sector of its storage, the last launch that left it in L2, or 0.
  int32_t* stamps;
  int64_t storage_offset;
};

struct BlockTime {
  double cycles;
  double busy[2][kPipesPerCore];  // each pipe of the cube core, and of the busier vector core
};

// What Python passes in and reads back.
struct Launch {
  void (*kernel)(const int64_t* arguments);
  const int64_t* values;
  const Argument* arguments;
  int64_t argument_count;
  int64_t blocks, first_core, last_core;
  int64_t memory_bytes[kSpaces];
  int64_t seed, poison;

  BlockTime* times;
  int64_t bytes_read, bytes_written;

  // In sectors, for l2.py. The two arrays are indexed by stamp.
  int64_t stamp;
  int64_t *resident, *reread;
  int64_t from_gm, into_l2, past_l2;
};

constexpr int64_t kSeveralBlocks = -1;

struct GlobalWrite {
  uintptr_t end;
  int64_t block;
  Memory::Access access;
  bool is_atomic;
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

Memory::Access this_access();
bool is_ordered(Memory::Access earlier);
[[noreturn]] void race(bool is_write, const std::string& where, const char* earlier, int entry);

// The host address of bytes, after checking their bounds and for a race.
enum Use { kRead, kWrite, kAtomic };
uint8_t* on_chip(int core, Space space, const void* address, int64_t size, bool is_write);
uint8_t* in_global(const void* address, int64_t size, Use use, int cache_mode);
void require_aligned(const void* address, size_t alignment);

// Copies bytes to GM, or adds them to it.
void store_global(const void* dst, const void* src, int64_t size, Accumulate* accumulate,
                  asc_store_l2_cache_mode);

// The part of L0C that an instruction of the cube or of FixPipe covers, and its unit flag.
struct Tile {
  const float* first;
  int64_t rows, columns, strip_rows;
  int unit_flag;
};

// Queues `run`, which takes `cycles`. A unit flag makes it wait for its tile, and hand that on.
void issue_on_tile(pipe_t pipe, Tile tile, double cycles, double latency,
                   std::function<void()> run);

}  // namespace model
