/* warpsmith
format = 2
kernel = "matmul_residual"
about = "out = relu(a times b transposed + residual) squared"
warps = "WARPS"

[parameters]
T = { type = "dtype", one_of = ["bf16", "fp16"] }
BM = 128
BN = 256
STAGES = 4
WARPS = 8

[arguments]
a = "Tensor<const T>[M, K]"
b = "Tensor<const T>[N, K]"
residual = "Tensor<const T>[M, N]"
out = "Tensor<T>[M, N]"
*/
WS_KERNEL {
  const int64 band = program_id() / (8 * cdiv(N, BN)), place = program_id() % (8 * cdiv(N, BN));
  const int64 height = minimum(cdiv(M, BM) - 8 * band, 8);
  auto acc = accumulator<BM, BN>();
  // These indices lie as the sums do, so the residual is loaded straight to where it is needed.
  const auto rows = row_indices(acc) + BM * (8 * band + place % height);
  const auto columns = column_indices(acc) + BN * (place / height);
  const auto k = range<64>(0, K);
  for (auto [step, a_tile, b_tile] : pipeline<STAGES>(a(rows, k), b(columns, k)))
    dot(a_tile, trans(b_tile), acc);
  const auto positive = maximum(acc + load(residual(rows, columns)), 0);
  store(out(rows, columns), positive * positive);
}
