/* warpsmith
format = 2
kernel = "attention"
about = "causal attention with a positive scale; each block takes BM queries of one head"
warps = "WARPS"

[parameters]
T = { type = "dtype", one_of = ["bf16", "fp16"] }
D = { type = "int", multiple_of = 16 }
BM = 128
BN = 64
STAGES = 3
WARPS = 8

[arguments]
q = "Tensor<const T>[HEADS, S, D]"
k = "Tensor<const T>[HEADS, S, D]"
v = "Tensor<const T>[HEADS, S, D]"
out = "Tensor<T>[HEADS, S, D]"
scale = "fp32"
*/
WS_KERNEL {
  // The last queries have the most keys, so their blocks start first.
  const int64 head = program_id(1), first = BM * (num_programs(0) - 1 - program_id(0));
  const auto queries = arange<BM>(first);
  const auto keys = range<BN>(0, minimum(first + BM, S));
  const auto d = arange<D>();
  const float to_log2 = scale * 1.44269504;
  auto acc = accumulator<BM, D>();
  auto top = full_like(row_indices(acc), -infinity), total = zeros_like(top);
  for (auto [step, q_tile, k_tile, v_tile] :
       pipeline<STAGES>(q(head, queries, d), k(head, keys, d), v(head, keys, d))) {
    auto scores = dot(q_tile, trans(k_tile));
    if (step.start + BN > first) scores = where(step <= trans(queries), scores, -infinity);
    const auto new_top = maximum(top, max<1>(scores) * to_log2);
    const auto weights = exp2(scores * to_log2 - new_top);
    const auto fading = exp2(top - new_top);
    total = total * fading + sum<1>(weights);
    top = new_top;
    acc *= fading;
    dot(cast<T>(weights), v_tile, acc);
  }
  store(out(head, queries, d), acc * (1 / total));
}
