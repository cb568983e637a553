// Metal has no doubles. These are IEEE's, rounded to nearest, in integer arithmetic.
enum f64 : ulong {};
// A value that is neither zero nor infinite is `mantissa * 2^exponent`, with bit 52 of the mantissa set.
struct f64_parts { ulong mantissa; int exponent; };
struct f64_wide { ulong high, low; };

inline ulong f64_sign(f64 x) { return ulong(x) & 1ul << 63; }
inline ulong f64_size(f64 x) { return ulong(x) & ~(1ul << 63); }
inline f64 f64_infinity(ulong sign) { return f64(sign | 0x7fful << 52); }
inline f64 f64_nan() { return f64(0xffful << 51); }
inline bool f64_is_nan(f64 x) { return f64_size(x) > 0x7fful << 52; }
inline bool f64_is_infinite(f64 x) { return f64_size(x) == 0x7fful << 52; }
inline int f64_zeros(ulong x) { return x >> 32 ? clz(uint(x >> 32)) : 32 + clz(uint(x)); }

inline f64_parts f64_split(f64 x) {
  int field = int(f64_size(x) >> 52);
  ulong mantissa = (ulong(x) & ((1ul << 52) - 1)) | (field ? 1ul << 52 : 0);
  int shift = f64_zeros(mantissa) - 11;
  return f64_parts{mantissa << shift, (field ? field : 1) - 1075 - shift};
}

// The bits of the nearest number with this many digits. An inexact mantissa has two digits more, and its lowest bit set.
inline ulong f64_nearest(ulong mantissa, int exponent, int digits, int least_exponent, ulong infinity) {
  if (mantissa == 0) return 0;
  int shift = f64_zeros(mantissa), below = least_exponent - exponent + shift;
  int dropped = below > 64 - digits ? below : 64 - digits;
  if (dropped > 64) return 0;
  ulong kept = mantissa << shift >> 1 >> (dropped - 1), rest = mantissa << shift << (64 - dropped);
  ulong field = ulong(dropped - below), up = rest + (kept & 1) > 1ul << 63 || rest > 1ul << 63;
  if (field >= infinity >> (digits - 1)) return infinity;
  ulong bits = (field << (digits - 1)) + kept + up;
  return bits < infinity ? bits : infinity;
}

inline f64 f64_join(ulong sign, ulong mantissa, int exponent) {
  return f64(sign | f64_nearest(mantissa, exponent, 53, -1074, 0x7fful << 52));
}

// Whatever is shifted out sets the lowest bit.
inline f64_wide f64_shifted(f64_wide x, int by) {
  if (by >= 128) return f64_wide{0, ulong((x.high | x.low) != 0)};
  if (by >= 64) { x = f64_wide{0, x.high | ulong(x.low != 0)}; by -= 64; }
  if (by == 0) return x;
  return f64_wide{x.high >> by, x.high << (64 - by) | x.low >> by | ulong(x.low << (64 - by) != 0)};
}

inline f64_wide f64_product(ulong a, ulong b) {
  ulong a0 = uint(a), a1 = a >> 32, b0 = uint(b), b1 = b >> 32;
  ulong middle = a1 * b0 + (a0 * b0 >> 32), other = a0 * b1 + uint(middle);
  return f64_wide{a1 * b1 + (middle >> 32) + (other >> 32), a * b};
}

inline f64 f64_fma(f64 a, f64 b, f64 c) {
  ulong sign = f64_sign(a) ^ f64_sign(b);
  bool vanishes = f64_size(a) == 0 || f64_size(b) == 0, subtracts = sign != f64_sign(c);
  if (f64_is_nan(a) || f64_is_nan(b) || f64_is_nan(c)) return f64_nan();
  if (f64_is_infinite(a) || f64_is_infinite(b)) return vanishes || (f64_is_infinite(c) && subtracts) ? f64_nan() : f64_infinity(sign);
  if (f64_is_infinite(c)) return c;
  if (vanishes) return f64_size(c) == 0 ? f64(sign & f64_sign(c)) : c;
  // Both terms start at bit 124 or 125.
  f64_parts x = f64_split(a), y = f64_split(b);
  f64_wide sum = f64_product(x.mantissa << 10, y.mantissa << 10);
  int exponent = x.exponent + y.exponent - 20;
  if (f64_size(c) != 0) {
    f64_parts z = f64_split(c);
    int ahead = z.exponent - 73 - exponent;
    f64_wide term = f64_shifted(f64_wide{z.mantissa << 9, 0}, ahead < 0 ? -ahead : 0);
    if (ahead > 0) { sum = f64_shifted(sum, ahead); exponent += ahead; }
    if (subtracts) term = f64_wide{~term.high + ulong(term.low == 0), -term.low};
    sum = f64_wide{sum.high + term.high + ulong(sum.low + term.low < sum.low), sum.low + term.low};
    if (sum.high >> 63) { sum = f64_wide{~sum.high + ulong(sum.low == 0), -sum.low}; sign = f64_sign(c); }
    if ((sum.high | sum.low) == 0) sign = 0;
  }
  int excess = 64 - f64_zeros(sum.high);
  return f64_join(sign, f64_shifted(sum, excess).low, exponent + excess);
}

