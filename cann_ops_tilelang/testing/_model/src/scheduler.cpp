// Runs a launch: its blocks in a seeded order, and within each the pipes in a seeded order.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <numeric>

#include "machine.h"

int64_t block_idx;

namespace model {

Machine* machine;

namespace {

// A guess at the scalar work behind each instruction: its addresses, its branches and its issue.
constexpr double kIssueCycles = 6;

// Priorities last this many instructions, so that one pipe can run far ahead of another.
constexpr int kLongestStreak = 64;

// The scalar code from one issue to the next counts as one instruction.
void begin_scalar_code() {
  Pipe& pipe = this_pipe();
  pipe.clock[machine->running] = pipe.clock[scalar_loads(core())] = pipe.started++;
}

void execute(Instruction& instruction) {
  Pipe& pipe = this_pipe();
  machine->instruction = instruction.name;
  receive(instruction.issue);
  // The scalar and vector pipes finish in order. The copy pipes need a barrier for that.
  if (machine->running % kPipesPerCore <= PIPE_V) pipe.clock[machine->running] = pipe.started;
  ++pipe.started;
  instruction.run();
}

bool step(int index) {
  Pipe& pipe = machine->pipes[index];
  machine->running = index;
  if (!pipe.queue.empty()) {
    Instruction& next = pipe.queue.front();
    if (next.is_ready && !next.is_ready()) return false;
    execute(next);
    pipe.queue.pop_front();
    return true;
  }
  Fiber* scalar = index % kPipesPerCore == PIPE_S ? this_core().scalar.get() : nullptr;
  if (!scalar || scalar->done()) return false;
  begin_scalar_code();
  scalar->resume();
  return true;
}

void reset(const Launch& launch) {
  machine->pipes = {};
  machine->cores = {};
  auto allocate = [&](int core, Space space, int64_t granule) {
    Memory& memory = machine->cores[core].memory[space];
    memory.bytes.assign(round_up(launch.memory_bytes[space], kBlock), launch.poison);
    memory.blocks.assign(memory.bytes.size() / granule, {});
  };
  allocate(0, SSBUF, sizeof(uint32_t));
  for (int index = launch.first_core; index <= launch.last_core; ++index) {
    Core& core = machine->cores[index];
    core.scalar = std::make_unique<Fiber>([&] { launch.kernel(launch.values); });
    core.control = Control::inherited(launch.seed % 2);
    if (index != 0) {
      allocate(index, UB, kBlock);
      continue;
    }
    for (Space space : {L1, L0A, L0B, L0C}) allocate(index, space, kBlock);
    core.units.resize(round_up(launch.memory_bytes[L0C], kFractalBytes) / kFractalBytes);
  }
}

void run_block() {
  std::array<int, kPipes> priority;
  std::iota(priority.begin(), priority.end(), 0);
  for (int streak = 0;; --streak) {
    if (streak == 0) {
      std::shuffle(priority.begin(), priority.end(), machine->random);
      streak = 1 + machine->random() % kLongestStreak;
    }
    if (std::none_of(priority.begin(), priority.end(), step)) break;
  }

  std::string stuck;
  for (int pipe = 0; pipe < kPipes; ++pipe) {
    const auto& queue = machine->pipes[pipe].queue;
    if (!queue.empty()) stuck += "; " + pipe_name(pipe) + " waits in " + queue.front().name;
  }
  if (!stuck.empty()) throw Fault{"deadlock in block " + std::to_string(block_idx) + stuck};
  require_nothing_pending();
}

void record(BlockTime& time) {
  for (const Pipe& pipe : machine->pipes)
    time.cycles = std::max({time.cycles, pipe.free_at, pipe.done_at});
  for (int pipe = 0; pipe < kPipesPerCore; ++pipe) {
    auto busy = [&](int core) { return machine->pipes[core * kPipesPerCore + pipe].busy; };
    time.busy[0][pipe] = busy(0);
    time.busy[1][pipe] = std::max(busy(1), busy(2));
  }
}

}  // namespace

int core() { return machine->running / kPipesPerCore; }

Control& control() { return this_core().control; }

std::string pipe_name(int pipe) {
  static const char* const kCoreNames[] = {"the cube core", "vector core 0", "vector core 1"};
  static const char* const kPipeNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};
  return std::string("PIPE_") + kPipeNames[pipe % kPipesPerCore] + " of " +
         kCoreNames[pipe / kPipesPerCore];
}

void fault(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  throw Fault{std::string(text) + ", in " + machine->instruction + " on " +
              pipe_name(machine->running) + ", block " + std::to_string(block_idx)};
}

void decode(const char* name, CoreKind kind) {
  machine->instruction = name;
  if (kind != kAnyCore && (kind == kCubeCore) != (core() == 0)) {
    fault("bad operand: this core has no such instruction");
  }
}

void require_range(const char* operand, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    fault("bad operand: %s must be from %ld to %ld, got %ld", operand, low, high, value);
  }
}

void issue(pipe_t target, std::function<void()> run, std::function<bool()> is_ready) {
  const bool is_shared = target == PIPE_S || target == PIPE_MTE2;
  const bool exists = is_shared || (target == PIPE_V || target == PIPE_MTE3) == (core() != 0);
  if (!exists) fault("bad operand: this core has no such pipe");
  occupy(kIssueCycles, 0);
  begin_scalar_code();
  Signal issued{this_pipe().clock, this_pipe().free_at};
  issued.clock[machine->running] = 0;
  machine->pipes[core() * kPipesPerCore + target].queue.push_back(
      {machine->instruction, std::move(run), std::move(is_ready), issued});
  if (target == PIPE_S) Fiber::yield();
}

void occupy(double cycles, double latency) {
  Pipe& pipe = this_pipe();
  pipe.busy += cycles;
  pipe.free_at += cycles;
  pipe.done_at = std::max(pipe.done_at, pipe.free_at + latency);
}

Signal signal() {
  Pipe& pipe = this_pipe();
  Signal result{pipe.clock, std::max(pipe.free_at, pipe.done_at)};
  result.clock[machine->running] = pipe.started - 1;
  return result;
}

void receive(const Signal& signal) {
  Pipe& pipe = this_pipe();
  for (size_t i = 0; i < pipe.clock.size(); ++i)
    pipe.clock[i] = std::max(pipe.clock[i], signal.clock[i]);
  pipe.free_at = std::max(pipe.free_at, signal.cycle);
}

}  // namespace model

// Returns null, or what went wrong.
extern "C" const char* ascend_model_run(model::Launch* launch) {
  static std::string message;
  model::Machine state{.launch = launch, .random = std::mt19937_64(launch->seed)};
  model::machine = &state;
  std::vector<int64_t> blocks(launch->blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), state.random);
  try {
    for (int64_t block : blocks) {
      block_idx = block;
      model::reset(*launch);
      model::run_block();
      model::record(launch->times[block]);
    }
  } catch (const model::Fault& fault) {
    message = fault.message;
    return message.c_str();
  }
  return nullptr;
}
