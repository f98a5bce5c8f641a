/* Collectives between ranks that are threads of one process, and so read each other's memory directly. */
#include "runtime.h"

enum { BLOCK_BYTES = 4096 };

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Waits for every rank of the team, or for one to fail. */
static int meet(sf_team *team) {
  uint32_t seen = team->released.count;
  if (team->error) return 1;
  if (++team->arrived == team->mesh->devices) {
    team->arrived = 0;
    signal_raise(&team->released);
  }
  signal_await(&team->released, seen);
  return team->error != NULL;
}

/* The `member`-th rank of this rank's group, in row-major order; NULL past the last. */
static sf_rank *member_of(const sf_rank *rank, int64_t group, int64_t member) {
  const sf_mesh *mesh = rank->team->mesh;
  int64_t position = 0;
  for (int64_t axis = mesh->axes - 1, stride = 1; axis >= 0; stride *= mesh->table[axis--]) {
    int64_t extent = mesh->table[axis], in_group = group >> axis & 1;
    position += (in_group ? member : rank->position / stride) % extent * stride;
    if (in_group) member /= extent;
  }
  return member ? NULL : &rank->team->ranks[mesh->table[mesh->axes + position]];
}

/* Sums and products of integers are taken as unsigned, where overflow wraps. */
#define COMBINE(code, type, wrapping)                                                             \
  case code: {                                                                                    \
    type *restrict a = (type *)total;                                                             \
    const type *restrict b = (const type *)part;                                                  \
    int64_t count = bytes / sizeof(type);                                                         \
    if (reducer == SF_SUM)                                                                        \
      for (int64_t i = 0; i < count; i++) a[i] = (wrapping)a[i] + (wrapping)b[i];                 \
    else                                                                                          \
      _Pragma("clang loop vectorize(disable)") for (int64_t i = 0; i < count; i++) {              \
        bool keep = a[i] != a[i] || (reducer == SF_MIN ? a[i] < b[i] : a[i] > b[i]);              \
        a[i] = reducer == SF_PROD ? (type)((wrapping)a[i] * (wrapping)b[i]) : keep ? a[i] : b[i]; \
      }                                                                                           \
    break;                                                                                        \
  }

static void combine(char *total, const char *part, int64_t bytes, enum sf_dtype dtype, enum sf_reducer reducer) {
  switch (dtype) {
    COMBINE(SF_I8, int8_t, uint32_t)
    COMBINE(SF_I16, int16_t, uint32_t)
    COMBINE(SF_I32, int32_t, uint32_t)
    COMBINE(SF_I64, int64_t, uint64_t)
    COMBINE(SF_U8, uint8_t, uint32_t)
    COMBINE(SF_U16, uint16_t, uint32_t)
    COMBINE(SF_U32, uint32_t, uint32_t)
    COMBINE(SF_U64, uint64_t, uint64_t)
    COMBINE(SF_F32, float, float)
    COMBINE(SF_F64, double, double)
  }
}

/* Each member combines its share of the blocks, always in the members' order, and hands them to the others. So all
 * get the same bits, in every run. */
int sf_all_reduce(sf_rank *rank, int64_t group, const char *source, char *target, int64_t count, int64_t dtype,
                  int64_t reducer) {
  static const int element_bytes[] = {1, 2, 4, 8, 1, 2, 4, 8, 4, 8};
  rank->source = source;
  rank->target = target;
  if (meet(rank->team)) return 1;
  int64_t members = 0, own = 0, bytes = count * element_bytes[dtype], blocks = (bytes + BLOCK_BYTES - 1) / BLOCK_BYTES;
  for (sf_rank *other; (other = member_of(rank, group, members)); members++)
    if (other == rank) own = members;
  for (int64_t block = blocks * own / members; block < blocks * (own + 1) / members; block++) {
    int64_t at = block * BLOCK_BYTES, length = smaller(BLOCK_BYTES, bytes - at);
    memcpy(target + at, member_of(rank, group, 0)->source + at, length);
    for (int64_t member = 1; member < members; member++)
      combine(target + at, member_of(rank, group, member)->source + at, length, dtype, reducer);
    for (int64_t member = 0; member < members; member++)
      if (member != own) memcpy(member_of(rank, group, member)->target + at, target + at, length);
  }
  return meet(rank->team);
}

int sf_all_gather(sf_rank *rank, int64_t group, const char *source, char *target, int64_t rows, int64_t chunk_bytes,
                  int64_t row_bytes) {
  rank->source = source;
  if (meet(rank->team)) return 1;
  for (int64_t member = 0, at = 0; at < row_bytes; member++, at += chunk_bytes) {
    const char *part = member_of(rank, group, member)->source;
    int64_t length = smaller(chunk_bytes, row_bytes - at);
    for (int64_t row = 0; row < rows; row++) memcpy(target + row * row_bytes + at, part + row * length, length);
  }
  return meet(rank->team);
}

int sf_agree(sf_rank *rank, int64_t value, const char *message) {
  rank->choice = value;
  if (meet(rank->team)) return 1;
  if (value != rank->team->ranks[0].choice) sf_fail(rank, message);
  return meet(rank->team);
}
