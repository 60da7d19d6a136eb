//! The cost model's constants. Times are in nanoseconds.
//!
//! They are fitted to an H100 with WGMMA, and the other main loops borrow those that they have no
//! figure for. docs/contributing.md says how to fit them again.

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Constants {
    /// A launch, up to its first loads.
    pub launch: f32,
    /// The same for routed groups, whose weights a layer loads under the kernel before.
    pub early_launch: f32,
    /// For each of their first two rounds of tiles, as only the idle SMs can start early.
    pub early_round: f32,
    /// If the stages cannot hold a whole tile's weights meanwhile.
    pub early_refill: f32,
    /// If a cluster must wait for several SMs to be idle.
    pub early_cluster: f32,
    /// A launch whose rows must be looked up first.
    pub gathered_launch: f32,
    /// What clusters add to it.
    pub cluster_launch: f32,
    /// Finishing a tile.
    pub tile: f32,
    /// Storing each of a thread's results, for each warpgroup.
    pub store: f32,
    /// What that takes more in a swapped tile, which is transposed.
    pub swapped_store: f32,
    /// The same in an unswapped tile whose rows leave in pieces of only 32 bytes.
    pub narrow_store: f32,
    /// A byte that must leave the staging area before the next pass of a store can fill it.
    pub store_drain: f32,
    /// For each accumulator of a gated GEMM, as `store` is.
    pub activation: f32,
    /// Likewise where a swapped tile must find the largest value of each row.
    pub swapped_requantize: f32,
    /// Adding up a split tile: for each of its accumulators.
    pub exchange_sum: f32,
    /// The same for each further block.
    pub exchange_block: f32,
    /// Filling the stages again after that.
    pub exchange_restart: f32,
    /// How many times as long the last tile takes to finish, as nothing hides its stores.
    pub tail: f32,
    /// A byte of weights from device memory.
    pub read: f32,
    /// A byte of results.
    pub write: f32,
    /// The share of the rows that is not in the L2 cache.
    pub rows_read: f32,
    /// How often rows are read from memory again, if many tiles need them.
    pub rows_again: f32,
    /// The same for a dense GEMM's weights.
    pub weights_again: f32,
    /// The same for a group's, which are drawn together.
    pub routed_weights_again: f32,
    /// How far the last wave shares the memory's time with those before it.
    pub wave_overlap: f32,
    /// The share of a wave's time in memory that is lost to each exchange of a split.
    pub split_drain: f32,
    /// The same, once, as routed tiles end one by one.
    pub drain: f32,
    /// For each row and k-block of a routed tile, even behind slow memory.
    pub padding: f32,
    /// How much the number of routed tiles varies.
    pub ragged: f32,
    /// The clock falls by this share when all SMs work.
    pub busy: f32,
    /// And by this share more in a long GEMM.
    pub heat: f32,
    /// Billions of byte products, at which half of that is reached.
    pub half_heat: f32,
    /// And by this share more for each further byte that a k-block loads for an accumulator.
    pub heat_feed: f32,
    /// The same in FP8.
    pub heat_feed_fp8: f32,
    /// The same in a dense GEMM.
    pub heat_feed_dense: f32,
    /// A byte of rows from the L2 cache, when all SMs load.
    pub l2_rows: f32,
    /// What that takes more, over the number of tiles that share it.
    pub l2_far_rows: f32,
    /// A byte of weights from there.
    pub l2_weights: f32,
    /// The share by which a long K makes these worse, as the blocks drift apart.
    pub drift: f32,
    /// What a byte of either operand takes more after many waves, when blocks no longer load together.
    pub l2_apart: f32,
    /// The waves at which half of that is reached.
    pub half_apart: f32,
    /// A byte entering an SM.
    pub feed: f32,
    /// From a stage's release to its next k-block.
    pub load_latency: f32,
    /// What a pair adds to that.
    pub pair_latency: f32,
    /// What gathering adds to it.
    pub gather_latency: f32,
    /// For each k-block of a pair that shares rows.
    pub shared_rows: f32,
    /// Issuing a stage's copies, however small.
    pub issue: f32,
    /// The same with scales.
    pub issue_fp8: f32,
    /// The same with gathered rows.
    pub issue_gathered: f32,
    /// What each gathered row of a k-block takes from the consumers.
    pub gathered_row: f32,
    /// A cycle of the tensor cores of a cool card.
    pub cycle: f32,
    /// For each row of the M-side operand that a matrix instruction reads.
    pub m_side: f32,
    /// From a 16-bit k-block's last matrix instruction to the next one's first.
    pub latency: f32,
    /// From each FP8 part's last instruction to its result.
    pub latency_fp8: f32,
    /// Adding one FP8 partial sum, if no other warpgroup fills the gap.
    pub promote: f32,
    /// Applying the block scale of a run of columns.
    pub run_scale: f32,
    /// The same for a row of a swapped tile.
    pub row_scale: f32,
    /// Choosing the instruction's width in each k-block.
    pub choice: f32,
    /// What a k-block of a swapped tile takes more with over 192 rows.
    pub high_swapped: f32,
    /// The share of a tile's time that one warpgroup takes alone.
    pub half_tile: f32,
    /// The share by which a second block on the SM slows the first.
    pub second_block: f32,
    /// A k-block of MXFP4.
    pub decode: f32,
    /// For each 64 rows of it.
    pub decode_tile: f32,
    /// For each token that those are multiplied by.
    pub decode_token: f32,
    /// For choosing the instruction's width.
    pub decode_choice: f32,
    /// The same k-block, as one warpgroup sees it.
    pub lone_decode: f32,
    /// For each 64 rows of its own.
    pub lone_decode_tile: f32,
    /// For its choice.
    pub lone_decode_choice: f32,
}

