// Runs the blocks in order, the warps of a block in turn, and the lanes of a warp together. Lanes that a branch has
// parted are run lowest address first, which brings them together again where their paths join.
#pragma once

#include "control.h"

// Operations that a warp runs before it gives way, so that one may spin on a flag that another sets.
constexpr u64 TURN = 1 << 16;

inline u32 lowest_resume(const Warp &warp, Mask lanes) {
  u32 lowest = NOWHERE;
  for (u32 lane = 0; lane < LANES; lane++) lowest = min(lowest, warp.resume[lane] | ((lanes >> lane & 1) - 1));
  return lowest;
}

// Makes the ready lanes with the lowest address the active ones. False if none is ready.
inline bool choose_lanes(Warp &warp) {
  if (warp.parked) {
    suspend(warp, warp.active, warp.parked, warp.pc);
    warp.pc = lowest_resume(warp, warp.parked);
    warp.active = warp.parked & warp.resume.equal_to(warp.pc);
    warp.parked &= ~warp.active;
  }
  warp.horizon = warp.parked ? lowest_resume(warp, warp.parked) : NOWHERE;
  return warp.active;
}

// Gives how many operations it ran.
inline u64 take_turn(Warp &warp) {
  const Instruction *code = warp.launch->plan.program->code;
  Operands operands = warp.launch->plan.program->operands;
  u64 steps = 0;
  while (steps < TURN && choose_lanes(warp))
    for (; warp.pc < warp.horizon; steps++) {
      const Instruction &next = code[warp.pc++];
      Mask lanes = warp.active;
      if (next.guard) lanes &= warp.registers[__builtin_abs(next.guard)].equal_to(next.guard > 0);
      if (lanes) operations[next.operation](warp, operands + next.first_operand, lanes);
    }
  return steps;
}

inline Site waiting_at(const Warp &warp, u32 lane, u32 earlier_pc = NOWHERE) {
  return {warp, lane, nullptr, earlier_pc, warp.resume[lane] - 1};
}

// Blames a waiting thread for the absence of `lane` of `warp`.
[[noreturn, gnu::cold]] inline void never_arrives(Site waiter, const Warp &warp, u32 lane) {
  bool waits = (warp.stalled | warp.at_barrier) & only(lane);
  if (waits) waiter.earlier_pc = warp.resume[lane] - 1;
  fail(DIVERGENCE, waiter, "this waits for thread %u, which %s", warp.thread(lane),
       !waits ? "has exited" : waiter.earlier_pc == waiter.pc ? "came with another member mask" : "waits elsewhere");
}

// With no lane ready, lets the block through its barrier. False if all its threads have exited.
inline bool pass_barrier(Launch &launch) {
  Warp *warps = launch.warps, *end = warps + launch.warp_count, *waiting = nullptr;
  for (Warp *warp = warps; warp < end; warp++) {
    if (warp->stalled) {
      u32 lane = first(warp->stalled);
      Mask members = warp->awaited[lane];
      Mask present = warp->stalled & warp->resume.equal_to(warp->resume[lane]) & warp->awaited.equal_to(members);
      never_arrives(waiting_at(*warp, lane), *warp, first(members & warp->threads & ~present));
    }
    if (!waiting && warp->at_barrier) waiting = warp;
  }
  if (!waiting) return false;
  Site site = waiting_at(*waiting, first(waiting->at_barrier));
  for (Warp *warp = warps; warp < end; warp++)
    if (Mask absent = warp->threads & ~(warp->at_barrier & warp->resume.equal_to(site.pc + 1)))
      never_arrives(site, *warp, first(absent));
  for (Warp *warp = warps; warp < end; warp++) {
    warp->active = warp->threads, warp->at_barrier = 0;
    warp->pc = site.pc + 1;
  }
  launch.barrier = tick(*waiting);
  launch.total = launch.tally, launch.tally = 0;
  return true;
}

inline void start_block(Launch &launch) {
  const Program &program = *launch.plan.program;
  launch.block_start = tick(*launch.warps);
  launch.barrier = tick(*launch.warps);
  for (Warp *warp = launch.warps; warp < launch.warps + launch.warp_count; warp++) {
    for (u32 axis = 0; axis < 3; axis++) warp->registers[CTAID + axis].fill(launch.block[axis]);
    warp->active = warp->threads, warp->pc = program.entry;
  }
  __builtin_memset(launch.local, JUNK, u64(launch.warp_count) * LANES * program.local_size);
}

inline bool next_block(Launch &launch) {
  for (u32 axis = 0; axis < 3; axis++) {
    if (++launch.block[axis] < launch.plan.grid[axis]) return true;
    launch.block[axis] = 0;
  }
  return false;
}

// Runs about `budget` operations, or to the end.
inline Status advance(Launch &launch, u64 budget) {
  for (u64 steps = 0; steps < budget;) {
    Mask ready = 0;
    for (Warp *warp = launch.warps; warp < launch.warps + launch.warp_count; warp++) {
      steps += take_turn(*warp);
      ready |= warp->active | warp->parked;
    }
    if (ready || pass_barrier(launch)) continue;
    if (!next_block(launch)) return FINISHED;
    start_block(launch);
  }
  return RUNNING;
}
