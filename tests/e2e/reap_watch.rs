//! `reap --watch` needs no schedule, because changes in the cluster trigger its sweeps. Only one replica is the leader.

use anyhow::Result;
use jiff::Timestamp;
use lab::azure::{Calls, Op};
use lab::guard::{Guard, Resident, Sweep};
use lab::{Kind, Lab};

use crate::support::{self, has_vanished};
use crate::survival::proxy::{Proxy, ProxyFault};
use crate::survival::scenario::{Scenario, hand_lease_to, lease_holder};

/// Starts `reaper` so that it lists Azure's resources only once, and waits for its first sweep.
async fn lead(lab: &Lab, reaper: Guard<'_>) -> Result<Resident> {
    let resident = reaper.flag("--inventory-every", "1h").watch().await?;
    lab.until("it has swept", async || Ok(resident.has_swept())).await?;
    Ok(resident)
}

async fn assert_releases(lab: &Lab, claim: &str) -> Result<()> {
    support::stuck(lab, claim).await?;
    lab.until_gone(Kind::Claim, claim).await
}

async fn until_led_by(lab: &Lab, resident: &Resident) -> Result<()> {
    let mark = format!("_{}_", resident.process.id());
    lab.until("it holds the Lease", async || Ok(lease_holder(lab).await?.is_some_and(|holder| holder.contains(&mark))))
        .await
}

#[tokio::test]
async fn it_acts_when_a_grace_period_ends_with_no_schedule_and_no_further_event() -> Result<()> {
    let lab = support::start().await?;
    let resident = lead(&lab, lab.reaper().flag("--grace", "6s")).await?;

    assert_releases(&lab, "default-stuck").await?;

    let (released, reports) = (Timestamp::now(), resident.stop().await?.stdout);
    let sweeps: Vec<Sweep> = reports.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let waiting = sweeps.iter().flat_map(|sweep| &sweep.findings).find(|finding| finding.state == "waiting");
    assert!(waiting.and_then(|finding| finding.due_at).is_some_and(|due| due <= released), "{reports}");
    Ok(())
}

#[tokio::test]
async fn a_node_claims_disappearance_leads_to_its_nic_and_disk_without_an_inventory() -> Result<()> {
    let lab = support::start().await?;
    let _resident = lead(&lab, lab.reaper().args(["--mode", "orphan-disk=enforce"])).await?;
    // These are newer than the lists from Azure, so the reaper can find their resources only through the NodeClaim.
    let (leaving, staying) = (lab.worker("default-leave").create().await?, lab.worker("default-stays").create().await?);
    lab.azure.state().behaviour.deletes_leak = true;

    lab.karpenter.start();
    lab.kube.delete(Kind::Claim, &leaving.claim).await?;

    lab.until("nothing is left of it", async || has_vanished(&lab, &leaving).await).await?;
    let calls = |op| lab.azure.calls(&Calls::guard().op(op)).len();
    assert_eq!([Op::DeleteNic, Op::DeleteDisk, Op::ListNics, Op::ListDisks].map(calls), [1; 4]);
    assert_eq!(lab.azure.state().inventory(), ["disk", "nic", "vm"].map(|kind| format!("{kind}/{}", staying.vm)));
    Ok(())
}

#[tokio::test]
async fn one_replica_leads_and_another_takes_over_when_it_stops_or_dies() -> Result<()> {
    let lab = support::start().await?;
    let first = lead(&lab, lab.reaper()).await?;
    let second = lab.reaper().watch().await?;
    assert_releases(&lab, "default-first").await?;
    until_led_by(&lab, &first).await?;
    assert!(!second.has_swept());

    first.stop().await?.success()?;
    until_led_by(&lab, &second).await?;
    let third = lab.reaper().watch().await?;
    drop(second);

    assert_releases(&lab, "default-later").await?;
    until_led_by(&lab, &third).await
}

