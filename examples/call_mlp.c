/* Runs the artifact of mlp.tvmscript from C, on two ranks, and checks a row of the result.
 *
 *   shardforge compile examples/mlp.tvmscript -o mlp.zip && unzip mlp.zip -d mlp
 *   cc -O2 -I mlp examples/call_mlp.c mlp/model.so -lm -o call_mlp && ./call_mlp
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { BATCH = 16, WIDTH = 768, HIDDEN = 3072, RANKS = shardforge_main_ranks, SHARD = HIDDEN / RANKS };

static float *random_floats(size_t count, float scale) {
  float *values = malloc(count * sizeof *values);
  if (!values) exit(1);
  for (size_t i = 0; i < count; i++) values[i] = scale * (2.0f * (float)rand() / (float)RAND_MAX - 1.0f);
  return values;
}

/* The largest difference between a row of the result and the same row in plain double arithmetic. */
static double largest_error(const shardforge_main_buffers *ranks, int row) {
  const float *x = ranks[0].x + row * WIDTH;
  double expected[WIDTH], largest = 0;
  for (int j = 0; j < WIDTH; j++) expected[j] = x[j] + ranks[0].b2[j];
  for (int rank = 0; rank < RANKS; rank++)
    for (int h = 0; h < SHARD; h++) {
      double sum = ranks[rank].b1[h];
      for (int i = 0; i < WIDTH; i++) sum += (double)x[i] * ranks[rank].w1[i * SHARD + h];
      double gelu = sum * (1 + erf(sum / sqrt(2))) / 2;
      for (int j = 0; j < WIDTH; j++) expected[j] += gelu * ranks[rank].w2[h * WIDTH + j];
    }
  for (int j = 0; j < WIDTH; j++) {
    double error = fabs(ranks[0].result[row * WIDTH + j] - expected[j]);
    if (!(error <= largest)) largest = isnan(error) ? INFINITY : error;
  }
  return largest;
}

int main(void) {
  const shardforge_main_sizes sizes = {.batch = BATCH};
  /* model.h gives each buffer's shape. Replicated inputs are shared; each rank has its own shard of the rest. */
  const float *x = random_floats(BATCH * WIDTH, 1), *b2 = random_floats(WIDTH, 1);
  shardforge_main_buffers ranks[RANKS];
  for (int rank = 0; rank < RANKS; rank++)
    ranks[rank] = (shardforge_main_buffers){
        .x = x,
        .w1 = random_floats(WIDTH * SHARD, 0.05f),
        .b1 = random_floats(SHARD, 1),
        .w2 = random_floats(SHARD * WIDTH, 0.05f),
        .b2 = b2,
        .result = random_floats(BATCH * WIDTH, 1),
        .prepared = aligned_alloc(64, shardforge_main_prepared_bytes(&sizes, rank)),
    };

  shardforge_context *context = shardforge_create(RANKS);
  if (!context) return 1;
  /* The weights are packed once; after that, run may be called any number of times, at any batch size. */
  if (shardforge_main_prepare(context, &sizes, ranks) || shardforge_main_run(context, &sizes, ranks)) {
    fprintf(stderr, "the call failed: %s\n", shardforge_error(context));
    return 1;
  }
  shardforge_destroy(context);

  double error = largest_error(ranks, BATCH - 1);
  printf("%d ranks, largest error %.1e\n", RANKS, error);
  return error < 1e-4 ? 0 : 1;
}
