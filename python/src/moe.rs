//! The MoE layer and its stages.

use pyo3::{exceptions::PyValueError, prelude::*, pybacked::PyBackedStr};
use warpsmith::{
    ep,
    moe::{self, Layer, Mlp, Router, Routing, Scoring},
};

use crate::{
    Count, Object,
    ep::Exchange,
    gemm::activation,
    launch, record,
    tensor::{Options, operand, optional_view, stream, stream_with, view},
    to_python,
};

/// The fields of `warpsmith.moe.Router`.
#[derive(FromPyObject)]
pub struct RouterFields<'py> {
    scoring: String,
    top_k: usize,
    bias: Option<Object<'py>>,
    groups: usize,
    top_groups: usize,
    renormalize: bool,
    scale: f32,
}

impl<'py> RouterFields<'py> {
    fn router(&self) -> PyResult<Router<'py>> {
        let scoring = match self.scoring.as_str() {
            "softmax" => Scoring::Softmax,
            "top_k_softmax" => Scoring::TopKSoftmax,
            "sigmoid" => Scoring::Sigmoid,
            other => {
                return Err(PyValueError::new_err(format!(
                    "scoring: must be softmax, top_k_softmax or sigmoid, not {other:?}"
                )));
            }
        };
        let router = Router::new(scoring, self.top_k)
            .groups(self.groups, self.top_groups)
            .renormalize(self.renormalize)
            .scale(self.scale);
        Ok(optional_view("bias", self.bias.as_ref())?.map_or(router, |bias| router.bias(bias)))
    }
}

/// The fields of `warpsmith.moe.Mlp`.
#[derive(FromPyObject)]
pub struct MlpFields<'py>(
    Object<'py>,
    Object<'py>,
    Object<'py>,
    Option<(Option<Object<'py>>, Object<'py>, Object<'py>)>,
    Object<'py>,
    Option<[Object<'py>; 2]>,
);

impl<'py> MlpFields<'py> {
    fn mlp(&self, names: [&str; 3]) -> PyResult<Mlp<'py>> {
        let Self(gate, up, down, biases, function, scales) = self;
        let gate = (!gate.is_none()).then(|| operand(names[0], gate)).transpose()?;
        let (up, down, function) =
            (operand(names[1], up)?, operand(names[2], down)?, activation(function)?);
        let mut mlp = match gate {
            Some(gate) => Mlp::new(gate, up, down).activation(function),
            None => Mlp::ungated(up, down, function),
        };
        if let Some((gate, up, down)) = biases {
            let (up, down) = (view("biases", up)?, view("biases", down)?);
            mlp = match optional_view("biases", gate.as_ref())? {
                Some(gate) => mlp.biases(gate, up, down),
                None => mlp.ungated_biases(up, down),
            };
        }
        if let Some([input, hidden]) = scales {
            mlp = mlp.static_scales(view("static_scales", input)?, view("static_scales", hidden)?);
        }
        Ok(mlp)
    }

    fn tensors(&self) -> impl Iterator<Item = &Object<'py>> {
        let Self(gate, up, down, biases, _, scales) = self;
        let biases = biases.iter().flat_map(|(gate, up, down)| gate.iter().chain([up, down]));
        [gate, up, down].into_iter().chain(biases).chain(scales.iter().flatten())
    }
}

const DENSE: [&str; 3] = ["gate", "up", "down"];

#[pyfunction]
pub fn mlp_workspace_bytes(mlp: MlpFields<'_>, tokens: Count) -> PyResult<usize> {
    mlp.mlp(DENSE)?.workspace_bytes(tokens.named("tokens")?).map_err(to_python)
}

#[pyfunction]
pub fn mlp<'py>(
    fields: MlpFields<'py>,
    x: &Object<'py>,
    out: &Object<'py>,
    workspace: &Object<'py>,
    options: Options,
) -> PyResult<()> {
    let (py, stream, mlp) = (x.py(), stream_with("x", x, options)?, fields.mlp(DENSE)?);
    let (rows, result, room) =
        (operand("x", x)?, operand("out", out)?, view("workspace", workspace)?);
    launch(py, || mlp.run(&stream, rows, result, room))?;
    record(py, [out, workspace], || fields.tensors().chain([x]))
}

/// `groups` is the counts, and the rows to expect.
#[pyfunction]
pub fn masked_mlp<'py>(
    fields: MlpFields<'py>,
    x: &Object<'py>,
    groups: (Object<'py>, Option<Count>),
    out: &Object<'py>,
    workspace: &Object<'py>,
    options: Options,
) -> PyResult<()> {
    let (py, stream, mlp) = (x.py(), stream_with("x", x, options)?, fields.mlp(DENSE)?);
    let (rows, counts) = (operand("x", x)?, view("counts", &groups.0)?);
    let expected_rows = Count::optional(groups.1, "expected_rows")?;
    let (result, room) = (view("out", out)?, view("workspace", workspace)?);
    launch(py, || mlp.run_masked(&stream, rows, counts, expected_rows, result, room))?;
    record(py, [out, workspace], || fields.tensors().chain([x]))
}

