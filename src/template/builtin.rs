//! The templates and headers embedded in the library.

use std::sync::LazyLock;

use super::Template;

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../templates/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "gemm/epilogue.cuh",
    "gemm/gemm.cu",
    "gemm/pack.cu",
    "gemm/scheduler.cuh",
    "gemm/sm90/fragment.cuh",
    "gemm/sm90/loader.cuh",
    "gemm/sm90/main_loop.cuh",
    "gemm/sm90/pipeline.cuh",
    "gemm/sm90/split_k.cuh",
    "gemm/sm90/store.cuh",
    "gemm/tile.cuh",
    "include/numeric.cuh",
    "include/nvidia.cuh",
    "include/sm90.cuh",
    "include/types.cuh",
    "include/wgmma.cuh",
    "moe/combine.cu",
    "moe/route.cu",
    "moe/scatter.cu",
    "moe/sort.cu",
];

pub(super) fn file(name: &str) -> Option<&'static str> {
    FILES.iter().find(|(known, _)| *known == name).map(|(_, text)| *text)
}

/// Tests parse every built-in template, so this cannot fail in a release.
fn parse(name: &str) -> Template {
    let text = file(name).expect("the template is embedded");
    Template::parse(name, text, None).expect("a built-in template is well formed")
}

pub(crate) static GEMM: LazyLock<Template> = LazyLock::new(|| parse("gemm/gemm.cu"));
pub(crate) static PACK: LazyLock<Template> = LazyLock::new(|| parse("gemm/pack.cu"));
pub(crate) static ROUTE: LazyLock<Template> = LazyLock::new(|| parse("moe/route.cu"));
pub(crate) static SORT: LazyLock<Template> = LazyLock::new(|| parse("moe/sort.cu"));
pub(crate) static SCATTER: LazyLock<Template> = LazyLock::new(|| parse("moe/scatter.cu"));
pub(crate) static COMBINE: LazyLock<Template> = LazyLock::new(|| parse("moe/combine.cu"));

pub(crate) fn all() -> [&'static Template; 6] {
    [&GEMM, &PACK, &ROUTE, &SORT, &SCATTER, &COMBINE]
}
