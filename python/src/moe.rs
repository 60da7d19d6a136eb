//! The MoE layer and its stages.

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    pybacked::PyBackedStr,
    types::PyString,
};
use warpsmith::{
    TensorView, ep,
    moe::{self, Latent, Layer, LayerParts, Mlp, Router, Routing, Scoring},
};

use crate::{
    Count, Object,
    calls::intern,
    ep::Exchange,
    gemm::activation,
    launch, record,
    tensor::{Options, operand, optional_view, stream, stream_with, view},
    to_python,
};

/// `builder` after `method` has been given the tensor, if there is one.
fn with<'py, T>(
    name: &str,
    tensor: &Option<Object<'py>>,
    builder: T,
    method: impl FnMut(T, TensorView<'py>) -> T,
) -> PyResult<T> {
    Ok(optional_view(name, tensor.as_ref())?.into_iter().fold(builder, method))
}

/// The fields of `warpsmith.moe.Router`.
pub struct RouterFields<'py> {
    scoring: String,
    top_k: usize,
    bias: Option<Object<'py>>,
    groups: usize,
    top_groups: usize,
    renormalize: bool,
    scale: f32,
    expert_scales: Option<Object<'py>>,
    table: Option<Object<'py>>,
}

/// Not derived, as that would make the names with PyO3's `intern`.
impl<'py> FromPyObject<'_, 'py> for RouterFields<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let py = given.py();
        Ok(Self {
            scoring: field(&given, intern!(py, "scoring"))?,
            top_k: field(&given, intern!(py, "top_k"))?,
            bias: field(&given, intern!(py, "bias"))?,
            groups: field(&given, intern!(py, "groups"))?,
            top_groups: field(&given, intern!(py, "top_groups"))?,
            renormalize: field(&given, intern!(py, "renormalize"))?,
            scale: field(&given, intern!(py, "scale"))?,
            expert_scales: field(&given, intern!(py, "expert_scales"))?,
            table: field(&given, intern!(py, "table"))?,
        })
    }
}

fn field<'py, T: FromPyObjectOwned<'py>>(
    of: &Object<'py>,
    name: &Bound<'py, PyString>,
) -> PyResult<T> {
    let named = |error: PyErr| PyTypeError::new_err(format!("{name}: {}", error.value(of.py())));
    of.getattr(name)?.extract::<T>().map_err(|error| named(error.into()))
}

impl<'py> RouterFields<'py> {
    fn router(&self) -> PyResult<Router<'py>> {
        let scoring = match self.scoring.as_str() {
            "softmax" => Scoring::Softmax,
            "top_k_softmax" => Scoring::TopKSoftmax,
            "sigmoid" => Scoring::Sigmoid,
            "sqrt_softplus" => Scoring::SqrtSoftplus,
            other => {
                return Err(PyValueError::new_err(format!(
                    "scoring: must be softmax, top_k_softmax, sigmoid or sqrt_softplus, not {other:?}"
                )));
            }
        };
        let router = Router::new(scoring, self.top_k)
            .groups(self.groups, self.top_groups)
            .renormalize(self.renormalize)
            .scale(self.scale);
        let router = with("bias", &self.bias, router, Router::bias)?;
        let router = with("expert_scales", &self.expert_scales, router, Router::expert_scales)?;
        with("table", &self.table, router, Router::table)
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

/// The routed experts, the shared ones, what the first are part of, the steps around them, and how
/// they reach the rest.
#[derive(FromPyObject)]
pub struct LayerFields<'py>(
    MlpFields<'py>,
    Option<MlpFields<'py>>,
    Option<(Count, Count)>,
    Option<Steps<'py>>,
    Spread<'py>,
);

/// The shared experts' gate, the fields of `warpsmith.moe.Latent`, and `weight_on_input`.
type Steps<'py> =
    (Option<Object<'py>>, Option<(Object<'py>, Object<'py>, Option<Object<'py>>, f32)>, bool);