/// The routed experts, the shared ones, what the first are part of, and how they reach the rest.
#[derive(FromPyObject)]
pub struct LayerFields<'py>(
    MlpFields<'py>,
    Option<MlpFields<'py>>,
    Option<(Count, Count)>,
    Spread<'py>,
);

/// An exchange, and an expert map, the masked ranks and the counts of received slots.
type Spread<'py> = (Option<Bound<'py, Exchange>>, [Option<Object<'py>>; 3]);

type Parts<'py> = (Mlp<'py>, Option<Mlp<'py>>, Option<(usize, usize)>);

fn checked((experts, shared, part_of): Parts<'_>) -> warpsmith::Result<Layer<'_>> {
    let layer = Layer::new(experts, shared)?;
    part_of.map_or(Ok(layer), |(first, all)| layer.part_of(first, all))
}

impl<'py> LayerFields<'py> {
    fn parts(&self) -> PyResult<Parts<'py>> {
        let Self(experts, shared, part_of, _) = self;
        let experts = experts.mlp(["experts.gate", "experts.up", "experts.down"])?;
        let shared = shared.as_ref().map(|it| it.mlp(["shared.gate", "shared.up", "shared.down"]));
        let named = |&(first, all): &(Count, Count)| {
            PyResult::Ok((first.named("part_of")?, all.named("part_of")?))
        };
        Ok((experts, shared.transpose()?, part_of.as_ref().map(named).transpose()?))
    }

    fn layer(&self) -> PyResult<Layer<'py>> {
        checked(self.parts()?).map_err(to_python)
    }

    fn exchange(&self) -> Option<&ep::Exchange> {
        self.3.0.as_ref().map(|exchange| &*exchange.get().0)
    }

    fn routing(&self, fields: &RoutingFields<'py>) -> PyResult<Routing<'py>> {
        let routing = match fields {
            RoutingFields::Gate((weight, bias), router) => {
                let bias = optional_view("gate_bias", bias.as_ref())?;
                Routing::gate(view("gate weight", weight)?, bias, router.router()?)
            }
            RoutingFields::Given(ids, weights, invalid_ids) => Routing::given(
                view("ids", ids)?,
                view("weights", weights)?,
                optional_view("invalid_ids", invalid_ids.as_ref())?,
            ),
        };
        let [map, masked, received] = &self.3.1;
        let routing = optional_view("expert_map", map.as_ref())?
            .into_iter()
            .fold(routing, Routing::expert_map);
        let routing =
            optional_view("masked", masked.as_ref())?.into_iter().fold(routing, Routing::masked);
        Ok(optional_view("received", received.as_ref())?
            .into_iter()
            .fold(routing, Routing::received))
    }
}

#[pyfunction]
pub fn workspace_bytes(layer: LayerFields<'_>, tokens: Count, top_k: Count) -> PyResult<usize> {
    let (tokens, top_k) = (tokens.named("tokens")?, top_k.named("top_k")?);
    let (exchange, layer) = (layer.exchange(), layer.layer()?);
    let bytes = exchange
        .map_or_else(|| layer.workspace_bytes(tokens, top_k), |it| layer.workspace_bytes_over(it));
    bytes.map_err(to_python)
}

#[pyfunction]
pub fn workspace_bytes_for(
    tokens: usize,
    top_k: usize,
    sizes: [usize; 3],
    has_shared_experts: bool,
) -> PyResult<usize> {
    moe::workspace_bytes(tokens, top_k, sizes, has_shared_experts).map_err(to_python)
}

/// Only a layer over an exchange needs it.
#[pyfunction]
pub fn prepare<'py>(
    layer: LayerFields<'py>,
    gate: Option<RoutingFields<'py>>,
    like: &Object<'py>,
    options: Options,
) -> PyResult<()> {
    let (stream, gate) =
        (stream_with("device", like, options)?, gate.map(|it| layer.routing(&it)).transpose()?);
    let (exchange, layer) = (layer.exchange(), layer.layer()?);
    launch(like.py(), || exchange.map_or(Ok(()), |it| layer.prepare(&stream, it, gate.as_ref())))
}

