//! Kubernetes rights: ours by trying them, the installed service accounts' by asking.

use std::collections::BTreeSet;

use futures::future::join_all;

use crate::{
    admin::reaper_metrics,
    cli::commands::doctor::{Checks, Installation, REINSTALL},
    cluster::{Workload, inspect::Right},
    history, ledger,
    model::{error::ErrorKind, kind::Kind, reason::ReasonCode, rule::Rule},
    reaper::sweep,
    util::text,
};

fn rights(
    verbs: &[&'static str],
    (group, resource): (&'static str, &'static str),
    namespace: Option<&str>,
    name: Option<&str>,
) -> Vec<Right> {
    let (namespace, name) = (namespace.map(str::to_owned), name.map(str::to_owned));
    verbs.iter().map(|verb| Right { verb, group, resource, namespace: namespace.clone(), name: name.clone() }).collect()
}

const CLAIMS: (&str, &str) = ("karpenter.sh", "nodeclaims");
const NODES: (&str, &str) = ("", "nodes");
const LEASES: (&str, &str) = ("coordination.k8s.io", "leases");
const CONFIG_MAPS: (&str, &str) = ("", "configmaps");
const OWN: &[&str] = &["get", "create", "patch"];

fn to_read() -> Vec<Right> {
    let listed = [
        ("karpenter.sh", "nodepools"),
        ("", "pods"),
        ("policy", "poddisruptionbudgets"),
        ("storage.k8s.io", "volumeattachments"),
        ("", "persistentvolumes"),
    ];
    let read = [(CLAIMS, None), (NODES, None), (LEASES, Some("kube-node-lease"))];
    let read = read.into_iter().flat_map(|(resource, namespace)| rights(&["get", "list"], resource, namespace, None));
    read.chain(listed.into_iter().flat_map(|resource| rights(&["list"], resource, None, None))).collect()
}

fn to_act(rules: impl IntoIterator<Item = Rule>) -> Vec<Right> {
    let writes = BTreeSet::from_iter(rules.into_iter().flat_map(Rule::writes_in_cluster));
    let resource = |kind| if kind == Kind::Node { NODES } else { CLAIMS };
    let writes = writes.into_iter().flat_map(|(kind, verb)| rights(&[verb], resource(kind), None, None));
    writes.chain(rights(&["create"], ("", "events"), Some("default"), None)).collect()
}

fn to_sweep(namespace: &str) -> Vec<Right> {
    let own = [(CONFIG_MAPS, ledger::NAME), (CONFIG_MAPS, ledger::DAMAGED), (LEASES, sweep::LEASE)];
    let own = own.into_iter().flat_map(|(resource, name)| rights(OWN, resource, Some(namespace), Some(name)));
    own.chain(rights(&["create"], ("", "events"), Some(namespace), None)).collect()
}

fn of_gate(gate: &Workload, namespace: &str) -> Vec<Right> {
    let value = |flag: &str| gate.args.iter().find_map(|arg| arg.strip_prefix(flag));
    let mut all = rights(&["get"], CONFIG_MAPS, Some(namespace), Some(ledger::NAME));
    all.extend(rights(OWN, LEASES, Some(namespace), Some(reaper_metrics::LEASE)));
    if gate.needs_discovery {
        all.extend(rights(&["list"], NODES, None, None));
    }
    if let Some(secret) = value("--tls-secret=") {
        all.extend(rights(OWN, ("", "secrets"), Some(namespace), Some(secret)));
        let configurations = ("admissionregistration.k8s.io", "validatingwebhookconfigurations");
        all.extend(rights(&["get", "patch"], configurations, None, value("--webhook-configuration=")));
    }
    all
}

pub async fn check(installation: &Installation<'_>, checks: &mut Checks) {
    // Where a reaper is installed, the person asking needs to write only for `clean` and `release`.
    let is_the_reaper = installation.reaper.is_none();
    let mut missing = 0;
    for (wanted, needed, purpose) in [
        (to_read(), true, "status, explain and every sweep need"),
        (
            to_act(Rule::acting()),
            is_the_reaper && installation.enforces(),
            "clean, release and an enforcing sweep need",
        ),
        (
            if is_the_reaper { to_sweep(installation.namespace) } else { Vec::new() },
            installation.enforces(),
            "reap needs",
        ),
    ] {
        let tried = join_all(wanted.iter().map(|right| installation.session.cluster.try_right(right))).await;
        // Without the CRD there is nothing to have a right to, and the scope check has said so.
        let refused: Vec<_> = wanted
            .iter()
            .zip(tried)
            .filter_map(|(right, tried)| Some((right, tried.err().filter(|why| why.kind != ErrorKind::NotFound)?)))
            .collect();
        if let Some((_, why)) = refused.first() {
            let (names, headline) = (text::some_of(refused.iter().map(|(right, _)| right), usize::MAX), &why.headline);
            checks.fail_or_warn(
                needed,
                "your rights",
                ReasonCode::AccessDenied.with(format!("you may not {names} ({headline}), which {purpose}")),
                "Ask for a role that allows it.",
            );
            missing += 1;
        }
    }
    if missing == 0 {
        checks.ok("your rights", "all reads work, and all writes as dry runs");
    }
    if let Some(reaper) = installation.reaper {
        let mut wanted = [to_read(), to_sweep(installation.namespace)].concat();
        let enforced = installation.enforced_rules(reaper);
        if !enforced.is_empty() {
            wanted.extend(to_act(enforced));
        }
        if reaper.has_arg("--watch") {
            wanted.extend([CLAIMS, NODES].into_iter().flat_map(|resource| rights(&["watch"], resource, None, None)));
        }
        account("reaper's rights", reaper, &wanted, installation, checks).await;
    }
    if let Some(gate) = installation.gate {
        account("gate's rights", gate, &of_gate(gate, installation.namespace), installation, checks).await;
    }
    for workload in installation.reaper.into_iter().chain(installation.gate) {
        of_history(&workload.service_account, installation, checks).await;
    }
}

/// These rights are optional, so their lack is only a warning.
async fn of_history(account: &str, installation: &Installation<'_>, checks: &mut Checks) {
    let wanted = rights(OWN, CONFIG_MAPS, Some(installation.namespace), Some(history::NAME));
    if join_all(wanted.iter().map(|right| installation.session.cluster.has_right(account, right)))
        .await
        .contains(&Ok(false))
    {
        let message = format!(
            "the service account {account} may not write the ConfigMap {}, so `history` lacks its entries",
            history::NAME
        );
        checks.warn("history", ReasonCode::HistoryNotKept.with(message), REINSTALL);
    }
}

async fn account(
    name: &'static str,
    workload: &Workload,
    wanted: &[Right],
    installation: &Installation<'_>,
    checks: &mut Checks,
) {
    let account = &workload.service_account;
    let answers = join_all(wanted.iter().map(|right| installation.session.cluster.has_right(account, right))).await;
    match answers.into_iter().collect::<Result<Vec<_>, _>>() {
        Err(failure) => checks.skip(name, format!("cannot ask about the service account {account}: {failure}")),
        Ok(answers) if answers.iter().all(|allowed| *allowed) => {
            checks.ok(name, format!("the service account {account} has all it needs"))
        }
        Ok(answers) => {
            let refused = wanted.iter().zip(answers).filter(|(_, allowed)| !allowed).map(|(right, _)| right);
            checks.fail(
                name,
                ReasonCode::AccessDenied
                    .with(format!("the service account {account} may not {}", text::some_of(refused, usize::MAX))),
                REINSTALL,
            );
        }
    }
}
