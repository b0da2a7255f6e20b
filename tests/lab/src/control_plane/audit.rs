//! The API server's audit log.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use serde_json::json;

use super::LAB_USER;
use crate::cluster::Object;

pub const FLAGS: [&str; 2] = ["--audit-policy-file=audit-policy.json", "--audit-log-path=audit.log"];

/// One completed request.
#[derive(Clone, Debug)]
pub struct AuditEvent {
    pub user: String,
    pub verb: String,
    /// Such as `nodes`; empty for discovery and other paths without objects.
    pub resource: String,
    pub name: String,
    pub uri: String,
    pub code: u64,
    /// The audit annotations, which admission webhooks and other components attach.
    pub annotations: BTreeMap<String, String>,
}

impl AuditEvent {
    /// Whether the request asked for a change that is not a dry run.
    pub fn is_write(&self) -> bool {
        !["get", "list", "watch"].contains(&self.verb.as_str()) && !self.uri.contains("dryRun=All")
    }

    fn parse(line: &str) -> Result<Self> {
        let event = Object(serde_json::from_str(line)?);
        Ok(Self {
            user: event.text("/user/username").into(),
            verb: event.text("/verb").into(),
            resource: event.text("/objectRef/resource").into(),
            name: event.text("/objectRef/name").into(),
            uri: event.text("/requestURI").into(),
            code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
            annotations: serde_json::from_value(event["annotations"].clone()).unwrap_or_default(),
        })
    }
}

pub struct AuditLog {
    file: PathBuf,
    start: AtomicU64,
}

impl AuditLog {
    pub fn new(dir: &Path) -> Result<Self> {
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived", "ResponseStarted"],
            "rules": [{ "level": "None", "users": [LAB_USER, "system:apiserver"] }, { "level": "Metadata" }],
        });
        fs::write(dir.join("audit-policy.json"), policy.to_string())?;
        Ok(Self { file: dir.join("audit.log"), start: AtomicU64::new(0) })
    }

    pub fn skip_to_end(&self) -> Result<()> {
        self.start.store(fs::metadata(&self.file)?.len(), Ordering::Relaxed);
        Ok(())
    }

    pub fn read(&self) -> Result<Vec<AuditEvent>> {
        let (mut file, mut text) = (File::open(&self.file)?, String::new());
        file.seek(SeekFrom::Start(self.start.load(Ordering::Relaxed)))?;
        file.read_to_string(&mut text)?;
        text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(AuditEvent::parse).collect()
    }
}
