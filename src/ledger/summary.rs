//! The metrics of the last sweep. They have their own key in the ConfigMap, so that the process that serves them need not
//! parse the ledger.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    diagnosis::memory::Remembered,
    model::{calls::CallCounts, rule::Rule},
    util::macros::words,
};

words! {
    /// What is happening to a finding.
    State {
        /// Its grace period has not passed.
        Waiting = "waiting",
        /// Only observe mode or a rate limit keeps its action from running.
        Due = "due",
        Acted = "acted",
        Retrying = "retrying",
        /// A safety check forbids or delays its action.
        Held = "held",
        /// Its rule only reports, or it has the `keep` annotation or tag.
        Reported = "reported",
    }
}

words! {
    ActionResult { Done = "done", Failed = "failed", Refused = "refused" }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Summary {
    pub at: Option<Timestamp>,
    pub complete_at: Option<Timestamp>,
    /// The first five errors of the sweep.
    pub errors: Vec<String>,
    pub findings: BTreeMap<Rule, BTreeMap<State, u64>>,
    pub oldest: BTreeMap<Rule, Timestamp>,
    pub creates_in_flight: u64,
    pub breaker_tripped: bool,
    pub paused: bool,
    /// This and the next two fields are totals over all sweeps.
    pub creates_timed_out: u64,
    pub actions: BTreeMap<Rule, BTreeMap<ActionResult, u64>>,
    pub calls: CallCounts,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub diagnoses: Vec<Remembered>,
}

pub fn add_to(total: &mut u64, by: u64) {
    *total = total.saturating_add(by);
}

impl Summary {
    /// Its key in the ledger's ConfigMap.
    pub const KEY: &str = "summary.json";

    /// The summary holds only metrics, so one that cannot be read starts again from zero.
    pub fn stored_in(data: &BTreeMap<String, String>) -> Self {
        data.get(Self::KEY).and_then(|text| Self::decode(text)).unwrap_or_default()
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        super::added_names::decode(text).ok()
    }

    pub fn encode(&self) -> String {
        super::added_names::encode(self, super::added_names::IN_SUMMARY)
    }

    /// Adds the calls that this process has made since it had made `counted`.
    pub fn count_calls(&mut self, all: &CallCounts, counted: &CallCounts) {
        for (operation, outcomes) in all {
            for (outcome, count) in outcomes {
                let before =
                    counted.get(operation).and_then(|outcomes| outcomes.get(outcome)).copied().unwrap_or_default();
                add_to(
                    self.calls.entry(*operation).or_default().entry(*outcome).or_default(),
                    count.saturating_sub(before),
                );
            }
        }
    }
}
