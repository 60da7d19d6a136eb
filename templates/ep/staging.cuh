// How the ranks of an exchange on one node reach each other.
#pragma once
#include "ep/exchange.cuh"

using ExchangeCall = Meetings<RANKS, MAX_EXCHANGE_BLOCKS>;

// A buffer of which calls use two in turn, `pitch` bytes apart.
template <class T>
WS_INLINE T* in_turn(const Symmetric& buffer, int owner, const ExchangeCall& call) {
  return reinterpret_cast<T*>(buffer.at[owner] + call.epoch() % 2 * buffer.pitch);
}

// What dispatch leaves for the other ranks.
struct StagingBuffers {
  // By sender: the length of its run for each of all experts, and then its number of tokens.
  const Symmetric& lengths;
  // By sender, token and slot: the place, if the owner has its expert.
  const Symmetric& places;
  // The owner's own tokens.
  const Symmetric& messages;
  const int max_tokens, message_bytes;
  const ExchangeCall& call;

  WS_INLINE int* lengths_at(int owner, int sender) const {
    return in_turn<int>(lengths, owner, call) + sender * (EXPERTS + 1);
  }
  WS_INLINE int* places_at(int owner, int sender, int token) const {
    return in_turn<int>(places, owner, call) + (sender * max_tokens + token) * TOP_K;
  }
  WS_INLINE uint8* message_at(int owner, int token) const {
    return in_turn<uint8>(messages, owner, call) + static_cast<int64>(token) * message_bytes;
  }

  // What else a Fetcher asks.
  WS_INLINE int rank() const { return call.rank; }
  WS_INLINE int slot_info(int sender, int token, int slot) const {
    return slot < TOP_K ? places_at(call.rank, sender, token)[slot] : -1;
  }
  WS_INLINE int index_of(int, int token) const { return token; }
};
