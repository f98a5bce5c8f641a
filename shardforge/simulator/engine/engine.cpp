// The engine's entry points. It interprets operations that Python has decoded from PTX, a warp at a time.
#include "exchanges.h"
#include "integers.h"
#include "matrices.h"
#include "scheduler.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

// Python gets control back after this many operations, so that a kernel that never ends can be interrupted.
constexpr u64 SLICE = 1 << 22;

[[gnu::constructor]] static void define_operations() {
  define_integers();
  define_floats();
  define_conversions();
  define_memory();
  define_async_copies();
  define_control();
  define_exchanges();
  define_matrices();
}

static void set_special_rows(Warp &warp, const Plan &plan) {
  Row *rows = warp.registers;
  for (u32 lane = 0; lane < LANES; lane++) {
    rows[LANEID][lane] = lane;
    for (u32 axis = 0, rest = warp.thread(lane); axis < 3; rest /= plan.block[axis++])
      rows[TID + axis][lane] = rest % plan.block[axis];
  }
  for (u32 axis = 0; axis < 3; axis++) {
    rows[NTID + axis].fill(plan.block[axis]);
    rows[NCTAID + axis].fill(plan.grid[axis]);
  }
  rows[WARPID].fill(warp.index);
  rows[DYNAMIC_SHARED].fill(plan.dynamic_shared_size);
  for (u32 word = 0; word < plan.argument_count; word++) rows[SPECIAL_ROWS + word].fill(plan.arguments[word]);
}

static void prepare(Launch &launch) {
  const Plan &plan = launch.plan;
  const Program &program = *plan.program;
  u32 threads = plan.block[0] * plan.block[1] * plan.block[2];
  u64 warps = (threads + LANES - 1) / LANES;
  launch.warps = zeroed<Warp>(launch, warps);
  launch.warp_count = warps;
  launch.registers = zeroed<Row>(launch, warps * program.rows + 1);
  launch.local = zeroed<u8>(launch, warps * LANES * program.local_size);
  launch.shared = zeroed<u8>(launch, plan.shared_size);
  launch.shared_cells = zeroed<SharedCell>(launch, shared_cell_count(plan));
  launch.region_hints = zeroed<u32>(launch, program.length);
  launch.written_start = GREATEST<u64>;
  for (u32 index = 0; index < warps; index++) {
    Warp &warp = launch.warps[index];
    warp.launch = &launch, warp.index = index;
    warp.registers = __builtin_align_up(launch.registers, sizeof(Row)) + u64(index) * program.rows;
    warp.constants_end = program.constants_end;
    warp.local = launch.local + u64(index) * LANES * program.local_size;
    warp.threads = ALL >> (LANES - min(LANES, threads - index * LANES));
    set_special_rows(warp, plan);
  }
  start_block(launch);
}

// Null after the last.
EXPORT const char *simulator_operation(u32 number) {
  return number < operation_count ? operation_names[number] : nullptr;
}

// Null if memory is short. All that the plan points to, and the report, must outlive the launch.
EXPORT Launch *simulator_create(const Plan *plan, Report *report) {
  Launch *launch = static_cast<Launch *>(calloc(1, sizeof(Launch)));
  if (launch) launch->plan = *plan, launch->report = report;
  return launch;
}

// Call it for as long as it gives RUNNING.
EXPORT Status simulator_run(Launch *launch) {
  // Some other library of the process may have told the processor to flush subnormals.
  alignas(16) u8 environment[64];
  fegetenv(environment);
  fesetenv(reinterpret_cast<const void *>(-1));  // FE_DFL_ENV
  Status status;
  switch (_setjmp(launch->escape)) {
    case FAULTED: status = FAULTED; break;
    case OUT_OF_MEMORY: status = OUT_OF_MEMORY; break;
    default:
      if (!launch->warps) prepare(*launch);
      status = advance(*launch, SLICE);
  }
  fesetenv(environment);
  return status;
}

EXPORT void simulator_destroy(Launch *launch) {
  for (u32 index = 0; index < launch->warp_count; index++) free(launch->warps[index].copies);
  free_global_pages(*launch);
  void *owned[] = {launch->warps, launch->registers, launch->local, launch->shared, launch->shared_cells,
                   launch->shared_updaters, launch->region_hints, launch};
  for (void *memory : owned) free(memory);
}
