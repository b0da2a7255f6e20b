//! The gate: how it is registered, its certificate, and whether the API server really reaches it.

use k8s_openapi::api::admissionregistration::v1::{ValidatingWebhook, ValidatingWebhookConfiguration};

use super::{Checks, Patient, REINSTALL};
use crate::{
    cluster::Cluster,
    model::{cluster::Meta, finding::Kind, keys, text, time},
    reaper::evidence::Kin,
    tls,
};

/// The chart's condition that keeps a claim with no providerID from the gate.
const LAUNCHED: &str = "oldObject.?status.?providerID.orValue('') != ''";

pub async fn check(patient: &Patient<'_>, name: Option<&str>, checks: &mut Checks) {
    let configuration = match patient.access.cluster.webhook_configuration(name).await {
        Ok(Some(configuration)) => configuration,
        Err(failure) => {
            return checks.skip("gate", format!("cannot read its ValidatingWebhookConfiguration: {failure}"));
        }
        Ok(None) => {
            // A reaper on its own is a choice that the chart offers.
            let is_expected = name.is_some()
                || patient.gate.is_some()
                || (patient.reaper.is_none() && patient.access.store.summary.at.is_none());
            checks.lack(
                is_expected,
                "gate",
                "it has no ValidatingWebhookConfiguration, so any finalizer can be stripped",
                REINSTALL,
            );
            return;
        }
    };
    let entries = configuration.webhooks.as_deref().unwrap_or_default();
    let before = checks.0.len();
    registration(&configuration, entries, checks);
    patient.gate.iter().for_each(|gate| super::reaper::workload("gate", gate, patient, checks));
    service(entries, patient, checks).await;
    if checks.0.len() == before {
        checks.ok("gate", "registered for releases of claims and Nodes, and never in the way of scale-up");
    }
    certificate(entries, patient, checks).await;
    for kind in [Kind::Claim, Kind::Node] {
        probe(kind, patient, checks).await;
    }
}

fn covers(entry: &ValidatingWebhook, resource: &str) -> bool {
    entry.rules.iter().flatten().any(|rule| {
        rule.resources.iter().flatten().any(|listed| listed == resource)
            && rule.operations.iter().flatten().any(|operation| operation == "UPDATE" || operation == "*")
    })
}

fn mentions(entry: &ValidatingWebhook, word: &str) -> bool {
    entry.match_conditions.iter().flatten().any(|condition| condition.expression.contains(word))
}

fn registration(configuration: &ValidatingWebhookConfiguration, entries: &[ValidatingWebhook], checks: &mut Checks) {
    // The entry that records overrides sees too little to guard anything.
    let guards =
        |resource| entries.iter().any(|entry| !entry.name.starts_with("overrides.") && covers(entry, resource));
    let unguarded: Vec<_> = ["nodeclaims", "nodeclaims/status", "nodes", "nodes/status"]
        .into_iter()
        .filter(|resource| !guards(resource))
        .collect();
    if !unguarded.is_empty() {
        checks.fail("gate", format!("updates of {} do not reach it", unguarded.join(", ")), REINSTALL);
    }
    for entry in entries.iter().filter(|entry| entry.failure_policy.as_deref() != Some("Ignore")) {
        let harm = if covers(entry, "nodes") || covers(entry, "nodes/status") {
            "on Nodes, so while the gate is down their pods and volumes can't move"
        } else if !mentions(entry, LAUNCHED) {
            "on claims with no providerID, so while the gate is down scale-up freezes"
        } else if !mentions(entry, keys::OVERRIDE) {
            "on overridden claims, so the override won't work while the gate is down"
        } else {
            continue;
        };
        checks.fail("gate", format!("the entry {} fails closed {harm}", entry.name), REINSTALL);
    }
    let judges_claims =
        |entry: &&ValidatingWebhook| !entry.name.starts_with("overrides.") && covers(entry, "nodeclaims");
    if let Some(entry) = entries.iter().filter(judges_claims).find(|entry| !mentions(entry, "nodeClassRef")) {
        let message =
            format!("the entry {} also receives the NodeClaims of other provisioners, such as KAITO", entry.name);
        checks.warn("gate", message, REINSTALL);
    }
    let opt_out = configuration
        .metadata
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get("admissions.enforcer/disabled"));
    if opt_out.is_none_or(|value| value != "true") {
        let name = text::quote(configuration.metadata.name.as_deref().unwrap_or_default());
        checks
            .warn(
                "gate",
                "AKS will rewrite its configuration, which breaks Helm upgrades and GitOps",
                "Opt out of the admissions enforcer:",
            )
            .run(format!(
                "kubectl annotate --overwrite validatingwebhookconfiguration {name} admissions.enforcer/disabled=true"
            ));
    }
}

