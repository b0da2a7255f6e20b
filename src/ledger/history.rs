//! How the findings that became due have ended. Operators read this to decide whether a rule is safe to enforce.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Serialize};

use crate::{
    ledger::Entry,
    model::{kind::Kind, rule::Rule},
    util::{macros::words, time},
};

const KEPT_FOR: Duration = Duration::from_hours(30 * 24);
/// For each resolution, so that many routine cases cannot push out the few false alarms.
const CASES_KEPT: usize = 20;

words! {
    Resolution {
        Acted = "acted",
        /// Karpenter or a person fixed it.
        Resolved = "resolved",
        /// A false alarm: the object recovered, so acting would have been a mistake.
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
    /// The sum and the maximum of the times from becoming due to being resolved.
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
    /// When the first sweep of this history ran.
    pub since: Option<Timestamp>,
    /// By the day, in UTC, on which the findings fell due.
    days: BTreeMap<Date, BTreeMap<Rule, Tally>>,
    /// By the day, in UTC. 0.1.0 did not count them.
    sweeps: BTreeMap<Date, Sweeps>,
    /// The latest cases of each resolution, oldest first.
    pub cases: BTreeMap<Resolution, VecDeque<Case>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Sweeps {
    pub total: u64,
    /// The sweeps in which no list and no read failed. Any other sweep may have missed a finding.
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

    /// Counts only findings that were due, and only the first resolution of each.
    pub fn ended(&mut self, entry: &Entry, resolution: Resolution, now: Timestamp) {
        let Some(due_at) = entry.fell_due.filter(|_| !entry.was_acted_on()) else { return };
        let (after, none) = (time::between(due_at, now).as_secs(), Tally::default());
        let more = match resolution {
            Resolution::Acted => Tally { acted: 1, ..none },
            Resolution::Resolved => {
                Tally { resolved: 1, resolved_after_seconds: after, longest_resolved_after_seconds: after, ..none }
            }
            Resolution::Healthy => Tally { healthy: 1, ..none },
            Resolution::Superseded => Tally { superseded: 1, ..none },
        };
        self.count(entry.rule, due_at, more);
        let (kind, name) = (entry.subject.kind, entry.subject.name.clone());
        let cases = self.cases.entry(resolution).or_default();
        cases.push_back(Case {
            rule: entry.rule,
            kind,
            name,
            due_at: time::whole_seconds(due_at),
            ended_at: time::whole_seconds(now),
        });
        cases.drain(..cases.len().saturating_sub(CASES_KEPT));
    }

    pub fn by_rule(&self) -> BTreeMap<Rule, Tally> {
        let mut totals = BTreeMap::<Rule, Tally>::new();
        self.days.values().flatten().for_each(|(rule, tally)| totals.entry(*rule).or_default().add(tally));
        totals
    }
}