pub(crate) const FITTED: Constants = Constants {
    launch: 1880.0,
    early_launch: 950.0,
    early_round: 291.0,
    early_refill: 347.0,
    early_cluster: 301.0,
    gathered_launch: 4120.0,
    cluster_launch: 150.0,
    tile: 349.0,
    store: 4.26,
    swapped_store: 0.0,
    narrow_store: 0.0,
    store_drain: 0.01,
    activation: 4.11,
    swapped_requantize: 8.1,
    exchange_sum: 0.143,
    exchange_block: 51.4,
    exchange_restart: 1330.0,
    tail: 1.36,
    read: 0.000318,
    write: 0.000308,
    rows_read: 0.2,
    rows_again: 1.81,
    weights_again: 0.196,
    routed_weights_again: 0.084,
    wave_overlap: 0.593,
    split_drain: 0.00748,
    drain: 0.025,
    padding: 0.0148,
    ragged: 0.755,
    busy: 0.0276,
    heat: 0.35,
    half_heat: 35.6,
    heat_feed: 0.2,
    heat_feed_fp8: 0.42,
    heat_feed_dense: 0.07,
    l2_rows: 0.00343,
    l2_far_rows: 0.0164,
    l2_weights: 0.00632,
    drift: 0.727,
    l2_apart: 0.0,
    half_apart: 16.0,
    feed: 0.00477,
    load_latency: 642.0,
    pair_latency: 115.0,
    gather_latency: 159.0,
    shared_rows: 8.29,
    issue: 69.3,
    issue_fp8: 97.2,
    issue_gathered: 110.0,
    gathered_row: 0.427,
    cycle: 0.478,
    m_side: 0.359,
    latency: 36.9,
    latency_fp8: 20.4,
    promote: 1.08,
    run_scale: 3.69,
    row_scale: 0.623,
    choice: 9.46,
    high_swapped: 8.0,
    half_tile: 0.707,
    second_block: 1.25,
    decode: 103.0,
    decode_tile: 42.0,
    decode_token: 0.523,
    decode_choice: 71.2,
    lone_decode: 154.0,
    lone_decode_tile: 32.1,
    lone_decode_choice: 111.0,
};

/// Hopper's plain dense GEMMs have the most tilings that come close, and so a fit of their own.
pub(crate) const PLAIN_DENSE: Constants = Constants {
    launch: 1520.0,
    cluster_launch: 112.0,
    tile: 439.0,
    store: 5.4,
    swapped_store: 1.04,
    narrow_store: 3.0,
    store_drain: 0.0358,
    exchange_sum: 0.175,
    exchange_block: 34.7,
    exchange_restart: 3310.0,
    read: 0.000328,
    write: 0.0000497,
    rows_read: 0.116,
    rows_again: 0.182,
    weights_again: 0.235,
    wave_overlap: 0.286,
    split_drain: 0.0129,
    busy: 0.0688,
    heat: 0.446,
    heat_feed_dense: 0.0135,
    l2_rows: 0.00269,
    l2_far_rows: 0.0055,
    l2_weights: 0.00569,
    drift: 1.16,
    l2_apart: 0.00864,
    half_apart: 20.7,
    feed: 0.00591,
    load_latency: 661.0,
    pair_latency: 179.0,
    issue: 89.7,
    m_side: 0.0772,
    latency: 13.7,
    choice: 5.47,
    high_swapped: 0.897,
    ..FITTED
};
