/* Contexts, and the launch of kernels. model.h describes the exported functions. */
#include "runtime.h"

const char SF_OUT_OF_MEMORY[] = "out of memory";
static const char OUT_OF_THREADS[] = "out of threads";
static const char WRONG_RANKS[] = "the function has another count of ranks than the transport";

struct shardforge_context {
  int64_t threads;
  int64_t forks;
  const char *error;
  shardforge_transport transport;
  sf_team *teams;
  double *timings;
};

/* A forked child has none of its parent's threads. Contexts notice that this count has moved, and start new ones. */
static int64_t forks;
static void count_fork(void) { forks++; }
__attribute__((constructor)) static void watch_forks(void) { __register_atfork(NULL, NULL, count_fork, NULL); }

static void team_destroy(sf_team *team, bool has_threads) {
  for (sf_rank *rank = team->ranks; rank < team->ranks + team->local_count; rank++) {
    if (has_threads) pool_stop(&rank->pool);
    for (int depth = 0; depth < WORKSPACES; depth++) free(rank->workspaces[depth].start);
    free(rank->scratch.start);
    free(rank->staging.start);
    free(rank->share.start);
  }
  if (has_threads) pool_stop(&team->pool);
  free(team);
}

static sf_team *team_create(int64_t count, int64_t threads, const shardforge_transport *transport) {
  int64_t local_count = transport ? 1 : count;
  sf_team *team = calloc(1, sizeof(sf_team) + local_count * sizeof(sf_rank));
  if (!team) return NULL;
  *team = (sf_team){.count = count, .local_count = local_count, .transport = transport};
  bool started = pool_start(&team->pool, local_count);
  for (sf_rank *rank = team->ranks; started && rank < team->ranks + local_count; rank++) {
    rank->team = team;
    rank->number = transport ? transport->rank : rank - team->ranks;
    started = pool_start(&rank->pool, threads > local_count ? threads / local_count : 1);
  }
  if (started) return team;
  team_destroy(team, true);
  return NULL;
}

static void drop_teams(shardforge_context *context) {
  for (sf_team *team; (team = context->teams);) {
    context->teams = team->next;
    team_destroy(team, context->forks == forks);
  }
  context->forks = forks;
}

static sf_team *team_for(shardforge_context *context, int64_t ranks, const shardforge_transport *transport) {
  if (context->forks != forks) drop_teams(context);
  sf_team *team = context->teams;
  while (team && team->count != ranks) team = team->next;
  if (!team && (team = team_create(ranks, context->threads, transport))) {
    team->next = context->teams;
    context->teams = team;
  }
  return team;
}

EXPORTED shardforge_context *shardforge_create(int threads) {
  shardforge_context *context = calloc(1, sizeof *context);
  if (context) context->threads = threads;
  return context;
}

EXPORTED void shardforge_connect(shardforge_context *context, const shardforge_transport *transport) {
  drop_teams(context);
  context->transport = *transport;
}

EXPORTED void shardforge_profile(shardforge_context *context, double *seconds) { context->timings = seconds; }

EXPORTED void shardforge_destroy(shardforge_context *context) {
  if (context) drop_teams(context);
  free(context);
}

EXPORTED const char *shardforge_error(const shardforge_context *context) { return context->error; }

typedef struct {
  sf_team *team;
  const int64_t *sizes;
  void *const *buffers;
  int64_t slots;
  sf_part *const *parts;
} call;

int sf_run(sf_rank *rank, const int64_t *sizes, void *const *buffers, sf_part *const *parts) {
  for (; *parts && !rank->team->error; parts++) (*parts)(rank, sizes, buffers, rank->pool.helpers + 1, rank->number);
  return rank->team->error != NULL;
}

/* Ranks wait for each other, but the pool has a thread for each, so none waits for one that cannot start. */
static void run_rank(void *job, int64_t number, int64_t thread) {
  const call *call = job;
  sf_run(&call->team->ranks[number], call->sizes, call->buffers + number * call->slots, call->parts);
}

int sf_deliver_remotely(sf_rank *rank, const shardforge_message *sends, const shardforge_message *receives) {
  sf_team *team = rank->team;
  const char *error = team->transport->deliver(team->transport->state, team->error, sends, receives);
  if (error) {
    team->error = error;
    team->others_know_error = true;
  }
  return error != NULL;
}

static const char *run_team(sf_team *team, double *timings, call *call) {
  team->ranks[0].timings = timings;
  team->error = NULL;
  team->others_know_error = false;
  team->arrived = 0;
  pool_run(&team->pool, run_rank, call, team->local_count);
  /* This tells the other processes of a failure here, wherever they wait; or learns of one there. */
  if (team->transport && !team->others_know_error) sf_deliver_remotely(team->ranks, NULL, NULL);
  for (sf_rank *rank = team->ranks; rank < team->ranks + team->local_count; rank++)
    if (rank->finish) rank->finish(rank, team->error != NULL);
  return team->error;
}

int sf_call(shardforge_context *context, const int64_t *sizes, void *const *buffers, int64_t slots, int64_t ranks,
            sf_part *const *parts) {
  const shardforge_transport *transport = context->transport.deliver ? &context->transport : NULL;
  sf_team *team = NULL;
  if (transport && transport->ranks != ranks) context->error = WRONG_RANKS;
  else if ((team = team_for(context, ranks, transport)))
    context->error = run_team(team, context->timings, &(call){team, sizes, buffers, slots, parts});
  else context->error = transport ? transport->deliver(transport->state, OUT_OF_THREADS, NULL, NULL) : OUT_OF_THREADS;
  return context->error != NULL;
}

void sf_fail(sf_rank *rank, const char *message) {
  const char *none = NULL;
  if (atomic_compare_exchange_strong(&rank->team->error, &none, message)) signal_raise(&rank->team->released);
}

/* What the memory held is lost if it has to grow. */
int sf_reserve(sf_rank *rank, sf_memory *memory, int64_t bytes) {
  if (bytes >= 0 && bytes <= memory->bytes) return 0;
  free(memory->start);
  memory->start = bytes < 0 ? NULL : aligned_alloc(ALIGNMENT, bytes);
  memory->bytes = memory->start ? bytes : 0;
  if (!memory->start) sf_fail(rank, SF_OUT_OF_MEMORY);
  return !memory->start;
}

int sf_workspace(sf_rank *rank, int64_t depth, int64_t bytes, char **start) {
  int status = sf_reserve(rank, &rank->workspaces[depth], bytes);
  *start = rank->workspaces[depth].start;
  return status;
}

typedef struct {
  sf_rank *rank;
  sf_kernel *kernel;
  const int64_t *arguments;
  int64_t scratch_bytes;
} launch;

static void run_task(void *job, int64_t task, int64_t thread) {
  const launch *launch = job;
  launch->kernel(launch->arguments, task, launch->rank->scratch.start + thread * launch->scratch_bytes, launch->rank);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int sf_launch(sf_rank *rank, int64_t number, sf_kernel *kernel, const int64_t *arguments, int64_t tasks,
              int64_t scratch_bytes) {
  if (tasks > 0 && sf_reserve(rank, &rank->scratch, scratch_bytes * (rank->pool.helpers + 1)) == 0) {
    double start = rank->timings ? now() : 0;
    pool_run(&rank->pool, run_task, &(launch){rank, kernel, arguments, scratch_bytes}, tasks);
    if (rank->timings) rank->timings[number] += now() - start;
  }
  return rank->team->error != NULL;
}
