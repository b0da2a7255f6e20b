//! The release table and the identity rule. Pure.

use std::{sync::Arc, time::Duration};

use crate::model::{
    azure::{Machine, Vm},
    cluster::{Claim, Meta, Node},
    command::Command,
    failure::{Cause, Failure},
    id::{MachineId, Name, ProviderId, Scope},
    keys,
    presence::{Doubt, Presence},
    text, time, words,
};

words! {
    OnUnknown { Deny = "deny", Allow = "allow" }
}

words! {
    /// The row of the table that decided.
    Reason {
        Unrelated = "unrelated",
        Unlaunched = "unlaunched",
        OutOfScope = "out_of_scope",
        VmGone = "vm_gone",
        VmExists = "vm_exists",
        Unknown = "unknown",
        /// Azure says 404, but the VM is so new that it may be yet to appear.
        Settling = "settling",
        /// Our own share of Azure's rate limit is spent, so Azure was not asked.
        Paced = "paced",
        OtherProvisioner = "other_provisioner",
        Identity = "identity",
        Override = "override",
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// For NodeClaims. A Node is never held on a doubt, as that would keep its pods and volumes from moving.
    pub on_unknown: OnUnknown,
    pub settle: Duration,
}

/// An update, as the object before and after it.
#[derive(Clone, Debug)]
pub enum Change {
    Claim(Box<[Claim; 2]>),
    Node(Box<[Node; 2]>),
}

impl Change {
    /// The object as it would be after the update.
    pub fn meta(&self) -> &Meta {
        self.sides()[1].0
    }

    fn sides(&self) -> [(&Meta, Option<&ProviderId>); 2] {
        match self {
            Self::Claim(claims) => claims.each_ref().map(|claim| (&claim.meta, claim.provider_id.as_ref())),
            Self::Node(nodes) => nodes.each_ref().map(|node| (&node.meta, node.provider_id.as_ref())),
        }
    }

    fn stored_claim(&self) -> Option<&Claim> {
        match self {
            Self::Claim(claims) => claims.first(),
            Self::Node(_) => None,
        }
    }

    fn is_of_ready_node(&self) -> bool {
        matches!(self, Self::Node(nodes) if nodes.first().is_some_and(|stored| stored.ready))
    }

    /// The part of a launched claim's identity that the update changes.
    fn changed_identity(&self) -> Option<&'static str> {
        let Self::Claim(claims) = self else { return None };
        let [old, new] = &**claims;
        if Some(&old.provider_id.as_ref()?.text) != new.provider_id.as_ref().map(|id| &id.text) {
            return Some("status.providerID");
        }
        (old.machine_annotation.is_some() && old.machine_annotation != new.machine_annotation).then_some(keys::MACHINE)
    }
}

/// What is known so far. An answer is `None` until the verdict asks for it.
pub struct Evidence<'a> {
    pub scope: Result<&'a Scope, Failure>,
    pub vm: Option<Arc<Presence<Vm>>>,
    pub machine: Option<Arc<Presence<Machine>>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub allowed: bool,
    pub reason: Reason,
    /// What is so. On an update that is allowed, it is a warning.
    pub message: Option<String>,
}

pub enum Step<'a> {
    Done(Verdict),
    AskVm(&'a Scope, &'a Name),
    AskMachine(&'a MachineId),
}

fn allow(reason: Reason, warning: Option<String>) -> Step<'static> {
    Step::Done(Verdict { allowed: true, reason, message: warning })
}

fn deny(reason: Reason, message: String) -> Step<'static> {
    Step::Done(Verdict { allowed: false, reason, message: Some(message) })
}

