// The flag on each 512 bytes of L0C, which lets FixPipe follow the cube closely.
//
// With a unit flag of 2 or 3, the cube waits until its units are empty, and FixPipe until they are
// full. A 3 then turns them over.
#include <algorithm>
#include <utility>

#include "machine.h"

namespace model {
namespace {

constexpr int kTurnOver = 3;

// A guess at how far the second of the two trails the first.
constexpr double kTrailCycles = 16;

// Stops at the first unit for which `visit(index)` is false.
bool all_units(const Tile& tile, auto visit) {
  const int64_t row_bytes = kStripFloats * sizeof(float), count = this_core().units.size();
  for (int64_t strip = 0; strip * kStripFloats < tile.columns; ++strip) {
    const int64_t first = intptr_t(tile.first) + strip * tile.strip_rows * row_bytes;
    const int64_t end = first + round_up(tile.rows, kFractalRows) * row_bytes;
    for (int64_t index = first / kFractalBytes; index * kFractalBytes < end; ++index) {
      if (0 <= index && index < count && !visit(index)) return false;  // on_chip reports the rest
    }
  }
  return true;
}

// An empty unit tells the cube that FixPipe has read it, not that the values have arrived.
void forget_reads(int64_t unit, uint32_t until) {
  constexpr int64_t kBlocks = kFractalBytes / kBlock;
  auto& blocks = this_core().memory[L0C].blocks;
  for (size_t i = unit * kBlocks; i < std::min<size_t>((unit + 1) * kBlocks, blocks.size()); ++i) {
    if (blocks[i].reads[0].instruction <= until) blocks[i].reads[0] = {};
  }
}

void take(const Tile& tile, pipe_t pipe, double cycles) {
  const Unit::Handover* last = nullptr;
  all_units(tile, [&](int64_t index) {
    const Unit::Handover* handover = this_core().units[index].handover.get();
    if (!handover) return true;
    if (pipe == PIPE_M) forget_reads(index, handover->clock[PIPE_FIX]);
    if (std::exchange(last, handover) == handover) return true;
    Signal passed{handover->clock,
                  std::max(handover->start, handover->end - cycles) + kTrailCycles};
    if (pipe == PIPE_M) passed.clock[PIPE_FIX] = 0;
    receive(passed);
    return true;
  });
}

void turn_over(const Tile& tile, pipe_t pipe, double cycles) {
  Unit::Handover handover{this_pipe().clock, this_pipe().free_at - cycles, this_pipe().free_at};
  handover.clock[pipe] = this_pipe().started;
  const Unit turned{pipe == PIPE_M, std::make_shared<Unit::Handover>(handover)};
  all_units(tile, [&](int64_t index) {
    this_core().units[index] = turned;
    return true;
  });
}

}  // namespace

void issue_on_tile(pipe_t pipe, Tile tile, double cycles, double latency,
                   std::function<void()> run) {
  if (tile.unit_flag) require_range("a unit flag", tile.unit_flag, 2, kTurnOver);
  issue(
      pipe,
      [=] {
        if (tile.unit_flag) take(tile, pipe, cycles);
        run();
        occupy(cycles, latency);
        if (tile.unit_flag == kTurnOver) turn_over(tile, pipe, cycles);
      },
      [=] {
        auto is_ours = [&](int64_t i) {
          return this_core().units[i].is_full == (pipe == PIPE_FIX);
        };
        return !tile.unit_flag || all_units(tile, is_ours);
      });
}

}  // namespace model
