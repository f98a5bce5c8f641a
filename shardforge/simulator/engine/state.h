// The state of a launch. Blocks run one after another, so there is one block's worth of it.
#pragma once

#include "interface.h"

struct Launch;
struct Accessors;
struct SharedCell;
struct GlobalPage;
struct AsyncCopy;

// Counts the barriers of a launch, of blocks and of warps. An access is stamped with the count so far.
using Time = u32;

struct Warp {
  Launch *launch;
  Row *registers;
  const Row *constants_end;
  u8 *local;
  u32 index;
  Mask threads;  // the lanes that exist

  // A lane that has not exited is in just one of these sets. All but the active ones go on at their `resume`.
  Mask active;      // running together, at `pc`
  Mask parked;      // ready, and left behind by a branch
  Mask stalled;     // waiting for `awaited` lanes at a warp-wide instruction
  Mask at_barrier;  // waiting for the block
  u32 pc;
  u32 horizon;  // the active lanes run until `pc` gets here, where others may join them
  Row resume, awaited;

  Time synchronised;          // the last barrier of the whole warp
  Time known[LANES][LANES];   // through barriers of some lanes, [a][b]: a follows what b did before this time

  AsyncCopy *copies;  // in flight, the oldest first
  u32 copy_count, copy_capacity;
  Row committed;  // how many groups of copies

  const Row &operator[](s32 operand) const { return (operand < 0 ? constants_end : registers)[operand]; }
  u32 thread(u32 lane) const { return index * LANES + lane; }
};

constexpr u32 PAGE_BUCKETS = 1024;

struct Launch {
  Plan plan;
  Report *report;
  u32 block[3];
  u32 warp_count;
  Warp *warps;
  Row *registers;
  u8 *shared, *local;
  u32 *region_hints;  // for each instruction, the region that it last touched

  u32 tally, total;  // the votes cast for the next barrier, and for the last one

  Time now, block_start, barrier;
  SharedCell *shared_cells;
  Accessors *shared_updaters;  // the atomics on each cell, from the first atomic on
  GlobalPage *global_pages[PAGE_BUCKETS];
  u64 written_start, written_end;  // spans all the global stores
  bool fenced;

  alignas(16) u64 escape[64];  // a jmp_buf
};

// Where a fault happened. An instruction that is running is the one before `pc`.
struct Site {
  const Warp &warp;
  u32 lane;
  const u64 *address = nullptr;
  u32 earlier_pc = NOWHERE;
  u32 pc = warp.pc - 1;
};

// Ends the launch.
[[noreturn, gnu::cold, gnu::format(printf, 3, 4)]] inline void fail(Fault fault, Site site, const char *format, ...) {
  Launch &launch = *site.warp.launch;
  Report &report = *launch.report;
  report.fault = fault;
  report.pc = site.pc;
  report.earlier_pc = site.earlier_pc;
  for (u32 axis = 0; axis < 3; axis++) report.block[axis] = launch.block[axis];
  report.thread = site.warp.thread(site.lane);
  report.has_address = site.address != nullptr;
  report.address = site.address ? *site.address : 0;
  __builtin_va_list arguments;
  __builtin_va_start(arguments, format);
  vsnprintf(report.detail, sizeof report.detail, format, arguments);
  __builtin_va_end(arguments);
  _longjmp(launch.escape, FAULTED);
}

template <class T> T *required(Launch &launch, T *memory) {
  if (!memory) _longjmp(launch.escape, OUT_OF_MEMORY);
  return memory;
}

template <class T> T *zeroed(Launch &launch, u64 count) {
  return required(launch, static_cast<T *>(calloc(max<u64>(count, 1), sizeof(T))));
}
