/* warpsmith
format = 2
kernel = "histogram"
about = "adds to `counts` how often each of its indices occurs in x"
warps = "WARPS"

[parameters]
BINS = { type = "int", min = 1, max = 8192 }
BLOCK = 4096
WARPS = 8

[arguments]
x = "Tensor<const int32>[_]"
counts = "Tensor<int32>[BINS]"
*/
WS_KERNEL {
  const auto values = load(x(arange<BLOCK>(BLOCK * program_id())), true, -1);
  atomic_add(counts(arange<BINS>()), histogram<BINS>(values));
}
