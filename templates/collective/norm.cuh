// The residual add and RMSNorm of a row, by a whole block. Its size follows from the row's length
// alone, so a row's result does not depend on the others.
#pragma once
#include "include/signal.cuh"

// A thread has two vectors of eight columns.
constexpr int WIDTH = 8, PER_THREAD = 2;
using Words = Vector<uint32, 4>;
using Row = Vector<Words, PER_THREAD>;

// Worked out where it is used, as the sums before it need all the registers.
WS_INLINE int vector_of(int i) { return i * thread_count() + fresh(thread_index()); }

template <class Visit>
WS_INLINE void for_each_vector(Visit visit) {
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) visit(i, vector_of(i));
}

// What one scale of the result covers. That of a tensor is given, and the others are written.
enum Scaling { UNSCALED, BY_TENSOR, BY_ROW, BY_BLOCK };

struct Statistics {
  // One over the root of the mean square, and the largest magnitude before that is applied.
  float factor, largest;
};

template <class T>
class Norm {
  using Values = Vector<T, WIDTH>;

 public:
  WS_INLINE Norm(int hidden, const View<const T>& weight, float weight_offset, float epsilon)
      : hidden(hidden), weight_offset(weight_offset), epsilon(epsilon), weight(weight.data) {
    for_each_vector([&](int, int vector) { prefetch(weight.data + column(vector)); });
  }

  // Vectors past the row's end read its last.
  WS_INLINE int column(int vector) const { return ws::min(vector * WIDTH, hidden - WIDTH); }

  WS_INLINE Row read(const T* row) const {
    Row own;
    for_each_vector(
        [&](int i, int vector) { own.at[i] = bit_cast<Words>(load<WIDTH>(row + column(vector))); });
    return own;
  }

  // Writes the new residual, and gives it, with zeros past the row's end.
  WS_INLINE Row add(const Row& sum, const Row& before, T* residual) const {
    Row added = {};
    for_each_vector([&](int i, int vector) {
      if (vector * WIDTH >= hidden) return;
      const Values first = bit_cast<Values>(sum.at[i]), second = bit_cast<Values>(before.at[i]);
      float values[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) values[j] = widen(first.at[j]) + widen(second.at[j]);
      added.at[i] = bit_cast<Words>(narrow<T>(values));
      store(residual + vector * WIDTH, narrow<T>(values));
    });
    return added;
  }

  // Rows use two places in `turn`, as a slow warp may still be reading the other.
  WS_INLINE Statistics reduce(const Row& added, int turn, bool needs_largest) const {
    __shared__ float squares_of[2][1024 / WARP_SIZE], largest_of[2][1024 / WARP_SIZE];
    const int warp = thread_index() / WARP_SIZE, lane = lane_index();
    float squares = 0.0f, largest = 0.0f, values[WIDTH];
    for_each_vector([&](int i, int vector) {
      const Values own = bit_cast<Values>(added.at[i]);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j)
        squares = ws::fma(widen(own.at[j]), widen(own.at[j]), squares);
      if (needs_largest) largest = max_of(largest, weigh(added.at[i], vector, values));
    });
    squares = sum_across_lanes(squares);
    if (needs_largest) largest = max_across_lanes(largest);
    if (lane == 0) squares_of[turn][warp] = squares, largest_of[turn][warp] = largest;
    sync_block();
    const bool is_warp = lane * WARP_SIZE < thread_count();
    squares = sum_across_lanes(is_warp ? squares_of[turn][lane] : 0.0f);
    if (needs_largest) largest = max_across_lanes(is_warp ? largest_of[turn][lane] : 0.0f);
    return {reciprocal(square_root(ws::fma(squares, reciprocal(hidden), epsilon))), largest};
  }

  WS_INLINE void write(const Row& added, Statistics statistics, uint8* out,
                       const View<fp32>& scales, int token, Scaling scaling) const {
    for_each_vector([&](int i, int vector) {
      const int column = vector * WIDTH;
      float values[WIDTH], largest = weigh(added.at[i], vector, values);
      largest = scaling == BY_BLOCK ? max_across_lanes<1, SCALE_BLOCK / WIDTH>(largest)
                                    : statistics.largest;
      if (column >= hidden) return;
      const float scale = scaling == BY_TENSOR ? scales(0) : fp8_scale(largest * statistics.factor);
      const float factor = statistics.factor * (scaling == UNSCALED ? 1.0f : reciprocal(scale));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) values[j] *= factor;
      if (scaling == UNSCALED) return store(reinterpret_cast<T*>(out) + column, narrow<T>(values));
      store(reinterpret_cast<NativeFp8*>(out) + column, narrow<NativeFp8>(values));
      if (scaling == BY_BLOCK ? column % SCALE_BLOCK == 0 : scaling == BY_ROW && column == 0)
        scales(token, column / SCALE_BLOCK) = scale;
    });
  }

 private:
  // Multiplies by the weights, and gives the largest magnitude.
  WS_INLINE float weigh(const Words& added, int vector, float (&values)[WIDTH]) const {
    const Values own = bit_cast<Values>(added), weights = load<WIDTH>(weight + column(vector));
    float largest = 0.0f;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
      values[j] = widen(own.at[j]) * (widen(weights.at[j]) + weight_offset);
      largest = max_of(largest, magnitude(values[j]));
    }
    return largest;
  }

  const int hidden;
  const float weight_offset, epsilon;
  const T* const weight;
};
