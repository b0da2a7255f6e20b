//! The breaker: many orphans at once are more likely our mistake than Karpenter's, so a person has to look first.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;

use crate::{
    model::{
        command::Command,
        keys, text,
        time::{self, mins},
    },
    reaper::{
        ledger::{self, Entry, Ledger},
        policy::Policy,
    },
};

pub const WINDOW: Duration = mins(60);

/// Why none of the findings under the breaker may run, and how to approve them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trip {
    pub message: String,
    pub command: Command,
}

/// Notes when a finding comes before the breaker. One that was observed or kept while a person approved others
/// comes later, so that approval does not cover it.
pub fn stamp(entry: &mut Entry, policy: &Policy, now: Timestamp) {
    let is_live = entry.fell_due.is_some() && entry.exemption.is_none() && policy.enforces(entry.rule);
    // Whole seconds, as the approval is written.
    entry.at_breaker = (entry.rule.is_under_breaker() && is_live).then(|| entry.at_breaker.unwrap_or(time::whole(now)));
}

/// Whether a person has approved it, or it only repeats a delete that has passed already.
pub fn lets_pass(entry: &Entry, approved: Option<Timestamp>) -> bool {
    entry.was_acted_on() || entry.at_breaker.zip(approved).is_some_and(|(due, approved)| due <= approved)
}

pub fn trip(
    ledger: &Ledger,
    policy: &Policy,
    claims: usize,
    approved: Option<Timestamp>,
    namespace: &str,
) -> Option<Trip> {
    let due: Vec<_> = ledger.findings.iter().filter(|(_, entry)| entry.at_breaker.is_some()).collect();
    let total = due.iter().map(|(key, _)| *key).chain(ledger.deletions.keys()).collect::<BTreeSet<_>>().len();
    let limit = policy.max_deletions(claims);
    let held = due.iter().filter(|(_, entry)| !lets_pass(entry, approved));
    let latest = held.clone().filter_map(|(_, entry)| entry.at_breaker).max().filter(|_| total > limit)?;

    Some(Trip {
        message: format!(
            "the breaker holds {}: {total} are due or were deleted in the past hour, and --max-deletions is {limit}",
            text::count(held.count(), "orphan")
        ),
        command: ledger::annotate_command(namespace, &format!("{}={latest}", keys::APPROVED)).destructive(),
    })
}
