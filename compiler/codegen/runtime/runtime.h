/* What generated code calls, and the state behind it. A function that returns int returns 0 unless the call has failed. */
#pragma once

#include "pool.h"

#define EXPORTED __attribute__((visibility("default")))

/* A branch that is nested `d` deep works in workspace `d`. */
enum { ALIGNMENT = 64, WORKSPACES = 64, MAX_RANK = 16 };

extern const char SF_OUT_OF_MEMORY[];

typedef struct shardforge_context shardforge_context;
typedef struct shardforge_cache shardforge_cache;
typedef struct sf_team sf_team;
typedef struct sf_rank sf_rank;

typedef void sf_kernel(const int64_t *arguments, int64_t task, char *scratch, sf_rank *rank);
typedef void sf_part(sf_rank *rank, const int64_t *sizes, void *const *buffers, int64_t threads, int64_t position);

/* `table` holds the mesh's shape, and then the rank at each position. */
typedef struct {
  int64_t devices, axes, table[];
} sf_mesh;

typedef struct {
  char *start;
  int64_t bytes;
} sf_memory;

struct sf_rank {
  sf_team *team;
  int64_t position;
  sf_pool pool;
  sf_memory workspaces[WORKSPACES], scratch;
  /* The caches that the call has used, those of them that end with it, and what to do about both when it ends. */
  shardforge_cache *used_caches, **local_caches;
  void (*finish)(sf_rank *rank, bool has_failed);
  char message[1024];
  /* What the rank brings to the collective that it is in. */
  const char *source;
  char *target;
  int64_t choice;
};

/* The ranks of one mesh, as threads of this process. */
struct sf_team {
  sf_team *next;
  const sf_mesh *mesh;
  sf_pool pool;
  const char *_Atomic error;
  _Atomic int64_t arrived;
  sf_signal released;
  sf_rank ranks[];
};

enum sf_reducer { SF_SUM, SF_PROD, SF_MIN, SF_MAX };
enum sf_dtype { SF_I8, SF_I16, SF_I32, SF_I64, SF_U8, SF_U16, SF_U32, SF_U64, SF_F32, SF_F64 };

/* Runs `parts`, which end with NULL, on every rank. `buffers` holds `slots` pointers for each. */
int sf_call(shardforge_context *context, const int64_t *sizes, void *const *buffers, int64_t slots,
            const sf_mesh *mesh, sf_part *const *parts);
/* Fails the call on every rank. The first message is the one that is kept. */
void sf_fail(sf_rank *rank, const char *message);
/* Runs `parts` on one rank, with the arguments of the part that calls. */
int sf_run(sf_rank *rank, const int64_t *sizes, void *const *buffers, sf_part *const *parts);
int sf_workspace(sf_rank *rank, int64_t depth, int64_t bytes, char **start);
int sf_launch(sf_rank *rank, sf_kernel *kernel, const int64_t *arguments, int64_t tasks, int64_t scratch_bytes);

/* A collective is among the ranks whose positions differ only along the mesh axes in the bit set `group`. */
int sf_all_reduce(sf_rank *rank, int64_t group, const char *source, char *target, int64_t count, int64_t dtype,
                  int64_t reducer);
/* Each of the `rows` of the target is `row_bytes` long. Each member holds `chunk_bytes` of it, or what is left. */
int sf_all_gather(sf_rank *rank, int64_t group, const char *source, char *target, int64_t rows, int64_t chunk_bytes,
                  int64_t row_bytes);
/* Fails the call unless every rank brings the same value. Ranks in different arms would meet in no collective. */
int sf_agree(sf_rank *rank, int64_t value, const char *message);

/* The type of some rows: `shape[0]` counts them. */
typedef struct {
  const char *dtype;
  int64_t element_bytes, rank, shape[MAX_RANK];
} sf_rows;

/* `name` starts any message about the cache. Unless `fill` is negative, the rows are cut or padded with zeros to it. */
int sf_cache_create(sf_rank *rank, shardforge_cache *cache, const char *name, const sf_rows *type, const char *rows,
                    int64_t reserve, int64_t fill);
int sf_cache_append(sf_rank *rank, shardforge_cache *cache, const char *name, const sf_rows *type, const char *rows);
/* Checks that the cache holds just such rows. */
int sf_cache_view(sf_rank *rank, shardforge_cache *cache, const char *name, const sf_rows *type);
/* The rows move when the cache grows, so each launch that reads a view asks anew. */
const char *sf_cache_rows(const shardforge_cache *cache);
/* One of the call's `count` local caches; NULL without memory. */
shardforge_cache *sf_local_cache(sf_rank *rank, int64_t number, int64_t count);
