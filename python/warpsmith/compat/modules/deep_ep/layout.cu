/* warpsmith
format = 2
kernel = "token_layout"
about = "counts a rank's tokens for each rank and node, and its slots for each expert"
warps = 4

[parameters]
ID = "dtype"
TOP_K = "int"
RANKS = "int"
NODES = "int"
BLOCK = "int"

[arguments]
ids = "Tensor<const ID>[TOKENS, TOP_K]"
is_in_rank = "Tensor<bool>[TOKENS, RANKS]"
by_rank = "Tensor<int32>[RANKS]"
by_node = "Tensor<int32>[NODES]"
by_expert = "Tensor<int32>[_]"
*/
// For each of the block's tokens and each of so many parts, whether it names an expert there.
template <int PARTS, class Ids>
WS_INLINE auto names_each(const Ids& ids, int experts) {
  const auto tokens = arange<BLOCK>(BLOCK * program_id());
  auto named = zeros<BLOCK, PARTS, int32>();
  for (int slot = 0; slot < TOP_K; ++slot) {
    const auto id = trans(load(ids(tokens, slot), true, -1));
    named |= cast<int32>((id >= 0) & (id / (experts / PARTS) == column_indices(named)));
  }
  return named;
}

WS_KERNEL {
  const auto tokens = arange<BLOCK>(BLOCK * program_id());
  const auto ranks = names_each<RANKS>(ids, by_expert.size(0));
  store(is_in_rank(tokens, arange<RANKS>()), ranks != 0);
  atomic_add(by_rank(arange<RANKS>()), sum<0>(ranks));
  atomic_add(by_node(arange<NODES>()), sum<0>(names_each<NODES>(ids, by_expert.size(0))));
  for (int slot = 0; slot < TOP_K; ++slot)
    atomic_add(by_expert(load(ids(tokens, slot), true, -1)), 1);
}
