//! A real `etcd` and `kube-apiserver` on loopback, with RBAC on. No controller and no kubelet runs.

mod audit;
mod etcd;
mod pool;

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use base64::prelude::*;
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::audit::AuditEvent;
use self::audit::AuditLog;
use self::etcd::Etcd;
pub(crate) use self::pool::Loan;
use crate::cluster::{ClaimVersion, Kind, Kube, Object};
use crate::metrics::Metrics;
use crate::pki::Authority;
use crate::process::{Process, free_port, scratch_dir};
use crate::programs::Program;

/// The group that RBAC allows everything.
pub const ADMINS: &str = "system:masters";
/// The user that the lab itself and its stand-ins act as. The audit log leaves it out.
const LAB_USER: &str = "lab";

pub struct ControlPlane {
    api_server: Mutex<Option<Process>>,
    etcd: Etcd,
    audit: AuditLog,
    authority: Authority,
    port: u16,
    version: ClaimVersion,
    dir: TempDir,
}

impl ControlPlane {
    async fn start(version: ClaimVersion) -> Result<Self> {
        // Another process can take a port after we choose it and before the server binds it.
        match Self::start_once(version).await {
            Err(error) if format!("{error:#}").contains("address already in use") => Self::start_once(version).await,
            started => started,
        }
    }

