//! A small Kubernetes client that uses plain JSON, and exposes the warnings and refusals that tests assert on.

pub(crate) mod crds;
mod kind;
mod object;
pub(crate) mod templates;
mod workload;

use anyhow::{Context, Result};
use http::{Method, header};
use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

pub use self::kind::{ClaimVersion, Kind};
pub use self::object::Object;
pub(crate) use self::object::merge;
pub use self::workload::PodBuilder;
use crate::wait;

/// Karpenter's finalizer, on NodeClaims and Nodes.
pub const FINALIZER: &str = "karpenter.sh/termination";
pub const NODE_POOL_LABEL: &str = "karpenter.sh/nodepool";
pub const MACHINE_ANNOTATION: &str = "karpenter.azure.com/aks-machine-resource-id";
pub const NODE_CLASS_GROUP: &str = "karpenter.azure.com";
pub const NODE_CLASS_KIND: &str = "AKSNodeClass";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// An administrator's client. Namespaced kinds are in `default` unless [`Kube::within`] says otherwise.
#[derive(Clone)]
pub struct Kube {
    client: kube::Client,
    version: ClaimVersion,
    namespace: String,
}

/// A successful answer.
#[derive(Debug)]
pub struct Answer {
    pub body: String,
    /// What `kubectl` would print after `Warning:`.
    pub warnings: Vec<String>,
}

impl Answer {
    pub fn object(&self) -> Result<Object> {
        Ok(Object(serde_json::from_str(&self.body)?))
    }
}

/// The API server refused the request. Errors of [`Kube`] downcast to this type.
#[derive(Debug)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

impl Refusal {
    /// Extracts the refusal from `result`. Any other result is an error.
    pub fn of<T: std::fmt::Debug>(result: Result<T>) -> Result<Self> {
        match result {
            Ok(answer) => anyhow::bail!("the API server did not refuse: {answer:?}"),
            Err(error) => error.downcast(),
        }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

impl std::error::Error for Refusal {}

/// Turns a 404 into `None`.
pub(crate) fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.code == 404) => Ok(None),
        result => result.map(Some),
    }
}

impl Kube {
    pub async fn connect(kubeconfig: Kubeconfig, version: ClaimVersion) -> Result<Self> {
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        // The API server answers 429 when a PodDisruptionBudget refuses an eviction, and the caller must see that
        // answer.
        config.default_retry = false;
        Ok(Self { client: config.try_into()?, version, namespace: "default".into() })
    }

    /// The client underneath, for typed calls and watches.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    pub fn claim_version(&self) -> ClaimVersion {
        self.version
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Object> {
        self.send(Method::GET, &self.path(kind, name), None).await?.object()
    }

    pub async fn find(&self, kind: Kind, name: &str) -> Result<Option<Object>> {
        found(self.get(kind, name).await)
    }

    pub async fn exists(&self, kind: Kind, name: &str) -> Result<bool> {
        Ok(self.find(kind, name).await?.is_some())
    }

    pub async fn is_gone(&self, kind: Kind, name: &str) -> Result<bool> {
        Ok(!self.exists(kind, name).await?)
    }

    /// Whether the object exists and nobody has asked to delete it.
    pub async fn is_live(&self, kind: Kind, name: &str) -> Result<bool> {
        Ok(self.find(kind, name).await?.is_some_and(|object| !object.is_deleting()))
    }

    /// Lists across all namespaces.
    pub async fn list(&self, kind: Kind) -> Result<Vec<Object>> {
        let list = self.send(Method::GET, &kind.collection(self.version, None), None).await?.object()?;
        Ok(list.items("/items").iter().cloned().map(Object).collect())
    }

    /// Creates `object`, filling in its `apiVersion` and `kind`.
    pub async fn create(&self, kind: Kind, mut object: Value) -> Result<Object> {
        merge(&mut object, kind.type_meta(self.version));
        self.send(Method::POST, &self.collection(kind), Some(&object)).await?.object()
    }

    /// Sends a JSON merge patch.
    pub async fn patch(&self, kind: Kind, name: &str, patch: Value) -> Result<Answer> {
        self.send(Method::PATCH, &self.path(kind, name), Some(&patch)).await
    }

    /// Sends a JSON merge patch of the whole object through its `status` subresource.
    pub async fn patch_status(&self, kind: Kind, name: &str, patch: Value) -> Result<Answer> {
        self.patch(kind, &format!("{name}/status"), patch).await
    }

    pub async fn annotate(&self, kind: Kind, name: &str, key: &str, value: &str) -> Result<Answer> {
        self.patch(kind, name, json!({ "metadata": { "annotations": { key: value } } })).await
    }

    /// Removes every finalizer, as clean-up scripts do.
    pub async fn strip_finalizers(&self, kind: Kind, name: &str) -> Result<Answer> {
        self.patch(kind, name, json!({ "metadata": { "finalizers": null } })).await
    }

    /// Requests deletion with no grace period. Succeeds if the object is already gone.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        let path = format!("{}?gracePeriodSeconds=0", self.path(kind, name));
        found(self.send(Method::DELETE, &path, None).await).map(drop)
    }

    pub fn path(&self, kind: Kind, name: &str) -> String {
        format!("{}/{name}", self.collection(kind))
    }

    fn collection(&self, kind: Kind) -> String {
        kind.collection(self.version, Some(&self.namespace))
    }

    /// Sends any request. A `PATCH` is sent as a merge patch.
    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Answer> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(&method).uri(path).header(header::CONTENT_TYPE, content_type);
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes().into())?;
        let (head, body) = self.client.send(request).await?.into_parts();
        let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
        if !head.status.is_success() {
            let message = serde_json::from_str(&body).map(|status| Object(status).text("/message").to_owned());
            let refusal = Refusal { code: head.status.as_u16(), message: message.unwrap_or(body) };
            return Err(refusal).with_context(|| format!("{method} {path}"));
        }
        let warnings = head.headers.get_all(header::WARNING).iter();
        Ok(Answer { body, warnings: warnings.map(|text| String::from_utf8_lossy(text.as_bytes()).into()).collect() })
    }

    /// Waits until the API server acts on every change made so far to validating webhook configurations.
    ///
    /// The API server applies these changes in order. So this adds one more webhook configuration, which refuses a
    /// marked ConfigMap, and waits for that refusal.
    pub async fn admission_settled(&self) -> Result<()> {
        let name = format!("canary-{}", fastrand::u64(..));
        let canary = json!({
            "name": format!("{name}.lab.invalid"),
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "clientConfig": { "service": { "namespace": "default", "name": "no-such-service" } },
            "objectSelector": { "matchLabels": { "canary": name } },
            "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"] }],
        });
        self.create(Kind::WebhookConfiguration, json!({ "metadata": { "name": name }, "webhooks": [canary] })).await?;
        let marked = json!({ "metadata": { "name": name, "labels": { "canary": name } } });
        wait::until("the API server has read its webhook configurations", async || {
            let tried =
                self.send(Method::POST, "/api/v1/namespaces/default/configmaps?dryRun=All", Some(&marked)).await;
            Ok(Refusal::of(tried).is_ok_and(|refusal| refusal.message.contains(&name)))
        })
        .await?;
        self.delete(Kind::WebhookConfiguration, &name).await
    }
}