async fn service(entries: &[ValidatingWebhook], patient: &Patient<'_>, checks: &mut Checks) {
    let Some(service) = entries.iter().find_map(|entry| entry.client_config.service.as_ref()) else { return };
    if service.namespace != patient.namespace {
        let message = format!(
            "it is installed in the namespace {}, and these checks looked in {}",
            service.namespace, patient.namespace
        );
        checks.fail("gate", message, format!("Pass --namespace {}.", service.namespace));
    }
    if patient.access.cluster.has_service(&service.namespace, &service.name).await == Ok(false) {
        checks.fail("gate", format!("its Service {}/{} does not exist", service.namespace, service.name), REINSTALL);
    }
}

async fn certificate(entries: &[ValidatingWebhook], patient: &Patient<'_>, checks: &mut Checks) {
    let now = patient.access.cluster.now();
    let renew = "The gate or cert-manager keeps it current, and the gate's log says why that fails. A Secret of your own you renew yourself.";
    let mut fail = |message: String| checks.fail("certificate", message, renew).run(patient.logs("gate"));
    let bundle = |entry: &ValidatingWebhook| entry.client_config.ca_bundle.clone().unwrap_or_default().0;
    for entry in entries {
        match tls::validity_of(&bundle(entry)) {
            Err(_) if bundle(entry).is_empty() => return fail(format!("the caBundle of {} is empty", entry.name)),
            Err(why) => return fail(format!("the caBundle of {} is {why}", entry.name)),
            Ok(all) if all.iter().all(|(_, end)| *end <= now) => {
                return fail(format!("every CA in the caBundle of {} has expired", entry.name));
            }
            Ok(_) => {}
        }
    }
    let Some(secret) = patient.gate.and_then(|gate| gate.secret.as_ref()) else {
        return checks.ok("certificate", "each caBundle has a CA that is valid");
    };
    let chain = match patient.access.cluster.certificate(secret).await {
        Ok(Some(chain)) => chain,
        Ok(None) => return fail(format!("the Secret {secret} is missing, or has no tls.crt")),
        Err(failure) => {
            return checks.skip("certificate", format!("cannot read the Secret {secret}: {}", failure.headline));
        }
    };
    let (start, end) =
        match tls::validity_of(tls::pem_text(&chain).as_bytes()).map(|all| all.first().copied().unwrap_or_default()) {
            Ok((_, end)) if end <= now => {
                return fail(format!("the certificate in the Secret {secret} expired {} ago", time::age(end, now)));
            }
            Ok(validity) => validity,
            Err(why) => return fail(format!("tls.crt of the Secret {secret} is {why}")),
        };
    for (entry, service) in entries.iter().filter_map(|entry| Some((entry, entry.client_config.service.as_ref()?))) {
        if let Err(why) = tls::verify(&chain, &bundle(entry), &format!("{}.{}.svc", service.name, service.namespace)) {
            return fail(format!(
                "the caBundle of {} does not vouch for the certificate in the Secret {secret}: {why}",
                entry.name
            ));
        }
    }
    let message = format!("trusted by each caBundle, and valid for another {}", time::age(now, end));
    // Renewal is due when a third of its life is left.
    if time::between(now, end) < time::between(start, end) / 6 {
        checks
            .warn("certificate", format!("{message}: it should have been renewed by now"), renew)
            .run(patient.logs("gate"));
    } else {
        checks.ok("certificate", message);
    }
}

