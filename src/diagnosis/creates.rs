//! Decides whether a NodePool's failed creates are still the reason that it gets no nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{
    Diagnosis, Inputs,
    pods::REACTS_WITHIN,
    pools::{Pool, SETTLES_WITHIN, pool_of},
    remedies,
};
use crate::{
    facts::Facts,
    model::{
        cluster::NodeClaim,
        command::Command,
        failure::{Detail, Failure},
        kind::Kind,
        reason::ReasonCode,
        rule::Rule,
        symptoms::Said,
    },
    util::{
        text::{count, some_of},
        time,
    },
};

/// One or two failures are ordinary: Karpenter then tries another zone or size.
const LOOP: usize = 3;
const LOOP_ENDS_AFTER: Duration = Duration::from_mins(15);

pub const ERROR_LEAD: &str = "The error is: ";

/// One NodeClaim whose create failed.
pub struct Attempt<'a> {
    claim: &'a str,
    failure: Failure,
    count: usize,
    first: Timestamp,
    pub last: Timestamp,
    /// Set if the NodeClaim still exists and shows the failure.
    live: Option<&'a NodeClaim>,
}

/// From Karpenter's Events, and from the NodeClaims that are being created. Each comes with the name of its NodePool.
pub fn attempts(Inputs { facts, symptoms, .. }: Inputs<'_>) -> impl Iterator<Item = (&str, Attempt<'_>)> {
    let mut by_claim = BTreeMap::<&str, Attempt<'_>>::new();
    for event in &symptoms.events {
        let Said::CreateFailed(failure) = &event.said else { continue };
        let (claim, count, first, last) = (event.name.as_str(), event.count, event.first, event.last);
        if by_claim.get(claim).is_none_or(|known| known.last < last) {
            by_claim.insert(claim, Attempt { claim, failure: (**failure).clone(), count, first, last, live: None });
        }
    }
    for claim in facts.cluster.claims().filter(|claim| claim.is_creating()) {
        let Some(failure) = failure_of(claim, facts) else { continue };
        let (name, created) = (claim.meta.name.as_str(), claim.meta.created);
        by_claim
            .insert(name, Attempt { claim: name, failure, count: 1, first: created, last: created, live: Some(claim) });
    }
    by_claim.into_values().filter_map(move |attempt| Some((pool_of(attempt.claim, facts)?, attempt)))
}

/// Uses only what the rules have already read from Azure.
pub fn failure_of<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Option<Failure> {
    if claim.provider_id.is_none() {
        return claim.launch_error.as_deref().cloned();
    }
    let vm = facts.vm_of(claim).ok().and_then(|status| status.existing());
    let of_machine = || facts.machine_of(claim).ok()?.filter(|machine| machine.state.is("Failed"))?.error.as_ref();
    let error = || vm.and_then(|vm| vm.error.as_ref()).or_else(of_machine).map(Failure::of_azure);
    vm.and_then(|vm| vm.bootstrap_error.as_deref().cloned()).or_else(error)
}

/// Whether a NodeClaim that shows this failure is proof enough, without a loop or a waiting pod.
fn is_lasting(attempt: &Attempt<'_>, facts: &Facts<'_>) -> bool {
    attempt.live.is_some_and(|claim| match attempt.failure.code {
        ReasonCode::NoCapacity | ReasonCode::SizeUnavailable => false,
        ReasonCode::LaunchFailed => claim.provider_id.is_none() && facts.age(claim.meta.created) > REACTS_WITHIN,
        _ => true,
    })
}