/// An exchange, and an expert map, the masked ranks and the counts of received slots.
type Spread<'py> = (Option<Bound<'py, Exchange>>, [Option<Object<'py>>; 3]);

impl<'py> LayerFields<'py> {
    fn parts(&self) -> PyResult<LayerParts<'py>> {
        let Self(experts, shared, part_of, steps, _) = self;
        let (shared_gate, latent, weights_input) = steps.as_ref().unwrap_or(&(None, None, false));
        let experts = experts.mlp(["experts.gate", "experts.up", "experts.down"])?;
        let shared = shared.as_ref().map(|it| it.mlp(["shared.gate", "shared.up", "shared.down"]));
        let named = |&(first, all): &(Count, Count)| {
            PyResult::Ok((first.named("part_of")?, all.named("part_of")?))
        };
        let latent = latent.as_ref().map(|(down, up, norm, epsilon)| {
            let plain = Latent::new(operand("latent.down", down)?, operand("latent.up", up)?);
            with("latent.norm", norm, plain, |it, weight| it.norm(weight, *epsilon))
        });
        Ok(LayerParts {
            experts,
            shared: shared.transpose()?,
            part_of: part_of.as_ref().map(named).transpose()?,
            latent: latent.transpose()?,
            shared_gate: optional_view("shared_gate", shared_gate.as_ref())?,
            weights_input: *weights_input,
        })
    }

    fn layer(&self) -> PyResult<Layer<'py>> {
        self.parts()?.checked().map_err(to_python)
    }

    fn exchange(&self) -> Option<&ep::Exchange> {
        self.4.0.as_ref().map(|exchange| &*exchange.get().0)
    }

    fn routing(&self, fields: &RoutingFields<'py>) -> PyResult<Routing<'py>> {
        let routing = match fields {
            RoutingFields::Gate((weight, bias, norm), (input, token_ids), router) => {
                let bias = optional_view("gate_bias", bias.as_ref())?;
                let mut gate = Routing::gate(view("gate weight", weight)?, bias, router.router()?);
                if let Some((weight, epsilon)) = norm {
                    gate = gate.gate_norm(view("gate_norm", weight)?, *epsilon);
                }
                gate = with("gate_input", input, gate, Routing::gate_input)?;
                with("token_ids", token_ids, gate, Routing::token_ids)?
            }
            RoutingFields::Given(ids, weights, invalid_ids) => Routing::given(
                view("ids", ids)?,
                view("weights", weights)?,
                optional_view("invalid_ids", invalid_ids.as_ref())?,
            ),
        };
        let [map, masked, received] = &self.4.1;
        let routing = with("expert_map", map, routing, Routing::expert_map)?;
        let routing = with("masked", masked, routing, Routing::masked)?;
        with("received", received, routing, Routing::received)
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

/// A gate's weight, its bias, and its norm's weight and epsilon.
type Gate<'py> = (Object<'py>, Option<Object<'py>>, Option<(Object<'py>, f32)>);

/// `("gate", gate, (gate_input, token_ids), router)` or `("given", ids, weights, invalid_ids)`.
pub enum RoutingFields<'py> {
    Gate(Gate<'py>, (Option<Object<'py>>, Option<Object<'py>>), RouterFields<'py>),
    Given(Object<'py>, Object<'py>, Option<Object<'py>>),
}

impl<'py> FromPyObject<'_, 'py> for RoutingFields<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (source, first, second, third): (PyBackedStr, Object<'py>, Object<'py>, Object<'py>) =
            given.extract()?;
        Ok(match &*source {
            "gate" => Self::Gate(first.extract()?, second.extract()?, third.extract()?),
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
        Some(exchange) => {
            parts.checked()?.run_over(&stream, exchange, rows, &routing, result, room)
        }
        None => parts.run(&stream, [rows, result], &routing, room),
    })?;
    let LayerFields(experts, shared, _, steps, (_, [_, masked, received])) = &fields;
    let (weights, others, invalid_ids) = match &choice {
        RoutingFields::Gate((weight, bias, _), (input, _), _) => (weight, [bias, input], &None),
        RoutingFields::Given(_, weights, invalid_ids) => (weights, [&None; 2], invalid_ids),
    };
    let counters = [masked, received, invalid_ids].into_iter().flatten();
    record(py, [out, workspace].into_iter().chain(counters), || {
        [experts]
            .into_iter()
            .chain(shared)
            .flat_map(MlpFields::tensors)
            .chain([x, weights])
            .chain(others.into_iter().flatten())
            .chain(steps.iter().flat_map(|(gate, latent, _)| {
                gate.iter().chain(latent.iter().flat_map(|(down, up, ..)| [down, up]))
            }))
    })
}

#[pyfunction]
pub fn route<'py>(
    router: RouterFields<'py>,
    logits: &Object<'py>,
    token_ids: Option<Object<'py>>,
    ids: &Object<'py>,
    weights: &Object<'py>,
    sms: Option<Count>,
) -> PyResult<()> {
    let (py, stream) = (logits.py(), stream("logits", logits, sms)?);
    let router = with("token_ids", &token_ids, router.router()?, Router::token_ids)?;
    let scores = view("logits", logits)?;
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