/// A claim or Node whose release the gate must object to, since its VM is running.
fn specimen<'a>(kind: Kind, patient: &Patient<'a>) -> Option<&'a Meta> {
    let world = patient.inquiry?.survey.world(&patient.access.reaper);
    world.cluster.claims().filter(|claim| world.settings.vm_of(claim).is_some()).find_map(|claim| {
        let node = world
            .cluster
            .nodes_of(&Kin::of_claim(claim))
            .into_iter()
            .find(|node| world.any_live(&[node]) == Ok(true))?;
        let object = if kind == Kind::Claim { &claim.meta } else { &node.meta };
        (object.has_karpenter_finalizer() && !object.is_deleting() && object.overridden.is_none()).then_some(object)
    })
}

/// Only the gate's own words in the answer show that the review reached it.
async fn probe(kind: Kind, patient: &Patient<'_>, checks: &mut Checks) {
    let name = if kind == Kind::Claim { "reach, claims" } else { "reach, Nodes" };
    let Some(object) = specimen(kind, patient) else {
        return checks.skip(name, "there is no healthy Karpenter node to try a release on");
    };
    let answer = patient.access.cluster.try_release(object).await;
    let said = match &answer {
        Ok(warnings) => warnings.iter().find(|warning| warning.contains("nodeclaim-guard")).map(String::as_str),
        Err(failure) => failure
            .detail
            .split_once("denied the request: ")
            .filter(|(who, _)| who.contains("nodeclaim-guard"))
            .map(|(_, why)| why),
    };
    let way = "Check that the gate's pods are ready, and that any NetworkPolicy admits the konnectivity agents in kube-system.";
    let pods = format!("kubectl get pods -n {} -l app.kubernetes.io/component=gate", patient.namespace);
    let quoted = |said: &str, from: &str| {
        said.find(from)
            .and_then(|at| said.get(at..))
            .unwrap_or(said)
            .split(" Try again")
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    match (said, &answer) {
        (Some(said), _) if said.contains("cannot confirm") => {
            let message = format!("the gate answers, but {}", quoted(said, "cannot confirm"));
            checks
                .fail(name, message, "Give the gate's identity the read role, and check its way to Azure.")
                .run(patient.logs("gate"));
        }
        (Some(said), _) if said.contains("not checked") => {
            let fix = "Set the gate's subscription and node resource group to those of the Nodes, or leave both to discovery.";
            checks.fail(
                name,
                format!("the gate answers, but takes {} for another cluster's and lets it go", object.name),
                fix,
            );
        }
        (Some(_), Ok(_)) => {
            checks.ok(name, "a dry-run release reached the gate, which is in observe mode and would have denied it")
        }
        (Some(_), Err(_)) => checks.ok(name, "a dry-run release reached the gate, which denied it"),
        (None, Ok(_)) => checks
            .fail(
                name,
                "a dry-run release went through with no word from the gate: it is not reached, and fails open",
                way,
            )
            .run(pods),
        (None, Err(failure)) if failure.detail.contains("failed calling webhook") => {
            checks.fail(name, &failure.detail, way).run(pods)
        }
        (None, Err(failure)) if failure.detail.contains("denied") => {
            let fix = "Exempt Karpenter and the reaper from that policy, or neither can release it.";
            checks.warn(name, format!("something else refuses the release: {}", failure.detail), fix);
        }
        (None, Err(failure)) => checks.skip(name, format!("cannot try a release: {failure}")),
    }
}
