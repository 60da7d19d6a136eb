/* warpsmith
format = 2
kernel = "transpose"
warps = "WARPS"

[parameters]
T = "dtype"
BLOCK = 64
WARPS = 4

[arguments]
x = "Tensor<const T>[M, N]"
out = "Tensor<T>[N, M]"
*/
WS_KERNEL {
  const auto rows = arange<BLOCK>(BLOCK * program_id(1));
  const auto columns = arange<BLOCK>(BLOCK * program_id(0));
  store(out(columns, rows), trans(load(x(rows, columns))));
}
