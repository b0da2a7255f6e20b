//! The stand-in's client for ARM.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;

use crate::azure::{Azure, Op, TENANT};
use crate::cluster::Object;

const POLL_EVERY: Duration = Duration::from_millis(250);

/// A refused call, or a failed operation.
#[derive(Debug)]
pub struct ArmError {
    pub status: u16,
    pub code: String,
    /// The method and the URL, without its query.
    pub request: String,
    pub body: Object,
}

impl ArmError {
    pub fn within(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref()
    }

    fn new(method: &Method, url: &str, status: StatusCode, body: Object) -> Self {
        let code = [body.text("/error/code"), body.text("/code")].concat();
        Self {
            status: status.as_u16(),
            code,
            request: format!("{method} {}", url.split('?').next().unwrap_or(url)),
            body,
        }
    }
}

impl std::fmt::Display for ArmError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Azure answered {} {}", self.status, self.code)
    }
}

impl std::error::Error for ArmError {}

/// An accepted call: its response body, and the URL to poll if the operation is still running.
pub struct Accepted {
    pub body: Object,
    operation: Option<String>,
}

#[derive(Clone)]
pub struct Arm {
    azure: Azure,
    http: reqwest::Client,
    identity: String,
    token: Arc<Mutex<Option<String>>>,
}

impl Arm {
    pub fn new(azure: &Azure, http: reqwest::Client, identity: &str) -> Self {
        Self { azure: azure.clone(), http, identity: identity.into(), token: Arc::default() }
    }

    pub async fn get(&self, id: &str) -> Result<Object> {
        Ok(self.begin(Method::GET, id, None).await?.body)
    }

    pub async fn list(&self, collection: &str) -> Result<Vec<Object>> {
        let mut page = self.get(collection).await?;
        let mut items = Vec::new();
        loop {
            items.extend(page.items("/value").iter().cloned().map(Object));
            match page.text("/nextLink") {
                "" => return Ok(items),
                next => page = self.send(Method::GET, next, None).await?.body,
            }
        }
    }

    /// Deletes by force, and blocks until that is done.
    pub async fn delete(&self, id: &str) -> Result<()> {
        let url = format!("{}&forceDeletion=true", self.url(id));
        self.finish(&self.send(Method::DELETE, &url, None).await?).await
    }

    pub async fn begin(&self, method: Method, id: &str, body: Option<Value>) -> Result<Accepted> {
        self.send(method, &self.url(id), body).await
    }

    /// Polls with no deadline, and keeps polling when a poll request itself fails.
    pub async fn finish(&self, accepted: &Accepted) -> Result<()> {
        let Some(url) = &accepted.operation else { return Ok(()) };
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let Ok(Accepted { body, .. }) = self.send(Method::GET, url, None).await else { continue };
            match body.text("/status") {
                "InProgress" => {}
                "Succeeded" => return Ok(()),
                _ => return Err(ArmError::new(&Method::GET, url, StatusCode::OK, body).into()),
            }
        }
    }

    fn url(&self, id: &str) -> String {
        let like = match id {
            _ if id.contains("/Microsoft.ContainerService/") => Op::GetMachine,
            _ if id.contains("/Microsoft.Network/") => Op::GetNic,
            _ => Op::GetVm,
        };
        format!("{}{id}?api-version={}", self.azure.arm_url(), like.api_versions()[0])
    }

    async fn send(&self, method: Method, url: &str, body: Option<Value>) -> Result<Accepted> {
        let mut request = self.http.request(method.clone(), url).bearer_auth(self.token().await?);
        if let Some(body) = body {
            request = request.json(&body);
        }
        let response = request.send().await?;
        let status = response.status();
        let operation = response.headers().get("azure-asyncoperation").and_then(|url| Some(url.to_str().ok()?.into()));
        let body = Object(serde_json::from_slice(&response.bytes().await?).unwrap_or_default());
        if status == 401 {
            self.token.lock().take();
        }
        if !status.is_success() {
            return Err(ArmError::new(&method, url, status, body).into());
        }
        Ok(Accepted { body, operation })
    }

    async fn token(&self) -> Result<String> {
        if let Some(token) = self.token.lock().clone() {
            return Ok(token);
        }
        let identity = self.azure.state().identity(&self.identity).clone();
        let form = [
            ("grant_type", "client_credentials".into()),
            ("scope", format!("{}/.default", self.azure.state().behaviour.audience)),
            ("client_id", identity.client_id),
            ("client_secret", identity.client_secret),
        ];
        let request = self.http.post(format!("{}/{TENANT}/oauth2/v2.0/token", self.azure.entra_url())).form(&form);
        let token = Object(request.send().await?.error_for_status()?.json().await?).text("/access_token").to_owned();
        Ok(self.token.lock().insert(token).clone())
    }
}
