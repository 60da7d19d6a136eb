//! Times the layer, on tokens that are already routed and, for FP8, quantised.

use fastrand::Rng;
use serde::Serialize;

use super::time_graphs;
use crate::{
    DType, Stream, Tensor,
    check::{
        Machine, Outcome,
        host::{Host, HostOperand},
        mlp::{Recipe, Weights},
        placed::{Placed, PlacedOperand, Placement},
        reference,
    },
    error::require,
    moe::{Layer, Routing},
    ops::{Format, Scaling},
    parallel,
};

const CALLS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    pub dtype: DType,
    pub experts: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub intermediate: usize,
}

#[derive(Debug, Serialize)]
pub(crate) struct Timing {
    pub tokens: usize,
    pub microseconds: f64,
    pub teraflops: f64,
    /// Of the weights of experts that have tokens.
    pub terabytes_per_second: f64,
    pub workspace_bytes: usize,
    /// Sorted tokens, hidden activations and experts' outputs, with their scales.
    pub intermediate_bytes: usize,
}

impl Size {
    pub fn validate(&self) -> crate::Result<()> {
        require!(
            self.top_k <= self.experts,
            "--top-k",
            "must be at most the {} experts",
            self.experts
        );
        Ok(())
    }
}

pub(crate) fn run(stream: &Stream, size: Size, token_counts: &[usize]) -> Outcome<Vec<Timing>> {
    let Size { dtype, experts, top_k, hidden, intermediate } = size;
    let dtype = Machine::of(stream).native(dtype);
    let rng = &mut Rng::with_seed(0);
    let (scaling, out_dtype) =
        if dtype.is_fp8() { (Scaling::Block, DType::Bf16) } else { (Scaling::None, dtype) };
    let placement = if (hidden | intermediate).is_multiple_of(16) {
        Placement::Dense
    } else {
        Placement::Padded
    };
    let weights = Weights::random(
        stream,
        rng,
        Recipe::plain(dtype, if dtype.is_fp8() { Format::BLOCK } else { Format::UNSCALED }),
        &[experts, intermediate, hidden],
        placement,
    )?;
    let layer = Layer::new(weights.mlp(), None)?;

    let time = |&tokens: &usize| {
        let workspace_bytes = layer.workspace_bytes(tokens, top_k)?;
        let workspace = Tensor::zeros(stream, DType::Uint8, &[workspace_bytes])?;
        let x = HostOperand::random(rng, dtype, &[tokens, hidden], scaling.format(), 1.0);
        let mut all: Vec<f64> = (0..experts).map(|expert| expert as f64).collect();
        let chosen = (0..tokens).flat_map(|_| {
            rng.shuffle(&mut all);
            all[..top_k].to_vec()
        });
        let ids = Host::new(DType::Int32, &[tokens, top_k], chosen);
        let factors = Host::generate(DType::Fp32, &ids.shape, || rng.f64());
        let placed_x = PlacedOperand::new(stream, &x, placement, false)?;
        let (placed_ids, placed_factors) = (
            Placed::new(stream, &ids, Placement::Dense)?,
            Placed::new(stream, &factors, Placement::Dense)?,
        );
        let out = Placed::poisoned(stream, out_dtype, &[tokens, hidden], Placement::Dense)?;
        let routing = Routing::given(placed_ids.view(), placed_factors.view(), None);
        let call = |_| layer.run(stream, placed_x.operand(), &routing, out.view(), &workspace);

        call(0)?;
        let last = tokens - 1;
        let slots = Vec::from_iter(ids.row(0, last).into_iter().zip(factors.row(0, last)));
        let expected = parallel::map(&slots, crate::resources::cores(), |&(id, factor)| {
            weights.reference(&x.row(0, last), id as usize, factor)
        });
        reference::compare_layer_row(
            last,
            &out.read_row(stream, 0, last)?,
            &expected,
            dtype.is_fp8(),
        )?;

        let graph = stream.capture(|| (0..CALLS).try_for_each(call))?;
        let microseconds = time_graphs(stream, &[graph], CALLS)?[0];
        let active = all.iter().filter(|expert| ids.values.contains(expert)).count();
        let operand_bytes = |width: usize| {
            width * dtype.size() + if dtype.is_fp8() { width.div_ceil(128) * 4 } else { 0 }
        };
        Ok(Timing {
            tokens,
            microseconds,
            teraflops: (6 * tokens * top_k * hidden * intermediate) as f64 / microseconds / 1e6,
            terabytes_per_second: (3 * active * hidden * intermediate * dtype.size()) as f64
                / microseconds
                / 1e6,
            workspace_bytes,
            intermediate_bytes: tokens
                * top_k
                * (operand_bytes(hidden) + operand_bytes(intermediate) + hidden * out_dtype.size()),
        })
    };
    token_counts.iter().map(time).collect()
}
