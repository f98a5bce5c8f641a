// Which accesses happen before which. Only barriers order two threads, so a race is found whatever the order in which
// the simulator happens to run them.
#pragma once

#include "state.h"

constexpr u16 NOBODY = 0xffff;

inline Time tick(const Warp &warp) {
  if (++warp.launch->now == 0) fail(LIMIT, {warp, 0}, "the simulator can follow 2^32 blocks and barriers in a launch");
  return warp.launch->now;
}

inline void order_lanes(Warp &warp, Mask lanes) {
  Time now = tick(warp);
  if (lanes == warp.threads) {
    warp.synchronised = now;
    return;
  }
  for (u32 other = 0; other < LANES; other++) {
    Time latest = lanes & only(other) ? now : 0;
    for (u32 lane : each(lanes)) latest = max(latest, warp.known[lane][other]);
    for (u32 lane : each(lanes)) warp.known[lane][other] = latest;
  }
}

// The threads that accessed a cell in one way since the block's last barrier. Two warps are ordered by nothing less
// than that barrier, so of all but the latest warp one witness is enough.
struct Accessors {
  Time time;
  u32 pc;
  Mask lanes;
  u16 warp;
  u16 witness;

  // One of them that is not ordered before all of `actors`, or NOBODY.
  [[gnu::always_inline]] u16 concurrent_with(const Warp &current, Mask actors) const {
    if (time < current.launch->barrier) return NOBODY;
    if (warp != current.index) return warp * LANES + first(lanes);
    if (witness != NOBODY || time < current.synchronised) return witness;
    for (u32 actor : each(actors))
      for (u32 lane : each(lanes & ~only(actor)))
        if (time >= current.known[actor][lane]) return current.thread(lane);
    return NOBODY;
  }

  // Those that happen before the newcomers are forgotten: what follows the newcomers follows them too.
  [[gnu::always_inline]] void add(const Warp &current, Mask actors) {
    u16 rival = concurrent_with(current, actors);
    bool elsewhere = rival != NOBODY && rival / LANES != current.index;
    Mask kept = rival != NOBODY && warp == current.index ? lanes : 0;
    *this = {current.launch->now, current.pc - 1, kept | actors, u16(current.index), elsewhere ? rival : NOBODY};
  }
};
