//! `standing-override`: a NodeClaim or Node that is not deleting has the override, so the gate does not protect it.

use crate::{
    model::{cluster::Meta, keys},
    rules::{
        finding::Problem,
        spec::{Effect, ReportCheck, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "exempt from the gate",
    effect: Effect::Report {
        checks: &[
            ReportCheck::NodeClaim(|claim, _| Ok(check(&claim.meta))),
            ReportCheck::Node(|node, _| Ok(check(&node.meta))),
        ],
    },
};

fn check(object: &Meta) -> Option<Problem> {
    let reason = object.overridden.as_ref().filter(|_| !object.is_deleting())?;
    let message =
        format!("The gate does not protect this {}, because it has {}: {reason}", object.kind, keys::OVERRIDE);
    Some(Problem::new(message).fixed_by([object.kubectl("annotate").with(&[&format!("{}-", keys::OVERRIDE)])]))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let overridden = || Scenario::healthy().claim(|claim| claim.meta.overridden = reason());
        check(
            Rule::StandingOverride,
            [
                ("a NodeClaim has it", overridden(), Reports(StandingOverride)),
                (
                    "a Node has it",
                    Scenario::healthy().node(|node| node.meta.overridden = reason()),
                    Reports(StandingOverride),
                ),
                ("the NodeClaim is deleting", overridden().deleting(), Nothing),
            ],
        );
    }
}
