/* warpsmith
format = 2
kernel = "norm_quant"
about = "adds a residual, applies RMSNorm, and quantises each 128 channels to FP8"
warps = "WARPS"

[parameters]
T = "dtype"
FP8 = { type = "dtype", one_of = ["e4m3fn", "e4m3fnuz", "e5m2"] }
H = { type = "int", min = 128, multiple_of = 128 }
WARPS = 8

[arguments]
x = "Tensor<const T>[TOKENS, H]"
residual = "Tensor<const T>[TOKENS, H]"
weight = "Tensor<const T>[H]"
new_residual = "Tensor<T>[TOKENS, H]"
codes = "Tensor<FP8>[TOKENS, H]"
scales = "Tensor<fp32>[TOKENS, _]"
epsilon = "fp32"
*/
WS_KERNEL {
  const int64 token = program_id();
  const auto channels = arange<H / 128, 128>();
  const auto gain = load(weight(channels));
  const auto hidden = load(x(token, channels)) + load(residual(token, channels));
  store(new_residual(token, channels), hidden);
  const auto normed = hidden * gain * rsqrt(sum(hidden * hidden) / H + epsilon);
  const auto scale = maximum(max<1>(abs(normed)), 1e-10) * (1 / largest<FP8>);
  store(scales(token, arange<H / 128>()), scale);
  store(codes(token, channels), normed * (1 / scale));
}
