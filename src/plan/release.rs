//! Decides what the command `release` may release, and why the other objects stay.

use std::collections::{BTreeMap, BTreeSet};

use super::record::{self, Outcome};
use crate::{
    facts::{Facts, Missing, RelatedNames, Snapshot, VmStatus},
    ledger::history::Resolution,
    model::{
        cluster::Meta,
        kind::{Address, Kind},
        reason::{Notice, ReasonCode},
        rule::Rule,
    },
    plan::{
        entry::{Decision, PlanEntry},
        observation::Observation,
        report::Report,
    },
    rules::finding::Action,
};

/// A NodeClaim or Node that is not released.
pub struct Staying {
    pub kind: Kind,
    pub name: String,
    pub why: Why,
}

pub enum Why {
    /// A rule has a finding about it.
    Finding(Box<PlanEntry>),
    /// The message completes the sentence "It is ...".
    Other(Notice),
}

pub struct Selection {
    pub staying: Vec<Staying>,
    /// Evidence about one of the chosen objects is missing.
    pub is_unverified: bool,
}

pub fn address(object: &Meta) -> Address {
    (object.kind, object.name.clone())
}

/// What `--all` chooses.
pub fn all_deleting(cluster: &Snapshot) -> impl Iterator<Item = &Meta> {
    let nodes = cluster.nodes().filter(|node| !cluster.is_other_provisioners(node));
    cluster.claims().map(|claim| &claim.meta).chain(nodes.map(|node| &node.meta)).filter(|object| object.is_deleting())
}

/// Limits the report to the `chosen` objects, and sets [`Decision::Act`] on those that are safe to release. A person has
/// asked for this, so the rule's mode does not apply.
pub fn select(report: &mut Report, chosen: &[&Meta], observation: &Observation) -> Selection {
    let chosen: BTreeMap<_, _> = chosen.iter().map(|object| (address(object), *object)).collect();
    report.items.retain(|item| chosen.contains_key(&item.finding.subject.address()));
    report.items.iter_mut().filter(|item| item.is_safe_to_release()).for_each(|item| item.decision = Decision::Act);
    let (safe, facts) = (released_by(report, |decision| *decision == Decision::Act), observation.facts(&report.policy));
    // A Node is not listed if its NodeClaim is.
    let has_chosen_claim = |object: &Meta| claims_of_node(object, facts.cluster).any(|it| chosen.contains_key(&it));
    let staying = chosen.values().filter(|object| !has_chosen_claim(object) && !safe.contains(&address(object)));
    let staying = staying.map(|object| Staying {
        kind: object.kind,
        name: object.name.clone(),
        why: why_it_stays(object, report, &facts),
    });
    Selection {
        staying: staying.collect(),
        is_unverified: chosen.keys().any(|address| observation.missing(address, Rule::StuckFinalizer).is_some()),
    }
}

/// A warning for each named object that the filters leave out. A Node is released with its NodeClaim all the same.
pub fn warn_of_left_out(left_out: &[&Meta], chosen: &[&Meta], cluster: &Snapshot) -> Vec<Notice> {
    let chosen = BTreeSet::from_iter(chosen.iter().copied().map(address));
    let alone = left_out.iter().filter(|object| !claims_of_node(object, cluster).any(|it| chosen.contains(&it)));
    let warning =
        |(kind, name)| ReasonCode::NothingToClean.with(format!("--pool or --older-than leaves out {kind} {name}"));
    BTreeSet::from_iter(alone.copied().map(address)).into_iter().map(warning).collect()
}

/// Empty unless `object` is a Node.
fn claims_of_node(object: &Meta, cluster: &Snapshot) -> impl Iterator<Item = Address> {
    let node = cluster.node(&object.name).filter(|_| object.kind == Kind::Node);
    node.into_iter().flat_map(|node| cluster.claims_of(&RelatedNames::of_node(node))).map(|claim| address(&claim.meta))
}

