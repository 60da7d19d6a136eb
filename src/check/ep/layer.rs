//! The layer over TP x EP against the exact result.

use fastrand::Rng;

use crate::{
    DType, Gemm, Stream, Tensor,
    check::{
        Outcome, ensure,
        host::Host,
        mlp::{Recipe, Weights},
        placed::{Placed, Placement},
        ranks::{self, OnEachGpu, on_nodes},
        reference::compare_layer_row,
    },
    ep::{Exchange, Options},
    group::Topology,
    moe::{self, Layer, Router, Routing, Scoring},
    ops::Format,
};

const EXPERTS: usize = 8;
const TOP_K: usize = 3;
const HIDDEN: usize = 256;
const INTERMEDIATE: usize = 512;
const COUNTS: [usize; 4] = [5, 0, 9, 1];

pub(super) fn run(
    stream: &Stream,
    rng: &mut Rng,
    nodes: usize,
    tp: usize,
    dtype: DType,
) -> Outcome {
    let (device, all) = (stream.device(), COUNTS.iter().sum::<usize>());
    let recipe =
        Recipe::plain(dtype, if dtype.is_fp8() { Format::BLOCK } else { Format::UNSCALED });
    let given = OnEachGpu::new(stream, rng, |stream, rng| {
        let mut weights =
            |shape: &[usize]| Weights::random(stream, rng, recipe, shape, Placement::Dense);
        let (routed, shared) =
            (weights(&[EXPERTS, INTERMEDIATE, HIDDEN])?, weights(&[128, HIDDEN])?);
        let mut normal = |rows, deviation| {
            Placed::new(
                stream,
                &Host::normal(rng, DType::Bf16, &[rows, HIDDEN], deviation),
                Placement::Dense,
            )
        };
        Ok((routed, shared, normal(all, 1.0)?, normal(EXPERTS, 0.1)?))
    })?;
    let (routed, shared, x, gate) = given.on(stream);
    let router = Router::new(Scoring::Softmax, TOP_K);

    // The routing has cases of its own, so its choice is taken as it is.
    let poisoned =
        |dtype, columns| Placed::poisoned(stream, dtype, &[all, columns], Placement::Dense);
    let (logits, ids, factors) = (
        poisoned(DType::Fp32, EXPERTS)?,
        poisoned(DType::Int32, TOP_K)?,
        poisoned(DType::Fp32, TOP_K)?,
    );
    Gemm::new(x.view(), gate.view(), logits.view()).run(stream)?;
    moe::route(stream, &router, logits.view(), ids.view(), factors.view())?;
    let (rows, ids, factors) = (x.read(stream)?, ids.read(stream)?, factors.read(stream)?);
    ensure!(factors.iter().all(f64::is_finite), "the routing gives NaN");
    let terms = |token| {
        let [row, ids, factors] = [&rows, &ids, &factors].map(|it| it.row(0, token));
        routed.terms(Some(shared), &row, &ids, &factors)
    };

    on_nodes(
        device,
        Topology::new(COUNTS.len(), nodes)?,
        ranks::deadlines(device),
        |group, stream| {
            let (routed, shared, x, gate) = given.on(stream);
            let (rank, ep) = (group.rank(), COUNTS.len() / tp);
            let (first, tokens) = (COUNTS[..rank].iter().sum::<usize>(), COUNTS[rank]);
            // The map moves each expert on by one rank's worth.
            let (count, channels) = (EXPERTS / ep, INTERMEDIATE / tp);
            let map = Vec::from_iter((0..EXPERTS).map(|id| ((id + count) % EXPERTS) as i32));
            let map = Tensor::from_values(stream, DType::Int32, &[EXPERTS], &map)?;
            let (held, shard) = ((rank / tp + ep - 1) % ep * count, rank % tp * channels);
            let layer = Layer::new(
                routed.shard(held..held + count, shard..shard + channels)?,
                Some(shared.mlp()),
            )?;

            let exchange = Exchange::new(
                group,
                stream,
                &Options::new(EXPERTS, TOP_K, HIDDEN, 12)
                    // On several nodes even this falls back to the stages.
                    .tp(tp)
                    .fused(nodes > 1),
            )?;
            exchange.set_bound(COUNTS.into_iter().max().unwrap_or(0))?;
            let room = [layer.workspace_bytes_over(&exchange)?];
            let workspace = Placed::poisoned(stream, DType::Uint8, &room, Placement::Dense)?;
            let out = Placed::poisoned(stream, DType::Bf16, &[tokens, HIDDEN], Placement::Padded)?;
            let routing = Routing::gate(gate.view(), None, router).expert_map(&map);
            // Emulated ranks hold nothing up while they wait, and need few of the kernels.
            if !ranks::is_emulated(device) {
                layer.prepare(stream, &exchange, Some(&routing))?;
            }
            let own = x.view().slice(0, first..first + tokens)?;
            let launched =
                layer.run_over(stream, &exchange, own, &routing, out.view(), workspace.view());
            group.together("finishing", launched.and(stream.synchronize()).and(group.check()))?;
            let got = out.read(stream)?;
            (0..tokens).try_for_each(|it| {
                compare_layer_row(first + it, &got.row(0, it), &terms(first + it), dtype.is_fp8())
            })
        },
    )
    .map(drop)
}
