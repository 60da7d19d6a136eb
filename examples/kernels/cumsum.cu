/* warpsmith
format = 2
kernel = "cumsum"
about = "the running sums of each row"
warps = "WARPS"

[parameters]
T = "dtype"
N = "int"
WARPS = 8

[arguments]
x = "Tensor<const T>[M, N]"
out = "Tensor<T>[M, N]"
*/
WS_KERNEL {
  const auto columns = arange<N>();
  store(out(program_id(), columns), cumsum(load(x(program_id(), columns))));
}
