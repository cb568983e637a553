// Runs the threads of a threadgroup on one thread of the host, each up to its next barrier in turn.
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
static unsigned group, item, waiting;
static ucontext_t scheduler, *contexts;

static void barrier() {
  waiting++;
  swapcontext(&contexts[item], &scheduler);
}

static void start() { call(*launch, group, item); }

static unsigned in_order(unsigned position, unsigned count) { return launch->is_reversed ? count - 1 - position : position; }

// Says whether all threads have reached the same barriers.
static bool run_group(char *stacks) {
  for (unsigned at = 0; at < launch->items; at++) {
    getcontext(&contexts[at]);
    contexts[at].uc_stack.ss_sp = stacks + at * STACK_BYTES;
    contexts[at].uc_stack.ss_size = STACK_BYTES;
    contexts[at].uc_link = &scheduler;
    makecontext(&contexts[at], start, 0);
  }
  do {
    waiting = 0;
    for (unsigned at = 0; at < launch->items; at++) swapcontext(&scheduler, &contexts[item = in_order(at, launch->items)]);
  } while (waiting == launch->items);
  return waiting == 0;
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
