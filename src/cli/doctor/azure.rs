//! Azure: whether we can sign in, each role action, locks and lockdown.

use super::{Checks, Patient};
use crate::{
    azure::access::Permission,
    model::{
        calls::Operation,
        failure::{Cause, Failure},
        finding::Rule,
        id::Scope,
        text,
    },
    reaper::survey::Survey,
};

/// `$expand=instanceView` needs it on top of the VM's own read.
const INSTANCE_VIEW: &str = "Microsoft.Compute/virtualMachines/instanceView/read";

/// A place where roles are assigned, and what we do there.
struct Place<'a> {
    scope: &'a Scope,
    below: String,
    reads: Vec<&'static str>,
    /// Each with whether the modes as they stand need it.
    deletes: Vec<(&'static str, bool)>,
}

pub async fn check(patient: &Patient<'_>, checks: &mut Checks) {
    let Some(survey) = patient.inquiry.map(|inquiry| &inquiry.survey) else {
        return checks.skip("Azure", "the scope is not known");
    };
    if !reachable(survey, checks) {
        return;
    }
    // The installed reaper has an identity of its own, for which its last sweep speaks.
    let enforces = |rules: &[Rule]| {
        patient.reaper.is_none() && rules.iter().any(|rule| patient.access.reaper.policy.enforces(*rule))
    };
    let deletes_vms = enforces(&[Rule::StalledTermination, Rule::OrphanVm]);
    let group = Place {
        scope: &survey.settings.scope,
        below: String::new(),
        reads: [Operation::GetVm, Operation::GetNic, Operation::GetDisk]
            .map(Operation::role_action)
            .into_iter()
            .chain([INSTANCE_VIEW])
            .collect(),
        deletes: vec![
            (Operation::DeleteVm.role_action(), deletes_vms),
            (Operation::DeleteNic.role_action(), enforces(&[Rule::OrphanNic])),
            (Operation::DeleteDisk.role_action(), enforces(&[Rule::OrphanDisk])),
        ],
    };
    roles(&group, survey, patient, checks).await;
    if let Some(pool) = survey.settings.machine_pool() {
        let below = format!("/providers/Microsoft.ContainerService/managedClusters/{}", pool.cluster);
        let (reads, deletes) =
            (vec![Operation::GetMachine.role_action()], vec![(Operation::DeleteMachine.role_action(), deletes_vms)]);
        roles(&Place { scope: &pool.scope, below, reads, deletes }, survey, patient, checks).await;
    }
    refusals(&group, patient, checks).await;
}

fn list_failures(survey: &Survey) -> Vec<(Option<Operation>, &Failure)> {
    let lists = survey.inventory.iter().flat_map(|inventory| inventory.outlines());
    lists.filter_map(|list| Some((Operation::listing(list.kind), list.failure?))).collect()
}

/// Names the failures that no role would cure. Returns whether Azure answers at all.
fn reachable(survey: &Survey, checks: &mut Checks) -> bool {
    let failures = list_failures(survey);
    let Some((operation, failure)) = failures.iter().find(|(_, failure)| failure.cause != Cause::Denied) else {
        checks.ok("Azure", "signed in, and it answers");
        return true;
    };
    let fix = match failure.cause {
        _ if failure.headline.contains("sign in") => {
            "On a laptop run `az login`. In a pod check the workload identity's client ID and federated credential."
        }
        _ if *operation == Some(Operation::ListMachines) => {
            "Check --cluster-resource-group and --machines-pool. If Azure refuses the api-version, set --machines-api-version to a current preview."
        }
        Cause::Missing => "Check --cloud, and that the identity belongs to the subscription's tenant.",
        Cause::Throttled => "Wait, and lower --azure-share if it lasts.",
        _ => "Check the way to Azure: HTTPS_PROXY, SSL_CERT_FILE, --cloud and any NetworkPolicy.",
    };
    checks.fail("Azure", failure, fix);
    failures.len() < 3
}

