//! What one sweep tells the next. Losing it delays actions, and can't cause one.
//!
//! `format-1.json` beside this file is a ledger as format 1 wrote it. Every later version must open it whole.

pub mod history;
mod store;
pub mod summary;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
pub use store::{Controls, DAMAGED, NAME, Store, annotate_command};

use self::history::History;
use super::{policy::Policy, safety::Brake, settings::Settings};
use crate::model::{
    calls::Spent,
    failure::{Cause, Failure},
    finding::{Exemption, Finding, Kind, Rule, Subject},
    time::{self, secs},
};

pub const FORMAT: u64 = 1;
/// Of a ConfigMap's 1 MiB. The rest is for the history, the safety devices and the summary.
const FINDINGS_BYTES: usize = 640 << 10;
/// An hour of approved deletes can count for more, and takes that from the findings.
const DELETIONS_BYTES: usize = 192 << 10;
/// No entry comes near 4 KiB, so this many always fit.
const ALWAYS_FIT: usize = FINDINGS_BYTES / 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Ledger {
    pub sweeps: usize,
    /// Whether the last sweep ran in a pod or under `--watch`, so that another will follow. 0.1.0 did not record it.
    pub unattended: Option<bool>,
    pub settings: Option<Settings>,
    pub policy: Option<Policy>,
    pub inventoried: Option<Inventoried>,
    /// Set while the list of Machines fails. It then has a pace of its own, so that it does not delay the others.
    pub machines_inventoried: Option<Inventoried>,
    pub spent: Spent,
    /// By [`crate::model::finding::Finding::key`].
    pub findings: BTreeMap<String, Entry>,
    /// What the breaker counts: when each finding under it was acted on, in the past hour.
    pub deletions: BTreeMap<String, Timestamp>,
    /// By NodePool.
    pub brakes: BTreeMap<String, Brake>,
    /// The kinds of resource that Azure won't let us delete.
    pub refusals: BTreeMap<Kind, Refusal>,
    pub history: History,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub rule: Rule,
    pub subject: Subject,
    pub first_seen: Timestamp,
    /// The kind of Azure resource that its action deletes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletes: Option<Kind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exemption: Option<Exemption>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fell_due: Option<Timestamp>,
    /// Since when the breaker counts it, which is what an approval is compared with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at_breaker: Option<Timestamp>,
    /// Its claim has no providerID, so all scale-up waits for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_urgent: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempts: Option<Attempts>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempts {
    pub count: u32,
    pub last: Timestamp,
    pub retry_at: Timestamp,
    /// Some attempt was accepted.
    pub accepted: bool,
    /// Why the last one was not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Entry {
    pub fn first_sighting(finding: &Finding, now: Timestamp) -> Self {
        let (rule, subject) = (finding.rule, finding.subject.clone());
        Self {
            rule,
            subject,
            first_seen: now,
            deletes: None,
            exemption: None,
            fell_due: None,
            at_breaker: None,
            is_urgent: false,
            attempts: None,
        }
    }

    pub fn was_acted_on(&self) -> bool {
        self.attempts.as_ref().is_some_and(|attempts| attempts.accepted)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Refusal {
    pub until: Timestamp,
    pub error: String,
}

/// The last time that Azure's lists were read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Inventoried {
    pub at: Timestamp,
    /// How long it takes our share of the rate limits to pay for them.
    pub rest_seconds: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Inventoried {
    pub fn next(&self, every: Duration) -> Timestamp {
        let rest = secs(self.rest_seconds);
        let wait = match self.error {
            _ if every.is_zero() => Duration::ZERO,
            // A list that failed early cost next to nothing, so the next sweep may try again.
            Some(_) if rest <= secs(1) => Duration::ZERO,
            Some(_) => rest,
            // A CronJob's runs are never quite a minute apart, and one that is early must not skip its turn.
            None => rest.max(every - (every / 6).min(secs(10))),
        };
        time::after(self.at, wait)
    }

    pub fn is_due(&self, every: Duration, now: Timestamp) -> bool {
        now >= self.next(every) || now < self.at
    }

    pub fn failure(&self) -> Option<Failure> {
        Some(Failure::new(Cause::Other, "Azure's lists failed, and are not due again yet", self.error.as_ref()?))
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u64,
    #[serde(flatten)]
    content: T,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Newer(u64),
    Damaged(String),
}

impl Ledger {
    pub fn decode(text: &str) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        let damaged = |why: serde_json::Error| Unreadable::Damaged(crate::model::text::excerpt(&why.to_string()));
        match serde_json::from_str::<Header>(text).map_err(damaged)?.format {
            FORMAT => serde_json::from_str(text).map_err(damaged),
            0 => Err(Unreadable::Damaged("there is no format 0".to_owned())),
            newer => Err(Unreadable::Newer(newer)),
        }
    }

    pub fn encode(&self) -> String {
        encode(self)
    }

    /// Takes on the settings of this sweep. Findings are of no use in another resource group.
    pub fn adopt(&mut self, settings: &Settings) {
        if self.settings.as_ref().is_some_and(|old| old.scope != settings.scope) {
            *self = Self { history: std::mem::take(&mut self.history), ..Self::default() };
        }
        self.settings = Some(settings.clone());
    }

    /// Lets the newest findings wait outside until there is room. Those that free scale-up get in first, then
    /// those that free a claim, then orphans, and last mere reports.
    pub fn make_fit(&mut self) {
        if self.findings.len() <= ALWAYS_FIT && self.deletions.len() <= ALWAYS_FIT {
            return;
        }
        let mut entries: Vec<_> = std::mem::take(&mut self.findings).into_iter().collect();
        entries.sort_by_key(|(_, entry)| {
            (!entry.rule.acts(), !entry.is_urgent, entry.subject.kind.is_in_azure(), entry.first_seen)
        });
        let counted = serde_json::to_vec(&self.deletions).map_or(0, |json| json.len());
        let mut room = FINDINGS_BYTES.saturating_sub(counted.saturating_sub(DELETIONS_BYTES));
        for (key, entry) in entries {
            let size = key.len() + serde_json::to_vec(&entry).map_or(0, |json| json.len()) + 4;
            let Some(left) = room.checked_sub(size) else { break };
            room = left;
            self.findings.insert(key, entry);
        }
    }
}

fn encode(content: &impl Serialize) -> String {
    // Our types have only text for keys, which is all that could make this fail.
    serde_json::to_string(&Versioned { format: FORMAT, content }).unwrap_or_default()
}

#[cfg(test)]
mod tests;
