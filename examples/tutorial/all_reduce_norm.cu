/* warpsmith
format = 2
kernel = "all_reduce_norm"
about = "out = rms_norm(the sum of all ranks' x) * weight"
warps = 8

[parameters]
T = "dtype"
H = "int"

[arguments]
x = "Peers<const T>[TOKENS, H]"
weight = "Tensor<const T>[H]"
out = "Tensor<T>[TOKENS, H]"
epsilon = "fp32"
*/
WS_KERNEL {
  const auto columns = arange<H>();
  // Once every rank has come this far, each has written its x.
  if (!barrier(x)) return;
  for (int64 token = program_id(); token < TOKENS; token += num_programs()) {
    auto total = zeros<H>();
    for (int rank = 0; rank < x.ranks; ++rank) total += load(x.of(rank)(token, columns));
    const float factor = rsqrt(sum(total * total) / H + epsilon);
    store(out(token, columns), total * factor * load(weight(columns)));
  }
  // No rank may write its next x while another still reads this one.
  barrier(x);
}
