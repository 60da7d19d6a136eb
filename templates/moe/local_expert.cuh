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

  static constexpr int INVALID = -2;

  static WS_INLINE bool is_expert(int id) { return id >= 0 && id < EXPERTS; }

  // -1 for an unused slot, which another rank's expert makes too.
  template <class Id>
  WS_INLINE int of(Id given) const {
    int id = given == static_cast<int>(given) ? given : INVALID;
    if (map.data && id >= 0) id = id < known_ids ? map(id) : INVALID;
    if (id < -1 || id >= all) return INVALID;
    return is_expert(id - first) ? id - first : -1;
  }
};
