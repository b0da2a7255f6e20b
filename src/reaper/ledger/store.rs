//! Keeps the ledger in its ConfigMap.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Ledger, Unreadable, summary::Summary};
use crate::{
    cluster::{Changes, Cluster, Record},
    model::{
        command::Command,
        failure::{Cause, Failure},
        keys, text,
    },
    reaper::Error,
};

pub const NAME: &str = "nodeclaim-guard-ledger";
pub const DAMAGED: &str = "nodeclaim-guard-ledger-damaged";
const LEDGER_KEY: &str = "ledger.json";
const SUMMARY_KEY: &str = "summary.json";
const CONFIG_MAP_BYTES: usize = 1 << 20;

pub fn annotate_command(namespace: &str, change: &str) -> Command {
    Command::kubectl(&["annotate", "--overwrite", "-n", namespace, "configmap", NAME, change])
}

/// What people tell the reaper through the ledger's annotations, which no chart or GitOps tool manages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Controls {
    /// The reason. Any value pauses, but `false`.
    pub paused: Option<String>,
    /// What was due by then may pass the breaker.
    pub approved: Option<Timestamp>,
    pub warnings: Vec<String>,
}

impl Controls {
    pub fn read(annotations: &BTreeMap<String, String>, now: Timestamp) -> Self {
        let paused = annotations.get(keys::PAUSED).map(|reason| text::excerpt(reason));
        let mut controls =
            Self { paused: paused.filter(|reason| !reason.eq_ignore_ascii_case("false")), ..Self::default() };
        if let Some(value) = annotations.get(keys::APPROVED) {
            // A time to come would approve what nobody has seen.
            controls.approved = value.trim().parse().ok().filter(|time| *time <= now);
            if controls.approved.is_none() {
                let (key, value) = (keys::APPROVED, text::excerpt(value));
                controls
                    .warnings
                    .push(format!("{key} is ignored: {value:?} is not a past time like 2026-01-05T10:00:00Z"));
            }
        }
        controls
    }
}

#[derive(Default)]
pub struct Store {
    pub ledger: Ledger,
    pub summary: Summary,
    pub controls: Controls,
    record: Option<Record>,
    /// The text of a ledger that could not be read, until it is set aside.
    damaged: Option<String>,
}

impl Store {
    pub async fn load(cluster: &dyn Cluster) -> Result<Self, Error> {
        let record = cluster.record(NAME).await.map_err(|why| Error::Cluster("read the ledger", why))?;
        let Some(record) = record else { return Ok(Self::default()) };
        let controls = Controls::read(&record.annotations, cluster.now());
        let mut store = Self { summary: Self::summary_in(&record), controls, ..Self::default() };
        match record.data.get(LEDGER_KEY).map(|text| (text, Ledger::decode(text))) {
            None => {}
            Some((_, Ok(ledger))) => store.ledger = ledger,
            Some((_, Err(Unreadable::Newer(format)))) => return Err(Error::NewerLedger(format)),
            Some((text, Err(Unreadable::Damaged(why)))) => {
                let warning = format!(
                    "the ledger is damaged ({why}). A sweep sets it aside in {DAMAGED}, and graces start again"
                );
                store.controls.warnings.push(warning);
                store.damaged = Some(text.clone());
            }
        }
        Ok(Self { record: Some(record), ..store })
    }

    /// It holds only figures, so one that can't be read starts again from zero.
    pub fn summary_in(record: &Record) -> Summary {
        record.data.get(SUMMARY_KEY).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn uid(&self) -> String {
        self.record.as_ref().map(|record| record.uid.clone()).unwrap_or_default()
    }

    /// Fails if anyone else has written the ledger since we read it.
    pub async fn save(&mut self, cluster: &dyn Cluster) -> Result<(), Error> {
        if let Some(text) = &self.damaged {
            set_aside(cluster, text).await.map_err(|why| Error::Cluster("set the damaged ledger aside", why))?;
            self.damaged = None;
        }
        self.ledger.make_fit();
        self.record = Some(self.write(cluster).await.map_err(|why| Error::Cluster("write the ledger", why))?);
        Ok(())
    }

    async fn write(&self, cluster: &dyn Cluster) -> Result<Record, Failure> {
        let texts = [(LEDGER_KEY, self.ledger.encode()), (SUMMARY_KEY, super::encode(&self.summary))];
        let changes: Changes = texts.into_iter().map(|(key, text)| (key.to_owned(), Some(text))).collect();
        let current = match &self.record {
            None => Some(cluster.create_record(NAME).await?),
            Some(ours) => match cluster.write_record(NAME, &ours.version, changes.clone()).await {
                // Perhaps only an annotation has changed.
                Err(failure) if failure.cause == Cause::Conflict => cluster.record(NAME).await?,
                written => return written,
            },
        };
        let as_read = self.record.as_ref().and_then(|ours| ours.data.get(LEDGER_KEY));
        match current.filter(|current| current.data.get(LEDGER_KEY) == as_read) {
            Some(current) => cluster.write_record(NAME, &current.version, changes).await,
            None => Err(Failure::new(Cause::Conflict, "someone else changed it during this sweep", "")),
        }
    }
}

/// Earlier ones stay too, as far as they fit.
async fn set_aside(cluster: &dyn Cluster, text: &str) -> Result<(), Failure> {
    let shelf = cluster.create_record(DAMAGED).await?;
    let mut changes =
        Changes::from([(format!("ledger-{}.json", cluster.now().as_millisecond()), Some(text.to_owned()))]);
    let mut size = text.len();
    for (key, earlier) in shelf.data.iter().rev() {
        size += earlier.len();
        if size > CONFIG_MAP_BYTES {
            changes.entry(key.clone()).or_default();
        }
    }
    cluster.write_record(DAMAGED, &shelf.version, changes).await.map(drop)
}
