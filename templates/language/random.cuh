// Counter-based random numbers: Philox4x32-10 of Salmon et al., "Parallel Random Numbers: As Easy
// as 1, 2, 3". The seed is the key and the offset the counter, as in Triton, whose bits these are.
#pragma once
#include "language/operators.cuh"

namespace language {

WS_INLINE Vector<uint32, 4> philox(uint64 seed, uint64 offset) {
  uint32 a = offset, b = offset >> 32, c = 0, d = 0;
#pragma unroll
  for (uint32 round = 0; round < 10; ++round) {
    const uint64 left = uint64{0xd2511f53} * a, right = uint64{0xcd9e8d57} * c;
    a = static_cast<uint32>(right >> 32) ^ b ^ (static_cast<uint32>(seed) + round * 0x9e3779b9);
    c = static_cast<uint32>(left >> 32) ^ d ^
        (static_cast<uint32>(seed >> 32) + round * 0xbb67ae85);
    b = right;
    d = left;
  }
  return {a, b, c, d};
}

// Of 31 bits. The factor is just under 2^-31, so that 1 is never reached.
WS_INLINE float to_uniform(uint32 bits) {
  return static_cast<int>(bits >> 31 ? ~bits : bits) * 0x1.fffffep-32f;
}

template <class Offsets>
WS_INLINE auto randint(uint64 seed, const Offsets& offsets) {
  return map([=](uint64 offset) { return philox(seed, offset).at[0]; }, offsets);
}

template <class Offsets>
WS_INLINE auto rand(uint64 seed, const Offsets& offsets) {
  return map([=](uint64 offset) { return to_uniform(philox(seed, offset).at[0]); }, offsets);
}

// By the Box-Muller transform.
template <class Offsets>
WS_INLINE auto randn(uint64 seed, const Offsets& offsets) {
  const auto normal = [=](uint64 offset) {
    const Vector<uint32, 4> bits = philox(seed, offset);
    const float radius = sqrt(-2 * log(maximum(to_uniform(bits.at[0]), 1e-7f)));
    return radius * cos(6.2831853f * to_uniform(bits.at[1]));
  };
  return map(normal, offsets);
}

}  // namespace language