pub fn cause(pool: &Pool<'_>, Inputs { facts, .. }: Inputs<'_>) -> Option<Diagnosis> {
    let success = pool.last_success();
    // A node of another size may have joined since, while the pods that need this size still wait.
    let is_open = |it: &&Attempt<'_>| {
        is_lasting(it, facts)
            || success.is_none_or(|at| it.last >= at)
            || pool.no_offering_since.is_some_and(|since| since <= it.last)
    };
    let open: Vec<_> = pool.attempts.iter().filter(is_open).collect();
    let (first, last) = (open.iter().map(|it| it.first).min()?, open.iter().map(|it| it.last).max()?);
    let attempts: usize = open.iter().map(|it| it.count).sum();
    let telling = open.iter().max_by_key(|it| (is_lasting(it, facts), !it.failure.is_vague(), it.last))?;

    let is_recent = facts.age(last) < LOOP_ENDS_AFTER;
    let failed: BTreeSet<_> = open.iter().map(|it| it.claim).collect();
    let has_new_try = pool.creating().any(|claim| !failed.contains(claim.meta.name.as_str()));
    // Several creates of one scale-up can fail together, and their replacements then try another zone.
    let is_one_round = telling.failure.code == ReasonCode::NoCapacity
        && time::between(first, last) < REACTS_WITHIN
        && pool.pods_since.is_none_or(|since| facts.age(since) < SETTLES_WITHIN * 2);
    let is_loop = attempts >= LOOP
        && is_recent
        && !is_one_round
        && (facts.age(last) < SETTLES_WITHIN * 2 || pool.pods_since.is_some());
    // A pod that came long after the failure may wait for another reason.
    let waits_since_then = |since| facts.age(since) >= SETTLES_WITHIN && (is_recent || since <= last);
    let is_needed = pool.pods_since.is_some_and(waits_since_then)
        || pool.lacks_replicas() && (attempts >= LOOP || facts.age(first) >= SETTLES_WITHIN);
    if !(is_lasting(telling, facts) || is_loop || is_needed && !has_new_try) {
        return None;
    }

    let failure = &telling.failure;
    let (remedy, mut commands) = remedies::for_failure(failure);
    commands.extend(
        telling
            .live
            .filter(|_| failure.code == ReasonCode::BootstrapFailed)
            .and_then(|it| remedies::boot_log(it, facts)),
    );
    if commands.is_empty() {
        commands.push(Command::kubectl(&["describe", "nodepool", pool.name]));
    }
    let mut cause = pool.diagnosis(failure.code, first, &remedies::predicate(failure)).remedy(remedy, commands);
    cause.attempts = Some(format!("{} in {}", count(attempts, "failed attempt"), time::age(first, facts.cluster.at)));
    cause = cause.detail(format!("{ERROR_LEAD}{failure}"));
    cause =
        placements(&open, facts).into_iter().chain(remedies::exit_code_meaning(failure)).fold(cause, Diagnosis::detail);

    let is_leak = |rule, kind| rule == Rule::OrphanNic && kind == Kind::Nic;
    let leaks: Vec<_> = pool.findings.iter().filter(|it| is_leak(it.rule, it.subject.kind)).collect();
    if !leaks.is_empty() && open.iter().any(|it| it.live.is_none()) {
        cause = cause.detail(format!("These attempts also leaked {}", count(leaks.len(), "NIC")));
        cause.effects.extend(leaks.iter().map(|finding| finding.key()));
    }
    let mut cause = pool.explain_creates(Diagnosis { failure: Some(failure.clone()), ..cause });
    // After one failed allocation, the next NodeClaim may well get a VM in another zone.
    if failure.code == ReasonCode::NoCapacity && attempts < LOOP {
        cause.overrules.clear();
    }
    Some(cause)
}

/// The sizes and zones for which Azure had no capacity. Karpenter's message often names only one of the two, and the
/// NodeClaim's labels have both.
fn placements(attempts: &[&Attempt<'_>], facts: &Facts<'_>) -> Option<String> {
    let mut tried: Vec<_> = attempts
        .iter()
        .filter_map(|attempt| {
            let Detail::Placement { size, zone } = &attempt.failure.detail else { return None };
            let claim = facts.cluster.claim(attempt.claim);
            let size = size.as_ref().or(claim.and_then(|claim| claim.meta.vm_size.as_ref()));
            match (size, zone.as_ref().or(claim.and_then(|claim| claim.zone.as_ref()))) {
                (Some(size), Some(zone)) => Some(format!("{size} in zone {zone}")),
                (size, zone) => size.cloned().or(zone.map(|zone| format!("zone {zone}"))),
            }
        })
        .collect();
    tried.sort_unstable();
    tried.dedup();
    (!tried.is_empty()).then(|| format!("Karpenter has tried {}", some_of(tried, 4)))
}
