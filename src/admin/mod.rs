//! The admin port. It serves `/healthz`, `/readyz` and `/metrics` over plain HTTP, separately from the webhook's port.

pub mod process;
pub mod reaper_metrics;

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};

use axum::{Router, routing::get};
use http::{StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prometheus_client::{encoding::text, registry::Registry};
use tokio::{
    net::TcpListener,
    task::JoinHandle,
    time::{sleep, timeout},
};

/// Each connection carries one request.
/// At this limit the oldest is closed, so that idle connections cannot fail a probe.
const MOST_CONNECTIONS: usize = 64;
const CONNECTION_LASTS: Duration = Duration::from_secs(10);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `readiness` says why we are not ready, if we are not. It must not depend on Azure.
pub async fn serve(
    listener: TcpListener,
    registry: Registry,
    readiness: impl Fn() -> Result<(), &'static str> + Clone + Send + Sync + 'static,
) -> Infallible {
    let registry = Arc::new(registry);
    let ready =
        move || std::future::ready(readiness().map(|()| "ok\n").map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why)));
    let metrics = move || {
        let mut body = String::new();
        let encoded = text::encode(&mut body, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        std::future::ready(encoded.map(|()| ([(header::CONTENT_TYPE, OPENMETRICS)], body)))
    };
    let router = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));

    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        open.drain(..(open.len() + 1).saturating_sub(MOST_CONNECTIONS)).for_each(|oldest| oldest.abort());
        let mut http = http1::Builder::new();
        let service = TowerToHyperService::new(router.clone());
        let serving = http.keep_alive(false).max_buf_size(16 << 10).serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(timeout(CONNECTION_LASTS, serving)));
    }
}
