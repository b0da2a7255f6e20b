//! Carries a NodePool's cause from one sweep to the next.
//!
//! The evidence of a failed bootstrap or a hung launch goes with its NodeClaim, and the next NodeClaim looks healthy for
//! minutes. Without a memory, the diagnosis and its alert would end each time that a NodeClaim is replaced.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Diagnoses, Diagnosis, Inputs, pools::Pool};
use crate::{
    model::{command::Command, reason::ReasonCode},
    util::text,
};

/// A replacement that fails in the same way shows that within this time.
const REMEMBERED_FOR: Duration = Duration::from_mins(20);
const MOST_REMEMBERED: usize = 100;

/// The diagnoses of one NodePool and one reason code, as the ledger's summary stores them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Remembered {
    /// Empty for a diagnosis that is about no NodePool.
    pub node_pool: String,
    pub reason_code: ReasonCode,
    pub count: usize,
    pub pending_pods: usize,
    pub since: Timestamp,
    /// When a sweep last saw the evidence itself.
    pub seen: Timestamp,
    pub summary: String,
}

fn outlasts_its_evidence(code: ReasonCode) -> bool {
    use ReasonCode::*;
    matches!(
        code,
        QuotaExceeded
            | SubnetFull
            | PolicyDenied
            | KarpenterAccessDenied
            | BootstrapFailed
            | LaunchFailed
            | LaunchStalled
            | NodesNotRegistering
    )
}

/// Dates the cause that this sweep has `seen` from when it began. Without one, returns the last cause if that still holds.
pub(super) fn apply(
    seen: Option<Diagnosis>,
    pool: &Pool<'_>,
    Inputs { facts, remembered, .. }: Inputs<'_>,
) -> Option<Diagnosis> {
    let holds = |it: &&Remembered| {
        it.node_pool == pool.name
            && outlasts_its_evidence(it.reason_code)
            && facts.age(it.seen) < REMEMBERED_FOR
            && pool.claims.iter().all(|claim| claim.registered.is_none_or(|registered| registered < it.seen))
    };
    let Some(earlier) = remembered.iter().find(holds) else { return seen };
    if let Some(seen) = seen {
        let since = if seen.code == earlier.reason_code { seen.since.min(earlier.since) } else { seen.since };
        return Some(Diagnosis { since, ..seen });
    }
    // A launch that has ended shows that the cause of a failed launch is gone.
    let is_after_launch = matches!(earlier.reason_code, ReasonCode::BootstrapFailed | ReasonCode::NodesNotRegistering);
    let has_launched = pool.creating().any(|claim| claim.launched.is_some_and(|launched| launched > earlier.seen));
    let is_needed = pool.pods_since.is_some_and(|since| since <= earlier.seen) || pool.lacks_replicas();
    if !is_needed || (has_launched && !is_after_launch) {
        return None;
    }
    let cause =
        Diagnosis::new(earlier.reason_code, ("NodePool", pool.name), earlier.since, text::excerpt(&earlier.summary));
    let cause = cause
        .detail(format!(
            "The reaper last saw this {} ago, and the NodePool has gained no node since",
            facts.ago(earlier.seen)
        ))
        .remedy(
            "The next NodeClaim will show whether the cause is gone.",
            [Command::kubectl(&["get", "nodeclaims", "--watch"])],
        );
    Some(pool.explain_creates(Diagnosis { is_remembered: true, ..cause }))
}

impl Diagnoses {
    /// What to store in place of `earlier`.
    pub fn to_remember(&self, earlier: &[Remembered], now: Timestamp) -> Vec<Remembered> {
        let mut all = Vec::<Remembered>::new();
        for diagnosis in &self.all {
            let (node_pool, reason_code) = (diagnosis.pool.clone().unwrap_or_default(), diagnosis.code);
            let is_same = |it: &Remembered| it.node_pool == node_pool && it.reason_code == reason_code;
            if let Some(known) = all.iter_mut().find(|it| is_same(it)) {
                known.count += 1;
                known.pending_pods += diagnosis.pods.len();
            } else if all.len() < MOST_REMEMBERED {
                let seen = earlier.iter().find(|it| diagnosis.is_remembered && is_same(it)).map_or(now, |it| it.seen);
                let (pending_pods, since, summary) =
                    (diagnosis.pods.len(), diagnosis.since, text::clip(&diagnosis.summary, 200));
                all.push(Remembered { node_pool, reason_code, count: 1, pending_pods, since, seen, summary });
            }
        }
        all
    }
}