#[tokio::test]
async fn a_leader_that_loses_the_lease_stands_by_until_it_is_free_again() -> Result<()> {
    let lab = support::start().await?;
    let mut resident = lead(&lab, lab.reaper()).await?;

    hand_lease_to(&lab, Some("another-reaper")).await?;
    resident.process.wait_until("it has stepped down", async |log| log.stderr().contains("LeaseUnavailable")).await?;
    let scenario = Scenario::set(&lab).await?;
    let lease_reads =
        || anyhow::Ok(lab.control_plane().audit_log()?.iter().filter(|it| it.name.ends_with("-reaper")).count());
    let before = lease_reads()?;
    lab.until("it has read the Lease three times more", async || Ok(lease_reads()? >= before + 3)).await?;
    assert!(lab.azure.calls(&Calls::guard().op(Op::GetVm)).is_empty(), "it swept without the Lease");

    hand_lease_to(&lab, None).await?;
    lab.until_gone(Kind::Claim, &scenario.stuck.claim).await?;
    scenario.assert_unharmed().await
}

#[tokio::test]
async fn its_admin_port_serves_probes_and_metrics_and_sigterm_gives_the_lease_back() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-stuck").without_vm().deleting().without_node().create().await?;
    let resident = lead(&lab, lab.reaper().flag("--grace", "1h")).await?;

    assert_eq!(resident.admin("/healthz").await?, "ok\n");
    let labels = [("rule", "stuck-finalizer"), ("state", "waiting")];
    let waiting = async || Ok(resident.metrics().await?.sum("nodeclaim_guard_reaper_findings", &labels) == 1.0);
    lab.until("the finding is in the metrics", waiting).await?;
    assert!(lease_holder(&lab).await?.is_some());

    resident.stop().await?.success()?;
    let leases = lab.kube.list(Kind::Lease).await?;
    let ours: Vec<_> = leases.iter().filter(|lease| lease.name().starts_with("nodeclaim-guard")).collect();
    assert!(ours.len() == 2 && ours.iter().all(|lease| lease.text("/spec/holderIdentity").is_empty()), "{ours:?}");
    Ok(())
}

#[tokio::test]
async fn it_watches_and_works_again_after_the_api_server_restarts() -> Result<()> {
    let lab = support::start().await?;
    let mut resident = lead(&lab, lab.reaper()).await?;

    lab.control_plane().start_api_server().await?;

    let labels = [("resource", "nodeclaims"), ("verb", "WATCH")];
    let watched =
        async || Ok(lab.control_plane().metrics().await?.sum("apiserver_longrunning_requests", &labels) > 0.0);
    lab.until("it watches again", watched).await?;
    assert_releases(&lab, "default-stuck").await?;
    assert!(resident.process.is_running()?);
    Ok(())
}

#[tokio::test]
async fn what_happened_while_a_watch_expired_is_not_missed() -> Result<()> {
    let lab = support::start().await?;
    let proxy = Proxy::start(&lab).await?;
    let mut resident = lead(&lab, lab.reaper().kubeconfig(&proxy.kubeconfig)).await?;
    lab.until("both watches are open", async || Ok(proxy.answered("watch=true", 200) >= 2)).await?;

    let reopening = proxy.inject(ProxyFault::Hold, |request| request.contains("watch=true"));
    proxy.end_watches();
    lab.until("it asks to go on watching", async || Ok(reopening.hits() >= 2)).await?;
    let scenario = Scenario::set(&lab).await?;
    lab.control_plane().compact().await?;
    reopening.lift();

    resident
        .process
        .wait_until("it is told that the watch has expired", async |log| log.stderr().contains("too old"))
        .await?;
    lab.until_gone(Kind::Claim, &scenario.stuck.claim).await?;
    lab.until("both watches are open again", async || Ok(proxy.answered("watch=true", 200) >= 6)).await?;
    scenario.assert_unharmed().await
}
