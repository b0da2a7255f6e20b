//! Three failure loops: as the stand-in runs them, and as real Karpenter left them.

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use lab::azure::{Create, Failure, REAPER, Role, names};
use lab::guard::Diagnosis;
use lab::{Lab, Mode};
use serde_json::Value;

use super::{status, text};
use crate::support::{self, assert_mentions, minutes};

/// Has the stand-in fail to make a node for one pod, three times, and returns the diagnosis of `status`.
async fn fail_in_a_loop(lab: &Lab, azure_code: &str, code: &str) -> Result<Diagnosis> {
    let role = Role::from_definition(include_str!("../../../manifests/azure/diagnose-role.json"))?;
    lab.azure.state().identity(REAPER).role.actions.extend(role.actions);
    lab.kube.create_node_pool("default").await?;
    lab.worker("default-works").launched_ago(minutes(60)).create().await?;
    lab.pod("web", "").pending_for(minutes(5), "default").create().await?;
    lab.karpenter.demand("default", 2);
    let is_looping = async || Ok(lab.karpenter.errors().iter().filter(|error| error.contains(azure_code)).count() >= 3);
    lab.until("three creates have failed", is_looping).await?;
    let report = status(lab).sweep().await?;
    lab.karpenter.stop();
    assert!(report.warnings.is_empty(), "{report:#?}");
    report.only_diagnosis(code).cloned()
}

/// Loads the recording from `LAB_KARPENTER_SAMPLES`, as if it had ended just now in the lab's subscription.
async fn replay(lab: &Lab, file: &Path) -> Result<()> {
    fn shift(value: &mut Value, by: jiff::SignedDuration) {
        match value {
            Value::String(text) if let Ok(time) = text.parse::<Timestamp>() => {
                *text = format!("{:.*}", if text.contains('.') { 6 } else { 0 }, time + by);
            }
            Value::Array(items) => items.iter_mut().for_each(|item| shift(item, by)),
            Value::Object(fields) => fields.values_mut().for_each(|field| shift(field, by)),
            _ => {}
        }
    }
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let text = text.replace("11111111-2222-3333-4444-555555555555", names::SUBSCRIPTION);
    let text = text.replace("mc_shop_prod_eastus", &names::NODE_GROUP.to_lowercase());
    let text = text.replace("resourceGroups/shop/", &format!("resourceGroups/{}/", names::CLUSTER_GROUP));
    let text = text.replace("agentPools/ap/", &format!("agentPools/{}/", names::MACHINES_POOL));
    let mut objects = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let ended = objects.iter().find_map(|object| object["spec"]["renewTime"].as_str()).context("it has no Lease")?;
    let by = Timestamp::now().duration_since(ended.parse()?);
    for object in &mut objects {
        shift(object, by);
        object["metadata"]["resourceVersion"].take();
    }
    // The lab has a system Node of its own.
    objects.retain(|object| !object["spec"]["providerID"].as_str().is_some_and(|id| id.contains("ScaleSets")));
    lab.control_plane().store(objects).await
}

/// Real Karpenter's recording of the same loop must get the same diagnosis. It is not ours to ship, so a variable names it.
async fn compare_with_recording(name: &str, of_stand_in: &Diagnosis, facts: &[&str]) -> Result<()> {
    let Some(dir) = std::env::var_os("LAB_KARPENTER_SAMPLES").filter(|dir| !dir.is_empty()) else {
        eprintln!("LAB_KARPENTER_SAMPLES is not set, so only the stand-in's loop was diagnosed");
        return Ok(());
    };
    let lab = support::start().await?;
    replay(&lab, &Path::new(&dir).join(name)).await?;
    let report = status(&lab).sweep().await?;
    let real = report.only_diagnosis(&of_stand_in.reason_code)?;
    let essence = |it: &Diagnosis| (it.node_pool.clone(), it.azure_code.clone(), it.pending_pods);
    assert_eq!(essence(real), essence(of_stand_in));
    assert_mentions(&text(&lab, &["status"]).await?, facts);
    Ok(())
}

#[tokio::test]
async fn over_quota() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().capacity.vcpus = 8;
    support::orphan(&lab, "default-zz9xw").await?;

    let cause = fail_in_a_loop(&lab, "OperationNotAllowed", "QuotaExceeded").await?;

    assert_mentions(&cause.message, &["DSv5", "eastus", "8 of 8", "4 of them", "aks-default-zz9xw", "NICs"]);
    drop(lab);
    compare_with_recording("quota-loop.jsonl", &cause, &["quota", "16 "]).await
}

#[tokio::test]
async fn failed_allocations() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    lab.azure.state().next_creates.extend(vec![Create::Fails(Failure::allocation()); 100]);

    let cause = fail_in_a_loop(&lab, "AllocationFailed", "NoCapacity").await?;

    assert_mentions(&cause.message, &["Standard_D4s_v5"]);
    drop(lab);
    // Azure's code shows only while a failed VM still exists.
    let cause = Diagnosis { azure_code: None, ..cause };
    compare_with_recording("allocation-loop-machines.jsonl", &cause, &["Standard_D2s_v5", "eastus-3"]).await
}

#[tokio::test]
async fn a_full_subnet() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().capacity.addresses = 1;

    let cause = fail_in_a_loop(&lab, "SubnetIsFull", "SubnetFull").await?;

    assert_mentions(&cause.message, &["SubnetIsFull", "0 of 1 "]);
    drop(lab);
    compare_with_recording("subnet-full.jsonl", &cause, &["SubnetIsFull", "aks-subnet"]).await
}
