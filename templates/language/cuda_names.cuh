// NVRTC declares these by itself, and the other compilers do not. Hiding them has a kernel that
// uses one refused alike on every target, while a user's own function of that name still works.
#pragma once

namespace tile {

// As a type, it can stand for functions too, and costs the compiler next to nothing.
struct CudasOwnName {
  template <class... Arguments>
  WS_INLINE CudasOwnName(const Arguments&...) {
    static_assert(sizeof...(Arguments) < 0,
                  "only CUDA has this name; docs/language.md lists those of every target");
  }
  WS_INLINE operator float() const { return 0; }
};

// clang-format off
{{#unless uses.vendor_code}}
{{#each ["acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cosh",
         "cospi", "cyl_bessel_i0", "cyl_bessel_i1", "erfc", "erfcinv", "erfcx", "erfinv", "exp10",
         "expm1", "fabs", "fdim", "fdivide", "fmax", "fmin", "fmod", "frexp", "hypot", "ilogb",
         "j0", "j1", "jn", "ldexp", "lgamma", "llrint", "llround", "log10", "log1p", "logb",
         "lrint", "lround", "modf", "nan", "nearbyint", "nextafter", "norm", "norm3d", "norm4d",
         "normcdf", "normcdfinv", "pow", "rcbrt", "remainder", "remquo", "rhypot", "rnorm",
         "rnorm3d", "rnorm4d", "round", "scalbln", "scalbn", "sincos", "sincospi", "sinh", "sinpi",
         "tan", "tgamma", "trunc", "y0", "y1", "yn"]}}
using {{this}} = CudasOwnName; using {{this}}f = CudasOwnName;
{{/each}}
{{#each ["ceilf", "cosf", "erff", "expf", "exp2f", "floorf", "fmaf", "logf", "log2f", "rintf",
         "rsqrtf", "sinf", "sqrtf", "tanhf", "isfinite", "isinf", "isnan", "signbit", "labs",
         "llabs", "llmax", "llmin", "umax", "umin", "ullmax", "ullmin", "atomicAdd", "atomicAnd",
         "atomicCAS", "atomicDec", "atomicExch", "atomicInc", "atomicMax", "atomicMin", "atomicOr",
         "atomicSub", "atomicXor", "dim3", "size_t", "ptrdiff_t", "clock", "clock64", "free",
         "malloc", "memcpy", "memset", "printf"]}}
using {{this}} = CudasOwnName;
{{/each}}
{{#each ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "longlong",
         "ulonglong", "float", "double"]}}
{{#each [1, 2, 3, 4]}}using {{../this}}{{this}} = CudasOwnName; using make_{{../this}}{{this}} = CudasOwnName; {{/each}}
{{/each}}
{{/unless}}
// clang-format on

}  // namespace tile