    async fn start_once(version: ClaimVersion) -> Result<Self> {
        let dir = scratch_dir()?;
        let authority = Authority::new("lab control plane")?;
        let serving = authority.server(&["127.0.0.1"])?;
        fs::write(dir.path().join("ca.crt"), authority.pem())?;
        fs::write(dir.path().join("tls.crt"), serving.certificate)?;
        fs::write(dir.path().join("tls.key"), serving.key)?;

        let (etcd, audit) = (Etcd::start(dir.path()).await?, AuditLog::new(dir.path())?);
        let plane = Self { api_server: Mutex::new(None), etcd, audit, authority, port: free_port()?, version, dir };
        plane.start_api_server().await?;
        Ok(plane)
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// Kills the API server. Its data stays.
    pub fn stop_api_server(&self) {
        self.api_server.lock().take();
    }

    /// Starts the API server at the same address, replacing any running API server, and waits until it is ready.
    pub async fn start_api_server(&self) -> Result<()> {
        self.stop_api_server();
        // Cluster IPs are loopback addresses, so that a webhook can listen on its Service's IP. The range is derived
        // from the API server's port, so each control plane has its own range.
        let [high, low] = self.port.to_be_bytes();
        let services = Ipv4Addr::new(127, high, low, 0);

        let mut command = Command::new(Program::ApiServer.find().await?);
        command.current_dir(self.dir.path()).env_clear().envs(GO_SETTINGS);
        command.args(API_SERVER_FLAGS).args(audit::FLAGS).args([
            format!("--etcd-servers={}", self.etcd.url()),
            format!("--secure-port={}", self.port),
            format!("--service-cluster-ip-range={services}/24"),
        ]);
        let mut process = Process::spawn(command)?;
        let kube = self.admin().await?;
        let answers = async |path| kube.send(Method::GET, path, None).await.is_ok();
        let ready = async |_: &_| answers("/readyz").await && answers("/api/v1/namespaces/kube-node-lease").await;
        process.wait_until("the API server is ready", ready).await?;
        *self.api_server.lock() = Some(process);
        Ok(())
    }

    /// Writes a kubeconfig for `user`, who has the rights that RBAC gives to them or to `group` (see [`ADMINS`]).
    pub fn kubeconfig(&self, user: &str, group: Option<&str>) -> Result<PathBuf> {
        self.write_kubeconfig(&self.certificate_login(user, group)?)
    }

    /// Writes a kubeconfig with a real token of an existing service account.
    pub async fn service_account_kubeconfig(&self, namespace: &str, name: &str) -> Result<PathBuf> {
        self.write_kubeconfig(&json!({ "token": self.service_account_token(namespace, name).await? }))
    }

    pub async fn service_account_token(&self, namespace: &str, name: &str) -> Result<String> {
        let kube = self.admin().await?.within(namespace);
        let path = format!("{}/token", kube.path(Kind::ServiceAccount, name));
        let request = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {} });
        Ok(kube.send(Method::POST, &path, Some(&request)).await?.object()?.text("/status/token").to_owned())
    }

    /// Writes a kubeconfig whose `user` entry is `login`, such as an `exec` plugin.
    pub fn write_kubeconfig(&self, login: &Value) -> Result<PathBuf> {
        let (file, path) = tempfile::Builder::new().prefix("kubeconfig-").tempfile_in(self.dir.path())?.keep()?;
        serde_json::to_writer(file, &self.kubeconfig_for(login))?;
        Ok(path)
    }

    /// Every request completed during this lab, except the requests of the lab and of the API server itself.
    pub fn audit_log(&self) -> Result<Vec<AuditEvent>> {
        self.audit.read()
    }

    /// The API server's own metrics. On a reused control plane the counters do not start at 0.
    pub async fn metrics(&self) -> Result<Metrics> {
        Ok(Metrics(self.admin().await?.send(Method::GET, "/metrics", None).await?.body))
    }

    /// Compacts etcd's history, which expires every page token and every resource version that a watch could resume
    /// from.
    pub async fn compact(&self) -> Result<()> {
        self.etcd.compact().await
    }

    /// Writes whole objects directly to etcd. That is quick, and keeps their times and their status.
    pub async fn store(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let entry = |object: Value| {
            let object = Object(object);
            let folder = match object.text("/kind") {
                "NodeClaim" => "karpenter.sh/nodeclaims".to_owned(),
                "NodePool" => "karpenter.sh/nodepools".to_owned(),
                "AKSNodeClass" => "karpenter.azure.com/aksnodeclasses".to_owned(),
                "Node" => "minions".to_owned(),
                kind => format!("{}s/{}", kind.to_lowercase(), object.text("/metadata/namespace")),
            };
            (format!("/registry/{folder}/{}", object.name()), object.0)
        };
        let mut entries = objects.into_iter().map(entry).peekable();
        while entries.peek().is_some() {
            self.etcd.put_all(&Vec::from_iter(entries.by_ref().take(100))).await?;
        }
        Ok(())
    }

    pub(crate) fn etcd(&self) -> &Etcd {
        &self.etcd
    }

    /// Sets a NodeClaim's creation time, and its deletion time if it has one. The Kubernetes API cannot change either.
    pub(crate) async fn backdate_claim(&self, name: &str, to: jiff::Timestamp) -> Result<()> {
        let backdate = |claim: &mut Value| {
            for field in ["/metadata/creationTimestamp", "/metadata/deletionTimestamp"] {
                if let Some(time) = claim.pointer_mut(field) {
                    *time = format!("{to:.0}").into();
                }
            }
        };
        self.etcd.edit(&format!("/registry/karpenter.sh/nodeclaims/{name}"), backdate).await
    }

    /// Returns a new client each time, because a client's connections belong to the caller's runtime, and the control
    /// plane may outlive that runtime.
    pub(crate) async fn admin(&self) -> Result<Kube> {
        let kubeconfig = self.kubeconfig_for(&self.certificate_login(LAB_USER, Some(ADMINS))?);
        Kube::connect(serde_json::from_value(kubeconfig)?, self.version).await
    }

    fn certificate_login(&self, user: &str, group: Option<&str>) -> Result<Value> {
        let pair = self.authority.client(user, group)?;
        Ok(json!({
            "client-certificate-data": BASE64_STANDARD.encode(pair.certificate),
            "client-key-data": BASE64_STANDARD.encode(pair.key),
        }))
    }

    fn kubeconfig_for(&self, login: &Value) -> Value {
        let authority = BASE64_STANDARD.encode(self.authority.pem());
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
            "clusters": [{ "name": "lab", "cluster": { "server": self.url(), "certificate-authority-data": authority } }],
            "users": [{ "name": "lab", "user": login }],
        })
    }
}

/// These save CPU time, as several control planes share the machine's cores.
const GO_SETTINGS: [(&str, &str); 2] = [("GOGC", "400"), ("GOMAXPROCS", "1")];

const API_SERVER_FLAGS: &[&str] = &[
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    "--endpoint-reconciler-type=none",
    "--authorization-mode=RBAC",
    "--client-ca-file=ca.crt",
    "--tls-cert-file=tls.crt",
    "--tls-private-key-file=tls.key",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-account-key-file=tls.crt",
    "--service-account-signing-key-file=tls.key",
    // These plugins need controllers, which the lab does not run, to create a pod's service account, and to remove a
    // new Node's taint and a volume's finalizer.
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
    // The remaining flags only save CPU time at start-up.
    "--enable-priority-and-fairness=false",
    "--profiling=false",
    "--watch-cache=false",
    "--etcd-count-metric-poll-period=0",
    "--runtime-config=autoscaling/v1=false,autoscaling/v2=false,certificates.k8s.io/v1=false",
    "--runtime-config=flowcontrol.apiserver.k8s.io/v1=false,resource.k8s.io/v1=false",
];
