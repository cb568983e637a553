// exp2, log2, sin and pow on doubles, computed with 64-bit significands and rounded once. Then those on floats.

#include "wide.h"

static const wide ONE = {TOP, 0, 0}, PI = {0xc90fdaa22168c235, 1, 0}, LN_2 = {0xb17217f7d1cf79ac, -1, 0};
static const wide TWO_OVER_LN_2 = {0xb8aa3b295c17f0bc, 1, 0};
static const u64 ROOT_2 = 0xb504f333f9de6484;

// The bits of 1 / pi, after three words of zeros.
static const u64 INVERSE_PI[] = {
    0, 0, 0,
    0x517cc1b727220a94, 0xfe13abe8fa9a6ee0, 0x6db14acc9e21c820, 0xff28b1d5ef5de2b0, 0xdb92371d2126e970,
    0x0324977504e8c90e, 0x7f0ef58e5894d39f, 0x74411afa975da242, 0x74ce38135a2fbf20, 0x9cc8eb1cc1a99cfa,
    0x4e422fc5defc941d, 0x8ffc4bffef02cc07, 0xf79788c5ad05368f, 0xb69b3f6793e584db, 0xa7a31fb34f2ff516,
    0xba93dd63f5f2f8bd, 0x9e839cfbc5294975, 0x35fdafd88fc6ae84, 0x2b0198237e3db5d5, 0xf867de104d7a1b0e,
};

// 1 / (k + 1), in units of 2^-64.
#define FOUR(k) ~0ull / (k), ~0ull / (k + 1), ~0ull / (k + 2), ~0ull / (k + 3)
static const u64 RECIPROCALS[] = {FOUR(1), FOUR(5), FOUR(9), FOUR(13), FOUR(17), FOUR(21), FOUR(25)};

static wide reciprocal(int k) { return k == 1 ? ONE : normalised(RECIPROCALS[k - 1], -1, 0); }

static wide from_int(int n) { return normalised(n < 0 ? -n : n, 63, n < 0); }

static double exp2_wide(wide x) {
  if (x.exponent > 11 && x.digits) return from_bits(x.is_negative ? 0 : INFINITE);
  int whole = x.exponent < 0 || !x.digits ? 0 : x.digits >> (63 - x.exponent);
  if (x.is_negative) whole = -whole;
  wide t = uopc_product(uopc_sum(x, from_int(-whole)), LN_2), power = ONE;
  for (int k = 19; k > 0; k--) power = uopc_sum(ONE, uopc_product(uopc_product(power, t), reciprocal(k)));
  power.exponent += whole;
  return uopc_rounded(power);
}

// With x = m * 2^n and s = (m - 1) / (m + 1), it is n + 2 * atanh(s) / ln 2. The sign of x is ignored.
static wide log2_wide(double x) {
  wide m = uopc_widened(x), series = from_int(0);
  int whole = m.exponent + (m.digits > ROOT_2);
  m = (wide){m.digits, m.exponent - whole, 0};
  wide s = uopc_quotient(uopc_sum(m, from_int(-1)), uopc_sum(m, ONE), 64), square = uopc_product(s, s);
  for (int k = 27; k > 0; k -= 2) series = uopc_sum(reciprocal(k), uopc_product(series, square));
  return uopc_sum(from_int(whole), uopc_product(uopc_product(s, series), TWO_OVER_LN_2));
}

double uopc_exp2_f64(double x) { return x != x ? x : exp2_wide(uopc_widened(x)); }

double uopc_log2_f64(double x) {
  if (x == 0) return from_bits(TOP | INFINITE);
  if (x < 0) return NOT_A_NUMBER;
  return is_finite(x) ? uopc_rounded(log2_wide(x)) : x;
}

// The 64 bits of 1 / pi that follow this many after the point.
static u64 inverse_pi(int skipped) {
  unsigned word = (skipped + 192) / 64, shift = (skipped + 192) % 64;
  // Otherwise clang 19 drops the remainder, though Hexagon's shifts do not take it themselves.
  __asm__("" : "+r"(shift));
  return INVERSE_PI[word] << shift | INVERSE_PI[word + 1] >> 1 >> (63 - shift);
}

// The r within pi / 2 of zero that has the sine of x. Earlier bits of 1 / pi would add only whole turns.
static wide reduced(wide x) {
  u64 digits = x.digits >> 11;
  int skipped = x.exponent - 53;
  // |x| / pi modulo 2, in units of 2^-127.
  u128 turns = (u128)(digits * inverse_pi(skipped)) << 64;
  turns += full_product(digits, inverse_pi(skipped + 64)) + (full_product(digits, inverse_pi(skipped + 128)) >> 64);
  int is_odd = turns >> 127;
  u128 fraction = turns << 1;
  if (fraction >> 127) fraction = -fraction;
  return uopc_product(from_u128(fraction, -1, x.is_negative ^ is_odd), PI);
}

double uopc_sin_f64(double x) {
  if (x == 0) return x;
  if (!is_finite(x)) return NOT_A_NUMBER;
  wide r = uopc_widened(x), series = ONE;
  if (r.exponent >= 0) r = reduced(r);
  wide step = uopc_product(r, r);
  step.is_negative = 1;
  for (int k = 24; k > 0; k -= 2) {
    wide factor = uopc_product(step, uopc_product(reciprocal(k), reciprocal(k + 1)));
    series = uopc_sum(ONE, uopc_product(series, factor));
  }
  return uopc_rounded(uopc_product(r, series));
}

double uopc_pow_f64(double x, double y) {
  if (y == 0 || x == 1) return 1;
  if (x != x || y != y) return NOT_A_NUMBER;
  double size = from_bits(bits_of(x) & ~TOP);
  if (!is_finite(y)) return size == 1 ? 1 : from_bits((size > 1) == (y > 0) ? INFINITE : 0);
  int is_whole = uopc_trunc_f64(y) == y, is_odd = is_whole && y < 0x1p53 && y > -0x1p53 && ((long long)y & 1);
  u64 sign = is_odd ? bits_of(x) & TOP : 0;
  if (x == 0 || !is_finite(x)) return from_bits(sign | ((x != 0) == (y > 0) ? INFINITE : 0));
  if (x < 0 && !is_whole) return NOT_A_NUMBER;
  return from_bits(sign | bits_of(exp2_wide(uopc_product(log2_wide(x), uopc_widened(y)))));
}

float uopc_pow_f32(float x, float y) { return uopc_pow_f64(x, y); }

float uopc_exp2_f32(float x) {
  // (ln 2)^k / k!
  static const float TERMS[] = {1, 6.931471806e-01f, 2.402265070e-01f, 5.550410866e-02f,
                                9.618129108e-03f, 1.333355815e-03f, 1.540353039e-04f, 1.525273380e-05f};
  if (!(x < 128)) return x + __builtin_inff();
  if (x < -151) return 0;
  int whole = x + (x < 0 ? -0.5f : 0.5f), half = whole / 2;
  float fraction = x - whole, power = TERMS[7];
  for (int k = 6; k >= 0; k--) power = __builtin_HEXAGON_F2_sffma(TERMS[k], power, fraction);
  // Two factors reach the subnormals and the top of the range, and only the last one rounds.
  return power * __builtin_bit_cast(float, (half + 127) << 23) * __builtin_bit_cast(float, (whole - half + 127) << 23);
}
