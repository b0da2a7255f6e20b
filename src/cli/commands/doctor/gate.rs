//! The gate: how it is registered, its certificate, and whether the API server really reaches it.

use k8s_openapi::api::admissionregistration::v1::{ValidatingWebhook, ValidatingWebhookConfiguration};

use crate::{
    cli::commands::doctor::{Checks, Installation, REINSTALL},
    cluster::Cluster,
    facts::RelatedNames,
    model::{cluster::Meta, command::Command, keys, kind::Kind, reason::ReasonCode},
    tls,
    util::time,
};

/// The chart's condition that keeps a NodeClaim with no providerID from reaching the gate.
const LAUNCHED: &str = "oldObject.?status.?providerID.orValue('') != ''";

pub async fn check(installation: &Installation<'_>, name: Option<&str>, checks: &mut Checks) {
    let configuration = match installation.session.cluster.webhook_configuration(name).await {
        Ok(Some(configuration)) => configuration,
        Err(failure) => {
            return checks.skip("gate", format!("cannot read its ValidatingWebhookConfiguration: {failure}"));
        }
        Ok(None) => {
            // The chart can install the reaper without the gate.
            let is_expected = name.is_some()
                || installation.gate.is_some()
                || (installation.reaper.is_none() && installation.session.store.summary.at.is_none());
            checks.fail_or_warn(
                is_expected,
                "gate",
                ReasonCode::NotInstalled
                    .with("it has no ValidatingWebhookConfiguration, so any finalizer can be removed by hand"),
                REINSTALL,
            );
            return;
        }
    };
    let entries = configuration.webhooks.as_deref().unwrap_or_default();
    let before = checks.0.len();
    registration(&configuration, entries, checks);
    installation.gate.iter().for_each(|gate| super::reaper::workload("gate", gate, installation, checks));
    service(entries, installation, checks).await;
    if checks.0.len() == before {
        checks.ok("gate", "registered for releases of NodeClaims and Nodes, and cannot block scale-up");
    }
    certificate(entries, installation, checks).await;
    for kind in [Kind::NodeClaim, Kind::Node] {
        probe(kind, installation, checks).await;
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
    // The entry that records overrides receives only overridden objects, so it protects nothing.
    let guards =
        |resource| entries.iter().any(|entry| !entry.name.starts_with("overrides.") && covers(entry, resource));
    let unguarded: Vec<_> = ["nodeclaims", "nodeclaims/status", "nodes", "nodes/status"]
        .into_iter()
        .filter(|resource| !guards(resource))
        .collect();
    if !unguarded.is_empty() {
        checks.fail(
            "gate",
            ReasonCode::WebhookIncomplete.with(format!("updates of {} do not reach it", unguarded.join(", "))),
            REINSTALL,
        );
    }
    for entry in entries.iter().filter(|entry| entry.failure_policy.as_deref() != Some("Ignore")) {
        let harm = if covers(entry, "nodes") || covers(entry, "nodes/status") {
            "on Nodes, so while the gate is down their pods and volumes can't move"
        } else if !mentions(entry, LAUNCHED) {
            "on NodeClaims with no providerID, so while the gate is down scale-up freezes"
        } else if !mentions(entry, keys::OVERRIDE) {
            "on overridden NodeClaims, so the override won't work while the gate is down"
        } else {
            continue;
        };
        checks.fail(
            "gate",
            ReasonCode::WebhookFailsClosed.with(format!("the entry {} fails closed {harm}", entry.name)),
            REINSTALL,
        );
    }
    let judges_claims =
        |entry: &&ValidatingWebhook| !entry.name.starts_with("overrides.") && covers(entry, "nodeclaims");
    if let Some(entry) = entries.iter().filter(judges_claims).find(|entry| !mentions(entry, "nodeClassRef")) {
        let message =
            format!("the entry {} also receives the NodeClaims of other provisioners, such as KAITO", entry.name);
        checks.warn("gate", ReasonCode::OtherProvisioner.with(message), REINSTALL);
    }
    let opt_out = configuration
        .metadata
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get("admissions.enforcer/disabled"));
    if opt_out.is_none_or(|value| value != "true") {
        let name = configuration.metadata.name.as_deref().unwrap_or_default();
        let annotate = Command::kubectl(&["annotate", "--overwrite", "validatingwebhookconfiguration", name]);
        checks
            .warn(
                "gate",
                ReasonCode::AdmissionsEnforcerOn
                    .with("AKS will rewrite its configuration, which breaks Helm upgrades and GitOps"),
                "Opt out of the admissions enforcer:",
            )
            .run(annotate.with(&["admissions.enforcer/disabled=true"]));
    }
}

