//! All that a sweep has to tell.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    evidence::Gap,
    plan::{Circumstances, Hold, Item, Plan, Step},
    policy::Policy,
    rules,
    safety::breaker::Trip,
    settings::Settings,
    survey::Survey,
};
use crate::model::{
    command::Command,
    failure::Failure,
    finding::{Exemption, Kind, Rule},
    text, time,
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    pub claims: usize,
    pub creating: usize,
    pub deleting: usize,
}

/// A suspect of which the rules could say nothing, with what the cluster alone knows.
#[derive(Clone, Debug)]
pub struct Unverified {
    pub kind: Kind,
    pub name: String,
    pub pool: Option<String>,
    pub condition: &'static str,
    pub since: Timestamp,
}

/// Failures by their headline, each with what it kept us from.
#[derive(Clone, Debug, Default)]
struct Failures(BTreeMap<String, (Failure, BTreeSet<String>)>);

impl Failures {
    fn add(&mut self, what: String, failure: &Failure) {
        self.0.entry(failure.headline.clone()).or_insert_with(|| (failure.clone(), BTreeSet::new())).1.insert(what);
    }

    fn lines(&self, prefix: &'static str) -> impl Iterator<Item = String> {
        self.0.values().map(move |(failure, what)| format!("{prefix} {}: {failure}", text::some_of(what, 3)))
    }
}

#[derive(Clone, Debug)]
pub struct Report {
    pub at: Timestamp,
    pub settings: Settings,
    pub namespace: String,
    pub policy: Policy,
    /// False where a person asks and nothing will run the next sweep.
    pub has_reaper: bool,
    pub census: Census,
    pub items: Vec<Item>,
    pub unverified: Vec<Unverified>,
    /// Suspects left to a later sweep, to spare Azure's limits.
    pub deferred: usize,
    pub trip: Option<Trip>,
    pub paused: Option<String>,
    pub warnings: Vec<String>,
    /// Errors that are neither missing evidence nor a failed action.
    pub troubles: BTreeSet<String>,
    unlisted: Failures,
    missing: Failures,
    failed: Failures,
}

impl Report {
    pub fn new(survey: &Survey, plan: Plan, at: &Circumstances<'_>) -> Self {
        let claims = || survey.cluster.claims();
        let mut report = Self {
            at: at.now,
            settings: survey.settings.clone(),
            namespace: at.namespace.to_owned(),
            policy: at.world.policy.clone(),
            has_reaper: true,
            census: Census {
                claims: claims().len(),
                creating: claims().filter(|claim| claim.is_creating()).count(),
                deleting: claims().filter(|claim| claim.meta.is_deleting()).count(),
            },
            items: plan.items,
            unverified: Vec::new(),
            deferred: 0,
            trip: plan.trip,
            paused: at.controls.paused.clone(),
            warnings: at
                .controls
                .warnings
                .iter()
                .cloned()
                .chain(rules::unusable_timeouts(&survey.cluster).take(20))
                .collect(),
            troubles: BTreeSet::new(),
            unlisted: Failures::default(),
            missing: Failures::default(),
            failed: Failures::default(),
        };
        report.warnings.extend(survey.settings.doubt());
        report.note_lists(survey);
        report.note_gaps(survey);
        report
    }

    fn note_lists(&mut self, survey: &Survey) {
        let cluster = [
            ("NodePools", survey.cluster.pools.as_ref().err()),
            ("Node Leases", survey.cluster.heartbeats.as_ref().err()),
        ];
        for (what, failure) in cluster {
            failure.into_iter().for_each(|failure| self.unlisted.add(what.to_owned(), failure));
        }
        survey.machines_failure.iter().for_each(|failure| self.unlisted.add("Machines".to_owned(), failure));
        for list in survey.inventory.iter().flat_map(|inventory| inventory.outlines()) {
            let what = format!("{}s", list.kind.noun());
            if !list.unreadable.is_empty() {
                self.warnings.push(format!(
                    "Azure lists {what} that we cannot read, and leave alone: {}",
                    text::some_of(list.unreadable, 3)
                ));
            }
            list.failure.into_iter().for_each(|failure| self.unlisted.add(what.clone(), failure));
        }
    }

