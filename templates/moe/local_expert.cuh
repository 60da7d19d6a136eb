// Which of a layer's own experts an id names.
#pragma once
#include "include/types.cuh"

template <int EXPERTS>
struct LocalExperts {
  // Null, or the expert that serves each of `known_ids`.
  const View<const int32>& map;
  int known_ids;
  // The layer has the experts from `first` on, of `all`.
  int first, all;

  template <class Id>
  static WS_INLINE bool is_expert(Id id) {
    return id >= 0 && id < EXPERTS;
  }

  // -1 for an unused slot, which another rank's expert makes too. Any other result that is no
  // expert marks an invalid id.
  template <class Id>
  WS_INLINE Id of(Id id) const {
    if (map.data && id >= 0) id = id < known_ids ? map(id) : -2;
    if (id < 0 || id >= all) return id;
    return is_expert(id - first) ? id - first : -1;
  }
};
