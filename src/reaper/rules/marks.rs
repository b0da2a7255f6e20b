//! `foreign-finalizer` and `standing-override`: reports that need only the object itself.

use serde_json::json;

use super::Verdict;
use crate::{
    model::{
        cluster::Meta,
        finding::{Finding, Rule},
        keys, text,
    },
    reaper::evidence::World,
};

/// `foreign-finalizer` on an object that is deleting, `standing-override` on one that is not.
pub fn on(object: &Meta, world: &World<'_>) -> Verdict {
    Ok(match object.deleting_since {
        Some(since) => foreign_finalizer(object, &world.ago(since)),
        None => standing_override(object),
    })
}

fn foreign_finalizer(object: &Meta, age: &str) -> Option<Finding> {
    let cause = text::excerpt(object.foreign_finalizers().next()?);
    let names = text::excerpt(&text::some_of(object.foreign_finalizers(), 3));
    // By position, last first, each with a test, so that the command can never take Karpenter's finalizer.
    let foreign = object.finalizers.iter().enumerate().filter(|(_, finalizer)| *finalizer != keys::FINALIZER);
    let steps = foreign.rev().flat_map(|(at, finalizer)| {
        let path = format!("/metadata/finalizers/{at}");
        [json!({"op": "test", "path": path, "value": finalizer}), json!({"op": "remove", "path": path})]
    });
    let patch = json!(Vec::from_iter(steps)).to_string();
    let command = object.kubectl("patch").with(&["--type=json", "-p", &patch]).destructive();
    let message = format!(
        "Deleting for {age}, and held by a finalizer that is not Karpenter's: {names}. Ask its controller first."
    );
    Some(Finding::new(Rule::ForeignFinalizer, object, message).because(Some(cause)).ended_by([command]))
}

fn standing_override(object: &Meta) -> Option<Finding> {
    let message = format!("Exempt from the gate by {}: {}", keys::OVERRIDE, object.overridden.as_ref()?);
    let command = object.kubectl("annotate").with(&[&format!("{}-", keys::OVERRIDE)]);
    Some(Finding::new(Rule::StandingOverride, object, message).ended_by([command]))
}
