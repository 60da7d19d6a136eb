// The language of format 2. docs/language.md describes it.
//
//   element types and their maths          elements.cuh, math.cuh, random.cuh
//   which thread holds what                layout.cuh, relayout.cuh
//   tiles and what is done to them         tile.cuh, map.cuh, operators.cuh, reduce.cuh, scan.cuh
//   tensors, and places in them            tensor.cuh, window.cuh, memory.cuh, atomics.cuh
//   the tensor cores and what feeds them   dot.cuh, pipeline.cuh, feed.cuh, shared.cuh
//   other ranks; print and assert          peers.cuh; report.cuh
//
// A user's code lies in a namespace inside `tile`. So it sees only the names below, and its own
// names hide them. Types lie apart in `language::types`, or calls would find the functions beside
// them too. A header that the source has no use for is left out, which shortens the compile.
#pragma once
#ifdef __CUDACC_RTC__
// A parameter, or a part of a structured binding, need not be used. Some of the names that
// cuda_names.cuh hides are deprecated.
#pragma nv_diag_suppress 177, 550, 1444
#endif
// clang-format off
namespace ws_internal {
#include "language/memory.cuh"
#include "language/operators.cuh"
#include "language/reduce.cuh"
#include "language/scan.cuh"
{{#each uses.headers}}
#include "language/{{this}}.cuh"
{{/each}}

namespace language {

// Each block that admits the next kernel takes the GPU a moment, which thousands of short ones feel.
WS_INLINE void start_early() {
  if (block_count(0) * block_count(1) * block_count(2) <= 256) ws::pdl_launch_dependents();
  ws::pdl_wait();
}

}  // namespace language
}  // namespace ws_internal

#include "language/cuda_names.cuh"

namespace tile {

using ws_internal::bf16, ws_internal::e4m3fn, ws_internal::e4m3fnuz, ws_internal::fp16,
    ws_internal::fp32, ws_internal::int32, ws_internal::int64, ws_internal::uint32,
    ws_internal::uint8, ws_internal::uint64, ws_internal::is_same;
using ws_internal::sync_block, ws_internal::thread_index, ws_internal::WARP_SIZE;

{{#each ["e5m2", "int8", "int16", "THREADS", "infinity", "largest", "program_id", "num_programs",
         "arange", "range", "full", "zeros", "full_like", "zeros_like", "row_indices",
         "column_indices", "trans", "cast", "bitcast", "map", "for_each", "load", "store",
         "where", "maximum", "minimum", "clamp", "abs", "cdiv", "fma", "floor", "ceil", "rint",
         "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid",
         "reduce", "sum", "max", "min", "argmax", "argmin", "topk", "associative_scan", "cumsum",
         "cumprod"]}}
using ws_internal::language::{{this}};
{{/each}}
{{#each uses.names}}
using ws_internal::language::{{this}};
{{/each}}

}  // namespace tile
// clang-format on
