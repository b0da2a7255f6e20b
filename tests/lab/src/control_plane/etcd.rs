//! etcd, and the few calls that the lab makes to etcd directly, bypassing the API server.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use base64::prelude::*;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::pki::plain_http_client;
use crate::process::{Process, free_port};
use crate::programs::Program;

pub struct Etcd {
    _process: Process,
    url: String,
}

impl Etcd {
    pub async fn start(dir: &Path) -> Result<Self> {
        let url = format!("http://127.0.0.1:{}", free_port()?);
        let mut command = Command::new(Program::Etcd.find().await?);
        // These settings are environment variables, not flags, because etcd ignores a variable that it does not know.
        command.env_clear().envs(super::GO_SETTINGS).env("ETCD_UNSAFE_NO_FSYNC", "true");
        if std::env::consts::ARCH == "aarch64" {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        command.current_dir(dir).args(["--data-dir=etcd", "--listen-peer-urls=http://127.0.0.1:0"]);
        command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
        command.args(["--heartbeat-interval=50", "--election-timeout=250"]);

        let mut process = Process::spawn(command)?;
        let (http, health) = (plain_http_client()?, format!("{url}/health"));
        let healthy = async |_: &_| http.get(&health).send().await.is_ok_and(|answer| answer.status().is_success());
        process.wait_until("etcd is healthy", healthy).await?;
        Ok(Self { _process: process, url })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub async fn revision(&self) -> Result<u64> {
        let answer = self.call("range", json!({ "key": BASE64_STANDARD.encode("/") })).await?;
        Ok(answer["header"]["revision"].as_str().context("etcd gave no revision")?.parse()?)
    }

    /// Deletes every Kubernetes object created after `revision`, which no finalizer or webhook can prevent.
    /// Returns how many there were.
    pub async fn delete_newer_than(&self, revision: u64) -> Result<usize> {
        const MAX_TRANSACTION: usize = 128;
        let range = json!({
            "key": BASE64_STANDARD.encode("/registry/"),
            "range_end": BASE64_STANDARD.encode("/registry0"),
            "keys_only": true,
            "min_create_revision": revision + 1,
        });
        let found = self.call("range", range).await?;
        let entries = found["kvs"].as_array().map_or(&[][..], Vec::as_slice);
        for batch in entries.chunks(MAX_TRANSACTION) {
            let deletes: Vec<_> =
                batch.iter().map(|kv| json!({ "requestDeleteRange": { "key": kv["key"] } })).collect();
            self.call("txn", json!({ "success": deletes })).await?;
        }
        Ok(entries.len())
    }

    /// Rewrites an object that is stored as JSON, as custom resources are.
    pub async fn edit(&self, key: &str, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let key = BASE64_STANDARD.encode(key);
        let found = self.call("range", json!({ "key": key })).await?;
        let stored = BASE64_STANDARD.decode(found["kvs"][0]["value"].as_str().context("etcd has no such object")?)?;
        let mut object = serde_json::from_slice(&stored)?;
        edit(&mut object);
        self.call("put", json!({ "key": key, "value": BASE64_STANDARD.encode(object.to_string()) })).await.map(drop)
    }

    /// Stores objects as JSON, which the API server reads for every kind.
    pub async fn put_all(&self, entries: &[(String, Value)]) -> Result<()> {
        let put = |(key, object): &(String, Value)| json!({ "requestPut": { "key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(object.to_string()) } });
        self.call("txn", json!({ "success": entries.iter().map(put).collect::<Vec<_>>() })).await.map(drop)
    }

    /// Deletes each key in its own revision, as the API server does. A watch that resumes in the middle of a revision
    /// would miss the rest of that revision.
    pub async fn delete_prefix(&self, prefix: &str) -> Result<()> {
        let mut range = prefixed(prefix);
        range["keys_only"] = true.into();
        let found = self.call("range", range).await?;
        let keys = found["kvs"].as_array().into_iter().flatten().map(|kv| json!({ "key": kv["key"] }));
        let deletes: Vec<_> = keys.map(|key| self.call("deleterange", key)).collect();
        stream::iter(deletes).buffer_unordered(8).try_for_each(async |_| Ok(())).await
    }

    pub async fn count_prefix(&self, prefix: &str) -> Result<usize> {
        let mut range = prefixed(prefix);
        range["count_only"] = true.into();
        Ok(self.call("range", range).await?["count"].as_str().unwrap_or("0").parse()?)
    }

    pub async fn compact(&self) -> Result<()> {
        self.call("compaction", json!({ "revision": self.revision().await?, "physical": true })).await.map(drop)
    }

    async fn call(&self, method: &str, request: Value) -> Result<Value> {
        let answer = plain_http_client()?.post(format!("{}/v3/kv/{method}", self.url)).json(&request).send().await?;
        Ok(answer.error_for_status()?.json().await?)
    }
}

/// The range of the keys that begin with `prefix`.
fn prefixed(prefix: &str) -> Value {
    json!({ "key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(format!("{prefix}\x7f")) })
}
