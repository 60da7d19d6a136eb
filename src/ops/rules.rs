//! Rules for arguments. Each refusal names the argument, the rule and what was given.

use std::{borrow::Borrow, fmt, ops::Deref};

use super::{MAX_EXTENT, ROW_ALIGNMENT, Work};
use crate::{
    DType, Result, TensorView,
    error::{one_of, require},
};

pub(super) const HALVES: [DType; 2] = [DType::Bf16, DType::Fp16];
pub(super) const FLOATS: [DType; 3] = [DType::Fp32, DType::Bf16, DType::Fp16];
pub(super) const IDS: [DType; 3] = [DType::Int32, DType::Int64, DType::Uint32];
pub(crate) const MAX_EXPERTS: usize = 1024;
pub(crate) const MAX_TOP_K: usize = 32;

pub(super) fn check_slots(name: impl ToString + Copy, tokens: usize, top_k: usize) -> Result<()> {
    require!(
        (1..=MAX_TOP_K).contains(&top_k),
        name,
        "must have a top_k from 1 to {MAX_TOP_K}, not {top_k}"
    );
    require!(
        tokens.saturating_mul(top_k) <= MAX_EXTENT,
        name,
        "may have 2^30 slots, not {tokens} x {top_k}"
    );
    Ok(())
}

pub(super) fn check_experts(name: impl ToString, experts: usize) -> Result<()> {
    require!(
        (1..=MAX_EXPERTS).contains(&experts),
        name,
        "must cover 1 to {MAX_EXPERTS} experts, not {experts}"
    );
    Ok(())
}

