//! The one way out to ARM: it checks the origin, pays the budget, adds the token, and bounds time and size.

use std::{sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue, Method, header};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::{
    Config, ConfigError, Identity,
    answer::Answer,
    budget::Budget,
    credentials::Credentials,
    versions::{Replacement, Versions},
};
use crate::{
    model::{
        calls::{CallCounts, Operation, Outcome},
        failure::{Cause, Failure},
        id::Name,
        text,
        time::{self, secs},
    },
    tls,
};

/// ARM itself sends at most 8 MB.
const LARGEST_PAGE: usize = 32 << 20;
const LARGEST_RESOURCE: usize = 4 << 20;
/// How long a read may wait for the budget. A delete never waits, or its last look would go stale.
const PATIENCE: Duration = secs(3);
/// How often one call is sent again with another api-version.
const MOST_RESENDS: usize = 2;
const UNSTATED_RETRY_AFTER: Duration = secs(10);

/// What a request is for.
#[derive(Clone, Debug)]
pub struct Call {
    pub operation: Operation,
    pub subscription: Name,
    /// The VM that it reads, which has a limit of its own.
    pub vm: Option<Name>,
}

pub struct Transport {
    pub endpoint: Url,
    pub budget: Mutex<Budget>,
    pub calls: Mutex<CallCounts>,
    /// How far Azure's clock was ahead of ours in its last answer.
    pub clock_ahead: Mutex<Option<SignedDuration>>,
    http: reqwest::Client,
    pub credentials: Arc<Credentials>,
    versions: Mutex<Versions>,
    timeout: Duration,
}

impl Transport {
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let http = client(|builder| builder.https_only(true))?;
        let sign_in = match config.identity {
            // The metadata service speaks plain HTTP and refuses what came through a proxy.
            Identity::Managed { .. } => client(reqwest::ClientBuilder::no_proxy)?,
            _ => http.clone(),
        };
        Ok(Self {
            endpoint: config.cloud.arm.clone(),
            budget: Mutex::new(Budget::new(config.allowance)),
            calls: Mutex::default(),
            clock_ahead: Mutex::default(),
            http,
            credentials: Credentials::new(config.identity.clone(), config.cloud.clone(), sign_in),
            versions: Mutex::default(),
            timeout: config.timeout,
        })
    }

    pub async fn send(&self, call: &Call, method: Method, url: Url, body: Option<Value>) -> Result<Answer, Failure> {
        let result = self.negotiate(call, method, url, body).await;
        let outcome = match result.as_ref().map_err(|failure| failure.cause) {
            Ok(answer) => answer.outcome(),
            Err(Cause::Timeout) => Outcome::Timeout,
            Err(Cause::Paced | Cause::Throttled) => Outcome::Paced,
            Err(_) => Outcome::Failed,
        };
        *self.calls.lock().entry(call.operation).or_default().entry(outcome).or_default() += 1;
        tracing::debug!(operation = %call.operation, %outcome, "called Azure");
        result
    }

    /// Sends the call, and sends it again if ARM refuses its api-version and lists another. A delete is sent again too,
    /// because the next sweep may be a new process that would begin with the refused version.
    async fn negotiate(
        &self,
        call: &Call,
        method: Method,
        mut url: Url,
        body: Option<Value>,
    ) -> Result<Answer, Failure> {
        if url.origin() != self.endpoint.origin() {
            let origin = text::excerpt(&url.origin().ascii_serialization());
            return Err(Failure::new(Cause::Other, "Azure's nextLink leads to another origin", origin));
        }
        self.pay(call).await?;
        let (started, mut resends) = (Instant::now(), 0..MOST_RESENDS);
        loop {
            self.versions.lock().apply(call.operation, &mut url);
            let answer = self.exchange(call, &method, &url, body.as_ref()).await?;
            let supported = answer.supported_versions();
            let replacement = supported.and_then(|listed| self.versions.lock().replace(call.operation, &url, &listed));
            let last_look_is_stale = call.operation.is_delete() && started.elapsed() > PATIENCE;
            match replacement.filter(|_| !last_look_is_stale && resends.next().is_some()) {
                None => return Ok(answer),
                Some(Replacement::Chosen) if call.vm.is_none() => self.pay_ahead(call)?,
                Some(_) => self.pay(call).await?,
            }
        }
    }

    /// Sends a call that is paid for.
    async fn exchange(&self, call: &Call, method: &Method, url: &Url, body: Option<&Value>) -> Result<Answer, Failure> {
        let attempt = async |token: &HeaderValue| {
            let request = self.http.request(method.clone(), url.clone()).header(header::AUTHORIZATION, token);
            self.attempt(call, if let Some(body) = body { request.json(body) } else { request }).await
        };
        let token = self.credentials.bearer(call.subscription.as_str(), None).await?;
        let answer = attempt(&token).await?;
        let renewed = match answer.status {
            401 => Some(self.credentials.bearer(call.subscription.as_str(), Some(&token)).await?)
                .filter(|new| *new != token),
            429 if answer.outcome() == Outcome::Throttled => Some(token),
            _ => None,
        };
        // A read is tried once more, if the wait is short. A delete is left to a later sweep, which looks again first.
        match renewed.filter(|_| !call.operation.is_delete()) {
            None => Ok(answer),
            Some(token) => match self.pay(call).await {
                Ok(()) => attempt(&token).await,
                // With a new token the read could have worked, so it is our own rate limit that stops it.
                Err(paced) if answer.status == 401 => Err(paced),
                Err(_) => Ok(answer),
            },
        }
    }

    async fn pay(&self, call: &Call) -> Result<(), Failure> {
        let patience = if call.operation.is_delete() { Duration::ZERO } else { PATIENCE };
        let wait = self.budget.lock().take(call.operation, call.vm.as_ref(), patience, Timestamp::now())?;
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        Ok(())
    }

    /// Pays without waiting, so that later calls wait longer. Otherwise a budget with room for just one call would go to
    /// the refused version in every process. A `Retry-After` still holds.
    fn pay_ahead(&self, call: &Call) -> Result<(), Failure> {
        let (mut budget, now) = (self.budget.lock(), Timestamp::now());
        let is_throttled = budget.spent(now).throttled_until.contains_key(&call.operation);
        budget.take(call.operation, None, if is_throttled { Duration::ZERO } else { Duration::MAX }, now).map(drop)
    }

    async fn attempt(&self, call: &Call, request: reqwest::RequestBuilder) -> Result<Answer, Failure> {
        let (started, deadline) = (Instant::now(), Instant::now() + self.timeout);
        let late = |_| Failure::new(Cause::Timeout, format!("Azure timed out: no answer in {:?}", self.timeout), "");
        let response = timeout_at(deadline, request.send()).await.map_err(late)?.map_err(broken)?;

        let headers = response.headers();
        let now = time::by_server(header_text(headers, "date").and_then(time::parse_http), Timestamp::now());
        *self.clock_ahead.lock() = Some(now.duration_since(Timestamp::now()));
        // The state that it reports is no older than the request.
        let at = time::before(now, started.elapsed());
        let retry_after = header_text(headers, "retry-after").and_then(|text| retry_after(text, now));
        if let Some(left) =
            header_text(headers, "x-ms-ratelimit-remaining-subscription-reads").and_then(|left| left.parse().ok())
        {
            self.budget.lock().heed(left, Timestamp::now());
        }
        let throttled_vm = call.vm.as_ref().filter(|_| only_own_limit_is_spent(headers));

        let status = response.status().as_u16();
        let limit = if call.operation.is_list() { LARGEST_PAGE } else { LARGEST_RESOURCE };
        let body = timeout_at(deadline, read(response, limit)).await.map_err(late).flatten();
        let answer = Answer { operation: call.operation, status, at, retry_after, body };
        if answer.outcome() == Outcome::Throttled || (status == 503 && retry_after.is_some()) {
            let wait = answer.retry_after.unwrap_or(UNSTATED_RETRY_AFTER);
            self.budget.lock().throttle(call.operation, throttled_vm, wait, Timestamp::now());
        }
        Ok(answer)
    }
}

