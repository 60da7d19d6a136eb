//! The server's counters, for Prometheus.

use axum::http::StatusCode;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::ConstGauge,
    },
    registry::Registry,
};

use super::Service;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Default)]
pub(super) struct Requests(Family<[(&'static str, u16); 1], Counter>);

impl Requests {
    pub fn count(&self, status: StatusCode) {
        self.0.get_or_create(&[("status", status.as_u16())]).inc();
    }
}

pub(super) fn text(service: &Service) -> String {
    let Service { builder, queue, requests, .. } = service;
    let stats = builder.stats();
    let lost = builder.workers().map_or(0, |workers| workers.lost());
    let mut registry = Registry::with_prefix("warpsmith");
    registry.register("requests", "Requests answered, by status", requests.0.clone());
    for (name, about, count) in [
        ("merged", "Requests that joined another's compile", queue.merged()),
        ("hits", "Kernels read from a bundle or the disk cache", stats.cached),
        ("fetched", "Kernels that came from the remote", stats.fetched),
        ("misses", "Kernels that were found nowhere", stats.misses),
        ("compiles", "Kernels compiled", stats.compiled),
        ("damaged", "Entries that were found damaged", stats.damaged),
        ("evicted", "Entries removed to keep the cache within its size", stats.evicted),
        ("workers_lost", "Workers that died or passed the deadline", lost),
    ] {
        registry.register(name, about, ConstCounter::new(count));
    }
    let seconds = ConstCounter::new(stats.compile_time.as_secs_f64());
    registry.register("compile_seconds", "Time in the compiler, summed over workers", seconds);
    let depth = ConstGauge::new(queue.depth() as i64);
    registry.register("queue_depth", "Compiles that are running or waiting", depth);

    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    text
}
