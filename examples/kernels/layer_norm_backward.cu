/* warpsmith
format = 2
kernel = "layer_norm_backward"
about = "dx, and each block's share of the gradients of the weight and the bias"
warps = "WARPS"

[parameters]
T = "dtype"
N = "int"
WARPS = 8

[arguments]
x = "Tensor<const T>[M, N]"
dy = "Tensor<const T>[M, N]"
weight = "Tensor<const T>[N]"
mean = "Tensor<const fp32>[M]"
rstd = "Tensor<const fp32>[M]"
dx = "Tensor<T>[M, N]"
shares = "Tensor<fp32>[2, _, N]"
*/
WS_KERNEL {
  const auto columns = arange<N>();
  const auto gain = load(weight(columns));
  auto d_weight = zeros<N>(), d_bias = zeros<N>();
  for (int64 row = program_id(); row < M; row += num_programs()) {
    const auto input = load(x(row, columns)), gradient = load(dy(row, columns));
    const float inverse = load(rstd(row));
    const auto normed = (input - load(mean(row))) * inverse, pulled = gain * gradient;
    store(dx(row, columns),
          (pulled - normed * (sum(normed * pulled) / N) - sum(pulled) / N) * inverse);
    d_weight += gradient * normed;
    d_bias += gradient;
  }
  store(shares(0, program_id(), columns), d_weight);
  store(shares(1, program_id(), columns), d_bias);
}
