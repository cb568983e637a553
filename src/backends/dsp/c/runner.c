// The emulator's guest. Its standard input is the arena, and its argument is the offset of a batch there.

typedef unsigned long long u64;
typedef int vector __attribute__((vector_size(128), aligned(1)));

enum { ARENA_BYTES = 1u << 31, READ_WRITE_EXECUTE = 7, SHARED = 1, SYS_EXIT = 93, SYS_MMAP = 222 };

// The arguments are buffers, as offsets, and then values. An entry of 0 is a copy.
struct item { u64 entry, buffers, values, arguments[]; };
// `reached` is the number of the item that runs, from 1 on; it ends past the last.
struct batch { u64 count; volatile u64 reached; u64 instructions; };

static unsigned system_call(unsigned number, unsigned a, unsigned b, unsigned c, unsigned d) {
  register unsigned r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c, r3 __asm__("r3") = d;
  register unsigned r4 __asm__("r4") = 0, r5 __asm__("r5") = 0, r6 __asm__("r6") = number;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5), "r"(r6) : "memory");
  return r0;
}

// QEMU counts in control register 21, which no assembler names. It updates it at jumps, so this is not inlined.
__attribute__((noinline)) static unsigned instructions(void) {
  register unsigned count __asm__("r0");
  __asm__ volatile(".word 0x6a15c000" : "=r"(count) : : "memory");
  return count;
}

static void copy(const u64 *arguments) {
  char *to = (char *)(unsigned)arguments[0], *from = (char *)(unsigned)arguments[1];
  unsigned bytes = arguments[2], at = 0;
  for (; at + sizeof(vector) <= bytes; at += sizeof(vector)) *(vector *)(to + at) = *(vector *)(from + at);
  for (; at < bytes; at++) to[at] = from[at];
}

__attribute__((used)) static void run(char **stack) {
  unsigned arena = system_call(SYS_MMAP, 0, ARENA_BYTES, READ_WRITE_EXECUTE, SHARED), offset = 0;
  if (arena > -4096u) system_call(SYS_EXIT, -arena, 0, 0, 0);
  for (char *digit = stack[2]; *digit; digit++) offset = offset * 10 + (*digit - '0');
  struct batch *batch = (struct batch *)(arena + offset);
  struct item *item = (struct item *)(batch + 1);
  while (++batch->reached <= batch->count) {
    void (*kernel)(const u64 *) = item->entry ? (void (*)(const u64 *))(arena + (unsigned)item->entry) : copy;
    for (unsigned at = 0; at < item->buffers; at++) item->arguments[at] += arena;
    unsigned before = instructions();
    kernel(item->arguments);
    batch->instructions += instructions() - before;
    item = (struct item *)(item->arguments + item->buffers + item->values);
  }
  system_call(SYS_EXIT, 0, 0, 0, 0);
}

__asm__(".text\n.globl _start\n_start:\nr0 = r29\ncall run");
