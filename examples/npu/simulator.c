// Executes the NPU's packets. It knows nothing of uopc or of the rules, and is as strict as hardware: DMA moves its
// bytes only when it is waited for, and the matrix unit reads only the scratchpad.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SCRATCH = 65536, TRANSFERS = 8 };
enum { OK, BAD_PACKET, OUTSIDE_SCRATCH, DMA_FULL, DMA_RUNNING, NO_MEMORY };
enum { BOOL, U8, U16, U32, U64, I8, I16, I32, I64, F32, F64 };
enum { HALT, ARGUMENT, SCRATCH_ADDRESS, CONSTANT, MOVE, LOOP, NEXT, LOAD, STORE, DMA, COMMIT, WAIT, MMA };
enum { SELECT = 16, CONVERT, ADD, SUB, MUL, DIV, MAC, LESS, EQUAL, ROOT, TRUNCATE, AND, OR, XOR, LEFT, RIGHT };

static const unsigned BYTES[16] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 4, 8};

typedef struct {
  uint64_t registers[1024];
  uint8_t scratch[SCRATCH];
  struct { uint8_t *to, *from; uint64_t bytes, batch; } transfers[TRANSFERS];
  uint64_t started, finished, batches;
} Core;

static int is_signed(int type) { return type >= I8 && type <= I64; }

// A register holds an integer extended to 64 bits, or a float's bits.
static uint64_t wrap(int type, uint64_t bits) {
  unsigned spare = type == BOOL ? 63 : 64 - 8 * BYTES[type];
  return is_signed(type) ? (uint64_t)((int64_t)(bits << spare) >> spare) : bits << spare >> spare;
}

typedef union { uint64_t bits; float f32; double f64; } Word;

static double real(int type, uint64_t bits) { return type == F32 ? (Word){bits}.f32 : (Word){bits}.f64; }

static uint64_t rounded(int type, double value) {
  return type == F32 ? (uint32_t)(Word){.f32 = (float)value}.bits : (Word){.f64 = value}.bits;
}

static uint64_t convert(int to, int from, uint64_t a) {
  if (from < F32) {
    if (to == F32) return rounded(to, is_signed(from) ? (float)(int64_t)a : (float)a);
    if (to == F64) return rounded(to, is_signed(from) ? (double)(int64_t)a : (double)a);
    return to == BOOL ? a != 0 : a;
  }
  double x = real(from, a);
  if (to >= F32) return rounded(to, x);
  if (to == BOOL) return x != 0;
  unsigned digits = 8 * BYTES[to] - is_signed(to);
  uint64_t most = UINT64_MAX >> (64 - digits);
  if (x >= ldexp(1, digits)) return most;
  if (x > 0) return (uint64_t)x;
  if (x != x || !is_signed(to)) return 0;
  return x <= -ldexp(1, digits) ? ~most : (uint64_t)(int64_t)x;
}

// Rounding these twice, through a double, gives what rounding once would. Only a multiply-add differs.
static uint64_t on_floats(int opcode, int type, double x, double y, double z) {
  switch (opcode) {
    case ADD: return rounded(type, x + y);
    case SUB: return rounded(type, x - y);
    case MUL: return rounded(type, x * y);
    case DIV: return rounded(type, x / y);
    case MAC: return rounded(type, type == F32 ? fmaf(x, y, z) : fma(x, y, z));
    case LESS: return x < y;
    case EQUAL: return x == y;
    case ROOT: return rounded(type, sqrt(x));
    default: return rounded(type, trunc(x));
  }
}

static uint64_t on_integers(int opcode, int has_sign, uint64_t a, uint64_t b, uint64_t c) {
  switch (opcode) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return b == 0 ? 0 : !has_sign ? a / b : b == UINT64_MAX ? -a : (uint64_t)((int64_t)a / (int64_t)b);
    case MAC: return a * b + c;
    case LESS: return has_sign ? (int64_t)a < (int64_t)b : a < b;
    case EQUAL: return a == b;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case LEFT: return a << (b & 63);
    default: return has_sign ? (uint64_t)((int64_t)a >> (b & 63)) : a >> (b & 63);
  }
}

static int in_scratch(const Core *core, uint64_t address, uint64_t bytes) {
  return bytes <= SCRATCH && address - (uintptr_t)core->scratch <= SCRATCH - bytes;
}

static int multiply(Core *core, uint64_t sums_at, uint64_t a_at, uint64_t b_at) {
  if (!in_scratch(core, sums_at, 256) || !in_scratch(core, a_at, 128) || !in_scratch(core, b_at, 128)) return OUTSIDE_SCRATCH;
  uint32_t *sums = (uint32_t *)sums_at;
  const int16_t *a = (int16_t *)a_at, *b = (int16_t *)b_at;
  for (int cell = 0; cell < 64; cell++)
    for (int k = 0; k < 8; k++) sums[cell] += (uint32_t)(a[cell / 8 * 8 + k] * b[k * 8 + cell % 8]);
  return OK;
}

