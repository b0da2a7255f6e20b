//! Karpenter's CRDs, and the optional rights that a diagnosis uses.

use futures::future::join_all;

use crate::{
    cli::commands::doctor::{Checks, Installation, REINSTALL},
    cluster::{Cluster, inspect::Right},
    diagnosis::{capacity, crd_problem, notes},
    model::{
        calls::Operation,
        error::ErrorKind,
        reason::ReasonCode,
        symptoms::{CRDS, KARPENTER_LEASE},
    },
    util::text,
};

const KUBERNETES: &str = "diagnosis";
const AZURE: &str = "quota and subnets";

pub async fn check(installation: &Installation<'_>, checks: &mut Checks) {
    let session = installation.session;
    let symptoms = session.symptoms().await;
    let now = session.cluster.now();
    for cause in symptoms.crds.iter().filter_map(|crd| crd_problem(crd, installation.cannot_list, now)) {
        let problem = cause.code.with(format!("{} {}", cause.headline(), cause.details.join(" ")));
        checks.fail("CRDs", problem, &cause.remedy).run(cause.commands.first().cloned());
    }
    match notes(&symptoms.unread).into_iter().next() {
        Some(note) => {
            checks.warn(KUBERNETES, note, "Ask for a role that allows these reads. All else works without them.");
        }
        None => reaper_rights(installation, checks).await,
    }

    let Some(inspection) = installation.inspection else { return };
    let facts = inspection.observation.facts(&session.reaper.policy);
    let mut tried = Vec::new();
    if let Some(region) = capacity::region(&facts) {
        tried.push((Operation::ListQuotas, session.azure.quotas(&facts.settings.scope, region).await.err()));
    }
    if let Some(subnet) = capacity::subnet(None, &facts, &symptoms) {
        tried.push((Operation::ListSubnetUse, session.azure.subnets(&subnet).await.err()));
    }
    let errors: Vec<_> = tried.iter().filter_map(|(operation, error)| Some((operation, error.as_ref()?))).collect();
    match errors.iter().find(|(_, error)| error.kind != ErrorKind::Denied) {
        _ if tried.is_empty() => checks.skip(AZURE, "no VM or NIC shows the region or the subnet"),
        _ if errors.is_empty() => checks.ok(AZURE, "this identity may read their use"),
        Some((_, error)) => checks.skip(AZURE, format!("cannot read their use: {}", error.headline)),
        None => {
            let actions = text::some_of(errors.iter().map(|(operation, _)| operation.role_action()), 2);
            let role = "the optional diagnose role of manifests/azure";
            checks
                .skip(AZURE, format!("a diagnosis shows no numbers from Azure without {actions}, which are in {role}"));
        }
    }
}

async fn reaper_rights(installation: &Installation<'_>, checks: &mut Checks) {
    let Some(account) = installation.reaper.map(|reaper| &reaper.service_account) else {
        return checks.ok(KUBERNETES, "you may read pending pods, and Karpenter's Events, Lease and CRDs");
    };
    let right = |verb, group, resource, name: Option<&str>| Right {
        verb,
        group,
        resource,
        namespace: None,
        name: name.map(Into::into),
    };
    let mut wanted = vec![
        right("list", "", "events", None),
        right("list", "karpenter.azure.com", "aksnodeclasses", None),
        right("list", "coordination.k8s.io", "leases", Some(KARPENTER_LEASE)),
    ];
    wanted.extend(CRDS.map(|name| right("get", "apiextensions.k8s.io", "customresourcedefinitions", Some(name))));
    let answers = join_all(wanted.iter().map(|right| installation.session.cluster.has_right(account, right))).await;
    let refused: Vec<_> =
        wanted.iter().zip(&answers).filter(|(_, allowed)| **allowed == Ok(false)).map(|it| it.0).collect();
    match answers.iter().find_map(|answer| answer.as_ref().err()) {
        Some(error) => checks.skip(KUBERNETES, format!("cannot ask about the service account {account}: {error}")),
        None if refused.is_empty() => checks.ok(KUBERNETES, "you and the reaper may read all that it uses"),
        None => {
            let message =
                format!("the service account {account} may not {}, so it diagnoses less", text::some_of(refused, 3));
            checks.warn(KUBERNETES, ReasonCode::NotChecked.with(message), REINSTALL);
        }
    }
}
