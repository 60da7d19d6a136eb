//! The steps that some models take around their experts, each on one token's row.

use crate::{
    Result, TensorView,
    error::require,
    jit::Variant,
    ops::{
        Work, bias,
        rules::{FLOATS, HALVES},
    },
    runtime::arguments,
    template::builtin,
};

/// Each `&str` is what the caller knows the tensor as. Vectors are fp32 or 16-bit.
#[derive(Clone, Copy)]
pub(super) enum RowStep<'a> {
    /// Times the token's entry of `[tokens]`.
    Weight(TensorView<'a>),
    /// Times the sigmoid of the product of `[hidden]` and the token's row of the last tensor.
    Gate(&'static str, TensorView<'a>, TensorView<'a>),
    /// RMSNorm, with its weight and its epsilon.
    Norm(&'static str, TensorView<'a>, f32),
    Add(TensorView<'a>),
}

/// `out` is `x` itself, or lies apart from it.
pub(super) fn plan(
    work: &mut Work,
    step: RowStep<'_>,
    (name, x): (&'static str, TensorView<'_>),
    out: TensorView<'_>,
) -> Result<()> {
    const THREADS: usize = 256;
    let x = work.check(name, x)?.of_type(&HALVES)?.with_columns_in_eights()?.with_aligned_rows()?;
    let [_, tokens, hidden] = x.extents();
    let like_x = |name, view| work.check(name, view)?.of_type(&[x.dtype()])?.with_aligned_rows();
    let (kind, vector, other, epsilon) = match step {
        RowStep::Weight(weights) => ("weight", Some(("weights", "tokens", weights)), None, 0.0),
        RowStep::Gate(name, gate, tokens) => {
            ("gate", Some((name, "hidden", gate)), Some(tokens), 0.0)
        }
        RowStep::Norm(name, weight, epsilon) => {
            require!(
                epsilon.is_finite() && epsilon > 0.0,
                name,
                "must have a positive epsilon, not {epsilon}"
            );
            ("norm", Some((name, "hidden", weight)), None, epsilon)
        }
        RowStep::Add(addend) => ("add", None, Some(addend), 0.0),
    };
    if let Some((name, dimension, view)) = vector {
        let length = if dimension == "tokens" { tokens } else { hidden };
        work.check(name, view)?.of_type(&FLOATS)?.of_shape(&[dimension], &[length])?;
    }
    other.map(|other| like_x("x", other)).transpose()?;
    like_x("out", out)?.writable()?;

    let settings =
        vec![("HIDDEN", hidden.into()), ("DTYPE", x.dtype().into()), ("STEP", kind.into())];
    let vector = vector.map(|(.., view)| view);
    let arguments = arguments![
        x: x.view,
        other,
        vector: bias::view(vector),
        vector_type: bias::kind(vector),
        epsilon,
        out,
        tokens,
    ];
    work.launch_over(Variant::new(&builtin::SCALE_ROWS, settings), tokens, THREADS, arguments);
    Ok(())
}
