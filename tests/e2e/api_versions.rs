//! Azure retires api-versions while a release is still in use.

use std::collections::BTreeSet;

use anyhow::Result;
use lab::azure::{Calls, Fault, Op};
use lab::guard::Registration;
use lab::{Kind, Lab, Mode};
use serde_json::json;

use crate::support::{self, assert_mentions, denial, leak_nic, orphan, sweep_away, sweep_without_effect};

const PREVIEWS: [&str; 2] = ["2025-10-02-preview", "2026-08-02-preview"];

/// The api-versions of the product's calls that Azure accepted.
fn accepted(lab: &Lab, op: Op) -> Vec<String> {
    let calls = lab.azure.calls(&Calls::guard().op(op)).into_iter().filter(|call| matches!(call.status, Some(..300)));
    let versions = calls.filter_map(|call| Some(call.path.split_once("api-version=")?.1.split('&').next()?.to_owned()));
    versions.collect::<BTreeSet<_>>().into_iter().collect()
}

fn replace_versions(lab: &Lab, retired: &[&'static str]) {
    let mut azure = lab.azure.state();
    azure.retired_api_versions.extend(retired);
    azure.added_api_versions = vec!["2027-01-01", "2027-01-02-preview", "2027-03-02-preview", "2027-04-01"];
}

#[tokio::test]
async fn a_machine_is_deleted_with_a_stable_version() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let orphan = orphan(&lab, "default-orphn").await?;

    sweep_away(&lab, &lab.reaper(), &[&orphan]).await?;

    assert_eq!(accepted(&lab, Op::DeleteMachines), ["2025-10-01"]);
    Ok(())
}

#[tokio::test]
async fn each_new_process_replaces_the_retired_versions_of_machines_and_logs_that_once() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    lab.worker("default-alive").create().await?;
    let orphan = orphan(&lab, "default-orphn").await?;
    replace_versions(&lab, &[PREVIEWS[0], PREVIEWS[1], "2025-10-01"]);
    lab.azure.state().behaviour.page_size = 1;

    let first = lab.reaper().sweep().await?;
    assert!(first.complete && first.code == 0, "{first:#?}");
    assert_eq!(first.stderr.matches("Azure refused an api-version").count(), 1, "{first:#?}");
    let refused = lab.azure.calls(&Calls::guard()).into_iter().filter(|call| call.path.contains(PREVIEWS[1]));
    assert_eq!(refused.count(), 1);

    sweep_away(&lab, &lab.reaper(), &[&orphan]).await?;
    assert_eq!(accepted(&lab, Op::ListMachines), ["2027-03-02-preview"]);
    assert_eq!(accepted(&lab, Op::GetMachine), ["2027-03-02-preview"]);
    assert_eq!(accepted(&lab, Op::DeleteMachines), ["2027-04-01"]);
    Ok(())
}

#[tokio::test]
async fn a_retired_version_does_not_use_up_a_rate_limit_that_allows_one_delete() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let orphan = orphan(&lab, "default-orphn").await?;
    let machine = orphan.machine.as_deref().unwrap_or_default();
    replace_versions(&lab, &["2025-10-01"]);
    lab.reaper().sweep().await?.finding("orphan-vm", machine)?;

    // This share allows two calls at once: the confirmation and one delete.
    let limited = lab.reaper().flag("--azure-share", "4");
    limited.sweep_until("a delete is sent", async |_| Ok(!support::azure_deletes(&lab).is_empty())).await?;

    let statuses: Vec<_> = support::azure_deletes(&lab).iter().map(|call| call.status).collect();
    assert_eq!(statuses, [Some(400), Some(202)]);
    Ok(())
}

#[tokio::test]
async fn retired_versions_of_vms_nics_and_disks_are_replaced_in_the_gate_and_the_reaper() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-alive").create().await?;
    let (orphan, nic) = (orphan(&lab, "default-orphn").await?, leak_nic(&lab, "default-leakd"));
    let _gate = lab.gate()?.install(Registration::Enforcing).await?;
    replace_versions(&lab, &["2024-07-01", "2024-03-01", "2024-03-02"]);

    assert_mentions(&denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await)?, &["running"]);
    let reaper = lab.reaper().args(["--mode=orphan-disk=enforce"]);
    assert!(reaper.sweep().await?.complete);
    sweep_away(&lab, &reaper, &[&orphan]).await?;
    reaper.sweep_until("the NIC is collected", async |_| Ok(!lab.azure.state().nics.contains(&nic))).await?;

    for op in [Op::GetVm, Op::ListVms, Op::DeleteVm, Op::ListNics, Op::DeleteNic, Op::ListDisks] {
        assert_eq!(accepted(&lab, op), ["2027-04-01"], "{op:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_refused_version_means_neither_that_a_resource_is_gone_nor_that_a_list_is_empty() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    orphan(&lab, "default-orphn").await?;
    lab.azure.state().retired_api_versions.extend(PREVIEWS);

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert!(!sweep.complete);
    assert_mentions(&sweep.errors.concat(), &["supported api-versions are '2025-10-01'"]);

    // This holds even if the error code is one that normally proves absence, and even if the VM is in no list.
    let message = "The supported api-versions are '2020-01-01'.";
    let not_found = Fault::json(404, &json!({ "error": { "code": "NotFound", "message": message } }));
    lab.azure.inject(Calls::guard().op(Op::ListMachines).op(Op::GetMachine).op(Op::GetVm), not_found);
    support::stuck(&lab, "default-stuck").await?;
    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert_mentions(&sweep.errors.concat(), &["Machines"]);
    Ok(())
}
