//! How the ranks of `bench mlp` pass their tokens around, as the script's do.

use crate::{
    DType, Group, Operand, Result, Stream, Tensor, TensorView,
    collective::{self, Accumulation, Collectives},
    moe::Mlp,
};

/// A dense MLP under TP: gather all tokens, multiply by this shard, and sum each rank's own.
pub(super) struct DenseShard {
    collectives: Collectives,
    /// All tokens, and this shard's results for them.
    tensors: [Tensor; 2],
    workspace: Tensor,
}

impl DenseShard {
    pub fn new(
        group: &Group,
        stream: &Stream,
        mlp: &Mlp<'_>,
        dtype: DType,
        shape: [usize; 2],
    ) -> Result<Self> {
        let options = collective::Options::new(&[dtype]).accumulation(Accumulation::Fp16);
        let collectives = Collectives::new(group, stream, &options)?;
        let all = [shape[0] * group.size(), shape[1]];
        let tensors = [group.zeros(stream, dtype, &all)?, group.zeros(stream, dtype, &all)?];
        let workspace = Tensor::zeros(stream, DType::Uint8, &[mlp.workspace_bytes(all[0])?])?;
        Ok(Self { collectives, tensors, workspace })
    }

    /// On its own, this loads the kernels while no rank waits.
    pub fn multiply(
        &self,
        stream: &Stream,
        mlp: &Mlp<'_>,
        scale: Option<TensorView<'_>>,
    ) -> Result<()> {
        let [x, out] = self.tensors.each_ref().map(|it| Operand { scales: scale, ..it.into() });
        mlp.run(stream, x, out, &self.workspace)
    }

    pub fn run(
        &self,
        stream: &Stream,
        mlp: &Mlp<'_>,
        x: Operand<'_>,
        out: Operand<'_>,
    ) -> Result<()> {
        self.collectives.all_gather(stream, x.values, &self.tensors[0])?;
        self.multiply(stream, mlp, x.scales)?;
        self.collectives.reduce_scatter(stream, &self.tensors[1], out.values)
    }
}
