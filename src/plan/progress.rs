//! Tells the findings that ordinary scaling causes for a moment from those that a person should look at.

use std::time::Duration;

use crate::{
    facts::Snapshot,
    model::{kind::Kind, rule::Rule},
    plan::entry::{Decision, PlanEntry},
    util::time,
};

/// Whether Karpenter is probably still at work on the finding's object.
pub fn is_in_progress(item: &PlanEntry, cluster: &Snapshot) -> bool {
    let usual = Duration::from_mins(match item.finding.rule {
        Rule::StuckFinalizer | Rule::ForeignFinalizer => 1,
        Rule::BlockedDrain | Rule::StalledTermination | Rule::FailedCreate => 3,
        _ => return false,
    });
    let subject = &item.finding.subject;
    let claim = cluster.claim(&subject.name).filter(|_| subject.kind == Kind::NodeClaim);
    // After a drain of hours, the delete of the VM has still only just begun.
    let last_step = claim.and_then(|claim| claim.drained.max(claim.terminating)).max(item.finding.problem.since);
    let is_undecided = matches!(item.decision, Decision::Report | Decision::Wait);
    is_undecided
        && item.due_at.is_none_or(|due_at| due_at > cluster.at)
        && last_step.is_some_and(|at| time::between(at, cluster.at) < usual)
}
