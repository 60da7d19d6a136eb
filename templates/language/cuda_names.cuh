// NVRTC declares these by itself, and the other compilers do not. Hiding them has a kernel that
// uses one refused alike on every target, while a user's own function of that name still works.
#pragma once

namespace tile {

struct CudasOwnName {
  template <class... Arguments>
  WS_INLINE float operator()(const Arguments&...) const {
    static_assert(sizeof...(Arguments) < 0,
                  "only CUDA has this function; docs/language.md lists those of every target");
    return 0;
  }
};

// clang-format off
{{#unless uses.vendor_code}}
#define WS_BOTH(name) name, name##f
[[maybe_unused]] static __device__ CudasOwnName
    WS_BOTH(acos), WS_BOTH(acosh), WS_BOTH(asin), WS_BOTH(asinh), WS_BOTH(atan), WS_BOTH(atan2),
    WS_BOTH(atanh), WS_BOTH(cbrt), WS_BOTH(copysign), WS_BOTH(cosh), WS_BOTH(cospi),
    WS_BOTH(cyl_bessel_i0), WS_BOTH(cyl_bessel_i1), WS_BOTH(erfc), WS_BOTH(erfcinv), WS_BOTH(erfcx),
    WS_BOTH(erfinv), WS_BOTH(exp10), WS_BOTH(expm1), WS_BOTH(fabs), WS_BOTH(fdim), WS_BOTH(fdivide),
    WS_BOTH(fmax), WS_BOTH(fmin), WS_BOTH(fmod), WS_BOTH(frexp), WS_BOTH(hypot), WS_BOTH(ilogb),
    WS_BOTH(j0), WS_BOTH(j1), WS_BOTH(jn), WS_BOTH(ldexp), WS_BOTH(lgamma), WS_BOTH(llrint),
    WS_BOTH(llround), WS_BOTH(log10), WS_BOTH(log1p), WS_BOTH(logb), WS_BOTH(lrint),
    WS_BOTH(lround), WS_BOTH(modf), WS_BOTH(nan), WS_BOTH(nearbyint), WS_BOTH(nextafter),
    WS_BOTH(norm), WS_BOTH(norm3d), WS_BOTH(norm4d), WS_BOTH(normcdf), WS_BOTH(normcdfinv),
    WS_BOTH(pow), WS_BOTH(rcbrt), WS_BOTH(remainder), WS_BOTH(remquo), WS_BOTH(rhypot),
    WS_BOTH(rnorm), WS_BOTH(rnorm3d), WS_BOTH(rnorm4d), WS_BOTH(round), WS_BOTH(scalbln),
    WS_BOTH(scalbn), WS_BOTH(sincos), WS_BOTH(sincospi), WS_BOTH(sinh), WS_BOTH(sinpi), WS_BOTH(tan),
    WS_BOTH(tgamma), WS_BOTH(trunc), WS_BOTH(y0), WS_BOTH(y1), WS_BOTH(yn),
    ceilf, cosf, erff, expf, exp2f, floorf, fmaf, logf, log2f, rintf, rsqrtf, sinf, sqrtf, tanhf,
    isfinite, isinf, isnan, signbit, labs, llabs, llmax, llmin, umax, umin, ullmax, ullmin,
    atomicAdd, atomicAnd, atomicCAS, atomicDec, atomicExch, atomicInc, atomicMax, atomicMin,
    atomicOr, atomicSub, atomicXor, dim3, size_t, ptrdiff_t,
    {{#each ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "longlong", "ulonglong", "float", "double"]}}
    {{#each [1, 2, 3, 4]}}{{../this}}{{this}}, make_{{../this}}{{this}}, {{/each}}
    {{/each}}
    clock, clock64, free, malloc, memcpy, memset, printf;
#undef WS_BOTH
{{/unless}}
// clang-format on

}  // namespace tile
