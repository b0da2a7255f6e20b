//! The baseline: a webhook that reads a review's uid and allows the request. Like the gate, it uses rustls, hyper and
//! axum. The benchmark starts a second copy of itself as this webhook, so that the baseline also has its own process.

use std::env;
use std::process::Command;

use anyhow::Result;
use axum::routing::post;
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use lab::Lab;
use lab::pki::Pair;
use lab::process::{Process, free_port};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;

const ADDRESS: &str = "NO_OP_ADDRESS";
const CERTIFICATE: &str = "NO_OP_CERTIFICATE";
const KEY: &str = "NO_OP_KEY";

pub struct NoOp {
    pub process: Process,
    pub url: String,
}

pub async fn start(lab: &Lab) -> Result<NoOp> {
    let (address, pair) = (format!("127.0.0.1:{}", free_port()?), lab.authority.server(&["127.0.0.1"])?);
    let mut command = Command::new(env::current_exe()?);
    command.env(ADDRESS, &address).env(CERTIFICATE, pair.certificate).env(KEY, pair.key);
    let (mut process, url) = (Process::spawn(command)?, format!("https://{address}/validate"));
    let dialer = lab.dialer(&url)?;
    process.wait_until("the no-op webhook listens", async |_| dialer.line().await.is_ok()).await?;
    Ok(NoOp { process, url })
}

/// The no-op server, if this process was started as the baseline webhook.
pub fn from_env() -> Option<impl Future<Output = Result<()>>> {
    let pair = Pair { certificate: env::var(CERTIFICATE).ok()?, key: env::var(KEY).ok()? };
    Some(serve(env::var(ADDRESS).ok()?, pair))
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
}

async fn allow(Json(review): Json<Review>) -> Json<Value> {
    let response = json!({ "uid": review.request.uid, "allowed": true });
    Json(json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response }))
}

async fn serve(address: String, pair: Pair) -> Result<()> {
    let (listener, tls) = (TcpListener::bind(address).await?, pair.acceptor()?);
    let router = Router::new().route("/validate", post(allow)).with_state(());
    loop {
        let (stream, _) = listener.accept().await?;
        let (tls, service) = (tls.clone(), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            let stream = TokioIo::new(tls.accept(stream).await?);
            anyhow::Ok(http1::Builder::new().serve_connection(stream, service).await?)
        });
    }
}
