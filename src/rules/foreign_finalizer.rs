//! `foreign-finalizer`: a deleting NodeClaim or Node has a finalizer that is not Karpenter's.

use serde_json::json;

use super::shared::describe;
use crate::{
    facts::Facts,
    model::{cluster::Meta, command::Command, keys, reason::ReasonCode},
    rules::{
        finding::{Blocker, Problem},
        spec::{Effect, ReportCheck, RuleSpec},
    },
    util::text,
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "held by another controller's finalizer",
    effect: Effect::Report {
        checks: &[
            ReportCheck::NodeClaim(|claim, facts| Ok(check(&claim.meta, facts))),
            ReportCheck::Node(|node, facts| Ok(check(&node.meta, facts))),
        ],
    },
};

fn check(object: &Meta, facts: &Facts<'_>) -> Option<Problem> {
    let first = text::excerpt(object.foreign_finalizers().next().filter(|_| object.is_deleting())?);
    let message = format!(
        "{}, and waits for a finalizer that is not Karpenter's: {}. Check that finalizer's controller first.",
        describe::deleting(object, facts),
        text::excerpt(&text::some_of(object.foreign_finalizers(), 3))
    );
    let blocker = |finalizer| Blocker::new(ReasonCode::ForeignFinalizer, "Finalizer", text::excerpt(finalizer));
    Some(Problem {
        summary: Some(format!("held by the finalizer {first}")),
        blocked_by: object.foreign_finalizers().map(blocker).collect(),
        ..Problem::new(message).fixed_by([remove_command(object)])
    })
}

/// The patch removes finalizers by position, and tests each position first so that it can never remove Karpenter's.
fn remove_command(object: &Meta) -> Command {
    let foreign = object.finalizers.iter().enumerate().filter(|(_, finalizer)| *finalizer != keys::FINALIZER);
    let steps = foreign.rev().flat_map(|(at, finalizer)| {
        let path = format!("/metadata/finalizers/{at}");
        [json!({"op": "test", "path": path, "value": finalizer}), json!({"op": "remove", "path": path})]
    });
    let patch = json!(Vec::from_iter(steps)).to_string();
    object.kubectl("patch").with(&["--type=json", "-p", &patch]).destructive()
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let backup = |meta: &mut Meta| meta.finalizers.push("example.com/backup".into());
        let shared = || Scenario::healthy().claim(|claim| backup(&mut claim.meta));
        check(
            Rule::ForeignFinalizer,
            [
                ("a deleting NodeClaim has one", shared().deleting(), Reports(ForeignFinalizer)),
                (
                    "a deleting Node has one",
                    Scenario::healthy().draining().node(|node| backup(&mut node.meta)),
                    Reports(ForeignFinalizer),
                ),
                ("the NodeClaim is not deleting", shared(), Nothing),
                ("only Karpenter's is there", Scenario::healthy().draining(), Nothing),
            ],
        );
    }
}
