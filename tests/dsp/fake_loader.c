// The DSP's side of fake_device.c: loads a library under QEMU, gives it the HAP functions, and calls its `entry`.

struct call { unsigned library, library_bytes, shape, bytes[3], files[16]; char data[3][1024]; };
struct segment { unsigned type, offset, address, physical, file_bytes, bytes, flags, alignment; };
struct symbol { unsigned name, value, size, info; };

enum { SHARED = 1, PRIVATE = 2, ANONYMOUS = 32, PLT_BYTES = 2, HASH = 4, STRINGS = 5, SYMBOLS = 6, PLT = 23 };

static unsigned system_call(unsigned number, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e) {
  register unsigned r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c, r3 __asm__("r3") = d;
  register unsigned r4 __asm__("r4") = e, r5 __asm__("r5") = 0, r6 __asm__("r6") = number;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5), "r"(r6) : "memory");
  return r0;
}

static void finish(int status) { system_call(93, status, 0, 0, 0, 0); }
static void *map(unsigned bytes, int flags, int file) { return (void *)system_call(222, 0, bytes, 7, flags, file); }

static int is_powered, mappings, microseconds;
static int power_set(void *client, int *request) { return is_powered = request[0] == 7 && ((char *)request)[20] == 6; }
static void *map_file(void *at, int bytes, int access, int flags, int file) { return mappings++, map(bytes, SHARED, file); }
static int unmap(unsigned at, int bytes) { return mappings -= system_call(215, at, bytes, 0, 0, 0) == 0; }
static unsigned long long time_us(void) { return microseconds += 5; }

static int is(const char *a, const char *b) {
  while (*a && *a == *b) a++, b++;
  return *a == *b;
}

void _start(void) {
  struct call *call = map(sizeof *call, SHARED, 0);
  char *file = map(call->library_bytes, PRIVATE, call->library), *base = map(8 << 20, PRIVATE | ANONYMOUS, -1);
  struct segment *segments = (struct segment *)(file + *(unsigned *)(file + 28));
  unsigned tags[32], *dynamic = 0;
  for (int i = 0; i < *(unsigned short *)(file + 44); i++) {
    struct segment *own = segments + i;
    for (unsigned at = 0; own->type == 1 && at < own->file_bytes; at++) base[own->address + at] = file[own->offset + at];
    if (own->type == 2) dynamic = (unsigned *)(base + own->address);
  }
  for (; dynamic[0]; dynamic += 2) tags[dynamic[0] < 32 ? dynamic[0] : 0] = dynamic[1];
  struct symbol *symbols = (struct symbol *)(base + tags[SYMBOLS]);
  for (unsigned *slot = (unsigned *)(base + tags[PLT]), left = tags[PLT_BYTES]; left; slot += 3, left -= 12) {
    char *name = base + tags[STRINGS] + symbols[slot[1] >> 8].name;
    void **address = (void **)(base + slot[0]);
    if (is(name, "HAP_power_set")) *address = power_set;
    else if (is(name, "HAP_mmap")) *address = map_file;
    else if (is(name, "HAP_munmap")) *address = unmap;
    else if (is(name, "HAP_perf_get_time_us")) *address = time_us;
    else finish(2);
  }
  unsigned arguments[19][2];
  for (int i = 0; i < 19; i++) {
    arguments[i][0] = i < 3 ? (unsigned)call->data[i] : call->files[i - 3];
    arguments[i][1] = i < 3 ? call->bytes[i] : 0;
  }
  for (unsigned i = 0; i < ((unsigned *)(base + tags[HASH]))[1]; i++) {
    if (!is(base + tags[STRINGS] + symbols[i].name, "entry")) continue;
    int status = ((int (*)(unsigned long long, unsigned, void *))(base + symbols[i].value))(1, call->shape, arguments);
    finish(status || mappings || !is_powered);
  }
  finish(3);
}
