//! The reaper: whether it runs, and what its last sweep says.

use super::{Checks, Patient, REINSTALL};
use crate::{
    cli::inquiry::SWEEP_OVERDUE,
    cluster::{Cluster, inspect::Workload},
    model::{finding::Rule, text, time},
    reaper::{self, plan::Hold},
};

/// Notes only what is wrong with it.
pub fn workload(name: &'static str, workload: &Workload, patient: &Patient<'_>, checks: &mut Checks) {
    let (object, namespace) = (text::quote(&workload.name), patient.namespace);
    if workload.is_stopped {
        let command = match workload.name.starts_with("cronjob") {
            true => format!(r#"kubectl patch -n {namespace} {object} -p '{{"spec":{{"suspend":false}}}}'"#),
            false => format!("kubectl scale -n {namespace} {object} --replicas=2"),
        };
        checks.fail(name, format!("{object} is suspended or scaled to zero"), "Start it again:").run(command);
    }
    if !workload.has_identity {
        let fix =
            "Give the chart this component's client ID, so that its pods get workload identity: see docs/install.md.";
        checks.warn(name, format!("{object} shows no Azure identity"), fix);
    }
}

pub fn check(patient: &Patient<'_>, checks: &mut Checks) {
    patient.reaper.iter().for_each(|reaper| workload("reaper", reaper, patient, checks));
    let store = &patient.access.store;
    match &patient.access.ledger_error {
        Some(error @ reaper::Error::NewerLedger(_)) => {
            return checks.fail("ledger", error, "Use the version that wrote it.").run(None);
        }
        Some(error) => return checks.skip("last sweep", error),
        None => {}
    }
    for warning in &store.controls.warnings {
        checks.warn("ledger", warning, "Correct or remove what it names, unless the next sweep does.");
    }
    if let Some(reason) = &store.controls.paused {
        checks
            .warn("reaper", format!("it is paused ({reason})"), "Resume it:")
            .run(Hold::Pause(String::new()).command(patient.namespace).map(|command| command.to_string()));
    }
    if let Some(trip) = patient.inquiry.and_then(|inquiry| inquiry.report.trip.as_ref()) {
        checks
            .warn("reaper", &trip.message, "Look at them with `status`, and then approve them:")
            .run(trip.command.to_string());
    }
    for (kind, refusal) in &store.ledger.refusals {
        let fix =
            "Assign the reaper's identity the delete role of manifests/azure, or put those rules in observe mode.";
        checks.fail("reaper", format!("Azure refuses its deletes of {}s: {}", kind.noun(), refusal.error), fix);
    }
    last_sweep(patient, checks);
}

fn last_sweep(patient: &Patient<'_>, checks: &mut Checks) {
    let (summary, now) = (&patient.access.store.summary, patient.access.cluster.now());
    let look = "Its pods and their logs say why:";
    match (summary.at, summary.errors.first()) {
        (None, _) if patient.reaper.is_some() => checks
            .fail("last sweep", "the reaper is installed, and has never finished a sweep", look)
            .run(patient.logs("reaper")),
        (None, _) => {
            let message =
                format!("no reaper has run in the namespace {}, so nothing ends by itself", patient.namespace);
            checks.lack(
                patient.gate.is_none(),
                "last sweep",
                message,
                format!("{REINSTALL} If it runs in another namespace, pass --namespace."),
            );
        }
        (Some(at), _) if time::between(at, now) > SWEEP_OVERDUE => {
            checks.fail("last sweep", format!("it was {} ago", time::age(at, now)), look).run(patient.logs("reaper"));
        }
        (Some(at), Some(error)) => {
            let fix = "Mend what it names, for the reaper's own identity and service account.";
            checks
                .fail("last sweep", format!("{} ago, with an error: {error}", time::age(at, now)), fix)
                .run(patient.logs("reaper"));
        }
        (Some(at), None) => {
            let policy = patient.access.store.ledger.policy.clone().unwrap_or_default();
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
