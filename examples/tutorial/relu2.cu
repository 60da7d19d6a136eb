/* warpsmith
format = 2
epilogue = "relu2"
about = "adds a residual, and squares what is positive"

[parameters]
T = "dtype"

[arguments]
residual = "Tensor<const T>[M, N]"
*/
WS_EPILOGUE {
  const auto positive = maximum(acc + load(residual(rows, columns)), 0);
  return positive * positive;
}
