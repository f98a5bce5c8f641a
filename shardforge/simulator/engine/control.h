// Branches, and the places where lanes wait for each other. To call the scheduler, an operation clears the horizon.
#pragma once

#include "async_copies.h"
#include "ordering.h"

// Moves active lanes to one of the warp's other sets.
inline void suspend(Warp &warp, Mask lanes, Mask &set, u32 resume) {
  Row everywhere;
  everywhere.fill(resume);
  warp.resume.assign(everywhere, lanes);
  warp.active &= ~lanes, set |= lanes;
  warp.horizon = 0;
}

inline void jump(Warp &warp, u32 target, Mask lanes) {
  if (lanes == warp.active) warp.pc = target, warp.horizon = 0;
  else suspend(warp, lanes, warp.parked, target);
}

inline void exit_lanes(Warp &warp, Operands, Mask lanes) {
  require_copies_done(warp, lanes);
  warp.active &= ~lanes;
  warp.horizon = 0;
}

// Holds lanes back until all the `members` that each one names have come with the same mask: to this instruction, or
// to any stalled one among `elsewhere`. Calls `met` for each such group.
inline void gather(Warp &warp, const Row &members, Mask lanes, Mask elsewhere, auto met) {
  if (lanes == warp.threads && (members.equal_to(ALL) & lanes) == lanes) return met(lanes);
  for (u32 lane : each(lanes))
    if (!(members[lane] & only(lane)))
      fail(DIVERGENCE, {warp, lane}, "lane %u is not in its own member mask, 0x%08x", lane, members[lane]);
  warp.awaited.assign(members, lanes);
  suspend(warp, lanes, warp.stalled, warp.pc);
  warp.awaited.group(warp.stalled & (warp.resume.equal_to(warp.pc) | elsewhere), [&](Mask mask, Mask arrived) {
    if (arrived != (mask & warp.threads)) return;
    warp.stalled &= ~arrived, warp.parked |= arrived;
    met(arrived);
  });
}

// Precedes every warp-wide operation, which can then count on its members being active.
inline void converge(Warp &warp, Operands operands, Mask lanes) {
  gather(warp, warp[operands[0]], lanes, 0, [](Mask) {});
}

// Lanes may meet at two different __syncwarp.
inline void warp_barrier(Warp &warp, Operands operands, Mask lanes) {
  const Instruction *code = warp.launch->plan.program->code;
  Mask elsewhere = 0;
  for (u32 lane : each(warp.stalled))
    if (code[warp.resume[lane] - 1].operation == code[warp.pc - 1].operation) elsewhere |= only(lane);
  gather(warp, warp[operands[0]], lanes, elsewhere, [&](Mask group) { order_lanes(warp, group); });
}

inline void define_control() {
  define_operation("bra", [](Warp &warp, Operands operands, Mask lanes) { jump(warp, operands[0], lanes); });
  define_operation("call", [](Warp &warp, Operands operands, Mask lanes) {
    for (u32 lane : each(lanes)) warp.registers[operands[1]][lane] = warp.pc;
    jump(warp, operands[0], lanes);
  });
  define_operation("return", [](Warp &warp, Operands operands, Mask lanes) {
    warp[operands[0]].group(lanes, [&](u32 target, Mask alike) { jump(warp, target, alike); });
  });
  define_operation("exit", exit_lanes);
  define_operation("trap", [](Warp &warp, Operands, Mask lanes) {
    fail(TRAP, {warp, first(lanes)}, "the kernel trapped");
  });
  define_operation("converge", converge);
  define_operation("bar.warp", warp_barrier);
  define_operation("bar", [](Warp &warp, Operands, Mask lanes) { suspend(warp, lanes, warp.at_barrier, warp.pc); });
  define_operation("bar.tally", [](Warp &warp, Operands operands, Mask lanes) {
    warp.launch->tally += count(warp[operands[0]].equal_to(1) & lanes);
  });
  define_operation("bar.total", [](Warp &warp, Operands operands, Mask lanes) {
    for (u32 lane : each(lanes)) warp.registers[operands[0]][lane] = warp.launch->total;
  });
}
