// Lets a kernel's HIP source run on the host, in waves of WAVE. Each item of a work group is a fibre, which passes the turn
// on while it waits for others.
#include <pthread.h>
#include <ucontext.h>

static struct { ucontext_t context; bool is_done; char stack[64 << 10]; } fibres[256];
static ucontext_t scheduler;
static const long long *arguments;
static unsigned group, item, group_items, finished;

#define __builtin_amdgcn_workgroup_id_x() group
#define __builtin_amdgcn_workitem_id_x() item
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() meet(at_barriers, group_items)
#define __builtin_amdgcn_mbcnt_lo(mask, start) (item % WAVE < 32 ? item % WAVE : 32)
#define __builtin_amdgcn_mbcnt_hi(mask, start) (start + (item % WAVE < 32 ? 0 : item % 32))
#define __builtin_amdgcn_ds_bpermute(address, word) share<unsigned>(word)[(address) / 4]
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 wmma
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 wmma
#define __builtin_amdgcn_mfma_f32_16x16x16f16 mfma
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k mfma

static unsigned long at_barriers, in_waves[8];

// Waits until `count` items have come, and gives the number of such meetings before this one.
static unsigned long meet(unsigned long &arrivals, unsigned count) {
  unsigned long round = arrivals++ / count;
  while (arrivals / count == round) swapcontext(&fibres[item].context, &scheduler);
  return round;
}

// What each lane of the wave has.
template <class Value> static const Value *share(Value own) {
  static Value values[2][256];
  unsigned first = item / WAVE * WAVE, lanes = group_items - first < WAVE ? group_items - first : WAVE;
  values[in_waves[item / WAVE] / lanes % 2][item] = own;
  return values[meet(in_waves[item / WAVE], lanes) % 2] + first;
}

template <class Vector> struct Factors { Vector a, b; };
static float widen(_Float16 half) { return half; }
static float widen(short bf16) { return __builtin_bit_cast(float, (unsigned)bf16 << 16); }

// The layouts are those of AMD's guides to the instruction sets, as its Matrix Instruction Calculator prints them.
// RDNA 3: A[i][k] is element k of lanes i and i + 16, B[k][j] the same of lanes j and j + 16, and D[i][j] is register
// i / 2 of lane 16 * (i % 2) + j.
template <class Vector, class Sums> static Sums wmma(Vector a, Vector b, Sums d) {
  auto lanes = share(Factors<Vector>{a, b});
  if (__builtin_memcmp(lanes, lanes + 16, 16 * sizeof *lanes)) __builtin_trap();
  for (unsigned own = 0, j = item % 16; own < 8; own++)
    for (unsigned k = 0, i = 2 * own + item % 32 / 16; k < 16; k++) d[own] += widen(lanes[i].a[k]) * widen(lanes[j].b[k]);
  return d;
}

// CDNA 2 and 3: A[i][k] is element k % 4 of lane 16 * (k / 4) + i, B[k][j] the same of lane 16 * (k / 4) + j, and D[i][j]
// is register i % 4 of lane 16 * (i / 4) + j.
template <class Vector, class Sums> static Sums mfma(Vector a, Vector b, Sums d, int, int, int) {
  auto lanes = share(Factors<Vector>{a, b});
  for (unsigned own = 0, j = item % 16; own < 4; own++)
    for (unsigned k = 0, i = item % 64 / 16 * 4 + own; k < 16; k++)
      d[own] += widen(lanes[k / 4 * 16 + i].a[k % 4]) * widen(lanes[k / 4 * 16 + j].b[k % 4]);
  return d;
}

template <class... Types> static void call(void (*kernel)(Types...)) {
  const long long *next = arguments;
  struct Call { Call(void (*kernel)(Types...), Types... values) { kernel(values...); } };
  Call{kernel, (Types)*next++...};
}

static void run_item();

extern "C" void launch(const long long *given, long long groups, long long items) {
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&one_at_a_time);
  arguments = given, group_items = items;
  for (group = 0; group < groups; group++) {
    for (item = 0; item < items; item++) {
      auto &fibre = fibres[item];
      if (!fibre.context.uc_link) getcontext(&fibre.context);
      fibre.context.uc_stack = {.ss_sp = fibre.stack, .ss_size = sizeof fibre.stack};
      fibre.context.uc_link = &scheduler;
      fibre.is_done = false;
      makecontext(&fibre.context, run_item, 0);
    }
    // The last item goes first, so that nothing can lean on the order of items.
    for (auto &arrivals : in_waves) arrivals = 0;
    for (at_barriers = finished = 0; finished < items;)
      for (item = items; item--;)
        if (!fibres[item].is_done) swapcontext(&scheduler, &fibres[item].context);
  }
  pthread_mutex_unlock(&one_at_a_time);
}
