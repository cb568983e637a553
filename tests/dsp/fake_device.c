// A fake of the ION and FastRPC drivers, to be preloaded into uopc. It fetches each library through the host's
// listener, as the DSP's loader does, and runs its `entry` under QEMU by way of fake_loader.c.
//
// FAKE_LOG gets a line for each request. FAKE_QEMU, FAKE_LOADER and FAKE_SHELL are paths.
// FAKE_REFUSE names the first `open` or `run` to refuse.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "fake device: %s\n", #condition), abort()))
#define AT(type, base, offset) (*(type *)((char *)(base) + (offset)))

enum { LIBRARY_HANDLE = 77, MOST_FILES = 1024 };
struct argument { void *data; size_t bytes; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int ion = -1, rpc = -1, library = -1, is_started, has_refused, is_allocated[MOST_FILES];
// The call that the DSP is making to the host.
static enum { IDLE, POSTED, TAKEN, ANSWERED } phase;
static uint32_t call_shape, call_context, call_status;
static char message[4096], answer[65536];

static void note(const char *line) {
  FILE *log = fopen(getenv("FAKE_LOG"), "a");
  fprintf(log, "%s\n", line);
  fclose(log);
}

static int refuses(const char *request) {
  const char *named = getenv("FAKE_REFUSE");
  return named && !strcmp(named, request) && !has_refused++ && (errno = ECONNRESET);
}

int open64(const char *path, int flags, ...) {
  int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
  va_list rest;
  va_start(rest, flags);
  if (!strcmp(path, "/dev/ion")) return ion = memfd_create("ion", MFD_CLOEXEC);
  if (!strcmp(path, "/dev/adsprpc-smd")) return rpc = memfd_create("rpc", MFD_CLOEXEC);
  return real(strcmp(path, "/dsp/cdsp/fastrpc_shell_3") ? path : getenv("FAKE_SHELL"), flags, va_arg(rest, int));
}

// Calls the host with these inputs, and outputs of these sizes. The first output starts at byte 8 of the answer.
static uint32_t call_host(int method, int inputs, struct argument *input, int outputs, uint32_t *sizes) {
  size_t at = 0;
  for (int i = 0; i < inputs; i++) {
    memcpy(message + at, &input[i].bytes, 4);
    at = (at + 4 + 7) & ~7;
    memcpy(message + at, input[i].data, input[i].bytes);
    at += input[i].bytes;
  }
  if (outputs) memcpy(message + at, sizes, 4 * outputs);
  call_shape = method << 24 | inputs << 16 | outputs << 8, call_context++, phase = POSTED;
  pthread_cond_broadcast(&changed);
  while (phase != ANSWERED) pthread_cond_wait(&changed, &lock);
  phase = IDLE;
  return call_status;
}

static int next_call(int device, struct argument *arguments) {
  uint32_t *reply = arguments[0].data, *head = arguments[2].data;
  REQUIRE(reply[2] == arguments[1].bytes && reply[3] == arguments[3].bytes);
  if (phase == TAKEN && device == rpc) {
    REQUIRE(reply[0] == call_context);
    if (arguments[1].bytes) memcpy(answer, arguments[1].data, arguments[1].bytes);
    call_status = reply[1], phase = ANSWERED;
    pthread_cond_broadcast(&changed);
  }
  for (int session = is_started; device == rpc && is_started && is_started == session;) {
    if (phase == POSTED) {
      head[0] = call_context, head[2] = call_shape, phase = TAKEN;
      memcpy(arguments[3].data, message, sizeof message);
      return 0;
    }
    pthread_cond_wait(&changed, &lock);
  }
  errno = ECONNRESET;
  return -1;
}

static uint32_t open_on_host(char *name) {
  struct argument inputs[] = {{"", 1}, {"", 1}, {";", 2}, {name, strlen(name) + 1}, {"r", 2}};
  return call_host(19, 5, inputs, 1, (uint32_t[]){4});
}

static int open_library(struct argument *arguments) {
  if (refuses("open")) return -1;
  char name[64], *shell = getenv("FAKE_SHELL"), missing[4096];
  REQUIRE(AT(uint32_t, arguments[0].data, 0) == arguments[1].bytes);
  REQUIRE(sscanf(arguments[1].data, "file:///%63[^?]", name) == 1 && strstr(arguments[1].data, "?entry&"));
  snprintf(missing, sizeof missing, "%s.missing", shell);
  REQUIRE(open_on_host(missing) != 0);
  REQUIRE(!call_host(31, 2, (struct argument[]){{"", 1}, {shell, strlen(shell) + 1}}, 1, (uint32_t[]){96}));
  REQUIRE(AT(uint64_t, answer, 8 + 40) == sizeof "shell" - 1);
  REQUIRE(!call_host(2, 1, &(struct argument){(uint32_t[8]){[6] = 8192}, 32}, 1, (uint32_t[]){16}));
  REQUIRE(AT(uint64_t, answer, 8 + 8) == 0x1000 + 8192);

  REQUIRE(!open_on_host(name));
  uint32_t file = AT(uint32_t, answer, 8), read[] = {file, 30000};
  REQUIRE(!call_host(9, 1, &(struct argument){(uint32_t[]){file, 1, SEEK_SET}, 12}, 0, NULL));
  library = memfd_create("library", 0);
  REQUIRE(write(library, "\x7f", 1) == 1);
  do {
    REQUIRE(!call_host(4, 1, &(struct argument){read, 8}, 2, (uint32_t[]){8, read[1]}));
    REQUIRE(write(library, answer + 24, AT(uint32_t, answer, 8)) >= 0);
  } while (!AT(uint32_t, answer, 12));
  REQUIRE(!call_host(3, 1, &(struct argument){&file, 4}, 0, NULL));
  AT(uint32_t, arguments[2].data, 0) = LIBRARY_HANDLE;
  note("open");
  return 0;
}

// The loader gets the call as `struct call` on its standard input.
static int run_entry(uint32_t shape, struct argument *arguments, int *files, uint32_t *attributes) {
  if (refuses("run")) return -1;
  struct { uint32_t library, library_bytes, shape, bytes[3], files[16]; char data[3][1024]; } call = {library};
  REQUIRE(shape >> 4 == 0x0202010);
  call.library_bytes = lseek(library, 0, SEEK_END), call.shape = shape;
  for (unsigned i = 0; i < 3 + (shape & 15); i++) {
    REQUIRE((files[i] >= 0) == (i >= 3) && attributes[i] == (i >= 3));
    if (i >= 3) call.files[i - 3] = files[i];
    else if ((call.bytes[i] = arguments[i].bytes)) memcpy(call.data[i], arguments[i].data, arguments[i].bytes);
  }
  int block = memfd_create("call", 0), status;
  REQUIRE(write(block, &call, sizeof call) == sizeof call);
  char *qemu = getenv("FAKE_QEMU"), *loader = getenv("FAKE_LOADER");
  pid_t child = fork();
  if (!child) dup2(block, 0), execve(qemu, (char *[]){qemu, loader, NULL}, (char *[]){NULL}), _exit(99);
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  REQUIRE(pread(block, &call, sizeof call, 0) == sizeof call);
  memcpy(arguments[2].data, call.data[2], arguments[2].bytes);
  close(block), note("run");
  return 0;
}

static int invoke(int device, uint32_t handle, uint32_t shape, struct argument *arguments) {
  static int sessions;
  if (handle == 3 && shape == 0x04020200) return next_call(device, arguments);
  if (handle == 3 && shape == 0x03000000) return is_started = ++sessions, note("listen"), 0;
  if (handle == 4 && shape == 0x02000000) return is_started = 0, note("end"), pthread_cond_broadcast(&changed);
  REQUIRE(is_started && handle == 0);
  if (shape == 0x00020200) return open_library(arguments);
  REQUIRE(shape == 0x01010200 && AT(uint32_t, arguments[0].data, 0) == LIBRARY_HANDLE);
  return note("close"), close(library);
}

static int serve(int device, uint32_t request, void *argument) {
  int handle = AT(int, argument, 0);
  switch (request) {
  case 0xc0204900:
    REQUIRE(device == ion && AT(uint32_t, argument, 16) == 1 << 25 && AT(uint32_t, argument, 20) == 1);
    handle = AT(int, argument, 24) = memfd_create("buffer", 0);
    REQUIRE(handle < MOST_FILES);
    return is_allocated[handle] = 1, note("allocate"), ftruncate(handle, AT(size_t, argument, 0));
  case 0xc0044901: REQUIRE(is_allocated[handle]--); return note("free"), close(handle);
  case 0xc0084904: REQUIRE(is_allocated[handle]); return AT(int, argument, 4) = dup(handle), 0;
  case 0xc0045208: REQUIRE(handle == 3); return note("channel"), 0;
  case 0xc00c520c: return note("control"), 0;
  case 0xc0285206:
    REQUIRE(handle == 1 && !strcmp(AT(char *, argument, 8), "shell"));
    REQUIRE(lseek(AT(int, argument, 20), 0, SEEK_END) == AT(uint32_t, argument, 16));
    return note("init"), 0;
  case 0xc0205202: return AT(uint64_t, argument, 24) = 0x1000 + AT(uint64_t, argument, 16), 0;
  case 0xc0105201: return invoke(device, handle, AT(uint32_t, argument, 4), AT(void *, argument, 8));
  case 0xc0205207:
    REQUIRE(handle == LIBRARY_HANDLE);
    return run_entry(AT(uint32_t, argument, 4), AT(void *, argument, 8), AT(void *, argument, 16), AT(void *, argument, 24));
  }
  errno = ENOTTY;
  return -1;
}

int ioctl(int device, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  char driver = request >> 8;
  if (driver != 'I' && driver != 'R') {
    return ((int (*)(int, unsigned long, ...))dlsym(RTLD_NEXT, "ioctl"))(device, request, argument);
  }
  pthread_mutex_lock(&lock);
  int status = serve(device, request, argument);
  pthread_mutex_unlock(&lock);
  return status;
}
