// The arguments that know their shape. docs/format-1.md describes them.
#pragma once
#include "include/types.cuh"

// How rows lie. Aligned ones are contiguous, and start at multiples of 16 bytes.
enum class TensorLayout { aligned, contiguous, strided };

// Up to three dimensions; one with fewer has leading extents of 1.
template <class T, TensorLayout ROWS>
struct Tensor {
  int64 shape[3];
  View<T> elements;

  WS_INLINE int64 batches() const { return shape[0]; }
  WS_INLINE int64 rows() const { return shape[1]; }
  WS_INLINE int64 columns() const { return shape[2]; }

  // One element by one to three indices, which are not checked.
  template <class... Index>
  WS_INLINE T& operator()(Index... indices) const {
    return elements(indices...);
  }

  // A part that lies outside has no columns, so tiles mask all of it.
  WS_INLINE Tensor batch(int64 index) const { return part(0, index); }
  WS_INLINE Tensor row(int64 index) const { return part(1, index); }

 private:
  WS_INLINE Tensor part(int axis, int64 index) const {
    Tensor one = *this;
    one.elements.data += index * elements.stride[axis];
    one.shape[axis] = 1;
    if (index < 0 || index >= shape[axis]) one.shape[2] = 0;
    return one;
  }
};

// A symmetric tensor, with every rank's copy.
template <class T, TensorLayout ROWS>
struct Peers {
  T* copies[MAX_RANKS];
  int rank;
  int ranks;
  Tensor<T, ROWS> own;

  // The copy of a rank that does not exist has no columns.
  WS_INLINE Tensor<T, ROWS> of(int peer) const {
    Tensor<T, ROWS> theirs = own;
    if (peer >= 0 && peer < ranks)
      theirs.elements.data = copies[peer];
    else
      theirs.shape[2] = 0;
    return theirs;
  }
};
