//! Records: writes what came of each action into the ledger, and into the report. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{
    act::{Acted, Outcome},
    ledger::{
        Attempts, Entry, Ledger, Refusal,
        history::Fate,
        summary::{Ending, Summary, bump},
    },
    plan::{Hold, Item, Step},
    policy::Policy,
    report::Report,
    safety::Brake,
    survey::Survey,
};
use crate::model::{
    failure::{Cause, Failure},
    finding::{Finding, Rule},
    text,
    time::{self, mins, secs},
};

const REFUSAL_WAIT: Duration = mins(60);
/// Many entries can carry one, and they have to fit.
const ERROR_CHARS: usize = 240;

pub struct Recorder<'a> {
    pub ledger: &'a mut Ledger,
    pub summary: &'a mut Summary,
    pub report: &'a mut Report,
    pub survey: &'a Survey,
    pub policy: &'a Policy,
    /// The findings that this sweep added to the breaker's count before it acted.
    pub counted_ahead: BTreeSet<String>,
    pub now: Timestamp,
}

impl Recorder<'_> {
    pub fn actions(&mut self, all: Vec<Acted>) {
        let mut steps = BTreeMap::new();
        for Acted { key, outcome, trouble, .. } in all {
            self.report.troubles.extend(trouble);
            if let Some(entry) = self.ledger.findings.remove(&key) {
                steps.insert(key.clone(), self.action(key, entry, outcome));
            }
        }
        self.report.items.retain_mut(|item: &mut Item| match steps.remove(&item.key) {
            Some(Some((step, finding))) => {
                item.step = step;
                finding.into_iter().for_each(|finding| item.finding = *finding);
                true
            }
            Some(None) => false,
            None => true,
        });
    }

    /// Returns the item's new step, with the finding as last seen, or `None` if it is a finding no more.
    fn action(&mut self, key: String, mut entry: Entry, outcome: Outcome) -> Option<(Step, Option<Box<Finding>>)> {
        // The breaker counted it in advance. An answer that is no refusal may hide a delete that took effect.
        let may_be_deleted = matches!(&outcome, Outcome::Done(..))
            || matches!(&outcome, Outcome::Failed(_, failure) if matches!(failure.cause, Cause::Timeout | Cause::Other));
        // What an earlier sweep counted stays: it may have crashed just after its delete.
        if !may_be_deleted && self.counted_ahead.contains(&key) {
            self.ledger.deletions.remove(&key);
        }
        let result = match outcome {
            Outcome::Done(finding, what) => {
                self.done(&mut entry);
                (Step::Acted(what), Some(finding))
            }
            Outcome::Failed(finding, failure) => (self.failed(&mut entry, &failure), Some(finding)),
            Outcome::Exempt(finding) => {
                entry.exemption.clone_from(&finding.exemption);
                (finding.exemption.clone().map_or(Step::Report, Step::Exempt), Some(finding))
            }
            Outcome::Contradicted(fate) => {
                self.ledger.history.ended(&entry, fate, self.now);
                return None;
            }
            Outcome::Unverified(failure) => {
                self.report.missing(
                    format!("the last look at {} {}", entry.subject.kind.noun(), entry.subject.name),
                    &failure,
                );
                (Step::Hold(Hold::Evidence(failure.to_string())), None)
            }
            Outcome::Paused(reason) => (Step::Hold(Hold::Pause(reason)), None),
            Outcome::Refused => {
                let refusal = entry.deletes.and_then(|kind| self.ledger.refusals.get(&kind)).cloned();
                (refusal.map_or(Step::Act, |Refusal { until, error }| Step::Hold(Hold::Refusal { until, error })), None)
            }
            Outcome::Later(why) => (Step::Later(why.to_owned()), None),
        };
        self.ledger.findings.insert(key, entry);
        Some(result)
    }

    fn done(&mut self, entry: &mut Entry) {
        self.ledger.history.ended(entry, Fate::Acted, self.now);
        self.count(entry.rule, Ending::Done);
        let claim = self.survey.cluster.claim(&entry.subject.name).filter(|_| entry.rule.is_under_brake());
        if let Some((claim, pool)) = claim.zip(entry.subject.pool.clone()) {
            let brake = self.ledger.brakes.entry(pool).or_insert_with(|| Brake::first(self.now));
            brake.replaced(claim.meta.created, self.now);
        }
        self.attempt(entry, None, None);
    }

    fn failed(&mut self, entry: &mut Entry, failure: &Failure) -> Step {
        let (error, an_hour_on) = (text::clip(&failure.to_string(), ERROR_CHARS), time::after(self.now, REFUSAL_WAIT));
        let retry_at = match (failure.cause, entry.deletes) {
            // The create that reserved it came before the NIC lost its claim. If that much time has passed all the
            // same, only a whole reservation from now is sure.
            (Cause::Reserved(lasts), _) => {
                let ends = |start| time::after(start, lasts + secs(1));
                Some(Some(ends(entry.first_seen)).filter(|end| *end > self.now).unwrap_or(ends(self.now)))
            }
            (Cause::Denied, Some(kind)) => {
                self.ledger.refusals.insert(kind, Refusal { until: an_hour_on, error: failure.to_string() });
                Some(an_hour_on)
            }
            (Cause::Locked, _) => Some(an_hour_on),
            _ => None,
        };
        // A reservation is Azure working as it should.
        if !matches!(failure.cause, Cause::Reserved(_)) {
            self.count(entry.rule, if failure.is_refusal() { Ending::Refused } else { Ending::Failed });
            self.report.failed(format!("{} on {}", entry.rule, entry.subject.name), failure);
        }
        Step::Retry { at: self.attempt(entry, retry_at, Some(error.clone())), error: Some(error) }
    }

    /// Returns when it will be tried again.
    fn attempt(&self, entry: &mut Entry, retry_at: Option<Timestamp>, error: Option<String>) -> Timestamp {
        let count = entry.attempts.as_ref().map_or(1, |attempts| attempts.count.saturating_add(1));
        // A write to the cluster costs Azure nothing and may be what frees scale-up, so its wait does not grow.
        let backoff = self.policy.backoff_after(if entry.deletes.is_some() { count } else { 1 });
        let retry_at = retry_at.unwrap_or(time::after(self.now, backoff));
        let accepted = entry.was_acted_on() || error.is_none();
        entry.attempts = Some(Attempts { count, last: self.now, retry_at, accepted, error });
        retry_at
    }

    fn count(&mut self, rule: Rule, ending: Ending) {
        bump(self.summary.actions.entry(rule).or_default().entry(ending).or_default(), 1);
    }

    pub fn summarise(&mut self) {
        let (summary, report) = (&mut *self.summary, &*self.report);
        self.ledger.history.count_sweep(report.is_complete(), self.now);
        summary.at = Some(self.now);
        summary.complete_at = if report.is_complete() { summary.at } else { summary.complete_at };
        summary.errors = report.errors().into_iter().take(5).collect();
        summary.creates_in_flight = report.census.creating.try_into().unwrap_or(u64::MAX);
        (summary.breaker_tripped, summary.paused) = (report.trip.is_some(), report.paused.is_some());
        summary.findings.clear();
        summary.oldest.clear();
        for item in &report.items {
            bump(summary.findings.entry(item.finding.rule).or_default().entry(item.state()).or_default(), 1);
            let oldest = summary.oldest.entry(item.finding.rule).or_insert(item.first_seen);
            *oldest = item.first_seen.min(*oldest);
        }
    }
}
