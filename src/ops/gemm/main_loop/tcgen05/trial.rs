//! This loop has never met hardware, so a device first compares it with the warp-level loop.

use crate::{
    Device, Result, Target, interrupt,
    jit::Variant,
    ops::{
        gemm::{
            main_loop::{Loop, TCGEN05, WARP},
            shape::Shape,
            trial::{Data, SIZES, TILING, TYPES},
        },
        work::Trial,
    },
};

const LOOPS: [Loop; 2] = [TCGEN05, WARP];

pub(super) static TRIAL: Trial = Trial { name: "tcgen05", variants, run };

fn variants(target: Target) -> Vec<Variant> {
    let [_, n, k] = SIZES;
    let of = |dtype| {
        LOOPS.map(|main_loop| TILING.variant(&Shape::plain(target, main_loop, dtype, n, k)))
    };
    TYPES.into_iter().flat_map(of).collect()
}

/// A kernel that does not compile or load fails it too, as there is a fallback.
fn run(device: &Device) -> Result<bool> {
    let why = match loops_agree(device) {
        Ok(true) => return Ok(true),
        Ok(false) => "its results differ".into(),
        Err(error) if interrupt::is_pending() => return Err(error),
        Err(error) => error.to_string(),
    };
    tracing::warn!(
        "the tcgen05 main loop failed its trial on {device} ({why}); using the slower warp-level loop"
    );
    Ok(false)
}

fn loops_agree(device: &Device) -> Result<bool> {
    let ([m, n, _], mut data) = (SIZES, Data::new(device)?);
    for dtype in TYPES {
        let a = data.operand(dtype, [m, m], &[1.0, 2.0])?;
        let b = data.operand(dtype, [n, n.div_ceil(128)], &[1.0, 2.0])?;
        if !data.agree(LOOPS.map(|main_loop| (main_loop, a, b)))? {
            return Ok(false);
        }
    }
    Ok(true)
}
