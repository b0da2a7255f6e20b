//! Requests to the API server: deadlines, paging, 429s, and its clock.

use std::time::Duration;

use http::{Method, header};
use http_body_util::BodyExt;
use jiff::{SignedDuration, Timestamp};
use kube::core::Status;
use parking_lot::Mutex;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use crate::{
    model::{
        error::{ApiError, ErrorKind},
        reason::ReasonCode,
    },
    util::{text, time},
};

const TIMEOUT: Duration = Duration::from_secs(15);
/// A page of Nodes is then about 4 MB.
const PAGE: u32 = 250;
/// We stop reading a page that is larger, and ask for fewer items. One object can have 256 KiB of annotations.
const LARGEST_PAGE: usize = 8 << 20;
const READ_ATTEMPTS: u32 = 4;
const LIST_ATTEMPTS: u32 = 3;
const JSON: &str = "application/json";

/// A path of the API with its query. Path segments and query values are URL-encoded, so untrusted text cannot change
/// the request.
#[derive(Clone)]
pub struct Path {
    path: String,
    query: Vec<(&'static str, String)>,
    accept: &'static str,
    /// How many items of a list to ask for at once.
    page: u32,
    /// We read no more of a body than this.
    most_bytes: usize,
    timeout: Duration,
}

impl Path {
    pub fn new(base: &str) -> Self {
        Self {
            path: base.to_owned(),
            query: Vec::new(),
            accept: JSON,
            page: PAGE,
            most_bytes: usize::MAX,
            timeout: TIMEOUT,
        }
    }

    pub fn join(mut self, segment: &str) -> Self {
        self.path.push('/');
        self.path.extend(url::form_urlencoded::byte_serialize(segment.as_bytes()));
        self
    }

    pub fn namespace(self, namespace: &str) -> Self {
        self.join("namespaces").join(namespace)
    }

    pub fn with(mut self, key: &'static str, value: &str) -> Self {
        self.query.push((key, value.to_owned()));
        self
    }

    pub fn in_pages_of(self, page: u32) -> Self {
        Self { page, ..self }
    }

    pub fn waiting_up_to(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn metadata_only(self) -> Self {
        Self { accept: "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1", ..self }
    }

    fn uri(&self) -> String {
        let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        if query.is_empty() { self.path.clone() } else { format!("{}?{query}", self.path) }
    }
}

#[derive(Clone, Copy)]
pub enum Write {
    Create,
    Merge,
    Apply,
    Delete,
}

struct Reply {
    status: u16,
    retry_after: Option<Duration>,
    warnings: Vec<String>,
    body: Vec<u8>,
    /// The body is larger than [`Path::most_bytes`], so its end is missing.
    is_cut: bool,
}

impl Reply {
    fn parse<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        if (200..300).contains(&self.status) {
            let unreadable = |why: serde_json::Error| text::excerpt(&why.to_string());
            return serde_json::from_slice(&self.body).map_err(|why| {
                ApiError::other(
                    ReasonCode::UnreadableResponse,
                    "the API server's answer cannot be read",
                    unreadable(why),
                )
            });
        }
        let Status { reason, message, .. } = serde_json::from_slice(&self.body).unwrap_or_default();
        let cause = match self.status {
            401 | 403 => ErrorKind::Denied,
            // A 404 whose body is not a Status comes from a proxy, or from an API that is not served.
            404 if reason == "NotFound" => ErrorKind::NotFound,
            409 => ErrorKind::Conflict,
            429 => ErrorKind::Throttled,
            _ => ErrorKind::Other,
        };
        let headline = text::excerpt(&format!("the API server answered {} {reason}", self.status));
        let error = ApiError::new(cause, headline, text::excerpt(&message));
        // Kubernetes has no Status reason for these errors, so we match their fixed phrases.
        let code = match self.status {
            _ if message.contains("conversion webhook for") => ReasonCode::CrdBroken,
            500 if message.contains("failed calling webhook") => ReasonCode::WebhookUnreachable,
            _ if message.contains("denied the request") || message.contains("denied request") => {
                ReasonCode::AdmissionDenied
            }
            _ => error.code,
        };
        Err(ApiError { code, ..error })
    }
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMeta,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct PageMeta {
    #[serde(default, rename = "continue")]
    next: String,
}

pub struct Api {
    pub client: kube::Client,
    /// How far the API server's clock is ahead of ours.
    offset: Mutex<SignedDuration>,
}

impl Api {
    pub fn new(client: kube::Client) -> Self {
        Self { client, offset: Mutex::default() }
    }

    pub fn now(&self) -> Timestamp {
        let now = Timestamp::now();
        now.checked_add(*self.offset.lock()).unwrap_or(now)
    }

