// Runs the threads of a threadgroup on one thread of the host, each in turn until it has to wait for others.
#include <stdlib.h>
#include <ucontext.h>

namespace model {
struct Launch {
  const unsigned long *buffers;
  unsigned groups, items, has_barriers, is_reversed;
};

// Calls the kernel. It is written behind the kernel's source.
static void call(const Launch &launch, unsigned group, unsigned item);

static const size_t STACK_BYTES = 512 << 10;
static const Launch *launch;
static unsigned group, item;
static ucontext_t scheduler, *contexts;
static enum State { READY, MEETING, AT_BARRIER, DONE } states[1024];
static bool has_moved;

static void wait_at(State state) {
  states[item] = state;
  swapcontext(&contexts[item], &scheduler);
}

static void barrier() {
  has_moved = true;
  wait_at(AT_BARRIER);
}

// The threads of a SIMD-group meet: each leaves two words, and then sees those of all 32.
static unsigned long arrivals[32];
static unsigned words[2][1024][2];
static const unsigned (*meet(unsigned a, unsigned b))[2] {
  unsigned long round = arrivals[item / 32]++ / 32;
  unsigned *own = words[round % 2][item];
  own[0] = a, own[1] = b;
  for (has_moved = true; arrivals[item / 32] / 32 == round;) wait_at(MEETING);
  return words[round % 2] + item / 32 * 32;
}

static void start() {
  call(*launch, group, item);
  states[item] = DONE, has_moved = true;
}

static unsigned in_order(unsigned position, unsigned count) { return launch->is_reversed ? count - 1 - position : position; }

// Says whether all threads have reached the same barriers and SIMD-group functions.
static bool run_group(char *stacks) {
  for (unsigned at = 0; at < launch->items; at++) {
    getcontext(&contexts[at]);
    contexts[at].uc_stack.ss_sp = stacks + at * STACK_BYTES;
    contexts[at].uc_stack.ss_size = STACK_BYTES;
    contexts[at].uc_link = &scheduler;
    makecontext(&contexts[at], start, 0);
  }
  for (unsigned long &count : arrivals) count = 0;
  for (;;) {
    for (State &state : states) state = READY;
    do {
      has_moved = false;
      for (unsigned at = 0; at < launch->items; at++)
        if (states[item = in_order(at, launch->items)] <= MEETING) swapcontext(&scheduler, &contexts[item]);
    } while (has_moved);
    for (unsigned at = 0; at < launch->items; at++)
      if (states[at] != states[0]) return false;
    if (states[0] != AT_BARRIER) return states[0] == DONE;
  }
}
}

extern "C" int model_run(const model::Launch *given) {
  using namespace model;
  launch = given;
  char *stacks = given->has_barriers ? (char *)malloc(given->items * STACK_BYTES) : 0;
  contexts = (ucontext_t *)malloc(given->items * sizeof(ucontext_t));
  bool is_sound = contexts && (stacks || !given->has_barriers);
  for (unsigned position = 0; position < given->groups && is_sound; position++) {
    group = in_order(position, given->groups);
    if (stacks) is_sound = run_group(stacks);
    else for (unsigned at = 0; at < given->items; at++) call(*given, group, in_order(at, given->items));
  }
  free(stacks);
  free(contexts);
  return is_sound;
}
