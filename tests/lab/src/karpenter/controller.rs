//! The control loop: one reconcile at a time for each NodeClaim and Node.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use http::Method;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Settings;
use super::arm::Arm;
use crate::cluster::{
    ClaimVersion, FINALIZER, Kind, Kube, NODE_CLASS_GROUP, NODE_CLASS_KIND, Object, found, merge, templates,
};

const TICK: Duration = Duration::from_millis(300);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// One run of the Karpenter process, from start to stop. Dropping it ends every task.
pub struct Run {
    controller: Arc<Controller>,
    _stop: DropGuard,
}

impl Run {
    pub fn pollers(&self) -> usize {
        self.controller.pollers.load(Ordering::SeqCst)
    }
}

pub struct Controller {
    pub kube: Kube,
    pub arm: Arm,
    pub pollers: AtomicUsize,
    settings: Arc<Mutex<Settings>>,
    journal: Arc<Mutex<Vec<String>>>,
    busy: Mutex<HashSet<String>>,
    stopped: CancellationToken,
}

/// The cluster at one moment, without other provisioners' NodeClaims and their Nodes.
pub struct Snapshot {
    pub claims: Vec<Object>,
    pub nodes: Vec<Object>,
}

/// The `objects` that have the same providerID as `other`.
pub fn sharing_instance<'a>(objects: &'a [Object], other: &Object) -> Vec<&'a Object> {
    objects.iter().filter(|it| it.provider_id().is_some() && it.provider_id() == other.provider_id()).collect()
}

/// Whether the `nodeClassRef` in `spec` names no kind or group other than Karpenter's. In `v1beta1` the reference may
/// have only a name.
pub fn is_own_class(spec: &Value) -> bool {
    let field = |name| spec["nodeClassRef"][name].as_str().unwrap_or_default();
    let api_group = field("apiVersion").split('/').next().unwrap_or_default();
    ["", NODE_CLASS_KIND].contains(&field("kind"))
        && [field("group"), api_group].iter().all(|group| ["", NODE_CLASS_GROUP].contains(group))
}

impl Controller {
    pub fn spawn(kube: Kube, arm: Arm, settings: Arc<Mutex<Settings>>, journal: Arc<Mutex<Vec<String>>>) -> Run {
        let stopped = CancellationToken::new();
        let _stop = stopped.clone().drop_guard();
        let controller =
            Arc::new(Self { kube, arm, pollers: 0.into(), settings, journal, busy: Mutex::default(), stopped });
        let this = controller.clone();
        controller.background("controller".into(), async move {
            loop {
                if let Err(error) = this.tick().await {
                    this.note("controller", &error);
                }
                tokio::time::sleep(TICK).await;
            }
        });
        Run { controller, _stop }
    }

    pub fn settings(&self) -> Settings {
        self.settings.lock().clone()
    }

    /// Runs `work` until it ends or Karpenter stops. Its `key` counts as busy meanwhile, and for a while after an
    /// error.
    pub fn background(self: &Arc<Self>, key: String, work: impl Future<Output = Result<()>> + Send + 'static) {
        self.busy.lock().insert(key.clone());
        let this = self.clone();
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(async move {
            if let Err(error) = work.await {
                this.note(&key, &error);
                tokio::time::sleep(RETRY_AFTER).await;
            }
            this.busy.lock().remove(&key);
        }));
    }

    pub fn note(&self, about: &str, error: &anyhow::Error) {
        self.journal.lock().push(format!("{about}: {error:#}"));
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        let (claims, mut nodes) = tokio::try_join!(self.kube.list(Kind::Claim), self.kube.list(Kind::Node))?;
        let (claims, others): (Vec<_>, Vec<_>) = claims.into_iter().partition(|claim| is_own_class(&claim["spec"]));
        nodes.retain(|node| sharing_instance(&others, node).is_empty());
        Ok(Snapshot { claims, nodes })
    }

    async fn tick(self: &Arc<Self>) -> Result<()> {
        // Read before the lists, so that no reconcile starts from a snapshot older than the previous reconcile's
        // writes.
        let busy = self.busy.lock().clone();
        let cluster = Arc::new(self.snapshot().await?);

        let claims = cluster.claims.iter().map(|claim| (Kind::Claim, claim));
        for (kind, object) in claims.chain(cluster.nodes.iter().map(|node| (Kind::Node, node))) {
            let key = format!("{kind:?} {}", object.name());
            if !busy.contains(&key) {
                self.background(key, self.clone().reconcile(kind, object.clone(), cluster.clone()));
            }
        }
        if !busy.contains("Lease") {
            let this = self.clone();
            self.background("Lease".into(), async move { this.lead().await });
        }
        if !busy.contains("collectors") {
            self.background("collectors".into(), self.clone().collect());
        }
        // A NodePool of `v1beta1` has no conditions.
        if !busy.contains("NodePools") && self.kube.claim_version() == ClaimVersion::V1 {
            self.background("NodePools".into(), self.clone().report_on_node_pools(cluster.clone()));
        }
        self.scale(&cluster).await
    }

    async fn reconcile(self: Arc<Self>, kind: Kind, object: Object, cluster: Arc<Snapshot>) -> Result<()> {
        match (kind, object.is_deleting()) {
            (_, true) if !object.has_karpenter_finalizer() => Ok(()),
            (Kind::Claim, true) => self.terminate_claim(&object, &cluster).await,
            (Kind::Claim, false) => self.bring_up(&object, &cluster).await,
            (_, true) => self.terminate_node(&object, &cluster).await,
            (_, false) => Ok(()),
        }
    }

    /// Makes `conditions` true on a NodeClaim, and merges `status` into the rest of its status.
    pub async fn mark(&self, claim: &str, conditions: &[&str], mut status: Value) -> Result<()> {
        let claim = self.kube.get(Kind::Claim, claim).await?;
        let mut all = claim.items("/status/conditions").to_vec();
        for kind in conditions.iter().filter(|kind| !claim.is(kind)) {
            all.retain(|condition| condition["type"] != *kind);
            all.push(templates::condition(kind, true, Timestamp::now()));
        }
        status["conditions"] = all.into();
        self.kube.patch_status(Kind::Claim, claim.name(), json!({ "status": status })).await.map(drop)
    }

    /// Adds or removes Karpenter's finalizer: by merge patch, or by a full update in `v1beta1`.
    pub async fn set_finalizer(&self, kind: Kind, name: &str, present: bool) -> Result<()> {
        let Some(object) = self.kube.find(kind, name).await? else { return Ok(()) };
        let others = object.finalizers().into_iter().filter(|finalizer| *finalizer != FINALIZER);
        let finalizers: Vec<_> = others.chain(present.then_some(FINALIZER)).collect();
        let version = object.text("/metadata/resourceVersion");
        let patch = json!({ "metadata": { "finalizers": finalizers, "resourceVersion": version } });
        let written = match self.kube.claim_version() {
            ClaimVersion::V1 => self.kube.patch(kind, name, patch).await,
            ClaimVersion::V1Beta1 => {
                let mut whole = object.0.clone();
                merge(&mut whole, patch);
                self.kube.send(Method::PUT, &self.kube.path(kind, name), Some(&whole)).await
            }
        };
        found(written).map(drop)
    }
}
