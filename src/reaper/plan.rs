//! Decides: holds the survey against the ledger, and says of each finding what happens to it now. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    evidence::{Gap, World},
    fate,
    ledger::{self, Controls, Entry, Ledger},
    policy::Policy,
    safety::breaker::{self, Trip},
    survey::Survey,
};
use crate::model::{
    command::Command,
    finding::{Exemption, Finding, Kind, Rule, State},
    id::{MachineId, Name, ResourceType},
    keys, time,
};

/// A finding, and where it stands.
#[derive(Clone, Debug)]
pub struct Item {
    pub key: String,
    pub finding: Finding,
    pub first_seen: Timestamp,
    /// `None` for a rule that only reports.
    pub due_at: Option<Timestamp>,
    pub step: Step,
}

impl Item {
    pub fn state(&self) -> State {
        match self.step {
            Step::Report | Step::Exempt(Exemption::Kept(_)) => State::Reported,
            Step::Wait | Step::WaitForRoom => State::Waiting,
            Step::Act | Step::Observe | Step::Later(_) => State::Due,
            Step::Acted(_) => State::Acted,
            Step::Retry { .. } => State::Retrying,
            Step::Exempt(Exemption::Unsafe(_)) | Step::Hold(_) => State::Held,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Report,
    Exempt(Exemption),
    Wait,
    /// The ledger is full, so its grace has not started.
    WaitForRoom,
    Observe,
    Hold(Hold),
    Act,
    /// It was its turn, and it has to wait for the next sweep.
    Later(String),
    /// What was done.
    Acted(String),
    /// `error` is `None` where Azure accepted the delete and the resource is still there.
    Retry {
        at: Timestamp,
        error: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    Evidence(String),
    Pause(String),
    Refusal {
        until: Timestamp,
        error: String,
    },
    Brake {
        until: Timestamp,
    },
    Breaker(Trip),
    /// The cluster's name may be a neighbour's.
    Doubt(String),
}

#[derive(Default)]
pub struct Plan {
    /// Worst first, then oldest first.
    pub items: Vec<Item>,
    pub trip: Option<Trip>,
    /// The rules of the findings that fell due in this sweep.
    pub fell_due: Vec<Rule>,
}

pub struct Circumstances<'a> {
    pub world: World<'a>,
    pub controls: &'a Controls,
    pub namespace: &'a str,
    pub now: Timestamp,
}

pub fn decide(ledger: &mut Ledger, survey: &Survey, at: &Circumstances<'_>) -> Plan {
    let (policy, now) = (at.world.policy, at.now);
    ledger.adopt(&survey.settings);
    expire(ledger, survey, now);

    let found = survey.examinations.values().flat_map(|examination| &examination.findings);
    let found: BTreeMap<_, _> = found.map(|finding| (finding.key(), finding)).collect();
    let gaps = drop_contradicted(ledger, survey, &found, at);
    let new = record_sightings(ledger, &found, now);

    let mut plan = Plan::default();
    for (key, entry) in &mut ledger.findings {
        let is_verified = gaps.get(key).is_none_or(|gap| *gap == Gap::Deferred);
        let is_due =
            due_at(entry.rule, entry.first_seen, policy).is_some_and(|due_at| now >= due_at) && !new.contains(key);
        if is_due && is_verified && entry.exemption.is_none() && entry.fell_due.is_none() {
            entry.fell_due = Some(time::whole(now));
            ledger.history.fell_due(entry.rule, now);
            plan.fell_due.push(entry.rule);
        }
        breaker::stamp(entry, policy, now);
    }
    if at.controls.paused.is_none() {
        plan.trip = breaker::trip(ledger, policy, survey.cluster.claims().len(), at.controls.approved, at.namespace);
    }

    let doubt = survey.settings.doubt();
    let keys: BTreeSet<_> = found.keys().chain(ledger.findings.keys()).cloned().collect();
    for key in keys {
        let entry = ledger.findings.get(&key).cloned();
        let Some(finding) = found.get(&key).copied().cloned().or_else(|| Some(remembered(entry.as_ref()?, survey)))
        else {
            continue;
        };
        let first_seen = entry.as_ref().map_or(now, |entry| entry.first_seen);
        let due_at = due_at(finding.rule, first_seen, policy);
        let step = match (&finding.exemption, due_at, &entry) {
            (_, None, _) => Step::Report,
            (Some(exemption), ..) => Step::Exempt(exemption.clone()),
            (_, _, None) => Step::WaitForRoom,
            (_, Some(due_at), _) if new.contains(&key) || now < due_at => Step::Wait,
            (_, _, Some(entry)) => when_due(entry, gaps.get(&key), (plan.trip.as_ref(), doubt.as_ref()), ledger, at),
        };
        plan.items.push(Item { key, finding, first_seen, due_at, step });
    }
    plan.items.sort_by(|a, b| {
        (a.finding.rule, a.first_seen, &a.finding.subject.name).cmp(&(
            b.finding.rule,
            b.first_seen,
            &b.finding.subject.name,
        ))
    });
    plan
}

fn due_at(rule: Rule, first_seen: Timestamp, policy: &Policy) -> Option<Timestamp> {
    policy.grace(rule).map(|grace| time::after(first_seen, grace))
}

/// Forgets what no safety device needs any more.
fn expire(ledger: &mut Ledger, survey: &Survey, now: Timestamp) {
    ledger.history.advance(now);
    ledger.deletions.retain(|_, at| time::between(*at, now) < breaker::WINDOW);
    ledger.refusals.retain(|_, refusal| refusal.until > now);
    ledger.brakes.retain(|pool, brake| {
        let claims = survey.cluster.claims().filter(|claim| claim.meta.pool.as_ref() == Some(pool));
        !brake.is_over(claims.filter_map(|claim| claim.registered).max(), now)
    });
}

/// Contrary evidence drops a finding; missing evidence only holds it. Returns those that are held so.
fn drop_contradicted(
    ledger: &mut Ledger,
    survey: &Survey,
    found: &BTreeMap<String, &Finding>,
    at: &Circumstances<'_>,
) -> BTreeMap<String, Gap> {
    let mut gaps = BTreeMap::new();
    ledger.findings.retain(|key, entry| {
        if found.contains_key(key) {
            return true;
        }
        let Some(gap) = survey.gap(&entry.subject.address(), entry.rule) else {
            let now_found = survey.examinations.get(&entry.subject.address());
            ledger.history.ended(entry, fate::of(entry, now_found, &at.world), at.now);
            return false;
        };
        gaps.insert(key.clone(), gap);
        true
    });
    gaps
}

/// Returns the keys of the findings that no earlier sweep saw.
fn record_sightings(ledger: &mut Ledger, found: &BTreeMap<String, &Finding>, now: Timestamp) -> BTreeSet<String> {
    let mut new = BTreeSet::new();
    for (key, finding) in found {
        let entry = ledger.findings.entry(key.clone()).or_insert_with(|| {
            new.insert(key.clone());
            Entry::first_sighting(finding, now)
        });
        // A sighting that is dated ahead would delay the action until then.
        entry.first_seen = Some(entry.first_seen).filter(|seen| !time::is_far_ahead(*seen, now)).unwrap_or(now);
        entry.deletes = finding.deletes().map(|owned| owned.target().kind());
        entry.exemption.clone_from(&finding.exemption);
        entry.is_urgent = finding.rule.acts() && finding.subject.kind == Kind::Claim && finding.id.is_none();
    }
    ledger.make_fit();
    new
}

/// The safety devices, in turn, on a finding whose grace has passed.
fn when_due(
    entry: &Entry,
    gap: Option<&Gap>,
    (trip, doubt): (Option<&Trip>, Option<&String>),
    ledger: &mut Ledger,
    at: &Circumstances<'_>,
) -> Step {
    // A read that was only put off holds nothing: the last look makes all of its own.
    if let Some(failure) = gap.and_then(Gap::failure) {
        return Step::Hold(Hold::Evidence(failure.to_string()));
    }
    if !at.world.policy.enforces(entry.rule) {
        return Step::Observe;
    }
    if let Some(reason) = &at.controls.paused {
        return Step::Hold(Hold::Pause(reason.clone()));
    }
    if let Some(attempts) = entry.attempts.as_ref().filter(|attempts| attempts.retry_at > at.now) {
        return Step::Retry { at: attempts.retry_at, error: attempts.error.clone() };
    }
    if let Some(refusal) = entry.deletes.and_then(|kind| ledger.refusals.get(&kind)) {
        return Step::Hold(Hold::Refusal { until: refusal.until, error: refusal.error.clone() });
    }
    let claim = at.world.cluster.claim(&entry.subject.name).filter(|_| entry.rule.is_under_brake());
    let brake = entry.subject.pool.as_ref().and_then(|pool| ledger.brakes.get_mut(pool));
    if let Some(until) = claim.zip(brake).and_then(|(claim, brake)| brake.holds(claim.meta.created, at.now)) {
        return Step::Hold(Hold::Brake { until });
    }
    match (doubt, trip) {
        (Some(doubt), _) if entry.deletes.is_some() => Step::Hold(Hold::Doubt(doubt.clone())),
        (_, Some(trip)) if entry.rule.is_under_breaker() && !breaker::lets_pass(entry, at.controls.approved) => {
            Step::Hold(Hold::Breaker(trip.clone()))
        }
        _ => Step::Act,
    }
}

/// A finding that this sweep could not look into.
fn remembered(entry: &Entry, survey: &Survey) -> Finding {
    let (settings, subject) = (&survey.settings, &entry.subject);
    let id = Name::new(&subject.name).and_then(|name| match subject.kind {
        Kind::Vm => Some(settings.scope.id(ResourceType::Vm, &name).to_string()),
        Kind::Nic => Some(settings.scope.id(ResourceType::Nic, &name).to_string()),
        Kind::Disk => Some(settings.scope.id(ResourceType::Disk, &name).to_string()),
        Kind::Machine => Some(MachineId { pool: settings.machine_pool()?, name }.to_string()),
        Kind::Claim | Kind::Node => None,
    });
    let message = "Found by an earlier sweep, and not checked again in this one.".to_owned();
    Finding { exemption: entry.exemption.clone(), ..Finding::new(entry.rule, subject.clone(), message).about(id) }
}

impl Hold {
    pub fn reason(&self) -> String {
        match self {
            Self::Evidence(failure) => format!("evidence is missing: {failure}"),
            Self::Pause(reason) => format!("the reaper is paused ({reason})"),
            Self::Refusal { until, error } => {
                format!("Azure refuses such deletes, so the next try is at {}: {error}", time::whole(*until))
            }
            Self::Brake { until } => format!(
                "the brake is on, as this pool's replacements fail too. It lifts when one of its nodes registers, or at {}",
                time::whole(*until)
            ),
            Self::Breaker(trip) => trip.message.clone(),
            Self::Doubt(doubt) => format!("this may be another cluster's: {doubt}"),
        }
    }

    /// The command that lifts it, if one does.
    pub fn command(&self, namespace: &str) -> Option<Command> {
        match self {
            Self::Pause(_) => Some(ledger::annotate_command(namespace, &format!("{}-", keys::PAUSED))),
            Self::Breaker(trip) => Some(trip.command.clone()),
            _ => None,
        }
    }
}
