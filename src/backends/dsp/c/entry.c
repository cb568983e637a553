// What FastRPC calls on the hardware. It follows a kernel's source, and KERNEL is that kernel's name.
//
// Method 2 has these arguments:
//   0    in    64 bits each: the size of each buffer's file, then the variables
//   1    in    32 bits each: where each buffer starts in its file
//   2    out   64 bits: the microseconds that the kernel took
//   3..  the file of each buffer

union remote_argument {
  struct { void *data; unsigned bytes; } buffer;
  struct { int file; unsigned offset; } shared;
};

// Asks for a fixed clock.
struct clock_request {
  int type, unused;
  unsigned char scales, scaling_policy, sets_latency;
  int latency;
  unsigned char sets_corners;
  short unused_too;
  unsigned char corner, least_corner, greatest_corner;
  int reserved[3];
};

enum { RUN_KERNEL = 2, CLOCK_REQUEST = 7, TURBO = 6, READ_WRITE = 3, FAILED = 1 };

#pragma GCC visibility push(default)
int HAP_power_set(void *client, struct clock_request *request);
void *HAP_mmap(void *address, int bytes, int protection, int flags, int file, long offset);
int HAP_munmap(void *address, int bytes);
unsigned long long HAP_perf_get_time_us(void);

int entry(unsigned long long handle, unsigned shape, union remote_argument *remote) {
  struct clock_request clock = {.type = CLOCK_REQUEST, .sets_latency = 1, .latency = 100, .sets_corners = 1, .corner = TURBO};
  HAP_power_set((void *)(unsigned)handle, &clock);
  if (shape >> 24 != RUN_KERNEL) return 0;

  const unsigned long long *values = remote[0].buffer.data;
  const unsigned *offsets = remote[1].buffer.data;
  unsigned count = remote[0].buffer.bytes / 8, buffers = remote[1].buffer.bytes / 4, mapped = 0;
  unsigned long long arguments[count + 1];
  for (; mapped < buffers; mapped++) {
    unsigned start = (unsigned)HAP_mmap(0, values[mapped], READ_WRITE, 0, remote[3 + mapped].shared.file, 0);
    if (start == 0 || start == -1u) break;
    arguments[mapped] = start + offsets[mapped];
  }
  if (mapped == buffers) {
    for (unsigned at = buffers; at < count; at++) arguments[at] = values[at];
    unsigned long long started = HAP_perf_get_time_us();
    KERNEL(arguments);
    *(unsigned long long *)remote[2].buffer.data = HAP_perf_get_time_us() - started;
  }
  for (unsigned at = 0; at < mapped; at++) HAP_munmap((void *)((unsigned)arguments[at] - offsets[at]), values[at]);
  return mapped == buffers ? 0 : FAILED;
}
#pragma GCC visibility pop
