//! The templates that the ops launch.

use std::sync::LazyLock;

use super::{Home, Template, files};

/// Tests parse every built-in template, so this cannot fail in a release.
pub(super) fn parse(name: &str) -> Template {
    let text = files::text(name).expect("the template is embedded");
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
    QUANTIZE_NVFP4 = "gemm/quantize_nvfp4.cu";
    PACK = "gemm/pack.cu";
    ROUTE = "moe/route.cu";
    SORT = "moe/sort.cu";
    SCATTER = "moe/scatter.cu";
    PERMUTE = "moe/permute.cu";
    SORT_QUANTIZE = "moe/sort_quantize.cu";
    ROUTE_SORT = "moe/route_sort.cu", route: ROUTE, sort: SORT_QUANTIZE;
    COMBINE = "moe/combine.cu";
    SCALE_ROWS = "moe/scale_rows.cu";
    MXFP4_QUANTIZE = "mxfp4/quantize.cu";
    MXFP4_DEQUANTIZE = "mxfp4/dequantize.cu";
    MXFP4_PACK = "mxfp4/pack.cu";
    MXFP4_ROW_SCALES = "mxfp4/row_scales.cu";
    PACK_CODES = "packed/pack.cu";
    MXFP4_UNPACK = "mxfp4/unpack.cu";
    ALLPAIR = "collective/allpair.cu";
    PACKET = "collective/packet.cu";
    ZERO_COPY = "collective/zero_copy.cu";
    FULLMESH = "collective/fullmesh.cu";
    ALL_REDUCE_NORM = "collective/norm.cu";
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
    THROUGHPUT_COUNT = "ep/throughput/count.cu";
    THROUGHPUT_SHARE = "ep/throughput/share.cu";
    THROUGHPUT_DISPATCH = "ep/throughput/dispatch.cu";
    THROUGHPUT_COMBINE = "ep/throughput/combine.cu";
    THROUGHPUT_PACK = "ep/throughput/pack.cu";
    THROUGHPUT_SUM = "ep/throughput/sum.cu";
    ENGRAM_RELAY = "engram/relay.cu";
}

pub(crate) fn named(name: &str) -> Option<&'static Template> {
    all().into_iter().find(|template| template.name() == name)
}

/// For messages.
pub(crate) fn names() -> String {
    crate::error::one_of(all().into_iter().map(Template::name))
}
