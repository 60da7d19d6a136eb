//! The templates and headers embedded in the library.

use std::sync::{LazyLock, OnceLock};

use super::{Template, render::Parsed};

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../templates/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "gemm/activation.cuh",
    "gemm/epilogue.cuh",
    "gemm/gemm.cu",
    "gemm/gemm_warp.cu",
    "gemm/pack.cu",
    "gemm/problem.cuh",
    "gemm/scheduler.cuh",
    "gemm/sm_100a/fragment.cuh",
    "gemm/sm_100a/math.cuh",
    "gemm/sm_100a/widened.cuh",
    "gemm/sm_90a/fragment.cuh",
    "gemm/sm_90a/main_loop.cuh",
    "gemm/sm_90a/math.cuh",
    "gemm/sm_90a/mxfp4.cuh",
    "gemm/sm_90a/split_k.cuh",
    "gemm/staging.cuh",
    "gemm/tile.cuh",
    "gemm/tma/loader.cuh",
    "gemm/tma/pipeline.cuh",
    "gemm/tma/store.cuh",
    "gemm/warp/fragment.cuh",
    "gemm/warp/loader.cuh",
    "gemm/warp/main_loop.cuh",
    "gemm/warp/scaled.cuh",
    "include/amd.cuh",
    "include/amd_matrix.cuh",
    "include/keywords.cuh",
    "include/mxfp4.cuh",
    "include/numeric.cuh",
    "include/nvidia.cuh",
    "include/nvidia_matrix.cuh",
    "include/tcgen05.cuh",
    "include/tma.cuh",
    "include/types.cuh",
    "include/wgmma.cuh",
    "moe/combine.cu",
    "moe/route.cu",
    "moe/scatter.cu",
    "moe/sort.cu",
    "mxfp4/dequantize.cu",
    "mxfp4/pack.cu",
    "mxfp4/quantize.cu",
];

fn file(name: &str) -> Option<&'static str> {
    FILES.iter().find(|(known, _)| *known == name).map(|(_, text)| *text)
}

/// Each is parsed once, as that would be most of the cost of a disk hit.
pub(super) fn header(name: &str) -> Option<&'static Result<Parsed, String>> {
    static PARSED: [OnceLock<Result<Parsed, String>>; FILES.len()] =
        [const { OnceLock::new() }; FILES.len()];
    let index = FILES.iter().position(|(known, _)| *known == name)?;
    Some(PARSED[index].get_or_init(|| Parsed::new(FILES[index].1)))
}

/// Tests parse every built-in template, so this cannot fail in a release.
fn parse(name: &str) -> Template {
    let text = file(name).expect("the template is embedded");
    Template::parse(name, text, None).expect("a built-in template is well formed")
}

pub(crate) static GEMM: LazyLock<Template> = LazyLock::new(|| parse("gemm/gemm.cu"));
pub(crate) static GEMM_WARP: LazyLock<Template> = LazyLock::new(|| parse("gemm/gemm_warp.cu"));
pub(crate) static PACK: LazyLock<Template> = LazyLock::new(|| parse("gemm/pack.cu"));
pub(crate) static ROUTE: LazyLock<Template> = LazyLock::new(|| parse("moe/route.cu"));
pub(crate) static SORT: LazyLock<Template> = LazyLock::new(|| parse("moe/sort.cu"));
pub(crate) static SCATTER: LazyLock<Template> = LazyLock::new(|| parse("moe/scatter.cu"));
pub(crate) static COMBINE: LazyLock<Template> = LazyLock::new(|| parse("moe/combine.cu"));
pub(crate) static MXFP4_QUANTIZE: LazyLock<Template> = LazyLock::new(|| parse("mxfp4/quantize.cu"));
pub(crate) static MXFP4_DEQUANTIZE: LazyLock<Template> =
    LazyLock::new(|| parse("mxfp4/dequantize.cu"));
pub(crate) static MXFP4_PACK: LazyLock<Template> = LazyLock::new(|| parse("mxfp4/pack.cu"));

pub(crate) fn named(name: &str) -> Option<&'static Template> {
    all().into_iter().find(|template| template.name() == name)
}

/// For messages.
pub(crate) fn names() -> String {
    crate::error::one_of(all().map(Template::name))
}

pub(crate) fn all() -> [&'static Template; 10] {
    [
        &GEMM,
        &GEMM_WARP,
        &PACK,
        &ROUTE,
        &SORT,
        &SCATTER,
        &COMBINE,
        &MXFP4_QUANTIZE,
        &MXFP4_DEQUANTIZE,
        &MXFP4_PACK,
    ]
}
