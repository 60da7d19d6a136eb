// `print` and `assert`. They add records to a log in host memory, which src/kernel/report.rs reads.
#pragma once
#include "language/atomics.cuh"

namespace language {

constexpr int MAX_PRINTED = 6, TEXT_BYTES = 176;

struct Record {
  // Zero for a print.
  int line;
  int block[3], thread;
  // Of the element, or -1 along an axis that the values do not have.
  int row, column;
  // Four bits for each value: 1 for a whole number, 2 for a float, 3 for a bool, 4 if unsigned.
  uint32 kinds;
  uint64 values[MAX_PRINTED];
  char text[TEXT_BYTES];
};

// The first few records are kept for assertions, so that prints cannot crowd them out.
struct Log {
  static constexpr int ASSERTIONS = 64, PRINTS = 16384;
  alignas(256) uint32 counts[2];
  alignas(256) Record records[ASSERTIONS + PRINTS];
};

// Every function of the kernel finds it here.
WS_INLINE Log*& log_of_block() {
  __shared__ Log* log;
  return log;
}

WS_INLINE void open_log(void* log) {
  if (thread_index() == 0) log_of_block() = static_cast<Log*>(log);
  sync_block();
}

template <class T>
WS_INLINE void add_value(Record& record, int index, T value) {
  static_assert(!__is_class(T) && sizeof(T) <= 8, "print takes a text, then numbers or tiles");
  const int kind = is_same<T, fp32> ? 2 : is_same<T, bool> ? 3 : is_same<T, uint64> ? 4 : 1;
  record.kinds |= kind << 4 * index;
  if constexpr (is_same<T, fp32>)
    record.values[index] = bit_cast<uint32>(value);
  else
    record.values[index] = value;
}

template <int LENGTH, class... T>
WS_INLINE void add_record(int line, const char (&text)[LENGTH], int row, int column, T... values) {
  Log& log = *log_of_block();
  const bool is_print = line == 0;
  const uint32 index = vendor::atomic_add<false>(&log.counts[is_print], 1u);
  if (index >= (is_print ? Log::PRINTS : Log::ASSERTIONS)) return;
  Record& record = log.records[index + is_print * Log::ASSERTIONS];
  record.line = line;
  for (int axis = 0; axis < 3; ++axis) record.block[axis] = block_index(axis);
  record.thread = thread_index();
  record.row = row;
  record.column = column;
  record.kinds = 0;
  [[maybe_unused]] int next = 0;
  (add_value(record, next++, values), ...);
#pragma unroll 1
  for (int i = 0; i < ws::min(LENGTH, TEXT_BYTES); ++i) record.text[i] = text[i];
  // The kernel may go on to fault.
  vendor::fence<true>();
}

// Numbers may differ between threads, so each thread reports its own.
template <class F, class... X>
WS_INLINE void at_each_place(const F& f, const X&... x) {
  if constexpr ((is_number<X> && ...)) {
    f(-1, -1, convert<Wide<X>>(x)...);
  } else {
    using L = Common<X...>;
    constexpr bool IS_VECTOR = is_same<typename L::Rows, Absent>;
    for_each(f, Range<typename L::Rows, Unit>(-IS_VECTOR), Range<Absent, typename L::Columns>(0),
             x...);
  }
}

template <int LENGTH, class... X>
WS_INLINE void print(const char (&text)[LENGTH], const X&... x) {
  static_assert(sizeof...(X) <= MAX_PRINTED, "print takes at most six values");
  at_each_place(
      [&](int row, int column, auto... values) { add_record(0, text, row, column, values...); },
      x...);
}

template <int LENGTH, class X>
WS_INLINE void check(int line, const char (&text)[LENGTH], const X& condition) {
  const auto report = [&](int row, int column, bool holds) {
    if (!holds) add_record(line, text, row, column);
  };
  at_each_place(report, condition);
}

template <int WRITTEN, int LENGTH, class X>
WS_INLINE void check(int line, const char (&)[WRITTEN], const X& condition,
                     const char (&text)[LENGTH]) {
  check(line, text, condition);
}

}  // namespace language

#undef assert
#define assert(...) ::ws_internal::language::check(__LINE__, #__VA_ARGS__, __VA_ARGS__)
