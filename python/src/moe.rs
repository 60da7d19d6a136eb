//! The MoE layer and its stages.

use pyo3::{exceptions::PyValueError, prelude::*};
use warpsmith::moe::{self, Layer, Mlp, Router, Routing, Scoring};

use crate::{
    Object, launch,
    tensor::{operand, optional_view, stream, view},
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

/// Gate, up and down.
type Projections<'py> = (Object<'py>, Object<'py>, Object<'py>);

fn make_layer<'py>(
    experts: &Projections<'py>,
    shared: Option<&Projections<'py>>,
) -> PyResult<Layer<'py>> {
    let mlp = |names: [&str; 3], (gate, up, down): &Projections<'py>| -> PyResult<Mlp<'py>> {
        Ok(Mlp::new(operand(names[0], gate)?, operand(names[1], up)?, operand(names[2], down)?))
    };
    let experts = mlp(["experts.gate", "experts.up", "experts.down"], experts)?;
    let shared = shared.map(|shared| mlp(["shared.gate", "shared.up", "shared.down"], shared));
    Layer::new(experts, shared.transpose()?).map_err(to_python)
}

#[pyfunction]
pub fn workspace_bytes<'py>(
    experts: Projections<'py>,
    shared: Option<Projections<'py>>,
    tokens: usize,
    top_k: usize,
) -> PyResult<usize> {
    make_layer(&experts, shared.as_ref())?.workspace_bytes(tokens, top_k).map_err(to_python)
}

#[derive(FromPyObject)]
pub enum RoutingFields<'py> {
    Gate(Object<'py>, RouterFields<'py>),
    Given(Object<'py>, Object<'py>, Option<Object<'py>>),
}

#[pyfunction]
pub fn layer<'py>(
    experts: Projections<'py>,
    shared: Option<Projections<'py>>,
    x: &Object<'py>,
    routing: RoutingFields<'py>,
    out: &Object<'py>,
    workspace: &Object<'py>,
    sms: Option<usize>,
) -> PyResult<()> {
    let (py, stream) = (x.py(), stream("x", x, sms)?);
    let layer = make_layer(&experts, shared.as_ref())?;
    let routing = match &routing {
        RoutingFields::Gate(weight, router) => {
            Routing::gate(view("gate weight", weight)?, router.router()?)
        }
        RoutingFields::Given(ids, weights, invalid_ids) => Routing::given(
            view("ids", ids)?,
            view("weights", weights)?,
            optional_view("invalid_ids", invalid_ids.as_ref())?,
        ),
    };
    let (x, out, workspace) = (operand("x", x)?, view("out", out)?, view("workspace", workspace)?);
    launch(py, || layer.run(&stream, x, &routing, out, workspace))
}

#[pyfunction]
pub fn route<'py>(
    router: RouterFields<'py>,
    logits: &Object<'py>,
    ids: &Object<'py>,
    weights: &Object<'py>,
    sms: Option<usize>,
) -> PyResult<()> {
    let (py, stream) = (logits.py(), stream("logits", logits, sms)?);
    let (router, logits) = (router.router()?, view("logits", logits)?);
    let (ids, weights) = (view("ids", ids)?, view("weights", weights)?);
    launch(py, || moe::route(&stream, &router, logits, ids, weights))
}

#[pyfunction]
pub fn sort<'py>(
    ids: &Object<'py>,
    rows: &Object<'py>,
    ends: &Object<'py>,
    invalid_ids: Option<&Object<'py>>,
    sms: Option<usize>,
) -> PyResult<()> {
    let (py, stream) = (ids.py(), stream("ids", ids, sms)?);
    let (ids, rows, ends) = (view("ids", ids)?, view("rows", rows)?, view("ends", ends)?);
    let invalid_ids = optional_view("invalid_ids", invalid_ids)?;
    launch(py, || moe::sort(&stream, ids, rows, ends, invalid_ids))
}

#[pyfunction]
pub fn scatter<'py>(
    x: &Object<'py>,
    rows: &Object<'py>,
    out: &Object<'py>,
    sms: Option<usize>,
) -> PyResult<()> {
    let (py, stream) = (x.py(), stream("x", x, sms)?);
    let (x, rows, out) = (operand("x", x)?, view("rows", rows)?, operand("out", out)?);
    launch(py, || moe::scatter(&stream, x, rows, out))
}

#[pyfunction]
pub fn combine<'py>(
    sorted: &Object<'py>,
    rows: &Object<'py>,
    weights: &Object<'py>,
    shared: Option<&Object<'py>>,
    out: &Object<'py>,
    sms: Option<usize>,
) -> PyResult<()> {
    let (py, stream) = (sorted.py(), stream("sorted", sorted, sms)?);
    let (sorted, rows, weights) =
        (view("sorted", sorted)?, view("rows", rows)?, view("weights", weights)?);
    let (shared, out) = (optional_view("shared", shared)?, view("out", out)?);
    launch(py, || moe::combine(&stream, sorted, rows, weights, shared, out))
}
