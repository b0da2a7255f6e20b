//! Keeps the ledger in its ConfigMap.

use crate::{
    cluster::{Changes, Cluster, ConfigMap},
    ledger::{DAMAGED, Ledger, NAME, Unreadable, controls::Controls, summary::Summary},
    model::{
        error::{ApiError, ErrorKind},
        reason::ReasonCode,
    },
    reaper::Error,
};

const LEDGER_KEY: &str = "ledger.json";
const CONFIG_MAP_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Store {
    pub ledger: Ledger,
    pub summary: Summary,
    pub controls: Controls,
    config_map: Option<ConfigMap>,
    /// The text of a ledger that could not be read, until it has been copied.
    damaged: Option<String>,
}

impl Store {
    pub async fn load(cluster: &dyn Cluster) -> Result<Self, Error> {
        let config_map = cluster.config_map(NAME).await.map_err(|why| Error::Cluster("read the ledger", why))?;
        let Some(config_map) = config_map else { return Ok(Self::default()) };
        let controls = Controls::read(&config_map.annotations, cluster.now());
        let mut store = Self { summary: Summary::stored_in(&config_map.data), controls, ..Self::default() };
        match config_map.data.get(LEDGER_KEY).map(|text| (text, Ledger::decode(text))) {
            None => {}
            Some((_, Ok(ledger))) => store.ledger = ledger,
            Some((_, Err(Unreadable::Newer(format)))) => return Err(Error::NewerLedger(format)),
            Some((text, Err(Unreadable::Damaged(why)))) => {
                let warning = format!(
                    "the ledger is damaged ({why}). The next sweep copies it to {DAMAGED}, and all grace periods start again"
                );
                store.controls.warnings.push(ReasonCode::LedgerDamaged.with(warning));
                store.damaged = Some(text.clone());
            }
        }
        Ok(Self { config_map: Some(config_map), ..store })
    }

    pub fn uid(&self) -> String {
        self.config_map.as_ref().map(|config_map| config_map.uid.clone()).unwrap_or_default()
    }

    /// Fails if anyone else has written the ledger since we read it.
    pub async fn save(&mut self, cluster: &dyn Cluster) -> Result<(), Error> {
        if let Some(text) = &self.damaged {
            keep_copy(cluster, text).await.map_err(|why| Error::Cluster("copy the damaged ledger", why))?;
            self.damaged = None;
        }
        self.ledger.trim_to_fit();
        self.config_map = Some(self.write(cluster).await.map_err(|why| Error::Cluster("write the ledger", why))?);
        Ok(())
    }

    async fn write(&self, cluster: &dyn Cluster) -> Result<ConfigMap, ApiError> {
        let texts = [(LEDGER_KEY, self.ledger.encode()), (Summary::KEY, self.summary.encode())];
        let changes: Changes = texts.into_iter().map(|(key, text)| (key.to_owned(), Some(text))).collect();
        let current = match &self.config_map {
            None => Some(cluster.create_config_map(NAME).await?),
            Some(ours) => match cluster.write_config_map(NAME, &ours.version, changes.clone()).await {
                // Perhaps only an annotation has changed.
                Err(failure) if failure.kind == ErrorKind::Conflict => cluster.config_map(NAME).await?,
                written => return written,
            },
        };
        let as_read = self.config_map.as_ref().and_then(|ours| ours.data.get(LEDGER_KEY));
        match current.filter(|current| current.data.get(LEDGER_KEY) == as_read) {
            Some(current) => cluster.write_config_map(NAME, &current.version, changes).await,
            None => Err(ApiError::new(ErrorKind::Conflict, "someone else changed it during this sweep", "")),
        }
    }
}

/// Keeps the earlier copies too, as far as they fit.
async fn keep_copy(cluster: &dyn Cluster, text: &str) -> Result<(), ApiError> {
    let archive = cluster.create_config_map(DAMAGED).await?;
    let mut changes =
        Changes::from([(format!("ledger-{}.json", cluster.now().as_millisecond()), Some(text.to_owned()))]);
    let mut size = text.len();
    for (key, earlier) in archive.data.iter().rev() {
        size += earlier.len();
        if size > CONFIG_MAP_BYTES {
            changes.entry(key.clone()).or_default();
        }
    }
    cluster.write_config_map(DAMAGED, &archive.version, changes).await.map(drop)
}
