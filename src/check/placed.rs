//! Tensors on the device, with poison in and around them.

use super::{
    Outcome,
    coded::PlacedCodes,
    ensure,
    host::{Host, HostOperand},
};
use crate::{
    DType, Operand, Result, Stream, Tensor, TensorView, device::Rows, ops::SCALE_BLOCK,
    packed::Packed, padded_pitch,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// No padding at all.
    Dense,
    /// Aligned rows, with padding between them and at both ends.
    Padded,
    /// Rows that start at odd elements.
    Unaligned,
    /// The outermost dimension is spread out, so that its last entry lies past element 2^32.
    Far,
}

pub(crate) struct Placed {
    tensor: Tensor,
    dtype: DType,
    shape: Vec<usize>,
    offset: usize,
    /// Between batches and between rows.
    pitches: [usize; 2],
    placement: Placement,
}

/// NaN in every float type, and an integer that no kernel would write.
fn poison(dtype: DType) -> u8 {
    match dtype {
        DType::Int32 | DType::Int64 | DType::Uint32 => 0x5a,
        DType::E4m3fnuz => 0x80,
        _ => 0xff,
    }
}

impl Placed {
    pub fn poisoned(
        stream: &Stream,
        dtype: DType,
        shape: &[usize],
        placement: Placement,
    ) -> Result<Self> {
        let [batches, rows, columns] = Host::new(dtype, shape, []).extents();
        let aligned = |elements| padded_pitch(dtype, elements);
        let far = |entries: usize| aligned((1usize << 32).div_ceil(entries.max(2) - 1));
        let (offset, pitch) = match placement {
            Placement::Dense => (0, columns),
            Placement::Unaligned => (1, columns + 1),
            Placement::Far if batches == 1 => (0, far(rows)),
            Placement::Padded | Placement::Far => (aligned(1), aligned(columns + 1)),
        };
        let batch_pitch = match placement {
            Placement::Dense => rows * pitch,
            Placement::Far if batches > 1 => far(batches),
            _ => (rows + 1) * pitch,
        };
        let elements = offset + batches.saturating_sub(1) * batch_pitch + rows * pitch + offset;
        let tensor = Tensor::unfilled(stream, dtype, &[elements])?;
        let placed = Self {
            tensor,
            dtype,
            shape: shape.into(),
            offset,
            pitches: [batch_pitch, pitch],
            placement,
        };
        placed.poison_again(stream)?;
        Ok(placed)
    }

    pub fn new(stream: &Stream, host: &Host, placement: Placement) -> Result<Self> {
        let placed = Self::poisoned(stream, host.dtype, &host.shape, placement)?;
        placed.write(stream, host)?;
        Ok(placed)
    }

    pub fn write(&self, stream: &Stream, host: &Host) -> Result<()> {
        if self.placement == Placement::Dense {
            // A repeating tensor is encoded once.
            let (period, size) =
                (host.encode(host.values.iter().copied()), host.len() * self.dtype.size());
            return (0..size).step_by(period.len().max(1)).try_for_each(|start| {
                let bytes = &period[..period.len().min(size - start)];
                self.tensor.write_rows(
                    stream,
                    Rows::one(self.tensor.view().address + start as u64, bytes.len()),
                    bytes,
                )
            });
        }
        self.batches().enumerate().try_for_each(|(batch, rows)| {
            let bytes = host.encode((0..rows.count).flat_map(|row| host.row(batch, row)));
            self.tensor.write_rows(stream, rows, &bytes)
        })
    }

    pub fn view(&self) -> TensorView<'_> {
        let strides = [self.pitches[0], self.pitches[1], 1];
        let view = self.tensor.strided(self.offset, &self.shape, &strides[3 - self.shape.len()..]);
        view.expect("the tensor was sized for this view")
    }

    /// Without the last dimension.
    pub fn first_column(&self) -> TensorView<'_> {
        let lead = &self.shape[..self.shape.len() - 1];
        let view = self.tensor.strided(self.offset, lead, &self.pitches[2 - lead.len()..]);
        view.expect("the tensor was sized for this view")
    }

    fn batches(&self) -> impl Iterator<Item = Rows> {
        let (view, size) = (self.view(), self.dtype.size());
        let [batches, count, columns] = view.extents();
        (0..batches).map(move |batch| Rows {
            address: view.address + (batch * self.pitches[0] * size) as u64,
            width: columns * size,
            pitch: self.pitches[1] * size,
            count,
        })
    }

    /// The elements' bytes, after making sure that nothing around them was written.
    pub fn read_bytes(&self, stream: &Stream) -> Outcome<Vec<u8>> {
        if self.placement == Placement::Far {
            let batches: Result<Vec<_>> =
                self.batches().map(|rows| self.tensor.read_rows(stream, rows)).collect();
            return Ok(batches?.concat());
        }
        let (mut all, mut elements) = (self.tensor.to_bytes(stream)?, Vec::new());
        for rows in self.batches() {
            for row in 0..rows.count {
                let start = (rows.address - self.tensor.view().address) as usize + row * rows.pitch;
                elements.extend_from_slice(&all[start..][..rows.width]);
                all[start..][..rows.width].fill(poison(self.dtype));
            }
        }
        let stray = all.iter().position(|&byte| byte != poison(self.dtype));
        ensure!(
            stray.is_none(),
            "padding was written at byte {stray:?} of a {:?} tensor",
            self.shape
        );
        Ok(elements)
    }

    pub fn read(&self, stream: &Stream) -> Outcome<Host> {
        let bytes = self.read_bytes(stream)?;
        let values =
            bytes.chunks_exact(self.dtype.size()).map(|element| self.dtype.decode(element));
        Ok(Host {
            dtype: self.dtype,
            shape: self.shape.clone(),
            values: values.collect::<Vec<_>>().into(),
        })
    }

    /// One row, for tensors too large to read whole.
    pub fn read_row(&self, stream: &Stream, batch: usize, row: usize) -> Result<Vec<f64>> {
        let size = self.dtype.size();
        let start =
            self.view().address + ((batch * self.pitches[0] + row * self.pitches[1]) * size) as u64;
        let bytes =
            self.tensor.read_rows(stream, Rows::one(start, self.view().extents()[2] * size))?;
        Ok(bytes.chunks_exact(size).map(|element| self.dtype.decode(element)).collect())
    }

    /// One element of a matrix.
    pub fn read_at(&self, stream: &Stream, row: usize, column: usize) -> Result<f64> {
        let size = self.dtype.size();
        let address = self.view().address + ((row * self.pitches[1] + column) * size) as u64;
        Ok(self.dtype.decode(&self.tensor.read_rows(stream, Rows::one(address, size))?))
    }

    /// Of a far tensor only the elements are poisoned, so that the gaps never take real memory.
    pub fn poison_again(&self, stream: &Stream) -> Result<()> {
        let whole = self.tensor.view();
        match self.placement {
            Placement::Far => self
                .batches()
                .try_for_each(|rows| self.tensor.fill(stream, rows, poison(self.dtype))),
            _ => {
                self.tensor.fill(stream, Rows::one(whole.address, whole.span()), poison(self.dtype))
            }
        }
    }
}

