//! Launch: the steps from a new NodeClaim to a registered Node.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use http::Method;
use jiff::Timestamp;
use serde_json::json;

use super::Mode;
use super::arm::Accepted;
use super::controller::{Controller, Snapshot, sharing_instance};
use super::failures::{lack_of_capacity, sdk_text};
use super::terminate::Instance;
use crate::azure::{Tags, names};
use crate::cluster::{Kind, MACHINE_ANNOTATION, NODE_POOL_LABEL, Object, found, templates};

/// A create that Azure has accepted.
struct Launch {
    claim: Object,
    mode: Mode,
    instance: Instance,
    accepted: Accepted,
}

impl Controller {
    pub async fn bring_up(self: &Arc<Self>, claim: &Object, cluster: &Snapshot) -> Result<()> {
        if claim.is("Registered") {
            return Ok(());
        }
        if !claim.has_karpenter_finalizer() {
            self.set_finalizer(Kind::Claim, claim.name(), true).await?;
        }
        let settings = self.settings();
        // A reconcile checks the timeouts only after the launch returns, so a launch that hangs never times out.
        let (outcome, timeout) = match (claim.provider_id(), sharing_instance(&cluster.nodes, claim).first()) {
            (Some(_), Some(node)) => return self.register(claim, node).await,
            (Some(_), None) => (Ok(()), settings.registration_timeout),
            (None, _) => match self.launch(claim, settings.mode).await {
                Ok(()) => return Ok(()),
                failed => (failed, settings.launch_timeout),
            },
        };
        let lack = outcome.as_ref().err().and_then(lack_of_capacity);
        match (&lack, &outcome) {
            (Some(cause), _) => self.record_insufficient_capacity(claim, cause).await,
            (None, Err(error)) => self.report_launch_error(claim, &sdk_text(error)).await?,
            (None, Ok(())) => {}
        }
        if lack.is_some() || timeout.is_some_and(|timeout| claim.age() > timeout) {
            self.kube.delete(Kind::Claim, claim.name()).await?;
        }
        outcome
    }

    /// Puts an error that Karpenter does not know into `Launched`. The NodeClaim stays, and its launch is retried.
    async fn report_launch_error(&self, claim: &Object, message: &str) -> Result<()> {
        let mut conditions = claim.items("/status/conditions").to_vec();
        let old = conditions.extract_if(.., |condition| condition["type"] == "Launched").next();
        let mut launched = old.unwrap_or_else(|| templates::condition("Launched", false, Timestamp::now()));
        (launched["reason"], launched["message"]) = ("CreateInstanceFailed".into(), message.into());
        conditions.push(launched);
        let patch = json!({ "status": { "conditions": conditions } });
        found(self.kube.patch_status(Kind::Claim, claim.name(), patch).await).map(drop)
    }

    async fn launch(self: &Arc<Self>, claim: &Object, mode: Mode) -> Result<()> {
        let (name, pool) = (claim.name(), claim.label(NODE_POOL_LABEL));
        let tags = names::karpenter_tags(pool);
        let (instance, accepted) = match mode.uses_machines() {
            true => self.put_machine(name, tags).await?,
            false => self.put_vm(name, tags, mode).await?,
        };
        let launch = Launch { claim: claim.clone(), mode, instance: instance.clone(), accepted };
        if pool.is_some() {
            let this = self.clone();
            self.background(format!("poller {name}"), async move { this.see_through(launch).await });
        } else {
            self.see_through(launch).await?;
        }

        if let Some(machine) = &instance.machine {
            self.kube.annotate(Kind::Claim, name, MACHINE_ANNOTATION, &names::machine_id(machine)).await?;
        }
        self.mark(name, &["Launched"], json!({ "providerID": names::provider_id(&names::vm_id(&instance.vm)) })).await
    }

    async fn put_vm(&self, claim: &str, tags: Tags, mode: Mode) -> Result<(Instance, Accepted)> {
        let vm = names::direct_vm_name(claim);
        let nic = self.arm.begin(Method::PUT, &names::nic_id(&vm), Some(json!({ "tags": tags }))).await?;
        self.poll(&nic, None).await?;

        let custom_data = (mode == Mode::Scriptless).then_some("Ym9vdHN0cmFw");
        let body = json!({ "tags": tags, "properties": { "osProfile": { "customData": custom_data } } });
        match self.arm.begin(Method::PUT, &names::vm_id(&vm), Some(body)).await {
            Ok(accepted) => Ok((Instance { vm, machine: None }, accepted)),
            Err(refusal) => {
                // Karpenter tries this once, while the NIC is still reserved.
                if let Err(error) = self.arm.delete(&names::nic_id(&vm)).await {
                    self.note(&format!("NIC {vm}"), &error);
                }
                Err(refusal)
            }
        }
    }

    async fn put_machine(&self, claim: &str, mut tags: Tags) -> Result<(Instance, Accepted)> {
        let machine = names::machine_name(claim);
        tags.insert(names::CLAIM_TAG.into(), claim.into());
        let body = json!({ "properties": { "tags": tags } });
        let accepted = self.arm.begin(Method::PUT, &names::machine_id(&machine), Some(body)).await?;
        let vm = names::last_segment(accepted.body.text("/properties/resourceId"));
        Ok((Instance { vm, machine: Some(machine) }, accepted))
    }

    /// The work that a restart loses: adding the extensions after a successful create, or cleaning up after a failed
    /// create.
    async fn see_through(&self, launch: Launch) -> Result<()> {
        let deadline = self.settings().batch_timeout.filter(|_| launch.mode == Mode::MachineApiHeaderBatch);
        if let Err(error) = self.poll(&launch.accepted, deadline).await {
            self.clean_up(&launch, &error).await?;
            return Err(error);
        }
        for extension in launch.mode.extensions() {
            let id = format!("{}/extensions/{extension}", names::vm_id(&launch.instance.vm));
            self.arm.begin(Method::PUT, &id, Some(json!({}))).await?;
        }
        Ok(())
    }

    async fn clean_up(&self, Launch { claim, instance, .. }: &Launch, error: &anyhow::Error) -> Result<()> {
        // Karpenter sets a standalone NodeClaim's providerID only after the create, so nothing refers to the instance
        // yet.
        let is_launched = claim.label(NODE_POOL_LABEL).is_some();
        if is_launched {
            let cause = lack_of_capacity(error).unwrap_or_else(|| sdk_text(error));
            self.record_async_failure(claim, &cause).await;
        }
        // In the other case, the NodeClaim's termination deletes the instance. As in Karpenter, that delete finds the
        // instance still there, and so sets `InstanceTerminating`.
        if !is_launched || !self.kube.is_live(Kind::Claim, claim.name()).await? {
            self.delete_instance(instance).await?;
        }
        self.kube.delete(Kind::Claim, claim.name()).await
    }

    async fn poll(&self, create: &Accepted, deadline: Option<Duration>) -> Result<()> {
        self.pollers.fetch_add(1, Ordering::SeqCst);
        let outcome = tokio::time::timeout(deadline.unwrap_or(Duration::MAX), self.arm.finish(create)).await;
        self.pollers.fetch_sub(1, Ordering::SeqCst);
        outcome.context("the create took too long")?
    }

    async fn register(&self, claim: &Object, node: &Object) -> Result<()> {
        self.kube.patch(Kind::Node, node.name(), templates::registration(self.kube.claim_version(), claim)).await?;
        self.mark(claim.name(), &["Registered", "Initialized", "Ready"], json!({ "nodeName": node.name() })).await
    }
}