static int execute(Core *core, const uint64_t *code, uint64_t packets, const uint64_t *arguments, uint64_t count) {
  uint64_t *r = core->registers;
  for (uint64_t next = 0; next < packets;) {
    uint64_t packet = code[next++];
    int opcode = packet & 63, type = packet >> 6 & 15, from = packet >> 10 & 15;
    uint64_t *d = &r[packet >> 14 & 1023], a = r[packet >> 24 & 1023], b = r[packet >> 34 & 1023];
    uint64_t c = r[packet >> 44 & 1023], e = r[packet >> 54], size = BYTES[type];
    if (type > F64 || from > F64) return BAD_PACKET;
    switch (opcode) {
      case HALT: return core->finished == core->started ? OK : DMA_RUNNING;
      case ARGUMENT:
        if (packet >> 24 >= count) return BAD_PACKET;
        *d = arguments[packet >> 24];
        break;
      case SCRATCH_ADDRESS: *d = (uintptr_t)core->scratch + (packet >> 24); break;
      case CONSTANT:
        if (next == packets) return BAD_PACKET;
        *d = wrap(type, code[next++]);
        break;
      case MOVE: *d = wrap(type, a); break;
      case LOOP: *d = 0, next = (int64_t)a > 0 ? next : packet >> 34; break;
      case NEXT: next = ++*d < a ? packet >> 34 : next; break;
      case LOAD: {
        uint64_t bits = 0;
        if (!from || c) memcpy(&bits, (void *)(a + b * size), size);
        *d = wrap(type, type == BOOL ? bits != 0 : bits);
        break;
      }
      case STORE:
        if (!from || c) memcpy((void *)(a + b * size), d, size);
        break;
      case DMA: {
        if (core->started - core->finished == TRANSFERS) return DMA_FULL;
        if (!in_scratch(core, *d + a * size, e * size)) return OUTSIDE_SCRATCH;
        __auto_type transfer = &core->transfers[core->started++ % TRANSFERS];
        transfer->to = (uint8_t *)(*d + a * size), transfer->from = (uint8_t *)(b + c * size);
        transfer->bytes = e * size, transfer->batch = core->batches;
        // Whatever reads the place before the wait gets rubbish.
        memset(transfer->to, 0xa5, transfer->bytes);
        break;
      }
      case COMMIT: core->batches++; break;
      case WAIT:
        for (; core->finished < core->started; core->finished++) {
          __auto_type transfer = &core->transfers[core->finished % TRANSFERS];
          if (transfer->batch + (packet >> 14) >= core->batches) break;
          memcpy(transfer->to, transfer->from, transfer->bytes);
        }
        break;
      case MMA:
        if (multiply(core, *d, a + b * 2, c + e * 2)) return OUTSIDE_SCRATCH;
        break;
      case SELECT: *d = a ? b : c; break;
      case CONVERT: *d = wrap(type, convert(type, from, a)); break;
      default:
        if (opcode < ADD || opcode > RIGHT) return BAD_PACKET;
        *d = from >= F32 ? on_floats(opcode, type, real(from, a), real(from, b), real(from, c))
                         : wrap(type, on_integers(opcode, is_signed(from), a, b, c));
    }
  }
  return BAD_PACKET;
}

// Runs a stream of commands. Each call has a core of its own, so several threads can call it at once.
int npu_run(const uint64_t *stream, uint64_t bytes) {
  Core *core = calloc(1, sizeof(Core));
  int status = core ? OK : NO_MEMORY;
  for (uint64_t at = 0; at < bytes / 8 && status == OK;) {
    uint64_t kind = (uint32_t)stream[at], length = (stream[at] >> 32) / 8;
    const uint64_t *word = &stream[at + 1];
    at += 1 + length;
    if (at > bytes / 8 || length == 0 || (kind != 1 && length != 3)) status = BAD_PACKET;
    else if (kind == 1) status = execute(core, (uint64_t *)word[0] + 1, *(uint64_t *)word[0] / 8, word + 1, length - 1);
    else if (kind == 2) memmove((void *)word[0], (void *)word[1], word[2]);
    else if (kind == 3) ((void (*)(uint64_t, uint64_t))word[0])(word[1], word[2]);
    else status = BAD_PACKET;
  }
  free(core);
  return status;
}

const char *npu_explain(int status) {
  switch (status) {
    case BAD_PACKET: return "a packet is malformed";
    case OUTSIDE_SCRATCH: return "an engine was given an address outside the scratchpad";
    case DMA_FULL: return "too many transfers are under way";
    case DMA_RUNNING: return "a kernel has ended while DMA runs";
    case NO_MEMORY: return "out of memory";
    default: return NULL;
  }
}
