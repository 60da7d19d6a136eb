/* warpsmith
format = 2
kernel = "softmax"
about = "each block takes one row, of up to BLOCK columns"
threads = "THREADS"

[parameters]
T = "dtype"
BLOCK = { type = "int", min = 1 }
THREADS = 256

[arguments]
x = "Tensor<const T>[M, N]"
out = "Tensor<T>[M, N]"
*/
WS_KERNEL {
  const auto columns = arange<BLOCK>();
  const auto row = load(x(program_id(), columns), true, -infinity);
  const auto powers = exp(row - max(row));
  store(out(program_id(), columns), powers * (1 / sum(powers)));
}
