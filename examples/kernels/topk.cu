/* warpsmith
format = 2
kernel = "topk"
about = "the K largest of each row, and where they are"

[parameters]
T = "dtype"
N = "int"
K = "int"
ROWS = 4

[arguments]
x = "Tensor<const T>[M, N]"
values = "Tensor<T>[M, K]"
indices = "Tensor<int64>[M, K]"
*/
WS_KERNEL {
  const auto rows = arange<ROWS>(ROWS * program_id());
  const auto top = topk<K>(load(x(rows, arange<N>())));
  store(values(rows, arange<K>()), top.values);
  store(indices(rows, arange<K>()), top.indices);
}
