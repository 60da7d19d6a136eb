// Adds the ranks' vectors. They are always added from rank 0 up, so every rank and every algorithm
// gets the same bits.
#pragma once
#include "include/fp8.cuh"

// The running sum is rounded to an Accumulator after each addition.
template <class T, class Accumulator, int WORDS>
class FloatSum {
 public:
  using Vec = Vector<uint32, WORDS>;

  // AMD widens most kinds of FP8 without an instruction for it.
  static constexpr bool IS_COSTLY = sizeof(T) == 1 && WARP_SIZE == 64;

  // Only a negative zero changes nothing that it is added to.
  WS_INLINE FloatSum() {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] = -0.0f;
  }

  WS_INLINE void add(const Vec& vector) { add_terms<T>(vector); }
  WS_INLINE Vec result() const { return rounded_to<T, Vec>(); }

  // One node's sum, on its way to the others. FP8 would be too coarse for it, and could saturate.
  using Wide = Either<sizeof(T) == 1, fp16, T>;
  using Partial = Vector<uint32, WORDS * sizeof(Wide) / sizeof(T)>;
  WS_INLINE void add_partial(const Partial& partial) { add_terms<Wide>(partial); }
  WS_INLINE Partial partial() const { return rounded_to<Wide, Partial>(); }

 private:
  static constexpr int COUNT = sizeof(Vec) / sizeof(T);

  template <class Term, class Words>
  WS_INLINE void add_terms(const Words& words) {
    const auto terms = bit_cast<Vector<Term, COUNT>>(words);
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const Vector<Accumulator, 2> rounded = narrow_to_any<Accumulator>(
          sums[i] + widen(terms.at[i]), sums[i + 1] + widen(terms.at[i + 1]));
      sums[i] = widen(rounded.at[0]);
      sums[i + 1] = widen(rounded.at[1]);
    }
  }

  template <class To, class Words>
  WS_INLINE Words rounded_to() const {
    Vector<Vector<To, 2>, COUNT / 2> pairs;
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) pairs.at[i / 2] = narrow_to_any<To>(sums[i], sums[i + 1]);
    return bit_cast<Words>(pairs);
  }

  float sums[COUNT];
};

// Each element wraps.
template <class T, int WORDS>
class IntegerSum {
 public:
  using Vec = Vector<uint32, WORDS>;

  static constexpr bool IS_COSTLY = false;

  WS_INLINE void add(const Vec& vector) {
    // The top bits of bytes are added apart, so that nothing carries into the next byte.
    constexpr uint32 TOPS = sizeof(T) == 1 ? 0x80808080 : 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const uint32 a = sums.at[i], b = vector.at[i];
      sums.at[i] = ((a & ~TOPS) + (b & ~TOPS)) ^ ((a ^ b) & TOPS);
    }
  }

  WS_INLINE Vec result() const { return sums; }

  using Partial = Vec;
  WS_INLINE void add_partial(const Partial& partial) { add(partial); }
  WS_INLINE Partial partial() const { return sums; }

 private:
  Vec sums = {};
};

template <class T, class Accumulator, int WORDS>
using SumOf = Either<is_same<T, int32> || is_same<T, uint8>, IntegerSum<T, WORDS>,
                     FloatSum<T, Accumulator, WORDS>>;

// `vector_of(rank)` loads that rank's vector.
template <class Sum, int RANKS, int MOST_IN_FLIGHT = 8, class Load>
WS_INLINE Sum add_ranks(Load vector_of) {
  // Vectors that a thread has in flight. With more, 1024 threads would run out of registers.
  constexpr int BATCH = ws::min(MOST_IN_FLIGHT, RANKS <= 8 && !Sum::IS_COSTLY ? 8 : 4);
  Sum sum;
#pragma unroll 1
  for (int first = 0; first < RANKS; first += BATCH) {
    typename Sum::Vec vectors[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i < RANKS) vectors[i] = vector_of(first + i);
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i < RANKS) sum.add(vectors[i]);
  }
  return sum;
}

template <class Sum, int RANKS, class Load>
WS_INLINE typename Sum::Vec sum_over_ranks(Load vector_of) {
  return add_ranks<Sum, RANKS>(vector_of).result();
}