/// Values and scales on the device.
pub(crate) struct PlacedOperand {
    pub values: Placed,
    /// Stored transposed where `column_major`.
    scales: Option<Placed>,
    column_major: bool,
    /// With N and K, if `values` is packed.
    packed: Option<(Packed, [usize; 2])>,
}

impl PlacedOperand {
    pub fn new(
        stream: &Stream,
        host: &HostOperand,
        placement: Placement,
        column_major: bool,
    ) -> Result<Self> {
        if let Some(coding) = &host.coding {
            let PlacedCodes { data, row_scales, packed, sides, .. } =
                coding.pack(stream, &host.values, placement)?;
            let packed = Some((packed, sides));
            return Ok(Self { values: data, scales: row_scales, column_major: false, packed });
        }
        let scale_placement =
            if placement == Placement::Dense { placement } else { Placement::Unaligned };
        let scales = host.stored_scales().map(|scales| match column_major {
            true => Placed::new(stream, &scales.transposed(), Placement::Padded),
            false => Placed::new(stream, &scales, scale_placement),
        });
        Ok(Self {
            values: Placed::new(stream, &host.values, placement)?,
            scales: scales.transpose()?,
            column_major,
            packed: None,
        })
    }

    /// As a GEMM that gathers needs them: with aligned rows of scales too.
    pub fn of_tokens(stream: &Stream, host: &HostOperand) -> Result<Self> {
        let place = |host| Placed::new(stream, host, Placement::Padded);
        let scales = host.scales.as_ref().map(place).transpose()?;
        Ok(Self { values: place(&host.values)?, scales, column_major: false, packed: None })
    }

    /// An output, with block scales if it is FP8.
    pub fn poisoned(
        stream: &Stream,
        dtype: DType,
        shape: &[usize],
        placement: Placement,
    ) -> Result<Self> {
        let (lead, matrix) = shape.split_at(shape.len() - 2);
        let transposed = [lead, &[matrix[1].div_ceil(SCALE_BLOCK), matrix[0]]].concat();
        let scales = dtype
            .is_fp8()
            .then(|| Placed::poisoned(stream, DType::Fp32, &transposed, Placement::Padded));
        Ok(Self {
            values: Placed::poisoned(stream, dtype, shape, placement)?,
            scales: scales.transpose()?,
            column_major: true,
            packed: None,
        })
    }

    /// With one given scale in place of its own.
    pub fn with_scale(self, stream: &Stream, scale: f64) -> Result<Self> {
        let scale =
            Placed::new(stream, &Host::new(DType::Fp32, &[1], [scale]), Placement::Unaligned)?;
        Ok(Self { scales: Some(scale), column_major: false, ..self })
    }

    pub fn operand(&self) -> Operand<'_> {
        let scales = self.scales.as_ref().map(Placed::view);
        if let Some((packed, sides)) = self.packed {
            let weights = packed.weights(self.values.view(), sides, scales);
            return weights.expect("it was packed for this shape");
        }
        let scales = scales.map(|view| if self.column_major { view.transposed() } else { view });
        Operand { scales, ..self.values.view().into() }
    }

    pub fn read_scales(&self, stream: &Stream) -> Outcome<Option<Host>> {
        let scales = self.scales.as_ref().map(|scales| scales.read(stream)).transpose()?;
        Ok(scales.map(|scales| if self.column_major { scales.transposed() } else { scales }))
    }

    /// That of one block of a result's row, or 1 if it has no scales.
    pub fn read_scale(&self, stream: &Stream, row: usize, block: usize) -> Result<f64> {
        self.scales.as_ref().map_or(Ok(1.0), |scales| scales.read_at(stream, block, row))
    }

    pub fn read(&self, stream: &Stream) -> Outcome<HostOperand> {
        Ok(HostOperand::result(self.values.read(stream)?, self.read_scales(stream)?))
    }
}
