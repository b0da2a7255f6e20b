//! `scale-up-frozen`: a NodeClaim has no providerID, and Karpenter adds no node until it has one or is gone.

use std::time::Duration;

use serde_json::json;

use super::{
    finding::release_command,
    shared::{drain, unlaunched},
};
use crate::{
    facts::{Facts, Missing},
    model::{
        cluster::{Meta, NodeClaim},
        command::Command,
        id::{ResourceId, ResourceType},
        reason::ReasonCode,
    },
    rules::{
        finding::{Blocker, Problem, Protection},
        spec::{Effect, Found, ReportCheck, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "without a providerID, which freezes scale-up",
    effect: Effect::Report { checks: &[ReportCheck::NodeClaim(claim)] },
};

/// A launch usually takes seconds.
const FROZEN_AFTER: Duration = Duration::from_mins(1);

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    let NodeClaim { meta, provider_id: None, launch_error, .. } = claim else { return Ok(None) };
    if facts.age(meta.created) <= FROZEN_AFTER {
        return Ok(None);
    }
    let age = facts.ago(meta.created);
    let mut message = format!(
        "This NodeClaim has had no providerID for {age}. Karpenter adds no node while any NodeClaim lacks one."
    );
    message.extend(launch_error.iter().map(|error| format!(" Karpenter says: {error}")));
    let (obstacle, commands) = match unlaunched::instance(claim, facts) {
        Ok(instance) => advice(meta, instance, facts)?,
        Err(missing @ Missing::NotFetched(_)) => return Err(missing),
        Err(_) => {
            let blocker = Blocker::new(ReasonCode::EvidenceMissing, "NodeClaim", &meta.name);
            (Some((blocker, "its VM could not be checked".to_owned())), Vec::new())
        }
    };
    message.extend(obstacle.iter().map(|(_, why)| format!(" Do not delete it: {why}.")));
    let blocked_by = obstacle.into_iter().map(|(blocker, _)| blocker).collect();
    Ok(Some(Problem { since: Some(meta.created), blocked_by, ..Problem::new(message).fixed_by(commands) }))
}

/// Why deleting the NodeClaim would do harm, if it would, and what to run.
type Advice = (Option<(Blocker, String)>, Vec<Command>);

fn advice<'a>(claim: &Meta, instance: unlaunched::Instance<'a>, facts: &Facts<'a>) -> Result<Advice, Missing> {
    let scope = &facts.settings.scope;
    // If a deleting NodeClaim gets its providerID back, Karpenter deletes the VM without draining the Node.
    let can_be_restored = !claim.is_deleting();
    if let Some(node) = instance.busy_node {
        let commands = match (node.vm_in(scope).filter(|_| can_be_restored), &node.provider_id) {
            (Some(_), Some(id)) => vec![set_provider_id(claim, &id.text)],
            (Some(vm), None) => vec![set_provider_id(claim, &provider_id(&scope.id(ResourceType::Vm, vm)))],
            (None, _) => drain::commands(node, claim.deleting_since, facts)?,
        };
        let name = &node.meta.name;
        return Ok((
            Some((Blocker::new(ReasonCode::NodeInUse, "Node", name), format!("its Node {name} may run pods"))),
            commands,
        ));
    }
    if let Some(Protection { code, message, commands }) = instance.protection {
        let restore =
            instance.vm.filter(|_| can_be_restored).map(|vm| vec![set_provider_id(claim, &provider_id(&vm.id))]);
        return Ok((Some((Blocker::new(code, "NodeClaim", &claim.name), message)), restore.unwrap_or(commands)));
    }
    let delete = can_be_restored.then(|| claim.delete_command());
    let release = claim.has_karpenter_finalizer().then(|| release_command(&claim.name));
    Ok((None, delete.into_iter().chain(release).collect()))
}

/// Spelled as Karpenter spells it, since its garbage collector compares with letter case.
fn provider_id(vm: &ResourceId) -> String {
    let (subscription, group, name) = (vm.scope.subscription.lower(), vm.scope.group.lower(), vm.name.lower());
    format!("azure:///subscriptions/{subscription}/resourceGroups/{group}/providers/{}/{name}", vm.kind.path())
}

fn set_provider_id(claim: &Meta, provider_id: &str) -> Command {
    let patch = json!({"status": {"providerID": provider_id}}).to_string();
    claim.kubectl("patch").with(&["--subresource=status", "--type=merge", "-p", &patch])
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let unlaunched = || Scenario::healthy().unlaunched().without_vm();
        check(
            Rule::ScaleUpFrozen,
            [
                ("it has had no providerID for minutes", unlaunched().created(2), Reports(ScaleUpFrozen)),
                ("it is launching", unlaunched().created(0), Nothing),
                ("it was restored, and has a live Node", Scenario::healthy().restored(), Reports(NodeInUse)),
                ("it is kept", unlaunched().claim_kept(), Reports(Kept)),
                (
                    "it was restored, and Azure does not answer",
                    Scenario::healthy().restored().without_node().lists_fail(Kind::ALL),
                    Reports(EvidenceMissing),
                ),
            ],
        );
    }

    #[test]
    fn no_command_deletes_a_node_claim_that_is_in_use_or_kept() {
        let commands = |scenario: Scenario| commands(&scenario.finding(Rule::ScaleUpFrozen));
        let restore = commands(Scenario::healthy().restored());
        assert!(matches!(&restore[..], [only] if only.contains("--subresource=status")), "{restore:?}");
        assert!(commands(Scenario::healthy().unlaunched().without_vm().claim_kept()).is_empty());
    }
}
