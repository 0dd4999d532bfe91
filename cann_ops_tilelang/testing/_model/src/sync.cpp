// Flags between the pipes of a core, mutexes, and semaphores between the cores of an AI core.
#include <algorithm>
#include <utility>

#include "machine.h"

namespace model {
namespace {

constexpr int kFlagIds = 8;
constexpr int kSemaphoresPerVectorCore = 16;
constexpr size_t kSemaphoreLimit = 15;  // a 4-bit counter

// A guess at how long a semaphore takes to reach another core.
constexpr double kCrossCoreCycles = 50;

void wait_for(pipe_t pipe, std::deque<Signal>& signals) {
  issue(
      pipe,
      [&signals] {
        receive(signals.front());
        signals.pop_front();
      },
      [&signals] { return !signals.empty(); });
}

std::deque<Signal>& flag(const char* name, pipe_t from, pipe_t to, int id) {
  decode(name, kAnyCore);
  require_range("the flag's id", id, 0, kFlagIds - 1);
  return this_core().flags[{from, to, id}];
}

Mutex& mutex(const char* name, int id) {
  decode(name, kAnyCore);
  require_range("the mutex's id", id, 0, this_core().mutexes.size() - 1);
  return this_core().mutexes[id];
}

void decode_semaphore(const char* name, int id) {
  decode(name, kAnyCore);
  require_range("the semaphore's id", id, 0, (core() == 0 ? 2 : 1) * kSemaphoresPerVectorCore - 1);
}

}  // namespace

// What a kernel leaves set, the next kernel on that core would take for its own.
void require_nothing_pending() {
  for (int index = 0; index < kCores; ++index) {
    const Core& core = machine->cores[index];
    auto report = [&](const std::string& what, int id, int pipe) {
      throw Fault{"left pending: block " + std::to_string(block_idx) + " ends with " + what + " " +
                  std::to_string(id) + " set, for " + pipe_name(index * kPipesPerCore + pipe)};
    };
    for (const auto& [key, signals] : core.flags) {
      if (!signals.empty()) report("flag", key[2], key[1]);
    }
    for (int id = 0; id < int(core.mutexes.size()); ++id) {
      if (core.mutexes[id].holder >= 0) report("mutex", id, core.mutexes[id].holder);
      if (!core.semaphores[id].empty()) report("semaphore", id, PIPE_S);
    }
    for (int id = 0; id < int(core.units.size()); ++id) {
      if (core.units[id].is_full) report("unit flag", id, PIPE_FIX);
    }
    if (core.accumulate) report("atomic mode", 1, index == 0 ? PIPE_FIX : PIPE_MTE3);
  }
}

}  // namespace model

using namespace model;

void asc_sync_notify(pipe_t from, pipe_t to, int id) {
  auto& signals = flag(__func__, from, to, id);
  issue(from, [&signals] { signals.push_back(signal()); });
}

void asc_sync_wait(pipe_t from, pipe_t to, int id) { wait_for(to, flag(__func__, from, to, id)); }

// A lock that blocks waits for every unlock before it in program order, but not for its own pipe's.
void asc_lock(pipe_t pipe, int id, ascMutexExecuteMode mode) {
  Mutex& wanted = mutex(__func__, id);
  if (wanted.holder >= 0) fault("bad operand: mutex %d is locked twice", id);
  wanted.holder = pipe;
  wanted.mode = mode;
  if (mode == ASC_LOCK_NON_BLOCK) return issue(pipe, [] {});
  auto releases = std::exchange(wanted.releases, {});
  if (wanted.last_holder == pipe) releases[pipe] = nullptr;
  issue(
      pipe,
      [=] {
        for (auto& release : releases) {
          if (release) receive(**release);
        }
      },
      [=] { return std::ranges::all_of(releases, [](auto& r) { return !r || r->has_value(); }); });
}

void asc_unlock(pipe_t pipe, int id, ascMutexExecuteMode mode) {
  Mutex& held = mutex(__func__, id);
  if (held.holder != pipe) fault("bad operand: this pipe doesn't hold mutex %d", id);
  if (held.mode != mode) fault("bad operand: mutex %d was locked in the other mode", id);
  held.holder = -1;
  held.last_holder = pipe;
  held.releases[pipe] = std::make_shared<std::optional<Signal>>();
  issue(pipe, [release = held.releases[pipe]] { *release = signal(); });
}

// The cube core's ids 0 to 15 pair with those of vector core 0, and 16 to 31 with vector core 1's.
void asc_sync_intra_arrive(pipe_t pipe, int id) {
  decode_semaphore(__func__, id);
  constexpr int kIds = kSemaphoresPerVectorCore;
  auto& signals = core() == 0 ? machine->cores[1 + id / kIds].semaphores[id % kIds]
                              : machine->cores[0].semaphores[(core() - 1) * kIds + id];
  issue(pipe, [&signals, id] {
    if (signals.size() == kSemaphoreLimit) fault("overflow: semaphore %d passes 15", id);
    signals.push_back(signal());
    signals.back().cycle += kCrossCoreCycles;
  });
}

void asc_sync_intra_wait(pipe_t pipe, int id) {
  decode_semaphore(__func__, id);
  wait_for(pipe, this_core().semaphores[id]);
}

void asc_sync_pipe(pipe_t pipe) {
  decode(__func__, kAnyCore);
  if (pipe == PIPE_S) fault("bad operand: PIPE_S has no barrier");
  if (pipe != PIPE_ALL) return issue(pipe, [] { receive(signal()); });

  const int first = machine->running;
  issue(
      PIPE_S,
      [=] {
        for (int index = first; index < first + kPipesPerCore; ++index) {
          const Pipe& other = machine->pipes[index];
          Signal drained{other.clock, other.done_at};
          drained.clock[index] = other.started;
          receive(drained);
        }
        // Unlike an issue, this barrier orders the scalar unit's stores too.
        for (int index = first + 1; index < first + kPipesPerCore; ++index) {
          machine->pipes[index].clock[first] = this_pipe().started - 1;
        }
      },
      [=] {
        const Pipe* pipes = &machine->pipes[first];
        return std::all_of(pipes + 1, pipes + kPipesPerCore,
                           [](auto& p) { return p.queue.empty(); });
      });
}
