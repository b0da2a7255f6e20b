//! Acts on what is due, each after its last look, and leaves an Event and a log line.

use std::collections::BTreeMap;

use futures::{StreamExt, future::join_all, stream};
use tokio::time::Instant;

use super::{
    Reaper,
    evidence::{Gap, Looks},
    last_look::{Recent, Seen},
    ledger::{self, Controls, Entry, history::Fate},
    survey::Survey,
};
use crate::{
    cluster::{Event, Regarding},
    model::{
        calls::Operation,
        cluster::Meta,
        failure::{Cause, Failure},
        finding::{Action, Finding, Kind},
    },
};

const CLUSTER_ACTIONS_AT_ONCE: usize = 8;

pub enum Outcome {
    /// The finding as the last look saw it, and what was done.
    Done(Box<Finding>, String),
    Failed(Box<Finding>, Failure),
    /// The last look found a reason to keep it.
    Exempt(Box<Finding>),
    Contradicted(Fate),
    Unverified(Failure),
    Paused(String),
    /// Azure has just refused a delete of this kind.
    Refused,
    Later(&'static str),
}

pub struct Acted {
    pub key: String,
    pub outcome: Outcome,
    pub looks: Looks,
    /// Something that went wrong beside the action.
    pub trouble: Option<String>,
}

/// One round of actions.
pub struct Round<'a> {
    pub reaper: &'a Reaper,
    pub survey: &'a Survey,
    /// `None` where there is no ledger to read the pause from.
    pub ledger_uid: Option<String>,
    /// No action starts after this.
    pub deadline: Instant,
    pub on_each: &'a (dyn Fn(&Acted) + Sync),
}

