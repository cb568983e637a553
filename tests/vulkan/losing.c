// A loader in front of the real one, REAL. The device is lost from call number LOST_AT of the functions below on.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_LOST (-4)

typedef void *(*Find)(void *, const char *);
typedef int (*Call)(void *, void *, void *, void *);

static Find find_of_device;
static Call submit, counter, wait;
static _Atomic int calls;

static int is_lost(void) { return calls++ >= atoi(getenv("LOST_AT")); }
static int (*wait_until_idle)(void *);
static void *lost_device;

// A lost device runs nothing any more, so the real one must have stopped too.
static int lose(void) { return wait_until_idle(lost_device), DEVICE_LOST; }
static int own_submit(void *a, void *b, void *c, void *d) { return is_lost() ? lose() : submit(a, b, c, d); }
static int own_counter(void *a, void *b, void *c, void *d) { return is_lost() ? lose() : counter(a, b, c, d); }
static int own_wait(void *a, void *b, void *c, void *d) { return is_lost() ? lose() : wait(a, b, c, d); }

static void *own_find(void *device, const char *name) {
  void *real = find_of_device(device, name);
  lost_device = device, wait_until_idle = find_of_device(device, "vkDeviceWaitIdle");
  if (!strcmp(name, "vkQueueSubmit")) return submit = real, own_submit;
  if (!strcmp(name, "vkGetSemaphoreCounterValue")) return counter = real, own_counter;
  if (!strcmp(name, "vkWaitSemaphores")) return wait = real, own_wait;
  return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
  void *real = ((Find)dlsym(dlopen(REAL, RTLD_NOW), "vkGetInstanceProcAddr"))(instance, name);
  return strcmp(name, "vkGetDeviceProcAddr") ? real : (find_of_device = real, (void *)own_find);
}
