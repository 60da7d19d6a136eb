// Tensor arguments, and the places that indexing them gives.
#pragma once
#include "language/map.cuh"

struct TensorMap;

// The emulator supplies this, and stops the launch with the argument's name.
#ifdef WS_EMULATED
extern "C" __device__ void ws_index_is_outside(const void* data, int64, int64, int64, int64);
#endif

namespace language {

constexpr int MAX_RANK = 4;

// As the host passes a tensor. One of a lower rank uses the last entries.
struct RawArray {
  void* data;
  int64 shape[MAX_RANK], strides[MAX_RANK];
  // What the addresses of all rows are multiples of, up to 16; or 0 if rows are not contiguous.
  int alignment;
  // A tensor map has one dimension for the first two. These are the steps along it, or -1 for no
  // map.
  int map_steps[2];
};

namespace types {

// Stands for an index that a place does not have.
struct Nothing {
  // With padding in its place, AMD's compiler would keep a place in memory.
  int64 unused;
};

// An index that is a range or a tile. AXIS counts from the tensor's last, which is 0.
template <class Index_, int AXIS_>
struct Dimension {
  using Index = Index_;
  static constexpr int AXIS = AXIS_;
  Index index;
  int64 extent, stride;
};

using NoDimension = Dimension<Nothing, -1>;

// What is left of a tensor once the indices that are numbers have been applied.
template <class T, bool IS_SYMMETRIC>
struct Base {
  T* data;
  int is_inside, alignment;
  // Null if there is none.
  const TensorMap* map;
  int64 map_batch;
};

// Triton's block of pointers. With one index that is no number, it is `last`.
template <class T, bool IS_SYMMETRIC_, class First_, class Last_>
struct Place {
  using Element = T;
  using First = First_;
  using Last = Last_;
  static constexpr bool IS_SYMMETRIC = IS_SYMMETRIC_;
  Base<T, IS_SYMMETRIC> base;
  First first;
  Last last;
};

template <class T, int RANK, bool IS_SYMMETRIC = false>
class Tensor {
 public:
  template <class... Extents>
  WS_INLINE Tensor(const RawArray& raw, const TensorMap* map, Extents... extents)
      : raw(raw), extents{extents...}, map(map) {}

  // False for an optional tensor that was not given, and for an empty one.
  WS_INLINE explicit operator bool() const { return raw.data != nullptr; }

  WS_INLINE int64 size(int axis) const { return extents[axis < 0 ? axis + RANK : axis]; }

  template <class... Index>
  WS_INLINE auto operator()(const Index&... indices) const {
    static_assert(sizeof...(Index) == RANK, "a tensor takes one index for each of its dimensions");
    static_assert((!is_same<Wide<ElementOf<Index>>, fp32> && ...), "an index is a whole number");
    const Base<T, IS_SYMMETRIC> base{static_cast<T*>(raw.data), RANK > 0 || raw.data != nullptr,
                                     raw.alignment, raw.map_steps[0] < 0 ? nullptr : map, 0};
    return narrowed(base, NoDimension{}, NoDimension{}, indices...);
  }

  // For code that works thread by thread. Only the emulator checks the indices.
  template <class... Index>
  WS_INLINE T& element(Index... indices) const {
    static_assert(sizeof...(Index) == RANK, "a tensor takes one index for each of its dimensions");
    const int64 all[RANK + MAX_RANK] = {0, 0, 0, 0, static_cast<int64>(indices)...};
    const int64* const last = all + RANK;
    int64 offset = 0;
    [[maybe_unused]] bool is_inside = true;
#pragma unroll
    for (int axis = MAX_RANK - RANK; axis < MAX_RANK; ++axis) {
      offset += last[axis] * raw.strides[axis];
      is_inside &= static_cast<uint64>(last[axis]) < size(axis - MAX_RANK);
    }
#ifdef WS_EMULATED
    if (!is_inside) ws_index_is_outside(raw.data, last[0], last[1], last[2], last[3]);
#endif
    return static_cast<T*>(raw.data)[offset];
  }

 protected:
  // The same tensor at another address, or with nothing in it.
  WS_INLINE Tensor moved_to(void* data) const {
    Tensor other = *this;
    other.raw.data = data;
    if (!data) other.extents[0] = 0;
    return other;
  }

 private:
  template <class First, class Last>
  WS_INLINE auto narrowed(const Base<T, IS_SYMMETRIC>& base, const First& first,
                          const Last& last) const {
    return Place<T, IS_SYMMETRIC, First, Last>{base, first, last};
  }

  template <class First, class Last, class Index, class... Rest>
  WS_INLINE auto narrowed(Base<T, IS_SYMMETRIC> base, const First& first, const Last& last,
                          const Index& index, const Rest&... rest) const {
    constexpr int AXIS = sizeof...(Rest);
    const int64 extent = extents[RANK - 1 - AXIS], stride = raw.strides[MAX_RANK - 1 - AXIS];
    if constexpr (is_number<Index>) {
      base.data += index * stride;
      base.is_inside &= static_cast<uint64>(int64{0} + index) < extent;
      if constexpr (AXIS >= 2) base.map_batch += index * raw.map_steps[MAX_RANK - 1 - AXIS];
      return narrowed(base, first, last, rest...);
    } else {
      static_assert(First::AXIS < 0, "at most two indices of a tensor are ranges or tiles");
      return narrowed(base, last, Dimension<Index, AXIS>{index, extent, stride}, rest...);
    }
  }

  RawArray raw;
  // Those that the header names are constants, or are shared between tensors.
  int64 extents[RANK + (RANK == 0)];
  const TensorMap* map;
};

}  // namespace types

}  // namespace language
