// Races in shared memory, and reads of what is not there yet.
#pragma once

#include "access.h"
#include "ordering.h"

// The history of as many bytes as the kernel's narrowest store, so that a store always covers whole cells.
struct SharedCell {
  Accessors writer, readers;
  bool in_flight;  // the writer is a copy that has not been waited for
};

inline u64 shared_cell_count(const Plan &plan) { return (plan.shared_size >> plan.program->shared_grain) + 1; }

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
  const char *remedy = rival / LANES == access.warp.index ? "__syncwarp or __syncthreads" : "__syncthreads";
  fail(RACE, access.site(lane, pc), "this %s of shared memory races with the %s by thread %u: no %s lies between them",
       access.verb(), deed, rival, remedy);
}

// `actors` all access the bytes that `lane` addresses.
[[gnu::always_inline]] inline void watch_shared(const Access &access, u32 lane, Mask actors) {
  const Warp &warp = access.warp;
  const Launch &launch = *warp.launch;
  bool updates = access.intent == UPDATE, stores = access.writes() && !updates;
  auto require_after = [&](const Accessors &earlier, const char *deed) {
    if (u16 rival = earlier.concurrent_with(warp, actors); rival != NOBODY)
      shared_race(access, lane, rival, earlier.pc, deed);
  };
  if (stores && actors != only(lane))
    shared_race(access, first(actors & ~only(lane)), warp.thread(lane), NOWHERE, "write");
  for (SharedCell &cell : SharedCells(launch, access.bytes[lane], access.size)) {
    if (cell.in_flight)
      fail(ASYNC_COPY, access.site(lane, cell.writer.pc),
           "a %s of shared memory that thread %u is still copying into: it has not waited for that cp.async",
           access.verb(), cell.writer.warp * LANES + first(cell.writer.lanes));
    if (!stores && cell.writer.time < launch.block_start)
      fail(UNINITIALISED, access.site(lane),
           "a read of shared memory that nothing has written; if another thread writes it, a barrier is missing");
    require_after(cell.writer, "write");
    if (access.writes()) require_after(cell.readers, "read");
    if (launch.shared_updaters) {
      Accessors &updaters = launch.shared_updaters[&cell - launch.shared_cells];
      if (updates) updaters.add(warp, actors);
      else require_after(updaters, "atomic write");
    }
    if (stores) cell.writer.add(warp, actors), cell.in_flight = access.intent == WRITE_ASYNC;
    else if (!updates) cell.readers.add(warp, actors);
  }
}

inline void watch_shared(const Access &access) {
  Launch &launch = *access.warp.launch;
  if (access.intent == UPDATE && !launch.shared_updaters)
    launch.shared_updaters = zeroed<Accessors>(launch, shared_cell_count(launch.plan));
  Row addresses;
  for (u32 lane = 0; lane < LANES; lane++) addresses[lane] = access.addresses[lane];
  addresses.group(access.lanes, [&](u32, Mask actors) { watch_shared(access, first(actors), actors); });
}

// A copy counts as a write that its thread makes at the wait.
inline void complete_write(const Launch &launch, const u8 *bytes, u32 size) {
  for (SharedCell &cell : SharedCells(launch, bytes, size)) cell.in_flight = false, cell.writer.time = launch.now;
}

// Lets bytes be read although nothing wrote them. They hold junk.
inline void excuse_unwritten(const Launch &launch, const u8 *bytes, u32 size) {
  u32 grain = launch.plan.program->shared_grain;
  for (SharedCell &cell : SharedCells(launch, bytes, size))
    if (cell.writer.time < launch.block_start) {
      cell.writer.time = launch.block_start;
      __builtin_memset(launch.shared + ((&cell - launch.shared_cells) << grain), JUNK, 1 << grain);
    }
}