async fn service(entries: &[ValidatingWebhook], installation: &Installation<'_>, checks: &mut Checks) {
    let Some(service) = entries.iter().find_map(|entry| entry.client_config.service.as_ref()) else { return };
    if service.namespace != installation.namespace {
        let message = format!(
            "it is installed in the namespace {}, and these checks looked in {}",
            service.namespace, installation.namespace
        );
        checks.fail(
            "gate",
            ReasonCode::InstalledElsewhere.with(message),
            format!("Pass --namespace {}.", service.namespace),
        );
    }
    if installation.session.cluster.has_service(&service.namespace, &service.name).await == Ok(false) {
        checks.fail(
            "gate",
            ReasonCode::ServiceMissing
                .with(format!("its Service {}/{} does not exist", service.namespace, service.name)),
            REINSTALL,
        );
    }
}

async fn certificate(entries: &[ValidatingWebhook], installation: &Installation<'_>, checks: &mut Checks) {
    let now = installation.session.cluster.now();
    let renew = "The gate or cert-manager keeps it current, and the gate's log says why that fails. If you supplied the Secret, renew it yourself.";
    let mut fail = |code: ReasonCode, message: String| {
        checks.fail("certificate", code.with(message), renew).run(installation.logs("gate"))
    };
    let bundle = |entry: &ValidatingWebhook| entry.client_config.ca_bundle.clone().unwrap_or_default().0;
    for entry in entries {
        match tls::validity_of(&bundle(entry)) {
            Err(_) if bundle(entry).is_empty() => {
                return fail(ReasonCode::CertificateMissing, format!("the caBundle of {} is empty", entry.name));
            }
            Err(why) => {
                return fail(ReasonCode::InvalidCertificate, format!("the caBundle of {} is {why}", entry.name));
            }
            Ok(all) if all.iter().all(|(_, end)| *end <= now) => {
                return fail(
                    ReasonCode::CertificateExpired,
                    format!("every CA in the caBundle of {} has expired", entry.name),
                );
            }
            Ok(_) => {}
        }
    }
    let Some(secret) = installation.gate.and_then(|gate| gate.secret.as_ref()) else {
        return checks.ok("certificate", "each caBundle has a CA that is valid");
    };
    let chain = match installation.session.cluster.certificate(secret).await {
        Ok(Some(chain)) => chain,
        Ok(None) => {
            return fail(ReasonCode::CertificateMissing, format!("the Secret {secret} is missing, or has no tls.crt"));
        }
        Err(failure) => {
            return checks.skip("certificate", format!("cannot read the Secret {secret}: {}", failure.headline));
        }
    };
    let (start, end) = match tls::validity_of(tls::pem_text(&chain).as_bytes())
        .map(|all| all.first().copied().unwrap_or_default())
    {
        Ok((_, end)) if end <= now => {
            return fail(
                ReasonCode::CertificateExpired,
                format!("the certificate in the Secret {secret} expired {} ago", time::age(end, now)),
            );
        }
        Ok(validity) => validity,
        Err(why) => return fail(ReasonCode::InvalidCertificate, format!("tls.crt of the Secret {secret} is {why}")),
    };
    for (entry, service) in entries.iter().filter_map(|entry| Some((entry, entry.client_config.service.as_ref()?))) {
        if let Err(why) = tls::verify(&chain, &bundle(entry), &format!("{}.{}.svc", service.name, service.namespace)) {
            return fail(
                ReasonCode::CertificateUntrusted,
                format!("the caBundle of {} does not trust the certificate in the Secret {secret}: {why}", entry.name),
            );
        }
    }
    let message = format!("trusted by each caBundle, and valid for another {}", time::age(now, end));
    // Renewal is due when a third of its life is left.
    if time::between(now, end) < time::between(start, end) / 6 {
        checks
            .warn(
                "certificate",
                ReasonCode::RenewalOverdue.with(format!("{message}: it should have been renewed by now")),
                renew,
            )
            .run(installation.logs("gate"));
    } else {
        checks.ok("certificate", message);
    }
}

