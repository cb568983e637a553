// The machine's limits, as JSON: multiply-adds in registers, and a plain read and copy of each given number of bytes.
// usage: peaks THREADS BYTES...
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

enum { SAMPLES = 41, CHAINS = 12, STEPS = 1 << 20 };
static vector *from, *to;
static long vectors;
static volatile float sink, factor = 0.5f;

static void multiply_add(void) {
#pragma omp parallel
  {
    vector sums[CHAINS], scale = (vector){0} + factor;
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = scale + (float)chain;
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
      for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * scale + scale;
    for (int chain = 0; chain < CHAINS; chain++) sink = sums[chain][0] + sums[chain][VECTOR_BYTES / 4 - 1];
  }
}

static void read_all(void) {
#pragma omp parallel
  {
    vector a = {0}, b = {0}, c = {0}, d = {0};
#pragma omp for
    for (long at = 0; at < vectors; at += 4) a += from[at], b += from[at + 1], c += from[at + 2], d += from[at + 3];
    a += b + c + d;
    for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) sink = a[lane];
  }
}

static void copy_all(void) {
#pragma omp parallel for
  for (long at = 0; at < vectors; at++) to[at] = from[at];
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median_seconds(void (*work)(void)) {
  double samples[SAMPLES];
  for (int sample = 0; sample < SAMPLES; sample++) {
    double start = omp_get_wtime();
    work();
    samples[sample] = omp_get_wtime() - start;
  }
  qsort(samples, SAMPLES, sizeof *samples, by_value);
  return samples[SAMPLES / 2];
}

static vector *filled(long bytes) {
  vector *memory = aligned_alloc(2 << 20, (bytes + (2 << 20) - 1) & -(2 << 20));
  if (!memory) exit(1);
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memset(memory, 0x3c, bytes);
}

int main(int count, char **arguments) {
  int threads = count > 1 ? atoi(arguments[1]) : 1;
  omp_set_num_threads(threads);
  printf("{\"gflops\": %.1f", 2e-9 * threads * STEPS * CHAINS * (VECTOR_BYTES / 4) / median_seconds(multiply_add));
  for (int position = 2; position < count; position++) {
    long bytes = atol(arguments[position]);
    from = filled(bytes), to = filled(bytes), vectors = bytes / (4 * VECTOR_BYTES) * 4;
    printf(", \"read_us %ld\": %.1f", bytes, 1e6 * median_seconds(read_all));
    printf(", \"copy_us %ld\": %.1f", bytes, 1e6 * median_seconds(copy_all));
    free(from), free(to);
  }
  puts("}");
}