    /// The reply's body replaces the contents of `buffer`.
    async fn send(
        &self,
        method: Method,
        path: &Path,
        content_type: &str,
        body: Vec<u8>,
        mut buffer: Vec<u8>,
    ) -> Result<Reply, ApiError> {
        let unreachable = |error: &dyn std::error::Error| {
            ApiError::other(ReasonCode::Unreachable, "cannot reach the API server", text::with_causes(error))
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path.uri())
            .header(header::ACCEPT, path.accept)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, concat!("nodeclaim-guard/", env!("CARGO_PKG_VERSION")))
            .body(body.into())
            .map_err(|error| unreachable(&error))?;
        let exchange = async {
            let (head, mut frames) = self.client.send(request).await.map_err(|error| unreachable(&error))?.into_parts();
            let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
            if let Some(date) = header(header::DATE).and_then(time::parse_http) {
                let ours = Timestamp::now();
                *self.offset.lock() = time::by_server(Some(date), ours).duration_since(ours);
            }
            let retry_after = header(header::RETRY_AFTER).and_then(|text| text.parse().ok()).map(Duration::from_secs);
            // Collecting the frames first would keep a page in memory twice.
            buffer.clear();
            let (mut body, mut is_cut) = (buffer, false);
            while let Some(frame) = frames.frame().await {
                let data = frame.map_err(|error| unreachable(&error))?.into_data().unwrap_or_default();
                is_cut = body.len() + data.len() > path.most_bytes;
                if is_cut {
                    break;
                }
                body.extend_from_slice(&data);
            }
            let warnings = head.headers.get_all(header::WARNING).iter();
            let warnings =
                warnings.map(|warning| text::excerpt(&String::from_utf8_lossy(warning.as_bytes()))).collect();
            Ok(Reply { status: head.status.as_u16(), retry_after, warnings, body, is_cut })
        };
        let late = |_| {
            ApiError::new(ErrorKind::Timeout, format!("the API server timed out: no answer in {:?}", path.timeout), "")
        };
        tokio::time::timeout(path.timeout, exchange).await.map_err(late)?
    }

    async fn fetch(&self, path: &Path, mut buffer: Vec<u8>) -> Result<Reply, ApiError> {
        let mut attempts = 1;
        loop {
            let reply = self.send(Method::GET, path, JSON, Vec::new(), buffer).await?;
            if reply.status != 429 || attempts == READ_ATTEMPTS {
                return Ok(reply);
            }
            tokio::time::sleep(reply.retry_after.unwrap_or(Duration::from_secs(1)).min(Duration::from_secs(5))).await;
            (attempts, buffer) = (attempts + 1, reply.body);
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>, ApiError> {
        unless_missing(self.fetch(path, Vec::new()).await?.parse())
    }

    /// Like [`Self::get`], for the discovery document of an API group's version. A 404 for that is plain text.
    pub async fn discover<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>, ApiError> {
        let reply = self.fetch(path, Vec::new()).await?;
        if reply.status == 404 { Ok(None) } else { reply.parse().map(Some) }
    }

    /// Trims each page as it arrives, so that memory use depends on what we keep and not on what the server sends.
    pub async fn list<W: DeserializeOwned, T, C: Default + Extend<T>>(
        &self,
        path: &Path,
        trim: impl Fn(W) -> Option<T>,
    ) -> Result<C, ApiError> {
        let (mut all, mut next, mut attempts) = (C::default(), None::<String>, 1);
        // All pages use one buffer. Getting new memory from the kernel for each would slow a large sweep.
        let (mut items, mut buffer) = (path.page, Vec::new());
        loop {
            let most_bytes = if items > 1 { LARGEST_PAGE } else { usize::MAX };
            let first = Path { most_bytes, ..path.clone() }.with("limit", &items.to_string());
            let request = next.iter().fold(first, |path, token| path.with("continue", token));
            let reply = self.fetch(&request, std::mem::take(&mut buffer)).await?;
            if reply.is_cut {
                items = (items / 4).max(1);
                continue;
            }
            if reply.body.len() < LARGEST_PAGE / 4 {
                items = path.page.min(items * 2);
            }
            // The continue token has expired, so we start again. Continuing would give a list that mixes two points in
            // time.
            if reply.status == 410 && attempts < LIST_ATTEMPTS {
                (all, next, attempts) = (C::default(), None, attempts + 1);
                continue;
            }
            let page: Page<W> = reply.parse()?;
            all.extend(page.items.into_iter().flatten().filter_map(&trim));
            if page.metadata.next.is_empty() {
                return Ok(all);
            }
            (next, buffer) = (Some(page.metadata.next), reply.body);
        }
    }

    pub async fn write<T: DeserializeOwned>(&self, how: Write, path: Path, body: &Value) -> Result<T, ApiError> {
        self.submit(how, path, body).await?.parse()
    }

    /// Sends a write that the API server validates and admits, but does not store. Returns the API server's warnings.
    pub async fn dry_run(&self, how: Write, path: Path, body: &Value) -> Result<Vec<String>, ApiError> {
        // If a DELETE has a body, the API server reads the options only from the body, and ignores the query.
        let options = json!({"dryRun": ["All"]});
        let body = if matches!(how, Write::Delete) { &options } else { body };
        let reply = self.submit(how, path.with("dryRun", "All"), body).await?;
        reply.parse::<IgnoredAny>().map(|_| reply.warnings)
    }

    async fn submit(&self, how: Write, path: Path, body: &Value) -> Result<Reply, ApiError> {
        let (method, content_type) = match how {
            Write::Create => (Method::POST, JSON),
            Write::Merge => (Method::PATCH, "application/merge-patch+json"),
            Write::Apply => (Method::PATCH, "application/apply-patch+yaml"),
            Write::Delete => (Method::DELETE, JSON),
        };
        let path = if method == Method::DELETE { path } else { path.with("fieldManager", "nodeclaim-guard") };
        self.send(method, &path, content_type, body.to_string().into_bytes(), Vec::new()).await
    }
}

pub fn unless_missing<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(failure) if failure.kind == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn path_segments_and_query_values_are_encoded() {
        let path = Path::new("/api/v1/nodes").join("../a?b#c").with("fieldSelector", "x=y&z");
        assert_eq!(path.uri(), "/api/v1/nodes/..%2Fa%3Fb%23c?fieldSelector=x%3Dy%26z");
    }
}
