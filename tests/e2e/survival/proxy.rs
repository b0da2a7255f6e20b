//! A loopback proxy in front of the lab's API server.
//! It injects the faults that a real API server cannot produce on demand.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use http::{StatusCode, header};
use http_body_util::BodyExt;
use jiff::fmt::rfc2822::DateTimePrinter;
use jiff::{SignedDuration, Timestamp};
use lab::Lab;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProxyFault {
    /// 429, as from API Priority and Fairness.
    Throttle,
    /// The request waits until the injection is lifted.
    Hold,
    /// The request takes effect, and its answer waits until the injection is lifted.
    HoldAnswer,
}

#[derive(Clone, Default)]
pub struct Injection {
    hits: Arc<AtomicUsize>,
    lifted: CancellationToken,
}

impl Injection {
    pub fn hits(&self) -> usize {
        self.hits.load(Ordering::SeqCst)
    }

    pub fn lift(&self) {
        self.lifted.cancel();
    }
}

/// Chooses the requests that get a fault. It receives each one in the form `GET /api/v1/nodes?limit=250`.
type Selector = Box<dyn FnMut(&str) -> bool + Send>;

#[derive(Default)]
struct Settings {
    faults: Vec<(Selector, ProxyFault, Injection)>,
    skew: SignedDuration,
    page_size: Option<usize>,
    streams: CancellationToken,
    answered: Vec<(String, StatusCode)>,
}

type Shared = (kube::Client, Arc<Mutex<Settings>>);

pub struct Proxy {
    pub kubeconfig: PathBuf,
    settings: Arc<Mutex<Settings>>,
    _serving: AbortOnDropHandle<std::io::Result<()>>,
}

impl Proxy {
    pub async fn start(lab: &Lab) -> Result<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let kubeconfig = json!({
            "current-context": "proxy",
            "contexts": [{ "name": "proxy", "context": { "cluster": "proxy" } }],
            "clusters": [{ "name": "proxy", "cluster": { "server": format!("http://{}", listener.local_addr()?) } }],
        });
        let settings = Arc::<Mutex<Settings>>::default();
        let router = axum::Router::new().fallback(relay).with_state((lab.kube.client(), settings.clone()));
        Ok(Self {
            kubeconfig: lab.write("proxy.kubeconfig", kubeconfig.to_string())?,
            settings,
            _serving: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future())),
        })
    }

    pub fn inject(&self, kind: ProxyFault, selects: impl FnMut(&str) -> bool + Send + 'static) -> Injection {
        let injection = Injection::default();
        self.settings.lock().faults.push((Box::new(selects), kind, injection.clone()));
        injection
    }

    /// Lets the first `requests` pass, and injects the fault into all that follow.
    pub fn inject_after(&self, requests: usize, kind: ProxyFault) -> Injection {
        let mut passing = 0..requests;
        self.inject(kind, move |_| passing.next().is_none())
    }

    /// Moves the `Date` of every answer.
    pub fn skew(&self, ahead: SignedDuration) {
        self.settings.lock().skew = ahead;
    }

    /// Asks the API server for smaller pages than the client did, so that a small cluster has several.
    pub fn page_by(&self, items: usize) {
        self.settings.lock().page_size = Some(items);
    }

    /// Ends the open watches cleanly, as the API server does every few minutes.
    pub fn end_watches(&self) {
        std::mem::take(&mut self.settings.lock().streams).cancel();
    }

    /// How many requests that contain `text` the API server has answered with `status`.
    pub fn answered(&self, text: &str, status: u16) -> usize {
        self.settings.lock().answered.iter().filter(|(request, got)| request.contains(text) && *got == status).count()
    }
}

async fn relay(State(shared): State<Shared>, request: Request) -> Response {
    forward(shared, request).await.unwrap_or_else(|error| (StatusCode::BAD_GATEWAY, error.to_string()).into_response())
}

async fn forward((client, settings): Shared, request: Request) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let (body, summary) = (body.collect().await?.to_bytes(), format!("{} {}", head.method, head.uri));
    let fault = settings.lock().faults.iter_mut().find_map(|(selects, kind, injection)| {
        (!injection.lifted.is_cancelled() && selects(&summary)).then(|| (*kind, injection.clone()))
    });
    let meets = |wanted| {
        let (_, injection) = fault.as_ref().filter(|(kind, _)| *kind == wanted)?;
        injection.hits.fetch_add(1, Ordering::SeqCst);
        Some(injection.lifted.cancelled())
    };
    if meets(ProxyFault::Throttle).is_some() {
        let refusal = (StatusCode::TOO_MANY_REQUESTS, [(header::RETRY_AFTER, "1")], "Too many requests");
        return Ok(refusal.into_response());
    }
    if let Some(lifted) = meets(ProxyFault::Hold) {
        lifted.await;
    }
    if let Some(items) = settings.lock().page_size {
        let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
        let shrink = |pair: &str| if pair.starts_with("limit=") { format!("limit={items}") } else { pair.to_owned() };
        head.uri = format!("{path}?{}", query.split('&').map(shrink).collect::<Vec<_>>().join("&")).parse()?;
    }
    head.headers.remove(header::HOST);
    let (mut head, body) = client.send(http::Request::from_parts(head, body.into())).await?.into_parts();
    if let Some(lifted) = meets(ProxyFault::HoldAnswer) {
        lifted.await;
    }

    let mut settings = settings.lock();
    let date = DateTimePrinter::new().timestamp_to_rfc9110_string(&(Timestamp::now() + settings.skew))?;
    head.headers.insert(header::DATE, date.parse()?);
    let ended = if summary.contains("watch=true") { settings.streams.clone() } else { CancellationToken::new() };
    settings.answered.push((summary, head.status));
    Ok(Response::from_parts(head, Body::from_stream(body.into_data_stream().take_until(ended.cancelled_owned()))))
}
