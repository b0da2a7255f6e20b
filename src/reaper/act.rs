//! Step 4, act: carries out each due action once it is confirmed, and leaves an Event and a log line.

use std::collections::BTreeMap;

use futures::{StreamExt, future::join_all, stream};
use tokio::time::Instant;

use crate::{
    cluster::{Event, Regarding},
    facts::{Missing, ReadCache},
    ledger::{self, Entry, controls::Controls},
    model::{
        calls::Operation,
        cluster::Meta,
        error::{ApiError, ErrorKind},
        kind::Kind,
        reason::Notice,
    },
    plan::{
        observation::Observation,
        record::{Attempt, Outcome},
    },
    reaper::{
        Reaper,
        confirm::{Confirmed, RecentLists},
    },
    rules::finding::{Action, Finding},
};

const CLUSTER_ACTIONS_AT_ONCE: usize = 8;

/// The actions of one sweep.
pub struct Round<'a> {
    pub reaper: &'a Reaper,
    pub observation: &'a Observation,
    /// `None` where there is no ledger to read the pause from.
    pub ledger_uid: Option<String>,
    /// No action starts after this.
    pub deadline: Instant,
    pub on_each: &'a (dyn Fn(&Attempt) + Sync),
}

impl Round<'_> {
    /// Several writes to the cluster run at once. Deletes in Azure run one at a time for each kind of resource, so that a
    /// missing right costs only one call.
    pub async fn run(&self, due: Vec<(String, Entry)>) -> Vec<Attempt> {
        let recent = &RecentLists::default();
        let mut lanes = BTreeMap::<Option<Kind>, Vec<_>>::new();
        due.into_iter().for_each(|(key, entry)| lanes.entry(entry.deletes).or_default().push((key, entry)));
        let cluster = stream::iter(lanes.remove(&None).unwrap_or_default())
            .map(|(key, entry)| self.one(key, entry, recent, false))
            .buffer_unordered(CLUSTER_ACTIONS_AT_ONCE)
            .collect::<Vec<_>>();
        let azure = join_all(lanes.into_values().map(|lane| async move {
            let (mut all, mut is_refused) = (Vec::new(), false);
            for (key, entry) in lane {
                let attempt = self.one(key, entry, recent, is_refused).await;
                is_refused |=
                    matches!(&attempt.outcome, Outcome::Failed(_, failure) if failure.kind == ErrorKind::Denied);
                all.push(attempt);
            }
            all
        }));
        let (cluster, azure) = futures::join!(cluster, azure);
        cluster.into_iter().chain(azure.into_iter().flatten()).collect()
    }

    async fn one(&self, key: String, entry: Entry, recent: &RecentLists, is_refused: bool) -> Attempt {
        let (mut reads, mut other_error) = (ReadCache::default(), None);
        let confirmed = match if is_refused { Some(Outcome::Refused) } else { self.obstacle(&entry).await } {
            Some(outcome) => Err(outcome),
            None => self.reaper.confirm((&key, &entry), self.observation, recent, &mut reads).await,
        };
        let outcome = match confirmed {
            Ok(confirmed) => self.act(&confirmed, &mut other_error).await,
            Err(outcome) => outcome,
        };
        let attempt = Attempt { key, outcome, reads, other_error };
        (self.on_each)(&attempt);
        attempt
    }

    /// Why the action cannot run now, so that no reads are wasted on confirming it.
    async fn obstacle(&self, entry: &Entry) -> Option<Outcome> {
        if Instant::now() >= self.deadline {
            return Some(Outcome::Later("this sweep has run out of time for actions"));
        }
        if let Some(Err(failure)) =
            entry.deletes.and_then(Operation::deleting).map(|delete| self.reaper.azure.may(delete, None))
        {
            return Some(Missing::from(&failure).into());
        }
        self.ledger_uid.as_ref()?;
        // Someone who pauses the reaper expects it to stop now, not after this sweep.
        match self.reaper.cluster.config_map_annotations(ledger::NAME).await {
            Ok(annotations) => Controls::read(&annotations, self.reaper.cluster.now()).paused.map(Outcome::Paused),
            Err(failure) => Some(Outcome::Unverified(failure)),
        }
    }

    async fn act(&self, confirmed: &Confirmed, other_error: &mut Option<Notice>) -> Outcome {
        let (finding, action) = (Box::new(confirmed.finding().clone()), confirmed.action());
        let result = match action {
            Action::Release(objects) => self.release(objects, &finding, other_error).await,
            Action::DeleteObject(object) => self.reaper.cluster.delete(object).await.map(drop),
            Action::DeleteResource(owned) => self.reaper.azure.delete(owned).await,
        };
        let ((to_do, done), subject, evidence) = (describe(action), &finding.subject, &finding.problem.message);
        let (message, is_warning) = match &result {
            // A precondition of the write failed, as it should when the object has changed.
            Err(failure) if failure.kind == ErrorKind::Conflict && finding.deletes().is_none() => {
                return Outcome::Later("the object changed after it was checked");
            }
            Err(failure) if failure.kind == ErrorKind::ClientThrottled => return Missing::Deferred.into(),
            Err(failure) => (format!("Could not {to_do}: {failure}. {evidence}"), true),
            Ok(()) => (format!("{done}. {evidence}"), false),
        };
        tracing::info!(
            rule = %finding.rule, kind = %subject.kind, name = subject.name.as_str(), id = finding.id.as_deref(),
            action = to_do.as_str(), error = result.as_ref().err().map(ToString::to_string).as_deref(),
            evidence = evidence.as_str(), "{}", if is_warning { "action failed" } else { "acted" }
        );
        if let Err(failure) = self.publish(&finding, message, is_warning).await {
            other_error.get_or_insert(failure.notice(format!("cannot record an Event: {failure}")));
        }
        match result {
            Ok(()) => Outcome::Done(finding, done),
            Err(failure) => Outcome::Failed(finding, failure),
        }
    }

    async fn release(
        &self,
        objects: &[Meta],
        finding: &Finding,
        other_error: &mut Option<Notice>,
    ) -> Result<(), ApiError> {
        let (cluster, reason) = (&self.reaper.cluster, format!("{}: {}", finding.rule, finding.problem.message));
        for object in objects {
            let releasing = async {
                let left = if object.is_deleting() { Some(object.clone()) } else { cluster.delete(object).await? };
                match left.filter(Meta::has_karpenter_finalizer) {
                    Some(left) => cluster.release(&left, &reason).await,
                    None => Ok(()),
                }
            };
            match releasing.await {
                // AKS Automatic may refuse every write to a Node. The NodeClaim can still be released.
                Err(failure) if failure.is_refusal() && object.kind != finding.subject.kind => {
                    *other_error =
                        Some(failure.notice(format!("cannot release the dead Node {}: {failure}", object.name)));
                }
                other => other?,
            }
        }
        Ok(())
    }

    async fn publish(&self, finding: &Finding, message: String, is_warning: bool) -> Result<(), ApiError> {
        let (subject, cluster) = (&finding.subject, &self.observation.cluster);
        let object = match subject.kind {
            Kind::NodeClaim => cluster.claim(&subject.name).map(|claim| &claim.meta),
            Kind::Node => cluster.node(&subject.name).map(|node| &node.meta),
            _ => None,
        };
        let regarding = match object {
            Some(object) => Regarding::Object(object.clone()),
            None => Regarding::ConfigMap { name: ledger::NAME, uid: self.ledger_uid.clone().unwrap_or_default() },
        };
        self.reaper
            .cluster
            .publish(Event { regarding, reason: finding.rule.code().to_string(), message, is_warning })
            .await
    }
}

/// The action in words, such as ("delete Node a", "Deleted Node a").
fn describe(action: &Action) -> (String, String) {
    let named = |object: &Meta| format!("{} {}", object.kind, object.name);
    let (verb, past, what) = match action {
        Action::Release(objects) => {
            ("release", "Released", objects.iter().map(named).collect::<Vec<_>>().join(" and "))
        }
        Action::DeleteObject(object) => ("delete", "Deleted", named(object)),
        Action::DeleteResource(owned) => {
            ("delete", "Asked Azure to delete", format!("{} {}", owned.target().kind().noun(), owned.target().name()))
        }
    };
    (format!("{verb} {what}"), format!("{past} {what}"))
}
