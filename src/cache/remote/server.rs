//! The client of `warpsmith serve`. docs/service.md gives the protocol.

use std::{sync::OnceLock, time::Duration};

use indexmap::IndexMap;
use reqwest::{Client, StatusCode, Url, header::CONTENT_TYPE, redirect::Policy};
use serde::{Deserialize, Serialize};

use super::{
    Reply, Transport,
    network::{CONNECT_TIMEOUT, cause, printable, unanswered, within},
};
use crate::{
    cache::{Id, Wanted, entry},
    template::Value,
};

/// Asks for a built-in variant. It has no room for source or binaries.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    pub template: String,
    #[serde(default)]
    pub parameters: IndexMap<String, Value>,
    pub target: String,
    /// The client's CUDA driver, as 1000 major + 10 minor.
    pub driver: Option<u32>,
    /// What the client makes of these parameters, to spare a server of another release the work.
    pub id: Option<Id>,
}

pub(super) struct Server {
    kernels: String,
    token: Option<String>,
    client: OnceLock<Result<Client, String>>,
}

impl Server {
    pub fn new(url: Url, token: Option<&str>) -> Self {
        let kernels = format!("{}/v1/kernels", url.as_str().trim_end_matches('/'));
        Self { kernels, token: token.map(str::to_owned), client: OnceLock::new() }
    }

    fn client(&self) -> Result<&Client, String> {
        let build = || {
            // Connections would outlive their runtime, and a redirect could lead anywhere.
            let builder = Client::builder()
                .pool_max_idle_per_host(0)
                .redirect(Policy::none())
                .connect_timeout(CONNECT_TIMEOUT);
            // Plain HTTP must work on a machine that has no certificates.
            let is_plain = self.kernels.starts_with("http:");
            if is_plain { builder.tls_certs_only([]) } else { builder }.build().map_err(cause)
        };
        self.client.get_or_init(build).as_ref().map_err(String::clone)
    }

    async fn ask(&self, wanted: &Wanted<'_>) -> Result<Reply, String> {
        let Wanted { id, bound, platform, .. } = wanted;
        let mut request = if bound.template.is_built_in() {
            let request = Request {
                template: bound.template.name().into(),
                parameters: bound.values.clone(),
                target: platform.target.to_string(),
                driver: platform.driver,
                id: Some((*id).clone()),
            };
            let body = serde_json::json!(request).to_string();
            self.client()?.post(&self.kernels).header(CONTENT_TYPE, "application/json").body(body)
        } else {
            let query = platform.driver.map(|driver| format!("?driver={driver}"));
            self.client()?.get(format!("{}/{id}{}", self.kernels, query.unwrap_or_default()))
        };
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }

        let mut response = match request.send().await {
            Ok(response) => response,
            Err(error) if error.is_builder() => return Err(cause(error)),
            Err(error) => return unanswered(error),
        };
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.transpose() {
            let chunk = match chunk {
                Ok(chunk) => chunk,
                Err(error) => return unanswered(error),
            };
            if body.len() + chunk.len() > entry::MAX_BYTES {
                return Err(format!("it sent over {} bytes", entry::MAX_BYTES));
            }
            body.extend_from_slice(&chunk);
        }
        let explained = serde_json::from_slice::<serde_json::Value>(&body)
            .ok()
            .and_then(|json| json["error"].as_str().map(printable));
        match (response.status(), explained) {
            (StatusCode::OK, _) => Ok(Reply::Entry(body)),
            (StatusCode::SERVICE_UNAVAILABLE, Some(_)) => Ok(Reply::Busy),
            (StatusCode::NOT_FOUND, Some(_)) => Ok(Reply::Absent),
            (StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY, Some(why)) => {
                Ok(Reply::Declined(why))
            }
            (status, Some(why)) => Err(format!("it answered {status}: {why}")),
            // A proxy says so while the server behind it is away.
            (status, None) if matches!(status.as_u16(), 502..=504) => {
                Ok(Reply::Unreachable(format!("it answered {status}")))
            }
            (status, None) => Err(format!("it answered {status}")),
        }
    }
}

impl Transport for Server {
    fn get(&self, wanted: &Wanted<'_>, limit: Duration) -> Result<Reply, String> {
        within(limit, self.ask(wanted))
    }
}
