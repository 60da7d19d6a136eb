//! The NVLS kernels have never met a switch, so a group tries them before it uses them.

use super::{Algorithm, Collectives};
use crate::{DType, Result, Stream, Tensor};

const COUNT: usize = 4099;

/// Sums of these are exact in every type and in any order.
fn term(dtype: DType, rank: usize, index: usize) -> f64 {
    let unit = if matches!(dtype, DType::Int32 | DType::Uint8) { 1.0 } else { 1.0 / 16.0 };
    if (index + rank / 8) >> (rank % 8) & 1 == 0 { unit } else { 0.0 }
}

/// The same verdict on every rank. After a failure the scratch must be reset.
pub(super) fn passes(collectives: &Collectives, stream: &Stream) -> Result<bool> {
    let group = &collectives.group;
    let mut all_right = true;
    for &dtype in &collectives.dtypes {
        let own: Vec<f64> = (0..COUNT).map(|index| term(dtype, group.rank(), index)).collect();
        let sum = |index| (0..group.size()).map(|rank| term(dtype, rank, index)).sum::<f64>();
        for algorithm in [Algorithm::NvlsPacket, Algorithm::NvlsZeroCopy] {
            if !all_right || !collectives.offers(algorithm, dtype) {
                continue;
            }
            let step = "trying multicast";
            let tensor =
                group.together(step, Tensor::from_values(stream, dtype, &[COUNT], &own))?;
            let view = tensor.view();
            let got = collectives
                .all_reduce_by(stream, Some(algorithm.into()), view, view)
                .and_then(|()| stream.synchronize())
                .and_then(|()| group.check())
                .and_then(|()| tensor.to_values(stream));
            let is_right = got.is_ok_and(|got| got.into_iter().eq((0..COUNT).map(sum)));
            all_right = !group.share(step, Ok(is_right))?.contains(&false);
        }
    }
    Ok(all_right)
}
