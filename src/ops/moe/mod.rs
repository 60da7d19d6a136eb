//! A mixture-of-experts layer: [`Layer`] as one call, on one GPU or several, and its stages on their own.
//!
//! | stage | call |
//! |---|---|
//! | gate logits | [`Gemm`](crate::Gemm), with an fp32 result |
//! | choosing experts | [`route`] |
//! | a row for each (token, slot), ordered by expert | [`sort`] |
//! | copying tokens to their rows, and quantising them | [`scatter`] |
//! | first GEMM, activation and requantisation | [`Gemm`](crate::Gemm), grouped by ends, and `gated` |
//! | second GEMM | [`Gemm`](crate::Gemm), grouped by ends |
//! | weighted sum, plus the shared experts | [`combine`] |

mod block;
mod combine;
mod fused;
mod layer;
mod masked;
mod mlp;
mod parallel;
mod permute;
mod route;
mod routing;
mod scale_rows;
pub(super) mod scatter;
mod sort;
mod sort_quantize;
#[cfg(test)]
mod tests;
mod workspace;

pub use self::{
    block::Latent,
    combine::combine,
    layer::{Layer, LayerParts, workspace_bytes},
    mlp::Mlp,
    route::{Router, Scoring, route},
    routing::Routing,
    scatter::scatter,
    sort::sort,
};
use crate::{
    Result,
    ops::rules::{Checked, check_slots},
};

/// The tokens and top-k of a tensor with an entry for each slot.
fn slots_of(tensor: Checked<'_>) -> Result<(usize, usize)> {
    let [_, tokens, top_k] = tensor.of_rank(&["tokens", "top_k"])?.extents();
    check_slots(tensor.name, tokens, top_k)?;
    Ok((tokens, top_k))
}
