//! Reads the history from the cluster, and adds to it in the background, so that nobody waits for a write.

use std::{collections::BTreeSet, mem::take, sync::Arc, time::Duration};

use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::Event};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    cluster::{
        Cluster, Kubernetes,
        api::{Path, Write},
    },
    history::{self, Actor, Entry, History, MOST_ENTRIES, Via, What, format},
    model::{
        error::{ApiError, ErrorKind},
        keys,
        kind::Kind,
        reason::{Notice, ReasonCode},
    },
    util::text,
};

/// A burst of entries shares one write.
const GATHER_FOR: Duration = Duration::from_millis(500);
const REST_AFTER_WRITE: Duration = Duration::from_secs(3);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// The gate's replicas and the reaper write the same ConfigMap.
const ATTEMPTS: usize = 5;

fn not_kept(why: impl std::fmt::Display) -> Notice {
    ReasonCode::HistoryNotKept.with(format!("cannot add to the history in the ConfigMap {}: {why}", history::NAME))
}

pub struct HistoryWriter {
    cluster: Arc<dyn Cluster>,
    /// A person's command leaves no ConfigMap where nothing is installed.
    may_create: bool,
    waiting: Mutex<History>,
    has_new: Notify,
    is_writing: tokio::sync::Mutex<()>,
}

impl HistoryWriter {
    pub fn start(cluster: Arc<dyn Cluster>, may_create: bool) -> Arc<Self> {
        let (waiting, has_new, is_writing) = Default::default();
        let writer = Arc::new(Self { cluster, may_create, waiting, has_new, is_writing });
        tokio::spawn(writer.clone().keep_writing());
        writer
    }

    pub fn now(&self) -> jiff::Timestamp {
        self.cluster.now()
    }

    /// It only takes a note in memory.
    pub fn record(&self, entries: impl IntoIterator<Item = Entry>) {
        let (now, mut waiting) = (self.now(), self.waiting.lock());
        entries.into_iter().for_each(|entry| waiting.add_within_limit(entry, now));
        self.has_new.notify_one();
    }

    async fn keep_writing(self: Arc<Self>) {
        let mut has_failed = false;
        loop {
            self.has_new.notified().await;
            sleep(GATHER_FOR).await;
            let result = self.write().await;
            if let Some(warning) = result.as_ref().err().filter(|_| !has_failed) {
                tracing::warn!(reason = %warning.reason_code, "{warning}");
            }
            has_failed = result.is_err();
            sleep(if has_failed { REST_AFTER_FAILURE } else { REST_AFTER_WRITE }).await;
        }
    }

    /// Writes what is still waiting, before the process ends.
    pub async fn finish(&self, limit: Duration) -> Result<(), Notice> {
        timeout(limit, self.write()).await.map_err(|_| not_kept("the API server did not answer in time"))?
    }

    async fn write(&self) -> Result<(), Notice> {
        let _is_writing = self.is_writing.lock().await;
        let new = take(&mut *self.waiting.lock());
        if new.is_empty() {
            return Ok(());
        }
        let mut result = Ok(());
        for _ in 0..ATTEMPTS {
            result = self.append(&new).await;
            if !result.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict) {
                break;
            }
        }
        match result {
            Err(error) if self.may_create || !error.is_refusal() => {
                self.record(new.into_entries());
                Err(not_kept(error))
            }
            _ => Ok(()),
        }
    }

    async fn append(&self, new: &History) -> Result<(), ApiError> {
        let stored = match self.cluster.config_map(history::NAME).await? {
            Some(stored) => stored,
            None if self.may_create => self.cluster.create_config_map(history::NAME).await?,
            None => return Ok(()),
        };
        let (new, now) = (new.clone(), self.now());
        // Compressing takes long enough to delay the reviews that share this thread.
        let changes = tokio::task::spawn_blocking(move || format::append(&stored.data, new, now)).await;
        let failed = |why: String| ApiError::new(ErrorKind::Other, why, "");
        let changes = changes.map_err(|why| failed(why.to_string()))?.map_err(|why| failed(why.to_string()))?;
        let changes = changes.into_iter().map(|(key, text)| (key, Some(text))).collect();
        self.cluster.write_config_map(history::NAME, &stored.version, changes).await.map(drop)
    }
}

