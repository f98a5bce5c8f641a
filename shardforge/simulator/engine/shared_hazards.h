// Races in shared memory, and reads of what is not there yet.
#pragma once

#include "access.h"
#include "ordering.h"

// The history of as many bytes as the kernel's narrowest store, so that a store always covers whole cells.
struct SharedCell {
  Accessors writers;  // several only if they are atomics
  Accessors readers;
  Intent last_write;  // WRITE_ASYNC while a copy is in flight
};

struct SharedCells {
  SharedCell *start, *stop;

  SharedCells(const Launch &launch, const u8 *bytes, u32 size) {
    u32 offset = bytes - launch.shared, grain = launch.plan.program->shared_grain;
    start = launch.shared_cells + (offset >> grain);
    stop = launch.shared_cells + ((offset + size - 1) >> grain) + 1;
  }

  SharedCell *begin() const { return start; }
  SharedCell *end() const { return stop; }
};

[[noreturn, gnu::cold]] inline void shared_race(const Access &access, u32 lane, u32 rival, u32 pc, const char *deed) {
  fail(RACE, access.site(lane, pc), "this %s of shared memory races with a %s by thread %u: no %s lies between them",
       access.verb(), deed, rival, rival / LANES == access.warp.index ? "__syncwarp or __syncthreads" : "__syncthreads");
}

// `actors` all access the bytes that `lane` addresses.
[[gnu::always_inline]] inline void watch_shared(const Access &access, u32 lane, Mask actors) {
  const Warp &warp = access.warp;
  const Launch &launch = *warp.launch;
  bool atomic = access.intent == UPDATE, stores = access.writes() && !atomic;
  if (stores && actors != only(lane))
    shared_race(access, first(actors & ~only(lane)), warp.thread(lane), NOWHERE, "write");
  for (SharedCell &cell : SharedCells(launch, access.bytes[lane], access.size)) {
    if (cell.last_write == WRITE_ASYNC)
      fail(ASYNC_COPY, access.site(lane, cell.writers.pc),
           "a %s of shared memory that thread %u is still copying into: it has not waited for that cp.async",
           access.verb(), cell.writers.warp * LANES + first(cell.writers.lanes));
    if (!stores && cell.writers.time < launch.block_start)
      fail(UNINITIALISED, access.site(lane),
           "a read of shared memory that nothing has written; if another thread writes it, a barrier is missing");
    if (!atomic || cell.last_write != UPDATE)
      if (u16 rival = cell.writers.concurrent_with(warp, actors); rival != NOBODY)
        shared_race(access, lane, rival, cell.writers.pc, "write");
    if (!access.writes()) {
      cell.readers.add(warp, actors);
      continue;
    }
    if (u16 rival = cell.readers.concurrent_with(warp, actors); rival != NOBODY)
      shared_race(access, lane, rival, cell.readers.pc, "read");
    cell.writers.add(warp, actors);
    cell.last_write = access.intent;
  }
}

inline void watch_shared(const Access &access) {
  Row addresses;
  for (u32 lane = 0; lane < LANES; lane++) addresses[lane] = access.addresses[lane];
  addresses.group(access.lanes, [&](u32, Mask actors) { watch_shared(access, first(actors), actors); });
}

// A copy counts as a write that its thread makes at the wait.
inline void complete_write(const Launch &launch, const u8 *bytes, u32 size) {
  for (SharedCell &cell : SharedCells(launch, bytes, size)) cell.last_write = WRITE, cell.writers.time = launch.now;
}

// Lets bytes be read although nothing wrote them. They hold junk.
inline void excuse_unwritten(const Launch &launch, const u8 *bytes, u32 size) {
  u32 grain = launch.plan.program->shared_grain;
  for (SharedCell &cell : SharedCells(launch, bytes, size))
    if (cell.writers.time < launch.block_start) {
      cell.writers.time = launch.block_start;
      __builtin_memset(launch.shared + ((&cell - launch.shared_cells) << grain), JUNK, 1 << grain);
    }
}