/// `("gate", weight, bias, router)` or `("given", ids, weights, invalid_ids)`.
pub enum RoutingFields<'py> {
    Gate((Object<'py>, Option<Object<'py>>), RouterFields<'py>),
    Given(Object<'py>, Object<'py>, Option<Object<'py>>),
}

impl<'py> FromPyObject<'_, 'py> for RoutingFields<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (source, first, second, third): (PyBackedStr, _, Object<'py>, Object<'py>) =
            given.extract()?;
        Ok(match &*source {
            "gate" => Self::Gate((first, second.extract()?), third.extract()?),
            _ => Self::Given(first, second, third.extract()?),
        })
    }
}

#[pyfunction]
pub fn layer<'py>(
    fields: LayerFields<'py>,
    x: &Object<'py>,
    choice: RoutingFields<'py>,
    weighting: (bool, f32),
    out: &Object<'py>,
    workspace: &Object<'py>,
    options: Options,
) -> PyResult<()> {
    let (py, stream, routing) = (x.py(), stream_with("x", x, options)?, fields.routing(&choice)?);
    let (exchange, parts) = (fields.exchange(), fields.parts()?);
    let (is_weighted, scale) = weighting;
    let routing = if is_weighted { routing } else { routing.unweighted() }.scale(scale);
    let (rows, result, room) =
        (operand("x", x)?, operand("out", out)?, view("workspace", workspace)?);
    launch(py, || match exchange {
        Some(exchange) => checked(parts)?.run_over(&stream, exchange, rows, &routing, result, room),
        None => Layer::run_of_parts(parts, &stream, [rows, result], &routing, room),
    })?;
    let LayerFields(experts, shared, _, (_, [_, masked, received])) = &fields;
    let (weights, bias, invalid_ids) = match &choice {
        RoutingFields::Gate((weight, bias), _) => (weight, bias, &None),
        RoutingFields::Given(_, weights, invalid_ids) => (weights, &None, invalid_ids),
    };
    let counters = [masked, received, invalid_ids].into_iter().flatten();
    record(py, [out, workspace].into_iter().chain(counters), || {
        [experts]
            .into_iter()
            .chain(shared)
            .flat_map(MlpFields::tensors)
            .chain([x, weights])
            .chain(bias)
    })
}

#[pyfunction]
pub fn route<'py>(
    router: RouterFields<'py>,
    logits: &Object<'py>,
    ids: &Object<'py>,
    weights: &Object<'py>,
    sms: Option<Count>,
) -> PyResult<()> {
    let (py, stream) = (logits.py(), stream("logits", logits, sms)?);
    let (router, scores) = (router.router()?, view("logits", logits)?);
    let chosen = (view("ids", ids)?, view("weights", weights)?);
    launch(py, || moe::route(&stream, &router, scores, chosen.0, chosen.1))?;
    record(py, [ids, weights], || [logits])
}

#[pyfunction]
pub fn sort<'py>(
    ids: &Object<'py>,
    rows: &Object<'py>,
    ends: &Object<'py>,
    invalid_ids: Option<&Object<'py>>,
    sms: Option<Count>,
) -> PyResult<()> {
    let (py, stream) = (ids.py(), stream("ids", ids, sms)?);
    let (ids, sorted) = (view("ids", ids)?, (view("rows", rows)?, view("ends", ends)?));
    let counter = optional_view("invalid_ids", invalid_ids)?;
    launch(py, || moe::sort(&stream, ids, sorted.0, sorted.1, counter))?;
    record(py, [rows, ends].into_iter().chain(invalid_ids), || [])
}

#[pyfunction]
pub fn scatter<'py>(
    x: &Object<'py>,
    rows: &Object<'py>,
    out: &Object<'py>,
    sms: Option<Count>,
) -> PyResult<()> {
    let (py, stream) = (x.py(), stream("x", x, sms)?);
    let (tokens, rows, result) = (operand("x", x)?, view("rows", rows)?, operand("out", out)?);
    launch(py, || moe::scatter(&stream, tokens, rows, result))?;
    record(py, [out], || [x])
}

#[pyfunction]
pub fn combine<'py>(
    sorted: &Object<'py>,
    rows: &Object<'py>,
    weights: Option<&Object<'py>>,
    shared: Option<&Object<'py>>,
    out: &Object<'py>,
    sms: Option<Count>,
) -> PyResult<()> {
    let (py, stream) = (sorted.py(), stream("sorted", sorted, sms)?);
    let (results, rows, factors) =
        (view("sorted", sorted)?, view("rows", rows)?, optional_view("weights", weights)?);
    let (addend, sums) = (optional_view("shared", shared)?, operand("out", out)?);
    launch(py, || moe::combine(&stream, results, rows, factors, addend, sums))?;
    record(py, [out], || [sorted].into_iter().chain(weights).chain(shared))
}
