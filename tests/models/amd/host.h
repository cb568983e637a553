// Lets a kernel's HIP source run on the host. Each item of a work group is a fibre, and a barrier passes the turn on.
#include <pthread.h>
#include <ucontext.h>

static struct { ucontext_t context; bool is_done; char stack[64 << 10]; } fibres[256];
static ucontext_t scheduler;
static const long long *arguments;
static unsigned group, item;

#define __builtin_amdgcn_workgroup_id_x() group
#define __builtin_amdgcn_workitem_id_x() item
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() swapcontext(&fibres[item].context, &scheduler)

template <class... Types> static void call(void (*kernel)(Types...)) {
  const long long *next = arguments;
  struct Call { Call(void (*kernel)(Types...), Types... values) { kernel(values...); } };
  Call{kernel, (Types)*next++...};
}

static void run_item();

extern "C" void launch(const long long *given, long long groups, long long items) {
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&one_at_a_time);
  arguments = given;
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
    while (!fibres[0].is_done)
      for (item = items; item--;) swapcontext(&scheduler, &fibres[item].context);
  }
  pthread_mutex_unlock(&one_at_a_time);
}