/// The objects that are released by the findings whose decision `matches`.
pub fn released_by(report: &Report, matches: impl Fn(&Decision) -> bool) -> BTreeSet<Address> {
    let actions =
        report.items.iter().filter(|item| matches(&item.decision)).filter_map(|item| item.finding.action.as_ref());
    let releases = actions.filter_map(|action| match action {
        Action::Release { nodes_first, object } => Some(nodes_first.iter().chain([object])),
        _ => None,
    });
    releases.flatten().map(address).collect()
}

fn why_it_stays(object: &Meta, report: &Report, facts: &Facts<'_>) -> Why {
    if !object.is_deleting() {
        return Why::Other(ReasonCode::NotDeleting.with("not deleting"));
    }
    let about_it = |item: &&PlanEntry| {
        let is_early = item.finding.problem.timing.not_before.is_some();
        item.finding.subject.address() == address(object) && item.finding.rule != Rule::ScaleUpFrozen && !is_early
    };
    if let Some(item) = report.items.iter().find(about_it) {
        return Why::Finding(Box::new(item.clone()));
    }
    let status = match (object.kind, facts.cluster.claim(&object.name), facts.cluster.node(&object.name)) {
        (Kind::NodeClaim, Some(claim), _) if claim.provider_id.is_none() => {
            return Why::Other(ReasonCode::NodeInUse.with("without a providerID, and may have a Node in use"));
        }
        (Kind::NodeClaim, Some(claim), _) => facts.vm_of(claim),
        (_, _, Some(node)) => facts.vm_of_node(node),
        _ => Ok(VmStatus::NotInScope),
    };
    Why::Other(match status {
        Ok(VmStatus::Exists(_)) => ReasonCode::VmExists.with("waiting for a VM that still exists"),
        Ok(VmStatus::Awaited) => ReasonCode::VmSettling.with("so new that the VM may still appear"),
        Ok(VmStatus::NotInScope) => {
            ReasonCode::OutOfScope.with("not backed by a VM in this cluster's node resource group")
        }
        // The rule does not ask Azure while the Node sends heartbeats.
        Ok(VmStatus::Gone(..)) | Err(Missing::NotFetched(_)) => {
            ReasonCode::NodeAlive.with("backed by a Node that still sends heartbeats")
        }
        Err(_) => ReasonCode::VmUnconfirmed.with("not released, because Azure has not confirmed that the VM is gone"),
    })
}

/// Why an attempt did not release its object. `None` if we did release it, or someone else had.
pub fn why_attempt_left_it(outcome: &Outcome) -> Option<Notice> {
    let later = |why: &str| ReasonCode::Deferred.with(format!("not released, because {why}. Run this command again"));
    Some(match outcome {
        Outcome::Done(..) | Outcome::Disproved(Resolution::Resolved) => return None,
        Outcome::Disproved(_) => {
            ReasonCode::VmUnconfirmed.with("no longer safe to release, according to the second check")
        }
        Outcome::Protected(finding) => finding.reason_code().with("protected, according to the second check"),
        Outcome::Paused(_) => ReasonCode::Paused.with("not released, because all actions are paused"),
        Outcome::Failed(_, error) | Outcome::Unverified(error) => {
            error.notice(format!("not released, because {}", error.headline))
        }
        Outcome::Later(why) => later(why),
        Outcome::NotYet(_) => later(record::NOT_YET),
        Outcome::Changed => later(record::CHANGED),
        Outcome::Unfinished => later(record::OUT_OF_TIME),
        Outcome::Refused => ReasonCode::DeletesRefused.with("not released"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::Scenario;

    #[test]
    fn a_left_out_object_gets_one_warning_and_a_node_gets_none_if_its_node_claim_is_chosen() {
        let scenario = Scenario::with_machine();
        let (claim, node, cluster) = (&scenario.claims[0].meta, &scenario.nodes[0].meta, scenario.observe().cluster);
        assert_eq!(warn_of_left_out(&[claim, node, claim], &[], &cluster).len(), 2);
        assert_eq!(warn_of_left_out(&[claim], &[node], &cluster).len(), 1);
        assert_eq!(warn_of_left_out(&[node], &[claim], &cluster), []);
    }
}
