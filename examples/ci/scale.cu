/* warpsmith
format = 2
kernel = "scale"

[parameters]
T = "dtype"
BLOCK = { type = "int", min = 1 }

[arguments]
x = "Tensor<const T>[N]"
out = "Tensor<T>[N]"
factor = "fp32"
*/
WS_KERNEL {
  const auto i = arange<BLOCK>(BLOCK * program_id());
  store(out(i), load(x(i)) * factor);
}
