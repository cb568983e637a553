// Division and block moves, under the names that clang calls them by. No kernel divides by zero.

typedef unsigned long long u64;
typedef long long i64;

#define DIVISION(unsigned_type, signed_type, suffix, leading_zeros)                                    \
  unsigned_type __hexagon_udiv##suffix(unsigned_type a, unsigned_type b) {                             \
    unsigned_type quotient = 0;                                                                        \
    for (int shift = a < b ? -1 : leading_zeros(b) - leading_zeros(a); shift >= 0; shift--) {          \
      if (a >> shift >= b) a -= b << shift, quotient |= (unsigned_type)1 << shift;                     \
    }                                                                                                  \
    return quotient;                                                                                   \
  }                                                                                                    \
  signed_type __hexagon_div##suffix(signed_type a, signed_type b) {                                    \
    unsigned_type size = __hexagon_udiv##suffix(a < 0 ? -(unsigned_type)a : a, b < 0 ? -(unsigned_type)b : b); \
    return (a ^ b) < 0 ? -size : size;                                                                 \
  }                                                                                                    \
  unsigned_type __hexagon_umod##suffix(unsigned_type a, unsigned_type b) {                             \
    return a - __hexagon_udiv##suffix(a, b) * b;                                                       \
  }                                                                                                    \
  signed_type __hexagon_mod##suffix(signed_type a, signed_type b) {                                    \
    return a - (unsigned_type)__hexagon_div##suffix(a, b) * b;                                         \
  }

DIVISION(unsigned, int, si3, __builtin_clz)
DIVISION(u64, i64, di3, __builtin_clzll)

typedef char block __attribute__((vector_size(128), aligned(1)));

void *memmove(void *to, const void *from, unsigned bytes) {
  char *target = to;
  const char *source = from;
  if ((unsigned)(target - source) < bytes) {
    while (bytes--) target[bytes] = source[bytes];
    return to;
  }
  for (; bytes >= 128; bytes -= 128, target += 128, source += 128) *(block *)target = *(const block *)source;
  while (bytes--) *target++ = *source++;
  return to;
}

void *memcpy(void *, const void *, unsigned) __attribute__((alias("memmove")));
void *__hexagon_memcpy_likely_aligned_min32bytes_mult8bytes(void *, const void *, unsigned)
    __attribute__((alias("memmove")));

void *memset(void *to, int byte, unsigned bytes) {
  for (char *target = to; bytes--;) *target++ = byte;
  return to;
}
