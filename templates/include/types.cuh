// Element types, strided views and integer helpers. No vendor is named here.
#pragma once
#include "include/keywords.cuh"

#define WS_INLINE __device__ __forceinline__

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using int32 = int;
using int64 = long long;
using fp32 = float;

// Narrow floats are storage only: arithmetic goes through fp32.
struct bf16 {
  uint16 bits;
};
struct fp16 {
  uint16 bits;
};
struct e4m3fn {
  uint8 bits;
};
struct e4m3fnuz {
  uint8 bits;
};
struct e4m3b15 {
  uint8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B>
struct Chooser {
  using Type = A;
};
template <class A, class B>
struct Chooser<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Chooser<FIRST, A, B>::Type;

template <class T>
constexpr bool is_fp8 = is_same<T, e4m3fn> || is_same<T, e4m3fnuz>;

template <class T>
constexpr float FP8_MAX = is_same<T, e4m3fnuz> ? 240.0f : 448.0f;

// Consecutive elements that move as one or two wide accesses.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
  T at[COUNT];
};

// A tensor argument of up to three dimensions. One with fewer uses the last strides.
// Offsets are 64-bit, because weights and activations both pass 2^32 elements.
template <class T>
struct View {
  T* data;
  int64 stride[3];

  WS_INLINE T& operator()(int64 i, int64 j, int64 k) const {
    return data[i * stride[0] + j * stride[1] + k * stride[2]];
  }
  WS_INLINE T& operator()(int64 j, int64 k) const { return (*this)(0, j, k); }
  WS_INLINE T& operator()(int64 k) const { return (*this)(0, 0, k); }

  // For views whose last stride the host has checked to be 1.
  WS_INLINE T* row(int64 i, int64 j) const { return data + i * stride[0] + j * stride[1]; }
  WS_INLINE T* row(int64 j) const { return row(0, j); }
};

constexpr int MAX_RANKS = 16;

// An argument that names the same place in every rank's copy of a symmetric buffer.
struct Symmetric {
  uint8* at[MAX_RANKS];
  // Null where there is no multicast.
  uint8* everywhere;
  // Bytes between its rows, if it has any.
  int64 pitch;
};

template <class To, class From>
WS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

WS_INLINE float widen(float x) { return x; }
WS_INLINE float widen(bf16 x) { return bit_cast<float>(static_cast<uint32>(x.bits) << 16); }

// Moves whole words, so that a vector of narrow elements is never split into its elements.
template <int COUNT, class T>
WS_INLINE Vector<T, COUNT> load(const T* aligned) {
  using Words = Vector<uint32, sizeof(T) * COUNT / 4>;
  return bit_cast<Vector<T, COUNT>>(*reinterpret_cast<const Words*>(aligned));
}

template <int COUNT, class T>
WS_INLINE void store(T* aligned, const Vector<T, COUNT>& values) {
  using Words = Vector<uint32, sizeof(T) * COUNT / 4>;
  *reinterpret_cast<Words*>(aligned) = bit_cast<Words>(values);
}

namespace ws {

// Names that a user's kernel might also define live here.
WS_CONSTEXPR int min(int a, int b) { return a < b ? a : b; }
WS_CONSTEXPR int max(int a, int b) { return a > b ? a : b; }
WS_CONSTEXPR int clamp(int x, int low, int high) { return min(max(x, low), high); }

}  // namespace ws

WS_CONSTEXPR int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The largest power of two that divides `x`, up to `limit`.
WS_CONSTEXPR int power_of_two_factor(int x, int limit) { return ws::min(x & -x, limit); }