/// A NodeClaim or Node whose release the gate must deny, since its VM is running.
fn healthy_object<'a>(kind: Kind, installation: &Installation<'a>) -> Option<&'a Meta> {
    let facts = installation.inspection?.observation.facts(&installation.session.reaper.policy);
    facts.cluster.claims().filter(|claim| facts.settings.vm_of(claim).is_some()).find_map(|claim| {
        let node = facts
            .cluster
            .nodes_of(&RelatedNames::of_claim(claim))
            .into_iter()
            .find(|node| facts.any_live(&[node]) == Ok(true))?;
        let object = if kind == Kind::NodeClaim { &claim.meta } else { &node.meta };
        (object.has_karpenter_finalizer() && !object.is_deleting() && object.overridden.is_none()).then_some(object)
    })
}

/// The reason code in the gate's answer, and the cause that follows it. A gate of version 0.1.0 sends no code.
fn code_and_cause(answer: &str) -> (ReasonCode, &str) {
    let old_phrases = [("cannot confirm", ReasonCode::VmUnconfirmed), ("not checked", ReasonCode::OutOfScope)];
    let old = || old_phrases.into_iter().find(|(phrase, _)| answer.contains(phrase)).map(|(_, code)| code);
    let cause = answer.split_once("] ").map_or(answer, |(_, cause)| cause);
    (
        ReasonCode::find_in(answer).or_else(old).unwrap_or(ReasonCode::Unknown),
        cause.split(" Try again").next().unwrap_or(cause),
    )
}

/// Only the gate's own words in the answer show that the review reached it.
async fn probe(kind: Kind, installation: &Installation<'_>, checks: &mut Checks) {
    let name = if kind == Kind::NodeClaim { "reach, claims" } else { "reach, Nodes" };
    let Some(object) = healthy_object(kind, installation) else {
        return checks.skip(name, "there is no healthy Karpenter node to try a release on");
    };
    let answer = installation.session.cluster.try_release(object).await;
    let said = match &answer {
        Ok(warnings) => warnings.iter().find(|warning| warning.contains("nodeclaim-guard")).map(String::as_str),
        Err(failure) => failure
            .detail
            .split_once("denied the request: ")
            .filter(|(who, _)| who.contains("nodeclaim-guard"))
            .map(|(_, why)| why),
    };
    let way = "Check that the gate's pods are ready, and that any NetworkPolicy admits the konnectivity agents in kube-system.";
    let pods =
        Command::kubectl(&["get", "pods", "-n", installation.namespace, "-l", "app.kubernetes.io/component=gate"]);
    match (said.map(code_and_cause), &answer) {
        (Some((code @ (ReasonCode::VmUnconfirmed | ReasonCode::ClientThrottled), cause)), _) => {
            let fix = "Give the gate's identity the read role, and check its network path to Azure.";
            checks.fail(name, code.with(format!("the gate answers, but {cause}")), fix).run(installation.logs("gate"));
        }
        (Some((ReasonCode::OutOfScope, _)), _) => {
            let fix = "Set the gate's subscription and node resource group to those of the Nodes, or set neither.";
            checks.fail(name, ReasonCode::OutOfScope.with(format!("the gate answers, but takes {} for another cluster's and allows it", object.name)), fix);
        }
        (Some(_), Ok(_)) => {
            checks.ok(name, "a dry-run release reached the gate, which is in observe mode and would have denied it")
        }
        (Some(_), Err(_)) => checks.ok(name, "a dry-run release reached the gate, which denied it"),
        (None, Ok(_)) => checks
            .fail(
                name,
                ReasonCode::WebhookUnreachable.with("a dry-run release went through without an answer from the gate, so the gate is not reached and fails open"),
                way,
            )
            .run(pods),
        (None, Err(failure)) if failure.code == ReasonCode::WebhookUnreachable => {
            checks.fail(name, failure.notice(&failure.detail), way).run(pods)
        }
        (None, Err(failure)) if failure.code == ReasonCode::AdmissionDenied => {
            let fix = "Exempt Karpenter and the reaper from that policy, or neither can release it.";
            checks.warn(name, failure.notice(format!("something else refuses the release: {}", failure.detail)), fix);
        }
        (None, Err(failure)) => checks.skip(name, format!("cannot try a release: {failure}")),
    }
}
