//! What the server answers.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Bytes,
    extract::{
        DefaultBodyLimit, FromRequest, Path, Query, Request, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::{
        StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER},
    },
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::json;
use tokio::{task::block_in_place, time::timeout};

use super::{READ_TIMEOUT, Service, metrics, places::Standing};
use crate::{
    Error,
    cache::{Id, Wanted, remote::server},
    jit::identify,
    platform::{Output, Platform},
    template::builtin,
};

/// Twenty times the largest that a client sends.
const MAX_BODY_BYTES: usize = 8 << 10;

type Shared = State<Arc<Service>>;

pub(super) fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/kernels", post(build))
        .route("/v1/kernels/{id}", get(entry))
        .route("/metrics", get(scrape))
        .fallback(async || StatusCode::NOT_FOUND)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(service.clone(), admit))
        .route("/health", get(async || Json(json!({ "version": env!("CARGO_PKG_VERSION") }))))
        .with_state(service)
}

struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.0 == StatusCode::SERVICE_UNAVAILABLE).then_some([(RETRY_AFTER, "1")]);
        (self.0, retry, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Miss(_) => StatusCode::NOT_FOUND,
            Error::Unavailable(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self(status, error.to_string())
    }
}

/// Checks the token, and counts the answer.
async fn admit(State(service): Shared, request: Request, next: Next) -> Response {
    let shown = request.headers().get(AUTHORIZATION).and_then(|header| {
        let (scheme, token) = header.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then(|| blake3::hash(token))
    });
    let is_scrape = request.uri().path() == "/metrics";
    let response = if service.token.is_none() || shown == service.token {
        request.extensions().get::<Arc<Standing>>().inspect(|standing| standing.admit());
        next.run(request).await
    } else {
        let why = "the token is missing or wrong; set WARPSMITH_TOKEN";
        Refusal(StatusCode::UNAUTHORIZED, why.into()).into_response()
    };
    if !is_scrape {
        service.requests.count(response.status());
    }
    response
}

async fn build(State(service): Shared, request: Request) -> Result<Bytes, Refusal> {
    let Json(asked) = timeout(READ_TIMEOUT, Json::<server::Request>::from_request(request, &()))
        .await
        .map_err(|_| Refusal(StatusCode::REQUEST_TIMEOUT, "the body did not arrive".into()))?
        .map_err(|why| Refusal(why.status(), why.body_text()))?;
    let template = builtin::named(&asked.template).ok_or_else(|| {
        Error::argument(
            "template",
            format!("must be {}, not {:?}", builtin::names(), asked.template),
        )
    })?;
    let bound = template.bind(&Vec::from_iter(asked.parameters))?;
    let (target, driver) = (asked.target.parse()?, asked.driver);
    let platform = Platform { target, output: Output::MachineCode, driver };

    let (_, id) = identify(&bound, platform)?;
    if asked.id.is_some_and(|theirs| theirs != id) {
        let version = env!("CARGO_PKG_VERSION");
        let why = format!("the server, Warpsmith {version}, has other templates than this client");
        return Err(Refusal(StatusCode::CONFLICT, why));
    }
    // A hit never waits behind compiles.
    let builder = &service.builder;
    let wanted = Wanted { id: &id, bound: &bound, platform, refused: &[] };
    if let Some((entry, _)) = block_in_place(|| builder.look_up(&wanted)) {
        return Ok(entry.encode().into());
    }

    let compiler = builder.compiler(platform).map(|compiler| compiler.fingerprint.clone());
    let (key, own) = ((id, compiler.clone().ok()), service.clone());
    let build = move || Ok(own.builder.build(&bound, platform)?.entry.encode().into());
    match service.queue.join(key, build).await {
        None => Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, "the queue is full".into())),
        // Lacking one target's compiler, the server is still of use for the others.
        Some(Err(lack)) if compiler.is_err() && !matches!(lack, Error::Miss(_)) => {
            Err(Refusal(StatusCode::UNPROCESSABLE_ENTITY, format!("on the server, {lack}")))
        }
        Some(built) => Ok(built?),
    }
}

#[derive(Deserialize)]
struct Client {
    driver: Option<u32>,
}

async fn entry(
    State(service): Shared,
    id: Result<Path<Id>, PathRejection>,
    client: Result<Query<Client>, QueryRejection>,
) -> Result<Bytes, Refusal> {
    let Path(id) = id.map_err(|why| Refusal(why.status(), why.body_text()))?;
    let Query(client) = client.map_err(|why| Refusal(why.status(), why.body_text()))?;
    let loads = |min_driver| client.driver.is_none_or(|driver| driver >= min_driver);
    block_in_place(|| service.builder.entries(&id).find(|it| loads(it.description.min_driver)))
        .map(|entry| entry.encode().into())
        .ok_or_else(|| Refusal(StatusCode::NOT_FOUND, format!("{id} is not cached")))
}

async fn scrape(State(service): Shared) -> impl IntoResponse {
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::text(&service))
}
