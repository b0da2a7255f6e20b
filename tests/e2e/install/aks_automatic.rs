//! What `aksAutomatic` changes in the pods. The lab has none of AKS Automatic's safeguards.

use anyhow::Result;
use lab::{Kind, Object};
use serde_json::{Value, json};

use super::release::{GATE_NAME, REAPER_NAME, Release};
use crate::support;

/// The pod templates of the gate and of the reaper's CronJob.
async fn pods(release: &Release<'_>) -> Result<[Object; 2]> {
    let gate = release.template(Kind::Deployment, GATE_NAME).await?;
    Ok([gate.pod, release.template(Kind::CronJob, REAPER_NAME).await?.pod])
}

#[tokio::test]
async fn the_setting_drops_the_reserved_toleration_and_keeps_the_others() -> Result<()> {
    let lab = support::start().await?;
    let reserved = json!({ "key": "CriticalAddonsOnly", "operator": "Exists" });
    let others = json!([{ "key": "team", "value": "platform" }, { "operator": "Exists", "effect": "NoExecute" }]);
    let mixed = json!([others[0], reserved, others[1], { "key": "CriticalAddonsOnly", "value": "true" }]);
    let release = Release::install(&lab, json!({})).await?;

    for (values, tolerations) in [
        (json!({ "aksAutomatic": false }), json!([reserved])),
        // The values of release 0.1.0 lack the key.
        (json!({ "aksAutomatic": null }), json!([reserved])),
        (json!({ "aksAutomatic": true }), Value::Null),
        (json!({ "aksAutomatic": true, "pods": { "tolerations": null } }), Value::Null),
        (json!({ "aksAutomatic": true, "pods": { "tolerations": mixed } }), others),
    ] {
        release.upgrade(values.clone()).await?;
        for pod in pods(&release).await? {
            assert_eq!(pod["spec"]["tolerations"], tolerations, "{values}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn with_the_setting_every_container_has_both_probes_and_the_cron_jobs_pass() -> Result<()> {
    let lab = support::start().await?;
    let release = Release::install(&lab, json!({ "aksAutomatic": true })).await?;
    let [gate, reaper] = pods(&release).await?;

    for probe in ["readinessProbe", "livenessProbe"] {
        assert_eq!(gate.text(&format!("/spec/containers/0/{probe}/httpGet/port")), "admin");
        let command = reaper.items(&format!("/spec/containers/0/{probe}/exec/command"));
        let args: Vec<_> = command.iter().skip(1).filter_map(Value::as_str).collect();
        assert_eq!(lab.guard(&args).run().await?.code, 0, "{probe}: {command:?}");
    }
    assert_eq!(release.cron_job().await?.sweep().await?.code, 0);
    Ok(())
}