inline f64 operator-(f64 a) { return f64(ulong(a) ^ 1ul << 63); }
inline f64 operator+(f64 a, f64 b) { return f64_fma(a, f64(0x3fful << 52), b); }
inline f64 operator-(f64 a, f64 b) { return a + -b; }
inline f64 operator*(f64 a, f64 b) { return f64_fma(a, b, f64(1ul << 63)); }

inline f64 operator/(f64 a, f64 b) {
  ulong sign = f64_sign(a) ^ f64_sign(b);
  bool is_huge = f64_is_infinite(a) || f64_size(b) == 0, is_tiny = f64_is_infinite(b) || f64_size(a) == 0;
  if (f64_is_nan(a) || f64_is_nan(b) || (is_huge && is_tiny)) return f64_nan();
  if (is_huge || is_tiny) return is_huge ? f64_infinity(sign) : f64(sign);
  f64_parts x = f64_split(a), y = f64_split(b);
  ulong quotient = 0, rest = x.mantissa;
  for (int digit = 0; digit < 57; digit++) {
    bool fits = rest >= y.mantissa;
    quotient = quotient << 1 | ulong(fits);
    rest = (rest - (fits ? y.mantissa : 0)) << 1;
  }
  return f64_join(sign, quotient | ulong(rest != 0), x.exponent - y.exponent - 56);
}

inline f64 f64_sqrt(f64 a) {
  if (f64_size(a) == 0) return a;
  if (f64_sign(a) || f64_is_nan(a)) return f64_nan();
  if (f64_is_infinite(a)) return a;
  f64_parts x = f64_split(a);
  int odd = x.exponent & 1;
  ulong root = 0, rest = 0, pairs = x.mantissa << (10 + odd);
  for (int digit = 0; digit < 57; digit++) {
    rest = rest << 2 | pairs >> 62;
    pairs <<= 2;
    ulong trial = root << 2 | 1;
    root = root << 1 | ulong(rest >= trial);
    rest -= rest >= trial ? trial : 0;
  }
  return f64_join(0, root | ulong(rest != 0), (x.exponent - odd) / 2 - 30);
}

inline f64 f64_trunc(f64 a) {
  int fraction = 1075 - int(f64_size(a) >> 52);
  return fraction <= 0 ? a : fraction > 52 ? f64(f64_sign(a)) : f64(ulong(a) >> fraction << fraction);
}

inline long f64_rank(f64 a) { return f64_sign(a) ? -long(f64_size(a)) : long(f64_size(a)); }
inline bool operator<(f64 a, f64 b) { return !f64_is_nan(a) && !f64_is_nan(b) && f64_rank(a) < f64_rank(b); }
inline bool operator==(f64 a, f64 b) { return !f64_is_nan(a) && f64_rank(a) == f64_rank(b); }
inline bool operator!=(f64 a, f64 b) { return !(a == b); }
inline bool operator>(f64 a, f64 b) { return b < a; }
inline bool operator<=(f64 a, f64 b) { return a < b || a == b; }
inline bool operator>=(f64 a, f64 b) { return b <= a; }

// The second argument only names the result's type. An integer result must be in range.
template <typename To> inline To converted(f64 a, To) {
  if (f64_size(a) < 0x3fful << 52) return 0;
  f64_parts x = f64_split(a);
  ulong size = x.exponent < 0 ? x.mantissa >> -x.exponent : x.mantissa << x.exponent;
  return To(f64_sign(a) ? -size : size);
}

template <typename From> inline f64 converted(From x, f64) {
  return x < 0 ? f64_join(1ul << 63, -ulong(x), 0) : f64_join(0, ulong(x), 0);
}

inline float converted(f64 a, float) {
  uint size = f64_is_nan(a) ? 0x7fc00000u : 0;
  if (!f64_is_nan(a) && f64_size(a) != 0) size = uint(f64_nearest(f64_split(a).mantissa, f64_split(a).exponent, 24, -149, 0x7f800000));
  return as_type<float>(uint(f64_sign(a) >> 32) | size);
}

inline f64 converted(float x, f64) {
  uint bits = as_type<uint>(x), field = bits >> 23 & 255, fraction = bits & 0x7fffff;
  ulong sign = ulong(bits >> 31) << 63;
  if (field == 255) return fraction ? f64_nan() : f64_infinity(sign);
  return field ? f64_join(sign, fraction | 0x800000, int(field) - 150) : f64_join(sign, fraction, -149);
}
