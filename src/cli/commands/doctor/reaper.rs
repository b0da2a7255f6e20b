//! The reaper: whether it runs, and what its last sweep says.

use crate::{
    cli::commands::doctor::{Checks, Installation, REINSTALL},
    cluster::{Cluster, Workload},
    ledger::controls,
    model::{command::Command, reason::ReasonCode, rule::Rule},
    plan::report::SWEEP_OVERDUE,
    reaper,
    util::time,
};

/// Adds a check only if something is wrong with the workload.
pub fn workload(name: &'static str, workload: &Workload, installation: &Installation<'_>, checks: &mut Checks) {
    let (object, namespace) = (workload.name.as_str(), installation.namespace);
    if workload.is_stopped {
        let command = match workload.name.starts_with("cronjob") {
            true => Command::kubectl(&["patch", "-n", namespace, object, "-p", r#"{"spec":{"suspend":false}}"#]),
            false => Command::kubectl(&["scale", "-n", namespace, object, "--replicas=2"]),
        };
        checks
            .fail(
                name,
                ReasonCode::WorkloadStopped.with(format!("{object} is suspended or scaled to zero")),
                "Start it again:",
            )
            .run(command);
    }
    if !workload.has_identity {
        let fix =
            "Give the chart this component's client ID, so that its pods get workload identity: see docs/install.md.";
        let enforces = super::workload_modes(workload).iter().any(|mode| mode.value == crate::model::Mode::Enforce);
        let message =
            format!("{object} {}shows no Azure identity", if enforces { "is in enforce mode, and " } else { "" });
        checks.fail_or_warn(enforces, name, ReasonCode::IdentityMissing.with(message), fix);
    }
}

pub fn check(installation: &Installation<'_>, checks: &mut Checks) {
    installation.reaper.iter().for_each(|reaper| workload("reaper", reaper, installation, checks));
    let store = &installation.session.store;
    match &installation.session.ledger_error {
        Some(error @ reaper::Error::NewerLedger(_)) => {
            return checks.fail("ledger", error.notice(), "Use the version that wrote it.").run(None);
        }
        Some(error) => return checks.skip("last sweep", error),
        None => {}
    }
    for warning in &store.controls.warnings {
        checks.warn(
            "ledger",
            warning.clone(),
            "Correct or remove an invalid annotation. The next sweep replaces a damaged ledger.",
        );
    }
    if let Some(reason) = &store.controls.paused {
        checks
            .warn("reaper", ReasonCode::Paused.with(format!("it is paused ({reason})")), "Resume it:")
            .run(controls::resume_command(installation.namespace));
    }
    if let Some(open) = installation.inspection.and_then(|inspection| inspection.report.breaker_open.as_ref()) {
        checks
            .warn(
                "reaper",
                ReasonCode::BreakerOpen.with(&open.message),
                "Review the held deletes with `status`, and then approve them:",
            )
            .run(open.command(installation.namespace));
    }
    for (kind, refusal) in &store.ledger.refusals {
        let plural = format!("{}s", kind.noun().to_lowercase());
        let fix = format!(
            "Add \"{plural}\" to `delete` of the Terraform module, or assign the reaper's identity the delete-{plural} role of \
             manifests/azure. Or put those rules in observe mode."
        );
        checks.fail(
            "reaper",
            ReasonCode::DeletesRefused.with(format!(
                "Azure refuses its deletes of {}s: {}",
                kind.noun(),
                refusal.error
            )),
            fix,
        );
    }
    last_sweep(installation, checks);
}

fn last_sweep(installation: &Installation<'_>, checks: &mut Checks) {
    let (summary, now) = (&installation.session.store.summary, installation.session.cluster.now());
    let fix = "To find out why, check its pods and their logs:";
    match (summary.at, summary.errors.first()) {
        (None, _) if installation.reaper.is_some() => checks
            .fail(
                "last sweep",
                ReasonCode::NoSweepFinished.with("the reaper is installed, and has never finished a sweep"),
                fix,
            )
            .run(installation.logs("reaper")),
        (None, _) => {
            let message = format!(
                "no reaper has run in the namespace {}, so nothing is cleaned up automatically",
                installation.namespace
            );
            checks.fail_or_warn(
                installation.gate.is_none(),
                "last sweep",
                ReasonCode::NotInstalled.with(message),
                format!("{REINSTALL} If it runs in another namespace, pass --namespace."),
            );
        }
        (Some(at), _) if time::between(at, now) > SWEEP_OVERDUE => {
            checks
                .fail("last sweep", ReasonCode::SweepOverdue.with(format!("it was {} ago", time::age(at, now))), fix)
                .run(installation.logs("reaper"));
        }
        (Some(at), Some(error)) => {
            let fix = "Fix that error. The reaper uses its own Azure identity and service account, not yours.";
            checks
                .fail(
                    "last sweep",
                    ReasonCode::SweepHadErrors.with(format!("{} ago, with an error: {error}", time::age(at, now))),
                    fix,
                )
                .run(installation.logs("reaper"));
        }
        (Some(at), None) => {
            let policy = installation.session.store.ledger.policy.clone().unwrap_or_default();
            let enforced = Rule::acting().filter(|rule| policy.enforces(*rule)).count();
            checks.ok(
                "last sweep",
                format!(
                    "{} ago and complete, enforcing {enforced} of {} rules",
                    time::age(at, now),
                    Rule::acting().count()
                ),
            );
        }
    }
}
