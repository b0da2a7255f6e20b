//! What became of the findings that fell due: the evidence on which to decide whether to enforce.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Serialize};

use super::Entry;
use crate::model::{
    finding::{Kind, Rule},
    time, words,
};

const KEPT_FOR: Duration = Duration::from_hours(30 * 24);
/// Of each fate, so that a flood of one can't push out the few that turned out healthy.
const CASES_KEPT: usize = 20;

words! {
    Fate {
        Acted = "acted",
        /// It ended without us: by Karpenter, or by a person.
        Resolved = "resolved",
        /// The evidence reversed and the subject lives on, so acting would have been a mistake.
        Healthy = "healthy",
        /// It got worse, and another rule took over.
        Superseded = "superseded",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Tally {
    pub fell_due: u64,
    pub acted: u64,
    pub resolved: u64,
    /// From falling due to being resolved, added up and at most.
    pub resolved_after_seconds: u64,
    pub longest_resolved_after_seconds: u64,
    pub healthy: u64,
    pub superseded: u64,
}

impl Tally {
    fn add(&mut self, other: &Self) {
        for (total, more) in [
            (&mut self.fell_due, other.fell_due),
            (&mut self.acted, other.acted),
            (&mut self.resolved, other.resolved),
            (&mut self.resolved_after_seconds, other.resolved_after_seconds),
            (&mut self.healthy, other.healthy),
            (&mut self.superseded, other.superseded),
        ] {
            *total = total.saturating_add(more);
        }
        self.longest_resolved_after_seconds =
            self.longest_resolved_after_seconds.max(other.longest_resolved_after_seconds);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Case {
    pub rule: Rule,
    pub kind: Kind,
    pub name: String,
    pub due_at: Timestamp,
    pub ended_at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct History {
    /// The first sweep that it covers.
    pub since: Option<Timestamp>,
    /// By the day, in UTC, on which the findings fell due.
    days: BTreeMap<Date, BTreeMap<Rule, Tally>>,
    /// By the day, in UTC. 0.1.0 did not count them.
    sweeps: BTreeMap<Date, Sweeps>,
    /// The latest of each fate, oldest first.
    pub cases: BTreeMap<Fate, VecDeque<Case>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Sweeps {
    pub total: u64,
    /// Those in which no list and no read failed. Any other may have missed a finding.
    pub complete: u64,
}

impl Sweeps {
    fn plus(self, other: Self) -> Self {
        Self { total: self.total.saturating_add(other.total), complete: self.complete.saturating_add(other.complete) }
    }
}

fn day(time: Timestamp) -> Date {
    TimeZone::UTC.to_datetime(time).date()
}

impl History {
    pub fn advance(&mut self, now: Timestamp) {
        let start = time::before(now, KEPT_FOR);
        self.since = Some(self.since.unwrap_or(now).max(start));
        self.days.retain(|date, _| *date >= day(start));
        self.sweeps.retain(|date, _| *date >= day(start));
        self.cases.values_mut().for_each(|cases| cases.retain(|case| case.due_at >= start));
    }

    pub fn count_sweep(&mut self, is_complete: bool, now: Timestamp) {
        self.advance(now);
        let today = self.sweeps.entry(day(now)).or_default();
        *today = today.plus(Sweeps { total: 1, complete: is_complete.into() });
    }

    /// Since when sweeps have been counted, if that is later than the history begins.
    pub fn sweeps_counted_since(&self) -> Option<Date> {
        self.sweeps.keys().next().copied().filter(|first| self.since.is_some_and(|since| day(since) < *first))
    }

    pub fn sweeps(&self) -> Sweeps {
        self.sweeps.values().copied().fold(Sweeps::default(), Sweeps::plus)
    }

    fn count(&mut self, rule: Rule, due_at: Timestamp, more: Tally) {
        self.days.entry(day(due_at)).or_default().entry(rule).or_default().add(&more);
    }

    pub fn fell_due(&mut self, rule: Rule, due_at: Timestamp) {
        self.count(rule, due_at, Tally { fell_due: 1, ..Tally::default() });
    }

    /// Each finding that fell due has one fate: the first.
    pub fn ended(&mut self, entry: &Entry, fate: Fate, now: Timestamp) {
        let Some(due_at) = entry.fell_due.filter(|_| !entry.was_acted_on()) else { return };
        let (after, none) = (time::between(due_at, now).as_secs(), Tally::default());
        let more = match fate {
            Fate::Acted => Tally { acted: 1, ..none },
            Fate::Resolved => {
                Tally { resolved: 1, resolved_after_seconds: after, longest_resolved_after_seconds: after, ..none }
            }
            Fate::Healthy => Tally { healthy: 1, ..none },
            Fate::Superseded => Tally { superseded: 1, ..none },
        };
        self.count(entry.rule, due_at, more);
        let (kind, name) = (entry.subject.kind, entry.subject.name.clone());
        let cases = self.cases.entry(fate).or_default();
        cases.push_back(Case { rule: entry.rule, kind, name, due_at: time::whole(due_at), ended_at: time::whole(now) });
        cases.drain(..cases.len().saturating_sub(CASES_KEPT));
    }

    pub fn by_rule(&self) -> BTreeMap<Rule, Tally> {
        let mut totals = BTreeMap::<Rule, Tally>::new();
        self.days.values().flatten().for_each(|(rule, tally)| totals.entry(*rule).or_default().add(tally));
        totals
    }
}