    fn note_gaps(&mut self, survey: &Survey) {
        for ((kind, name), examination) in
            survey.examinations.iter().filter(|(_, examination)| !examination.gaps.is_empty())
        {
            match examination.gaps.iter().find_map(Gap::failure) {
                Some(failure) => self.missing(format!("{} {name}", kind.noun()), failure),
                None => self.deferred += 1,
            }
            let claim = survey.cluster.claim(name).filter(|_| *kind == Kind::Claim);
            let node = survey.cluster.node(name).filter(|_| *kind == Kind::Node);
            let object = claim.map(|claim| &claim.meta).or(node.map(|node| &node.meta));
            if let Some(object) = object.filter(|_| examination.findings.is_empty()) {
                let (condition, since) = match object.deleting_since {
                    Some(since) => ("deleting", since),
                    None if claim.is_some_and(|claim| claim.is_creating()) => ("creating", object.created),
                    None => ("without a heartbeat", object.created),
                };
                self.unverified.push(Unverified {
                    kind: *kind,
                    name: name.clone(),
                    pool: object.pool.clone(),
                    condition,
                    since,
                });
            }
        }
    }

    pub fn missing(&mut self, what: String, failure: &Failure) {
        // What a failed list already explains needs no line of its own.
        if !self.unlisted.0.contains_key(&failure.headline) {
            self.missing.add(what, failure);
        }
    }

    pub(super) fn failed(&mut self, what: String, failure: &Failure) {
        self.failed.add(what, failure);
    }

    pub fn is_complete(&self) -> bool {
        self.unlisted.0.is_empty() && self.missing.0.is_empty()
    }

    pub fn errors(&self) -> Vec<String> {
        let failures = self.unlisted.lines("cannot list").chain(self.missing.lines("no evidence for"));
        failures.chain(self.failed.lines("failed to act for")).chain(self.troubles.iter().take(5).cloned()).collect()
    }

    /// What a person can type to end it, or to lift what holds it.
    pub fn commands(&self, item: &Item) -> Vec<Command> {
        match &item.step {
            Step::Hold(Hold::Doubt(_) | Hold::Evidence(_)) | Step::Exempt(Exemption::Kept(_)) | Step::Acted(_) => {
                Vec::new()
            }
            Step::Hold(hold) => {
                hold.command(&self.namespace).map_or_else(|| item.finding.commands.clone(), |lift| vec![lift])
            }
            _ => item.finding.commands.clone(),
        }
    }

    /// What has happened to an item or will, as a sentence. A mere report has none.
    pub fn outlook(&self, item: &Item) -> Option<String> {
        let when = |at: Timestamp| format!("in {}", time::age(self.at, at));
        let rule = item.finding.rule;
        let action = match rule {
            Rule::StuckFinalizer => "release it",
            Rule::StalledTermination => "delete its VM",
            _ => "delete it",
        };
        Some(match &item.step {
            Step::Report => return None,
            Step::Exempt(Exemption::Kept(why)) => format!("Kept: {why}"),
            Step::Exempt(Exemption::Unsafe(why)) => format!("Held: {why}"),
            Step::Wait if !self.has_reaper => {
                let grace = time::show(self.policy.grace(rule).unwrap_or_default());
                format!("No reaper runs here. One that enforces would {action} after {grace}")
            }
            Step::Act | Step::Later(_) | Step::Retry { error: None, .. } if !self.has_reaper => {
                format!("No reaper runs here. One that enforces would {action} now")
            }
            Step::Retry { error: Some(error), .. } if !self.has_reaper => {
                format!("Failed, and no reaper runs here to try again: {error}")
            }
            Step::Wait => {
                let due =
                    item.due_at.filter(|due_at| *due_at > self.at).map_or_else(|| "in its next sweep".to_owned(), when);
                match self.policy.enforces(rule) {
                    true => format!("The reaper will {action} {due}"),
                    false => format!("The reaper would {action} {due}, but {rule} is in observe mode"),
                }
            }
            Step::WaitForRoom => "Waits for room in the ledger".to_owned(),
            Step::Observe => format!("Due: the reaper would {action}, but {rule} is in observe mode"),
            Step::Hold(hold) => format!("Held: {}", hold.reason()),
            Step::Act => format!("Due: the next step is to {action}"),
            Step::Later(why) => format!("Due, and left to the next sweep: {why}"),
            Step::Acted(what) => what.clone(),
            Step::Retry { at, error: Some(error) } => format!("Failed, and is tried again {}: {error}", when(*at)),
            Step::Retry { at, error: None } => {
                format!("The delete was accepted, and is repeated {} if need be", when(*at))
            }
        })
    }
}
