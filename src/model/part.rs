//! The tensors of a loaded layer, and copying them to a device.

use super::cut::Cut;
use crate::{
    DType::{self, Fp32, Int32},
    Result, Stream, Tensor, TensorView,
    device::Rows,
    ops::packed::{Packed, Source},
};

pub(super) enum Content<'c> {
    /// One for each expert.
    Plain(Vec<Cut<'c>>),
    /// FP8 scales, for values that are halved on their way to e4m3fnuz.
    Doubled(Vec<Cut<'c>>),
    /// Codes, scales and any zero points: each with its type, and a cut for each expert.
    Packed(Packed, Vec<(DType, Vec<Cut<'c>>)>),
    /// The row scales that packing the part before works out.
    Derived,
}

/// One tensor of a loaded layer.
pub(crate) struct Part<'c> {
    /// Such as `experts.up.scales`.
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub(super) content: Content<'c>,
}

impl Part<'_> {
    /// The bytes of each cut in turn, read when they are asked for.
    pub(super) fn read(&self) -> Box<dyn Iterator<Item = Result<Vec<u8>>> + '_> {
        let doubled = |bytes: Vec<u8>| {
            let scales = bytes.as_chunks().0.iter().map(|scale| f32::from_le_bytes(*scale));
            scales.flat_map(|scale| (2.0 * scale).to_le_bytes()).collect()
        };
        match &self.content {
            Content::Plain(cuts) => Box::new(cuts.iter().map(|cut| cut.bytes(self.dtype))),
            Content::Doubled(cuts) => {
                Box::new(cuts.iter().map(move |cut| cut.bytes(Fp32).map(doubled)))
            }
            Content::Packed(_, sources) => {
                let of_expert = move |expert: usize| {
                    sources.iter().map(move |(dtype, cuts)| cuts[expert].bytes(*dtype))
                };
                Box::new((0..sources[0].1.len()).flat_map(of_expert))
            }
            Content::Derived => Box::new(std::iter::empty()),
        }
    }

    /// `to` has been checked against it, and `pieces` are those of [`read`](Self::read). `derived`
    /// is the next part's memory, if that is [`Content::Derived`].
    pub(super) fn write(
        &self,
        stream: &Stream,
        to: TensorView<'_>,
        derived: Option<TensorView<'_>>,
        mut pieces: impl Iterator<Item = Result<Vec<u8>>>,
    ) -> Result<()> {
        let Content::Packed(packed, sources) = &self.content else {
            return pieces.enumerate().try_for_each(|(index, bytes)| {
                let bytes = bytes?;
                let rows = Rows::one(to.address + (index * bytes.len()) as u64, bytes.len());
                // SAFETY: `to` is contiguous memory of this device, and its shape is that of the cuts.
                unsafe { stream.device().backend().upload(stream.handle(), rows, &bytes) }
            });
        };
        let staged =
            sources.iter().map(|(dtype, cuts)| Tensor::unfilled(stream, *dtype, &cuts[0].sides()));
        let (staged, rounded_rows) =
            (staged.collect::<Result<Vec<_>>>()?, Tensor::zeros(stream, Int32, &[1])?);
        for expert in 0..sources[0].1.len() {
            for (tensor, bytes) in staged.iter().zip(&mut pieces) {
                tensor.write_bytes(stream, &bytes?)?;
            }
            let own =
                |all| if to.shape().len() == 3 { TensorView::select(all, expert) } else { Ok(all) };
            let mut source = staged
                .get(2)
                .into_iter()
                .fold(Source::new(&staged[0], &staged[1]), Source::zero_points);
            if let Some(row_scales) = derived {
                source = source.writing(own(row_scales)?, &rounded_rows);
            }
            packed.pack(stream, &source, own(to)?)?;
        }
        stream.synchronize()?;
        let rows = if derived.is_some() { rounded_rows.to_values(stream)?[0] } else { 0.0 };
        if rows > 0.0 {
            tracing::warn!(
                "{rows} rows of {} have blocks under 2^-11 of their largest, whose weights are rounded for FP8 activations",
                self.name
            );
        }
        Ok(())
    }
}
