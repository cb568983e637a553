// IEEE arithmetic that Hexagon V65 lacks: nearly all on doubles, and division and roots on floats.
// It can compare and convert both.

#include "wide.h"

static u64 shifted_sticky(u64 digits, int count) {
  return count >= 64 ? digits != 0 : digits >> count | ((digits & ((1ull << count) - 1)) != 0);
}

wide uopc_widened(double x) {
  u64 bits = bits_of(x), fraction = bits << 12 >> 1;
  int field = bits >> 52 & 0x7ff;
  return field ? (wide){TOP | fraction, field - 1023, bits >> 63} : normalised(fraction, -1022, bits >> 63);
}

double uopc_rounded(wide x) {
  u64 sign = (u64)x.is_negative << 63;
  if (!x.digits) return from_bits(sign);
  if (x.exponent > 1023) return from_bits(sign | INFINITE);
  if (x.exponent < -1022) x.digits = shifted_sticky(x.digits, -1022 - x.exponent), x.exponent = -1022;
  // The leading digit, and a carry out of it, land in the exponent.
  u64 kept = x.digits >> 11, rest = (x.digits & 2047) + (kept & 1);
  return from_bits(sign | (((u64)(x.exponent + 1022) << 52) + kept + (rest > 1024)));
}

static int is_smaller(wide a, wide b) { return a.exponent != b.exponent ? a.exponent < b.exponent : a.digits < b.digits; }

wide uopc_sum(wide a, wide b) {
  if (!b.digits) return (wide){a.digits, a.exponent, a.is_negative && (a.digits || b.is_negative)};
  if (!a.digits) return b;
  wide large = is_smaller(a, b) ? b : a, small = is_smaller(a, b) ? a : b;
  u64 part = shifted_sticky(small.digits, large.exponent - small.exponent), total = large.digits + part;
  if (a.is_negative != b.is_negative) {
    return normalised(large.digits - part, large.exponent, large.is_negative && large.digits != part);
  }
  return total >= part ? (wide){total, large.exponent, a.is_negative}
                       : (wide){TOP | shifted_sticky(total, 1), large.exponent + 1, a.is_negative};
}

wide uopc_product(wide a, wide b) {
  return from_u128(full_product(a.digits, b.digits), a.exponent + b.exponent + 1, a.is_negative ^ b.is_negative);
}

wide uopc_quotient(wide a, wide b, int bits) {
  u64 rest = a.digits, quotient = 0;
  int exponent = a.exponent - b.exponent, carry = 0;
  if (rest < b.digits) carry = rest >> 63, rest <<= 1, exponent--;
  for (int bit = 0; bit < bits; bit++) {
    quotient <<= 1;
    if (carry || rest >= b.digits) rest -= b.digits, quotient |= 1;
    carry = rest >> 63, rest <<= 1;
  }
  return (wide){quotient << (64 - bits) | (carry || rest), exponent, a.is_negative ^ b.is_negative};
}

// A float that is as good as x in an op whose result is a zero, an infinity or NaN.
static float stand_in(double x) { return x == 0 || !is_finite(x) ? (float)x : x < 0 ? -1.0f : 1.0f; }

double __hexagon_adddf3(double a, double b) {
  if (!is_finite(a) || !is_finite(b)) return stand_in(a) + stand_in(b);
  return uopc_rounded(uopc_sum(uopc_widened(a), uopc_widened(b)));
}

double __hexagon_subdf3(double a, double b) { return __hexagon_adddf3(a, from_bits(bits_of(b) ^ TOP)); }

double __hexagon_muldf3(double a, double b) {
  if (!is_finite(a) || !is_finite(b)) return stand_in(a) * stand_in(b);
  return uopc_rounded(uopc_product(uopc_widened(a), uopc_widened(b)));
}

// The quotient is exact in this many bits, and odd in its last if it is not exact.
static double divided(double a, double b, int bits) {
  u64 sign = (bits_of(a) ^ bits_of(b)) & TOP;
  if (a != a || b != b || (a == 0 && b == 0) || (!is_finite(a) && !is_finite(b))) return NOT_A_NUMBER;
  if (b == 0 || !is_finite(a)) return from_bits(sign | INFINITE);
  if (!is_finite(b)) return from_bits(sign);
  wide quotient = uopc_quotient(uopc_widened(a), uopc_widened(b), bits);
  quotient.digits |= (quotient.digits & 1) << (64 - bits);
  return uopc_rounded(quotient);
}

double __hexagon_divdf3(double a, double b) { return divided(a, b, 55); }
float __hexagon_divsf3(float a, float b) { return divided(a, b, 26); }

// Its bits are as those of `divided`.
static double root(double x, int bits) {
  if (x < 0) return NOT_A_NUMBER;
  if (x == 0 || !is_finite(x)) return x;
  wide square = uopc_widened(x);
  u64 digits = square.digits >> (~square.exponent & 1), rest = 0, found = 0;
  for (int bit = 0; bit < bits; bit++) {
    rest = rest << 2 | digits >> 62, digits <<= 2, found <<= 1;
    if (rest > 2 * found) rest -= 2 * found + 1, found |= 1;
  }
  return uopc_rounded((wide){(found | (rest || digits)) << (64 - bits), square.exponent >> 1, 0});
}

double uopc_sqrt_f64(double x) { return root(x, 55); }
float uopc_sqrt_f32(float x) { return root(x, 26); }

double uopc_trunc_f64(double x) {
  int exponent = (bits_of(x) >> 52 & 0x7ff) - 1023;
  return exponent >= 52 ? x : from_bits(bits_of(x) & (exponent < 0 ? TOP : ~0ull << (52 - exponent)));
}

float uopc_trunc_f32(float x) { return uopc_trunc_f64(x); }

double uopc_fma_f64(double a, double b, double c) {
  if (!is_finite(a) || !is_finite(b) || !is_finite(c)) return stand_in(a) * stand_in(b) + stand_in(c);
  if (a == 0 || b == 0) return __hexagon_adddf3(__hexagon_muldf3(a, b), c);
  if (c == 0) return __hexagon_muldf3(a, b);
  wide x = uopc_widened(a), y = uopc_widened(b), z = uopc_widened(c);
  // Each term leaves its top bit free for a carry.
  u128 terms[2] = {full_product(x.digits, y.digits) >> 1, (u128)z.digits << 63};
  int exponents[2] = {x.exponent + y.exponent + 2, z.exponent + 1}, signs[2] = {x.is_negative ^ y.is_negative, z.is_negative};
  int low = exponents[1] < exponents[0], exponent = exponents[!low], count = exponent - exponents[low];
  u128 kept = count >= 128 ? 0 : terms[low] >> count;
  terms[low] = kept | (count >= 128 || kept << count != terms[low]);
  int larger = terms[1] > terms[0];
  u128 total = signs[0] == signs[1] ? terms[0] + terms[1] : terms[larger] - terms[!larger];
  return uopc_rounded(from_u128(total, exponent, total && signs[larger]));
}
