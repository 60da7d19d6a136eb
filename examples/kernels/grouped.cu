/* warpsmith
format = 2
kernel = "grouped"
about = "each BM entries of `ids` name rows of a and out that go through one expert; -1 is padding"
warps = "WARPS"

[parameters]
T = { type = "dtype", one_of = ["bf16", "fp16"] }
BM = 128
BN = 256
STAGES = 4
WARPS = 8

[arguments]
a = "Tensor<const T>[M, K]"
b = "Tensor<const T>[_, N, K]"
ids = "Tensor<const int32>[_]"
experts = "Tensor<const int32>[_]"
out = "Tensor<T>[M, N]"
*/
WS_KERNEL {
  const int expert = load(experts(program_id(1)));
  const auto rows = load(ids(arange<BM>(BM * program_id(1))), true, -1);
  const auto columns = arange<BN>(BN * program_id(0));
  const auto k = range<64>(0, K);
  auto acc = accumulator<BM, BN>();
  for (auto [step, a_tile, b_tile] : pipeline<STAGES>(a(rows, k), b(expert, columns, k)))
    dot(a_tile, trans(b_tile), acc);
  store(out(rows, columns), acc);
}
