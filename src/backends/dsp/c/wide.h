// Floats with a 64-bit significand, on which all software arithmetic for doubles is built.

typedef unsigned long long u64;
typedef unsigned _BitInt(128) u128;

// digits * 2^(exponent - 63). The top bit of `digits` is set unless it is 0, and its lowest bit stands for any lost.
typedef struct { u64 digits; int exponent, is_negative; } wide;

#define TOP (1ull << 63)
#define INFINITE (0x7ffull << 52)
#define NOT_A_NUMBER __builtin_nan("")

static inline u64 bits_of(double x) { return __builtin_bit_cast(u64, x); }
static inline double from_bits(u64 bits) { return __builtin_bit_cast(double, bits); }
static inline int is_finite(double x) { return (bits_of(x) & INFINITE) != INFINITE; }

static inline wide normalised(u64 digits, int exponent, int is_negative) {
  int zeros = digits ? __builtin_clzll(digits) : 0;
  return (wide){digits << zeros, exponent - zeros, is_negative};
}

// digits * 2^(exponent - 127).
static inline wide from_u128(u128 digits, int exponent, int is_negative) {
  if (!(digits >> 64)) return normalised(digits, exponent - 64, is_negative);
  int zeros = __builtin_clzll(digits >> 64);
  digits <<= zeros;
  return (wide){(u64)(digits >> 64) | ((u64)digits != 0), exponent - zeros, is_negative};
}

static inline u128 full_product(u64 a, u64 b) {
  u64 a_low = (unsigned)a, a_high = a >> 32, b_low = (unsigned)b, b_high = b >> 32;
  return ((u128)(a_high * b_high) << 64 | a_low * b_low) + (((u128)(a_low * b_high) + a_high * b_low) << 32);
}

// An infinity becomes 2^1024.
wide uopc_widened(double x);
double uopc_rounded(wide x);
wide uopc_sum(wide a, wide b);
wide uopc_product(wide a, wide b);
// Computes this many bits, at most 64.
wide uopc_quotient(wide a, wide b, int bits);
double uopc_trunc_f64(double x);