impl Round<'_> {
    /// Writes to the cluster go several at once. Azure's deletes go one at a time for each kind, so that a refusal
    /// costs one call.
    pub async fn run(&self, due: Vec<(String, Entry)>) -> Vec<Acted> {
        let recent = &Recent::default();
        let mut lanes = BTreeMap::<Option<Kind>, Vec<_>>::new();
        due.into_iter().for_each(|(key, entry)| lanes.entry(entry.deletes).or_default().push((key, entry)));
        let cluster = stream::iter(lanes.remove(&None).unwrap_or_default())
            .map(|(key, entry)| self.one(key, entry, recent, None))
            .buffer_unordered(CLUSTER_ACTIONS_AT_ONCE)
            .collect::<Vec<_>>();
        let azure = join_all(lanes.into_values().map(|lane| async move {
            let (mut all, mut is_refused) = (Vec::new(), false);
            for (key, entry) in lane {
                let acted = self.one(key, entry, recent, is_refused.then_some(Outcome::Refused)).await;
                is_refused |= matches!(&acted.outcome, Outcome::Failed(_, failure) if failure.cause == Cause::Denied);
                all.push(acted);
            }
            all
        }));
        let (cluster, azure) = futures::join!(cluster, azure);
        cluster.into_iter().chain(azure.into_iter().flatten()).collect()
    }

    async fn one(&self, key: String, entry: Entry, recent: &Recent, foregone: Option<Outcome>) -> Acted {
        let mut acted = Acted { key, outcome: Outcome::Refused, looks: Looks::default(), trouble: None };
        acted.outcome = match foregone {
            Some(outcome) => outcome,
            None => match self.obstacle(&entry).await {
                Some(outcome) => outcome,
                None => self.look_and_act(&entry, recent, &mut acted).await,
            },
        };
        (self.on_each)(&acted);
        acted
    }

    /// What makes a last look pointless.
    async fn obstacle(&self, entry: &Entry) -> Option<Outcome> {
        if Instant::now() >= self.deadline {
            return Some(Outcome::Later("this sweep's time for actions is up"));
        }
        if let Some(Err(failure)) =
            entry.deletes.and_then(Operation::deleting).map(|delete| self.reaper.azure.may(delete, None))
        {
            return Some(unverified(Gap::from(&failure)));
        }
        self.ledger_uid.as_ref()?;
        // Someone who pauses the reaper expects it to stop now, not after this sweep.
        match self.reaper.cluster.record_annotations(ledger::NAME).await {
            Ok(annotations) => Controls::read(&annotations, self.reaper.cluster.now()).paused.map(Outcome::Paused),
            Err(failure) => Some(Outcome::Unverified(failure)),
        }
    }

    async fn look_and_act(&self, entry: &Entry, recent: &Recent, acted: &mut Acted) -> Outcome {
        let seen;
        (seen, acted.looks) = self.reaper.last_look(&acted.key, entry, self.survey, recent).await;
        let finding = match seen {
            Seen::Confirmed(finding) => finding,
            Seen::Contradicted(fate) => return Outcome::Contradicted(fate),
            Seen::Unverified(gap) => return unverified(gap),
        };
        let Some(action) = finding.action.as_ref().filter(|_| finding.exemption.is_none()) else {
            return Outcome::Exempt(finding);
        };
        let result = match action {
            Action::Release(objects) => self.release(objects, &finding, &mut acted.trouble).await,
            Action::DeleteObject(object) => self.reaper.cluster.delete(object).await.map(drop),
            Action::DeleteResource(owned) => self.reaper.azure.delete(owned).await,
        };
        let (what, subject) = (describe(action), &finding.subject);
        let (message, is_warning) = match &result {
            // A precondition failed, which is the last look at work.
            Err(failure) if failure.cause == Cause::Conflict && entry.deletes.is_none() => {
                return Outcome::Later("it changed after the last look");
            }
            Err(failure) if failure.cause == Cause::Paced => return unverified(Gap::Deferred),
            Err(failure) => (format!("Could not {}: {failure}. {}", what.0, finding.message), true),
            Ok(()) => (format!("{}. {}", what.1, finding.message), false),
        };
        tracing::info!(
            rule = %finding.rule, kind = %subject.kind, name = subject.name.as_str(), id = finding.id.as_deref(),
            action = what.0.as_str(), error = result.as_ref().err().map(ToString::to_string).as_deref(),
            evidence = finding.message.as_str(), "{}", if is_warning { "action failed" } else { "acted" }
        );
        if let Err(failure) = self.publish(&finding, message, is_warning).await {
            acted.trouble.get_or_insert(format!("cannot record an Event: {failure}"));
        }
        match result {
            Ok(()) => Outcome::Done(finding, what.1),
            Err(failure) => Outcome::Failed(finding, failure),
        }
    }

    async fn release(&self, objects: &[Meta], finding: &Finding, trouble: &mut Option<String>) -> Result<(), Failure> {
        let (cluster, reason) = (&self.reaper.cluster, format!("{}: {}", finding.rule, finding.message));
        for object in objects {
            let releasing = async {
                let left = if object.is_deleting() { Some(object.clone()) } else { cluster.delete(object).await? };
                match left.filter(Meta::has_karpenter_finalizer) {
                    Some(left) => cluster.release(&left, &reason).await,
                    None => Ok(()),
                }
            };
            match releasing.await {
                // AKS Automatic may refuse every write to a Node. The proof holds for the claim all the same.
                Err(failure) if failure.is_refusal() && object.kind != finding.subject.kind => {
                    *trouble = Some(format!("cannot release the dead Node {}: {failure}", object.name));
                }
                other => other?,
            }
        }
        Ok(())
    }

    async fn publish(&self, finding: &Finding, message: String, is_warning: bool) -> Result<(), Failure> {
        let (subject, cluster) = (&finding.subject, &self.survey.cluster);
        let object = match subject.kind {
            Kind::Claim => cluster.claim(&subject.name).map(|claim| &claim.meta),
            Kind::Node => cluster.node(&subject.name).map(|node| &node.meta),
            _ => None,
        };
        let regarding = match object {
            Some(object) => Regarding::Object(object.clone()),
            None => Regarding::Record { name: ledger::NAME, uid: self.ledger_uid.clone().unwrap_or_default() },
        };
        // The variant's name is the rule in CamelCase, as Kubernetes likes its reasons.
        self.reaper
            .cluster
            .publish(Event { regarding, reason: format!("{:?}", finding.rule), message, is_warning })
            .await
    }
}

fn unverified(gap: Gap) -> Outcome {
    match gap {
        Gap::Unknown(failure) => Outcome::Unverified(failure),
        Gap::Deferred | Gap::Need(_) => Outcome::Later("our share of Azure's rate limit is spent for now"),
    }
}

/// The action as something to do, and as something done.
pub fn describe(action: &Action) -> (String, String) {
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