/// An argument as the caller knows it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Name {
    Plain(&'static str),
    ScalesOf(&'static str),
    BiasOf(&'static str),
}

impl Name {
    /// The argument that it is, or belongs to.
    pub fn tensor(self) -> &'static str {
        let (Self::Plain(name) | Self::ScalesOf(name) | Self::BiasOf(name)) = self;
        name
    }
}

impl From<&'static str> for Name {
    fn from(name: &'static str) -> Self {
        Self::Plain(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(name) => f.write_str(name),
            Self::ScalesOf(name) => write!(f, "scales of {name}"),
            Self::BiasOf(name) => write!(f, "bias of {name}"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Checked<'a> {
    pub name: Name,
    pub view: TensorView<'a>,
}

impl<'a> Deref for Checked<'a> {
    type Target = TensorView<'a>;

    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

// The common rules are inlined, as handing a view from one to the next costs more than their tests.
impl Checked<'_> {
    #[inline(always)]
    pub fn of_type(self, allowed: &[DType]) -> Result<Self> {
        require!(
            allowed.contains(&self.dtype()),
            self.name,
            "must be {}, not {}{}",
            one_of(allowed),
            self.dtype(),
            if self.dtype() == DType::E4m3fn && allowed.contains(&DType::E4m3fnuz) {
                "; `to_fnuz` converts it, but packed weights take only 16-bit activations here"
            } else {
                ""
            }
        );
        Ok(self)
    }

    /// `dimensions` names them, as in `["tokens", "hidden"]`.
    #[inline(always)]
    pub fn of_rank(self, dimensions: &[&str]) -> Result<Self> {
        let shape = self.shape();
        require!(
            shape.len() == dimensions.len(),
            self.name,
            "must have the shape [{}], not {shape:?}",
            dimensions.join(", ")
        );
        Ok(self)
    }

    #[inline(always)]
    pub fn of_shape(self, dimensions: &[&str], expected: &[usize]) -> Result<Self> {
        let shape = self.shape();
        require!(
            shape == expected,
            self.name,
            "must have the shape [{}] = {expected:?}, not {shape:?}",
            dimensions.join(", ")
        );
        Ok(self)
    }

    pub fn of_one_element(self) -> Result<Self> {
        let shape = self.shape();
        require!(
            self.extents() == [1; 3],
            self.name,
            "must have one element, not the shape {shape:?}"
        );
        Ok(self)
    }

    pub fn starting_at_multiple_of(self, bytes: usize) -> Result<Self> {
        require!(
            self.is_empty() || self.address.is_multiple_of(bytes as u64),
            self.name,
            "must start at a multiple of {bytes} bytes, not at {:#x}",
            self.address
        );
        Ok(self)
    }

    #[inline(always)]
    pub fn with_columns_in_eights(self) -> Result<Self> {
        let columns = self.extents()[2];
        require!(
            columns.is_multiple_of(8),
            self.name,
            "must have a last dimension that is a multiple of 8, not {columns}"
        );
        Ok(self)
    }

    #[inline(always)]
    pub fn with_contiguous_rows(self) -> Result<Self> {
        require!(
            self.is_empty() || self.rows_are_contiguous(),
            self.name,
            "must have stride 1 in its last dimension, not strides {:?}",
            self.strides()
        );
        Ok(self)
    }

    #[inline(always)]
    pub fn with_aligned_rows(self) -> Result<Self> {
        let this = self.with_contiguous_rows()?;
        require!(
            this.is_empty() || this.rows_are_aligned(),
            this.name,
            "must have rows that start at multiples of {ROW_ALIGNMENT} bytes, under 2^40 apart, not \
             address {:#x} with strides {:?} of {}; `pack` makes such a copy",
            this.address,
            this.strides(),
            this.dtype()
        );
        Ok(this)
    }

    pub fn rows_are_contiguous(&self) -> bool {
        self.extents()[2] == 1 || self.steps()[2] == 1
    }

    /// Whether the copy engine can address the rows.
    pub fn rows_are_aligned(&self) -> bool {
        let pitch_fits = |axis: usize| {
            let pitch = self.steps()[axis] * self.dtype().size();
            self.extents()[axis] == 1
                || (pitch.is_multiple_of(ROW_ALIGNMENT) && (1..1 << 40).contains(&pitch))
        };
        self.address.is_multiple_of(ROW_ALIGNMENT as u64) && pitch_fits(0) && pitch_fits(1)
    }

    /// An output must give each element its own place.
    pub fn writable(self) -> Result<Self> {
        let mut axes: [(usize, usize); 3] =
            std::array::from_fn(|axis| (self.steps()[axis], self.extents()[axis]));
        axes.sort_unstable();
        let mut reach = 1;
        for (step, extent) in axes.into_iter().filter(|&(_, extent)| extent > 1) {
            require!(
                self.is_empty() || step >= reach,
                self.name,
                "must not overlap itself, as shape {:?} with strides {:?} does",
                self.shape(),
                self.strides()
            );
            reach += step * (extent - 1);
        }
        Ok(self)
    }

    /// Compares address ranges only, so views that interleave are refused too.
    pub fn apart_from<'b>(
        self,
        others: impl IntoIterator<Item: Borrow<Checked<'b>>>,
    ) -> Result<Self> {
        let end = self.address + self.span() as u64;
        for other in others {
            let other = other.borrow();
            let shared =
                end.min(other.address + other.span() as u64) > self.address.max(other.address);
            require!(!shared, self.name, "must not overlap {}", other.name);
        }
        Ok(self)
    }
}

impl Work {
    /// What the tensor cores multiply.
    pub(super) fn operand_types(&self) -> [DType; 3] {
        [DType::Bf16, DType::Fp16, self.target.fp8()]
    }

    /// What a GEMM can write.
    pub(super) fn result_types(&self) -> [DType; 4] {
        [DType::Bf16, DType::Fp16, DType::Fp32, self.target.fp8()]
    }

    /// Starts checking an argument, with what holds for all of them.
    #[inline(always)]
    pub(super) fn check<'a>(
        &self,
        name: impl Into<Name>,
        view: TensorView<'a>,
    ) -> Result<Checked<'a>> {
        let name = name.into();
        self.check_place(name, &view)?;
        // No kernel indexes a workspace.
        let fits = (view.dtype(), view.shape().len()) == (DType::Uint8, 1)
            || view.extents().iter().all(|&extent| extent <= MAX_EXTENT);
        require!(fits, name, "may be at most 2^30 along a dimension, not {:?}", view.shape());
        Ok(Checked { name, view })
    }

    /// The same for a contiguous tensor of any size, whose shape does not matter.
    pub(super) fn check_flat<'a>(
        &self,
        name: &'static str,
        view: TensorView<'a>,
    ) -> Result<Checked<'a>> {
        require!(
            view.is_contiguous(),
            name,
            "must be contiguous, not of shape {:?} with strides {:?}",
            view.shape(),
            view.strides()
        );
        self.check_place(name.into(), &view).map(|()| Checked { name: name.into(), view })
    }

    fn check_place(&self, name: Name, view: &TensorView<'_>) -> Result<()> {
        require!(
            view.device == self.device() || self.takes_any_device,
            name,
            "must be on {}, as the stream is, not on {}",
            self.device(),
            view.device
        );
        let size = view.dtype().size() as u64;
        require!(
            view.is_empty() || (view.address != 0 && view.address.is_multiple_of(size)),
            name,
            "must have an address that is a multiple of its {size}-byte elements, not {:#x}",
            view.address
        );
        Ok(())
    }
}