/// The history, as far as it could be read.
#[derive(Default)]
pub struct Recorded {
    pub history: History,
    /// Whether the cluster has the ConfigMap. Otherwise all entries are from Events.
    pub is_kept: bool,
    pub errors: Vec<Notice>,
}

impl Kubernetes {
    /// `None` if the cluster has no such ConfigMap.
    pub async fn stored_history(&self) -> Result<Option<History>, Notice> {
        let what = format!("cannot read the history in the ConfigMap {}/{}", self.namespace, history::NAME);
        let stored = self.config_map(history::NAME).await.map_err(|error| error.notice(format!("{what}: {error}")))?;
        let decoded = stored.map(|stored| format::decode(&stored.data)).transpose();
        let mut history = decoded.map_err(|why| ReasonCode::HistoryNotKept.with(format!("{what}: {why}")))?;
        history.iter_mut().for_each(|history| history.trim(MOST_ENTRIES, self.now()));
        Ok(history)
    }

    /// What is in the ConfigMap, and what is only in our Events.
    pub async fn history(&self) -> Recorded {
        let mut recorded = Recorded::default();
        match self.stored_history().await {
            Ok(stored) => (recorded.is_kept, recorded.history) = (stored.is_some(), stored.unwrap_or_default()),
            Err(error) => recorded.errors.push(error),
        }
        for namespace in BTreeSet::from(["default", &self.namespace]) {
            let ours = Path::new("/api/v1")
                .namespace(namespace)
                .join("events")
                .with("fieldSelector", "source=nodeclaim-guard");
            match self.api.list(&ours, entry_in).await {
                Ok(events) => recorded.history.add_events(events),
                Err(error) => {
                    recorded.errors.push(error.notice(format!("cannot list the Events in {namespace}: {error}")))
                }
            }
        }
        recorded
    }

    /// Who the API server takes us for.
    pub async fn user(&self) -> Result<String, ApiError> {
        let path = Path::new("/apis/authentication.k8s.io/v1/selfsubjectreviews");
        let review: SelfSubjectReview = self.api.write(Write::Create, path, &json!({})).await?;
        Ok(text::excerpt(&review.status.and_then(|status| status.user_info?.username).unwrap_or_default()))
    }
}

/// Earlier versions wrote Events without the annotation. Those say what happened, and not who did it.
fn entry_in(event: Event) -> Option<Entry> {
    if let Some(json) = event.metadata.annotations.as_ref().and_then(|all| all.get(keys::HISTORY_ENTRY)) {
        return serde_json::from_str(json).ok();
    }
    let (object, message) = (event.involved_object, event.message?);
    let what = match event.type_.as_deref() {
        Some("Warning") => What::Failed,
        _ if message.starts_with("Released") => What::Released,
        _ => What::Deleted,
    };
    let (kind, name) = match object.kind?.parse() {
        Ok(kind) => (kind, object.name?),
        // The Event is on the ledger, and its message names the resource: "... delete NIC aks-a. This ...".
        Err(_) => {
            let mut words = message.split_once("delete ")?.1.split(' ');
            let (noun, name) = (words.next()?, words.next()?.trim_end_matches(['.', ':']));
            (*Kind::ALL.iter().find(|kind| kind.noun() == noun)?, name.to_owned())
        }
    };
    let code = serde_json::from_value(json!(event.reason?)).unwrap_or(ReasonCode::Unknown);
    let actor = Actor { name: "nodeclaim-guard".to_owned(), via: Via::Reaper };
    Some(Entry::new(
        event.last_timestamp?.0,
        (kind, &name, &object.uid.unwrap_or_default()),
        actor,
        what,
        code.with(message),
    ))
}
