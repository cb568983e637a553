// Vectors of any length, with C's masks. The language's own end at four lanes, and the GPU computes lane by lane anyway.
template <typename T, int N> struct lanes { T at[N]; };
template <int Bytes> struct mask_of { typedef long type; };
template <> struct mask_of<1> { typedef char type; };
template <> struct mask_of<2> { typedef short type; };
template <> struct mask_of<4> { typedef int type; };
// A narrow unsigned lane would be promoted to a signed one, which must not overflow.
template <typename T> inline T promoted(T x) { return x; }
inline uint promoted(ushort x) { return x; }
template <typename From, typename To> inline To converted(From x, To) { return To(x); }
#define EACH_LANE(R, value) { lanes<R, N> r; for (int i = 0; i < N; i++) r.at[i] = R(value); return r; }
#define UNARY(op) template <typename T, int N> inline lanes<T, N> operator op(lanes<T, N> a) EACH_LANE(T, op a.at[i])
#define BINARY(op) template <typename T, int N> inline lanes<T, N> operator op(lanes<T, N> a, lanes<T, N> b) \
  EACH_LANE(T, promoted(a.at[i]) op promoted(b.at[i]))
#define COMPARISON(op) template <typename T, int N, typename M = typename mask_of<sizeof(T)>::type> \
  inline lanes<M, N> operator op(lanes<T, N> a, lanes<T, N> b) EACH_LANE(M, a.at[i] op b.at[i] ? -1 : 0)
UNARY(-) UNARY(~)
BINARY(+) BINARY(-) BINARY(*) BINARY(/) BINARY(%) BINARY(&) BINARY(|) BINARY(^) BINARY(<<) BINARY(>>)
COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=) COMPARISON(==) COMPARISON(!=)
template <typename T, int N> inline lanes<T, N> splat(T x) EACH_LANE(T, x)
template <typename T, int N, typename Pointer> inline lanes<T, N> load_lanes(Pointer p) EACH_LANE(T, p[i])
template <typename To, typename T, int N> inline lanes<To, N> convert_lanes(lanes<T, N> a) EACH_LANE(To, converted(a.at[i], To()))
template <typename T, int N, typename Pointer> inline void store_lanes(Pointer p, lanes<T, N> a) {
  for (int i = 0; i < N; i++) p[i] = a.at[i];
}
