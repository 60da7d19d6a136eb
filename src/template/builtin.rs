//! The templates and headers embedded in the library.

use std::sync::{LazyLock, OnceLock};

use super::{Home, Template, render::Parsed};

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../templates/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "collective/all_gather.cu",
    "collective/allpair.cu",
    "collective/barrier.cu",
    "collective/fullmesh.cu",
    "collective/packet.cu",
    "collective/packets.cuh",
    "collective/span.cuh",
    "collective/sum.cuh",
    "collective/zero_copy.cu",
    "engram/fetch.cu",
    "engram/gather.cuh",
    "engram/relay.cu",
    "ep/combine.cu",
    "ep/combine.cuh",
    "ep/dispatch.cu",
    "ep/dispatch.cuh",
    "ep/exchange.cuh",
    "ep/mail.cuh",
    "ep/nodes/gather.cu",
    "ep/nodes/pack.cu",
    "ep/nodes/parcel.cuh",
    "ep/nodes/stage.cu",
    "ep/nodes/sum.cu",
    "ep/nodes/unpack.cu",
    "ep/receive.cuh",
    "ep/rows.cuh",
    "ep/send.cuh",
    "gemm/activation.cuh",
    "gemm/epilogue.cuh",
    "gemm/gemm.cu",
    "gemm/gemm_fp32.cu",
    "gemm/gemm_warp.cu",
    "gemm/link.cuh",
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
    "gemm/tma/block.cuh",
    "gemm/tma/loader.cuh",
    "gemm/tma/pipeline.cuh",
    "gemm/tma/store.cuh",
    "gemm/tma/turns.cuh",
    "gemm/warp/block.cuh",
    "gemm/warp/fragment.cuh",
    "gemm/warp/loader.cuh",
    "gemm/warp/main_loop.cuh",
    "gemm/warp/scaled.cuh",
    "include/amd.cuh",
    "include/amd_matrix.cuh",
    "include/amd_system.cuh",
    "include/fp8.cuh",
    "include/keywords.cuh",
    "include/mxfp4.cuh",
    "include/numeric.cuh",
    "include/nvidia.cuh",
    "include/nvidia_matrix.cuh",
    "include/nvidia_system.cuh",
    "include/signal.cuh",
    "include/stored.cuh",
    "include/tcgen05.cuh",
    "include/tensor.cuh",
    "include/tile.cuh",
    "include/tile_product.cuh",
    "include/tma.cuh",
    "include/types.cuh",
    "include/wgmma.cuh",
    "moe/combine.cu",
    "moe/drawn.cuh",
    "moe/fused.cu",
    "moe/fused.cuh",
    "moe/fused_warp.cu",
    "moe/local_expert.cuh",
    "moe/permute.cu",
    "moe/route.cu",
    "moe/scatter.cu",
    "moe/scatter.cuh",
    "moe/sort.cu",
    "mxfp4/dequantize.cu",
    "mxfp4/pack.cu",
    "mxfp4/quantize.cu",
    "mxfp4/unpack.cu",
    "nodes/cross.cu",
    "nodes/reduce.cu",
    "nodes/slices.cuh",
    "nodes/spread.cu",
    "nodes/sum.cu",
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
    Template::parse(name, text, Home::BuiltIn).expect("a built-in template is well formed")
}

macro_rules! templates {
    ($($name:ident = $file:literal $(, $part:ident: $of:ident)*;)*) => {
        $(pub(crate) static $name: LazyLock<Template> =
            LazyLock::new(|| parse($file)$(.with_part(stringify!($part), &$of))*);)*

        pub(crate) fn all() -> Vec<&'static Template> {
            vec![$(&$name),*]
        }
    };
}

templates! {
    GEMM = "gemm/gemm.cu";
    GEMM_WARP = "gemm/gemm_warp.cu";
    GEMM_FP32 = "gemm/gemm_fp32.cu";
    PACK = "gemm/pack.cu";
    ROUTE = "moe/route.cu";
    SORT = "moe/sort.cu";
    SCATTER = "moe/scatter.cu";
    PERMUTE = "moe/permute.cu";
    COMBINE = "moe/combine.cu";
    MXFP4_QUANTIZE = "mxfp4/quantize.cu";
    MXFP4_DEQUANTIZE = "mxfp4/dequantize.cu";
    MXFP4_PACK = "mxfp4/pack.cu";
    MXFP4_UNPACK = "mxfp4/unpack.cu";
    ALLPAIR = "collective/allpair.cu";
    PACKET = "collective/packet.cu";
    ZERO_COPY = "collective/zero_copy.cu";
    FULLMESH = "collective/fullmesh.cu";
    ALL_GATHER = "collective/all_gather.cu";
    BARRIER = "collective/barrier.cu";
    EP_DISPATCH = "ep/dispatch.cu";
    EP_COMBINE = "ep/combine.cu";
    FUSED = "moe/fused.cu", dispatch: EP_DISPATCH, first: GEMM, second: GEMM, combine: EP_COMBINE;
    FUSED_WARP = "moe/fused_warp.cu",
        dispatch: EP_DISPATCH, first: GEMM_WARP, second: GEMM_WARP, combine: EP_COMBINE;
    ENGRAM_FETCH = "engram/fetch.cu";
    NODES_CROSS = "nodes/cross.cu";
    NODES_REDUCE = "nodes/reduce.cu";
    NODES_SUM = "nodes/sum.cu";
    NODES_SPREAD = "nodes/spread.cu";
    EP_STAGE = "ep/nodes/stage.cu";
    EP_PACK = "ep/nodes/pack.cu";
    EP_UNPACK = "ep/nodes/unpack.cu";
    EP_GATHER = "ep/nodes/gather.cu";
    EP_SUM = "ep/nodes/sum.cu";
    ENGRAM_RELAY = "engram/relay.cu";
}

pub(crate) fn named(name: &str) -> Option<&'static Template> {
    all().into_iter().find(|template| template.name() == name)
}

/// For messages.
pub(crate) fn names() -> String {
    crate::error::one_of(all().into_iter().map(Template::name))
}