pub fn decide<'a>(change: &'a Change, evidence: &Evidence<'a>, policy: &Policy) -> Step<'a> {
    let [(old, old_id), (new, new_id)] = change.sides();
    let is_release = old.has_karpenter_finalizer() && !new.has_karpenter_finalizer();
    let changed_identity = change.changed_identity();
    if !is_release && changed_identity.is_none() {
        return allow(Reason::Unrelated, None);
    }
    if change.stored_claim().is_some_and(|claim| claim.other_provisioner.is_some()) {
        return allow(Reason::OtherProvisioner, None);
    }
    if let Some(reason) = &new.overridden {
        return allow(
            Reason::Override,
            Some(format!("{} lifts the gate for {} {}: {reason}", keys::OVERRIDE, new.kind, new.name)),
        );
    }
    if let Some(field) = changed_identity {
        let why = "Karpenter would lose track of its VM and delete it without a drain";
        return deny(
            Reason::Identity,
            format!("{field} of NodeClaim {} may not change once it is launched: {why}.", new.name),
        );
    }
    // One held claim with no providerID stops all of Karpenter's provisioning.
    let Some(provider_id) = old_id.or(new_id) else { return allow(Reason::Unlaunched, None) };

    let unconfirmed = |reason: Reason, vm: &Name, why: &dyn std::fmt::Display| {
        let allowed = match (reason, change.stored_claim()) {
            // A script that removes many finalizers at once spends our share, and must not get through by that.
            (Reason::Paced, claim) => claim.is_none() && !change.is_of_ready_node(),
            (_, claim) => claim.is_none() || policy.on_unknown == OnUnknown::Allow,
        };
        let message = format!("cannot confirm that VM {vm} is gone: {}.", why.to_string().trim_end_matches('.'));
        Step::Done(Verdict { allowed, reason, message: Some(message) })
    };
    let unknown = |vm: &Name, failure: &Failure| {
        unconfirmed(if failure.cause == Cause::Paced { Reason::Paced } else { Reason::Unknown }, vm, failure)
    };
    let (scope, vm) = match (&provider_id.vm, &evidence.scope) {
        (Some(vm), Err(failure)) => return unknown(vm, failure),
        (Some(vm), Ok(scope)) if provider_id.vm_in(scope).is_some() => (*scope, vm),
        _ => {
            let id = text::excerpt(&provider_id.text);
            let warning =
                format!("not checked, as its providerID is not a VM in our subscription and node resource group: {id}");
            return allow(Reason::OutOfScope, Some(warning));
        }
    };
    let proof = match evidence.vm.as_deref() {
        None => return Step::AskVm(scope, vm),
        Some(Presence::Exists(found)) => {
            let state = found.as_ref().map_or_else(|failure| format!("state unknown: {failure}"), Vm::condition);
            return deny(Reason::VmExists, format!("VM {vm} still exists ({state})."));
        }
        Some(Presence::Unknown(failure)) => return unknown(vm, failure),
        Some(Presence::Gone(proof)) => proof,
    };
    let Some(claim) = change.stored_claim() else { return allow(Reason::VmGone, None) };
    let settling = |why: String| unconfirmed(Reason::Settling, vm, &format!("Azure said {proof}, but {why}"));
    match proof.doubt(claim, policy.settle) {
        None => allow(Reason::VmGone, None),
        Some(Doubt::Settling { until }) => {
            settling(format!("a VM this new may be yet to appear, until {}", time::whole(until)))
        }
        Some(Doubt::WhileCreating(None)) => {
            unconfirmed(Reason::Unknown, vm, &format!("the annotation {} names no Machine", keys::MACHINE))
        }
        Some(Doubt::WhileCreating(Some(id))) => match evidence.machine.as_deref() {
            None => Step::AskMachine(id),
            Some(Presence::Exists(Ok(machine))) if machine.is_being_created() => {
                settling(format!("its Machine {} is still being created", id.name))
            }
            Some(Presence::Exists(Ok(_)) | Presence::Gone(_)) => allow(Reason::VmGone, None),
            // A loop of failed allocations soon spends our few reads of Machines, and Karpenter has deleted this one.
            Some(Presence::Unknown(failure)) if failure.cause == Cause::Paced && proof.follows_delete_of(claim) => {
                allow(Reason::VmGone, None)
            }
            Some(Presence::Exists(Err(failure)) | Presence::Unknown(failure)) => unknown(vm, failure),
        },
    }
}

/// What to do about a denial.
pub fn advice(reason: Reason, object: &Meta) -> String {
    let next = match reason {
        Reason::VmExists if object.is_deleting() => {
            let explain = Command::nodeclaim_guard(&["explain", &object.name]);
            format!("The finalizer goes once the VM is gone. To see what holds it up: {explain}\n")
        }
        Reason::VmExists => format!("To drain the node and delete its VM: {}\n", object.kubectl("delete")),
        Reason::Unknown => "Try again shortly. If this lasts: nodeclaim-guard doctor\n".to_owned(),
        Reason::Settling | Reason::Paced => "Try again shortly.\n".to_owned(),
        _ => String::new(),
    };
    let annotate = Command::kubectl(&["annotate", "--overwrite", &object.kind.as_str().to_lowercase(), &object.name]);
    format!("{next}To go ahead anyway: {annotate} {}='<why>'", keys::OVERRIDE)
}