/// Trusts the system's roots, or `SSL_CERT_FILE`, on every platform.
fn client(
    adjust: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
) -> Result<reqwest::Client, ConfigError> {
    let found = rustls_native_certs::load_native_certs();
    let mut roots = rustls::RootCertStore::empty();
    // That crate misses a certificate that follows a byte order mark.
    let file = std::env::var_os("SSL_CERT_FILE").and_then(|path| tls::certificates(&std::fs::read(path).ok()?).ok());
    roots.add_parsable_certificates(file.into_iter().flatten().filter(|cert| !found.certs.contains(cert)));
    roots.add_parsable_certificates(found.certs);
    if roots.is_empty() {
        let why = found.errors.first().map_or_else(|| "none was found".to_owned(), ToString::to_string);
        return Err(ConfigError(format!("no root certificates to trust Azure by: {why}. Check SSL_CERT_FILE")));
    }
    let unusable =
        |error: &dyn std::error::Error| ConfigError(format!("cannot set up HTTPS: {}", text::with_causes(error)));
    let mut tls = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| unusable(&error))?
        .with_root_certificates(roots)
        .with_no_client_auth();
    // Over HTTP/2 one dead connection would take every call with it.
    tls.alpn_protocols = vec![b"http/1.1".to_vec()];
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .user_agent(concat!("nodeclaim-guard/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(16)
        .pool_idle_timeout(secs(30));
    adjust(builder).build().map_err(|error| unusable(&error))
}

async fn read(mut response: reqwest::Response, limit: usize) -> Result<Bytes, Failure> {
    let stated = response.content_length().and_then(|length| usize::try_from(length).ok()).unwrap_or_default();
    let too_large = || Failure::new(Cause::Other, format!("the body is larger than {} MiB", limit >> 20), "");
    if stated > limit {
        return Err(too_large());
    }
    let mut body = BytesMut::with_capacity(stated);
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        if body.len() + chunk.len() > limit {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}

fn broken(error: reqwest::Error) -> Failure {
    Failure::new(Cause::Other, "the connection to Azure failed", text::with_causes(&error.without_url()))
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

fn retry_after(text: &str, now: Timestamp) -> Option<Duration> {
    text.parse().map(secs).ok().or_else(|| Some(time::between(now, time::parse_http(text)?)))
}

/// Compute lists what is left of each policy, as in `Microsoft.Compute/LowCostGetResource;0`.
fn only_own_limit_is_spent(headers: &HeaderMap) -> bool {
    let values =
        headers.get_all("x-ms-ratelimit-remaining-resource").into_iter().filter_map(|value| value.to_str().ok());
    let spent: Vec<_> =
        values.flat_map(|value| value.split(',')).filter_map(|one| one.trim().strip_suffix(";0")).collect();
    !spent.is_empty() && spent.iter().all(|policy| policy.ends_with("Resource"))
}
