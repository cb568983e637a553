inline lanes<float, 2> product(lanes<float, 2> sums, lanes<ushort, 2> left, lanes<ushort, 2> right) {
  simdgroup_half8x8 a, b;
  simdgroup_float8x8 c, d;
  for (int at = 0; at < 2; at++) {
    a.thread_elements()[at] = as_type<half>(left.at[at]);
    b.thread_elements()[at] = as_type<half>(right.at[at]);
    c.thread_elements()[at] = sums.at[at];
  }
  simdgroup_multiply_accumulate(d, a, b, c);
  return lanes<float, 2>{{d.thread_elements()[0], d.thread_elements()[1]}};
}
