//! A server that compiles and caches for a fleet. docs/service.md gives its routes and limits.

mod metrics;
mod places;
mod queue;
mod routes;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use hyper::{
    Request,
    server::conn::http1,
    service::{Service as _, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use self::{metrics::Requests, places::Places, queue::Queue};
use crate::jit::Builder;

/// For a request's head, and again for its body.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// So that a client that never reads its answer does not keep its place.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(600);
/// For the requests in hand, after a signal to stop.
const GRACE: Duration = Duration::from_secs(25);

pub(crate) struct Service {
    builder: Builder,
    /// Hashes are compared in constant time.
    token: Option<blake3::Hash>,
    queue: Queue,
    requests: Requests,
}

impl Service {
    pub fn new(builder: Builder, token: Option<String>, jobs: usize, waiting: usize) -> Self {
        Self {
            builder,
            token: token.map(|token| blake3::hash(token.as_bytes())),
            queue: Queue::new(jobs, waiting),
            requests: Requests::default(),
        }
    }
}

/// Serves until SIGTERM or SIGINT. `ready` is told the address once both are handled.
pub(crate) fn run(
    service: Service,
    listener: std::net::TcpListener,
    ready: impl FnOnce(SocketAddr),
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = runtime.block_on(accept(Arc::new(service), listener, ready));
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

/// `axum::serve` would do, but it bounds neither the connections nor the wait for a head.
async fn accept(
    service: Arc<Service>,
    listener: std::net::TcpListener,
    ready: impl FnOnce(SocketAddr),
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
    let (mut terminate, mut interrupt) = (terminate?, interrupt?);
    let mut stopped = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    ready(listener.local_addr()?);

    let routes = TowerToHyperService::new(routes::router(service));
    let (mut places, open) = (Places::new(), GracefulShutdown::new());
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT).max_buf_size(64 << 10);
    loop {
        let next = async { (listener.accept().await, places.take().await) };
        let (accepted, place) = tokio::select! { next = next => next, () = stopped() => break };
        match accepted {
            Ok((socket, _)) => {
                let _ = socket.set_nodelay(true);
                let (routes, standing) = (routes.clone(), place.standing.clone());
                let answer = service_fn(move |mut request: Request<_>| {
                    request.extensions_mut().insert(standing.clone());
                    routes.call(request)
                });
                let served = open.watch(http.serve_connection(TokioIo::new(socket), answer));
                tokio::spawn(async move {
                    tokio::select! {
                        _ = timeout(MAX_CONNECTION_AGE, served) => {}
                        () = place.standing.evicted() => {}
                    }
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!("a connection could not be accepted: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    drop(listener);
    tracing::info!("finishing the requests in hand");
    // A second signal cuts that short.
    tokio::select! { _ = timeout(GRACE, open.shutdown()) => {}, () = stopped() => {} }
    Ok(())
}