async fn roles(place: &Place<'_>, survey: &Survey, patient: &Patient<'_>, checks: &mut Checks) {
    let on = format!("{}{}", place.scope, place.below);
    let permissions = patient.access.azure.permissions(place.scope, &place.below).await;
    // A list that was refused shows a missing right even where the rights can't be read.
    let refused = list_failures(survey).into_iter().filter(|(_, failure)| failure.cause == Cause::Denied);
    let refused: Vec<_> = refused.filter_map(|(operation, _)| Some(operation?.role_action())).collect();
    let lacks = |action: &str| {
        refused.contains(&action) || permissions.as_ref().is_ok_and(|all| !all.iter().any(|role| role.covers(action)))
    };

    let reads: Vec<_> =
        place.reads.iter().copied().filter(|action| lacks(action)).map(|action| (action, true)).collect();
    let deletes: Vec<_> = place.deletes.iter().copied().filter(|(action, _)| lacks(action)).collect();
    for (missing, role, effect) in
        [(&reads, "read", ""), (&deletes, "delete", ". Without it, such findings are reported and not deleted")]
    {
        if !missing.is_empty() {
            let message = format!(
                "this identity lacks {}{effect}",
                text::some_of(missing.iter().map(|(action, _)| action), usize::MAX)
            );
            let command = patient.access.azure.object_id().map(|id| {
                let (scope, id) = (text::quote(&on), text::quote(&id));
                format!("az role assignment create --role 'nodeclaim-guard {role}' --scope {scope} --assignee-object-id {id}")
            });
            let end = if command.is_some() { ':' } else { '.' };
            checks
                .lack(
                    missing.iter().any(|(_, needed)| *needed),
                    "Azure rights",
                    message,
                    format!("Assign it the {role} role of manifests/azure{end}"),
                )
                .run(command);
        }
    }
    match &permissions {
        Err(failure) => checks.skip("Azure rights", format!("cannot read them on {on}: {failure}")),
        Ok(_) if reads.is_empty() && deletes.is_empty() => {
            checks.ok("Azure rights", format!("this identity may read and delete in {on}"))
        }
        Ok(_) => {}
    }
}

async fn refusals(group: &Place<'_>, patient: &Patient<'_>, checks: &mut Checks) {
    let azure = &patient.access.azure;
    match azure.locks(group.scope).await {
        Err(failure) => checks.skip("locks", format!("cannot read them: {}", failure.headline)),
        Ok(locks) if locks.is_empty() => checks.ok("locks", "there is none"),
        Ok(locks) => {
            let on_group = locks.iter().find(|lock| lock.covers(&group.scope.to_string()));
            let message = match on_group {
                Some(lock) => {
                    format!("the lock {} refuses every delete in the node resource group, Karpenter's too", lock.name())
                }
                None => format!(
                    "some resources can't be deleted while they have a lock: {}",
                    text::some_of(locks.iter().map(|lock| lock.name()), 5)
                ),
            };
            checks
                .lack(on_group.is_some(), "locks", message, "Remove the lock if it is not meant:")
                .run(on_group.or(locks.first()).map(|lock| lock.delete_command()));
        }
    }
    let denies_deletes = |permission: &Permission| group.deletes.iter().any(|(action, _)| permission.covers(action));
    match azure
        .denials(group.scope)
        .await
        .map(|all| all.into_iter().find(|denial| denial.permissions.iter().any(denies_deletes)))
    {
        Err(failure) => checks.skip("lockdown", format!("cannot read deny assignments: {}", failure.headline)),
        Ok(None) => checks.ok("lockdown", "no deny assignment refuses deletes"),
        Ok(Some(denial)) => {
            let name = text::excerpt(&denial.deny_assignment_name);
            let message = format!(
                "the deny assignment {name:?} refuses deletes in the node resource group. All that acts through Kubernetes still works"
            );
            checks.warn("lockdown", message, "Put orphan-vm, orphan-nic and stalled-termination in observe mode, or lift the lockdown where AKS allows that.");
        }
    }
}
