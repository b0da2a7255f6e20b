//! The API server restarts, expires page tokens, throttles us or has a different time, and the reaper loses its Lease.

use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use lab::azure::{Calls, Fault, Op};
use lab::guard::Sweep;
use lab::{Heartbeat, Kind, Lab, Worker};
use serde_json::json;

use super::proxy::{Proxy, ProxyFault};
use super::scenario::{LEAKED_NIC, Scenario, hand_lease_to, lease_holder};
use crate::support;

#[tokio::test]
async fn a_restart_in_the_middle_of_a_sweep_stops_it_and_the_next_goes_on() -> Result<()> {
    let lab = support::start().await?;
    let scenario = Scenario::set(&lab).await?;
    lab.reaper().sweep().await?;

    // Only the confirmation before its delete reads the NIC directly.
    let confirmation = lab.azure.inject(Calls::guard().op(Op::GetNic).named(LEAKED_NIC), Fault::HoldAnswer);
    let mut sweep = lab.reaper().spawn()?;
    confirmation.reached().await?;
    lab.control_plane().stop_api_server();
    confirmation.lift();

    assert_eq!(sweep.wait().await?.code, 1);
    assert!(lab.azure.calls(&Calls::guard().op(Op::DeleteNic)).is_empty(), "it deleted without seeing the cluster");
    lab.control_plane().start_api_server().await?;
    scenario.assert_work_resumes().await
}

#[tokio::test]
async fn a_list_whose_page_token_expires_is_read_again_from_its_start() -> Result<()> {
    let lab = support::start().await?;
    let (scenario, proxy) = (Scenario::set(&lab).await?, Proxy::start(&lab).await?);
    proxy.page_by(1);

    let second_page =
        proxy.inject(ProxyFault::Hold, |request| request.contains("/nodeclaims?") && request.contains("continue="));
    let mut sweep = lab.reaper().kubeconfig(&proxy.kubeconfig).spawn()?;
    lab.until("the second page is asked for", async || Ok(second_page.hits() > 0)).await?;
    let earlier = support::stuck(&lab, "alpha-stuck").await?;
    lab.control_plane().compact().await?;
    second_page.lift();

    let sweep = Sweep::parse(sweep.wait().await?)?;
    assert_eq!(proxy.answered("/nodeclaims?", 410), 1);
    assert!(sweep.complete, "{sweep:#?}");
    sweep.finding("stuck-finalizer", &earlier.claim)?;
    assert_eq!(sweep.found_by("orphan-vm"), [scenario.orphan.vm.as_str()]);
    scenario.assert_work_resumes().await
}

#[tokio::test]
async fn a_throttled_read_is_tried_again_within_the_sweep() -> Result<()> {
    let lab = support::start().await?;
    let (scenario, proxy) = (Scenario::set(&lab).await?, Proxy::start(&lab).await?);
    let mut seen = std::collections::HashSet::new();
    let throttle = proxy
        .inject(ProxyFault::Throttle, move |request| request.contains("limit=") && seen.insert(request.to_owned()));

    let sweep = lab.reaper().kubeconfig(&proxy.kubeconfig).sweep().await?;

    assert!(throttle.hits() >= 4 && sweep.complete && sweep.code == 0, "{sweep:#?}");
    sweep.finding("stuck-finalizer", &scenario.stuck.claim).map(drop)
}

#[tokio::test]
async fn lists_and_writes_that_stay_throttled_only_delay_the_work() -> Result<()> {
    let lab = support::start().await?;
    let (scenario, proxy) = (Scenario::set(&lab).await?, Proxy::start(&lab).await?);
    let reaper = lab.reaper().flag("--backoff", "1s").kubeconfig(&proxy.kubeconfig);
    reaper.sweep().await?;

    for throttled in ["GET /apis/karpenter.sh/v1/nodeclaims?", "PATCH /apis/karpenter.sh", "GET /api/v1/pods"] {
        let throttle = proxy.inject(ProxyFault::Throttle, move |request| request.starts_with(throttled));
        let failed = reaper.sweep_until("a sweep is throttled", async |_| Ok(throttle.hits() > 0)).await?;
        throttle.lift();

        assert_eq!(failed.code, 1, "{throttled}: {failed:#?}");
        failed.ensure_code("Throttled")?;
        scenario.assert_unharmed().await?;
    }
    let soon = lab.reaper().flag("--backoff", "1s");
    soon.sweep_until("every problem is fixed", async |_| scenario.is_fixed().await).await?;
    scenario.assert_unharmed().await
}

#[tokio::test]
async fn a_reaper_that_loses_its_lease_stops_before_its_next_action() -> Result<()> {
    let lab = support::start().await?;
    let scenario = Scenario::set(&lab).await?;
    lab.reaper().sweep().await?;

    let confirmation = lab.azure.inject(Calls::guard().op(Op::GetNic).named(LEAKED_NIC), Fault::HoldAnswer);
    let mut sweep = lab.reaper().flag("--azure-timeout", "1m").spawn()?;
    confirmation.reached().await?;
    hand_lease_to(&lab, Some("another-reaper")).await?;
    let stopped = sweep.wait().await?;
    confirmation.lift();

    assert!(stopped.code == 1 && stopped.stderr.contains("[LeaseUnavailable]"), "{stopped}");
    assert!(lab.azure.calls(&Calls::guard().op(Op::DeleteNic)).is_empty());
    assert_eq!(lease_holder(&lab).await?.as_deref(), Some("another-reaper"));
    hand_lease_to(&lab, None).await?;
    scenario.assert_work_resumes().await
}

/// A deleting node whose VM is gone, and whose last heartbeat was at `heartbeat`.
async fn with_last_heartbeat(lab: &Lab, claim: &str, heartbeat: Timestamp) -> Result<Worker> {
    let worker = lab.worker(claim).launched_ago(Duration::from_hours(1)).without_vm().draining();
    let worker = worker.heartbeat(Heartbeat::Dead).create().await?;
    let renewal = json!({ "spec": { "renewTime": format!("{heartbeat:.6}") } });
    lab.kube.within("kube-node-lease").patch(Kind::Lease, &worker.node, renewal).await?;
    Ok(worker)
}

#[tokio::test]
async fn a_clock_that_runs_ahead_of_the_clusters_ages_nothing() -> Result<()> {
    const OFF: Duration = Duration::from_mins(20);
    let lab = support::start().await?;
    let (proxy, behind) = (Proxy::start(&lab).await?, -SignedDuration::try_from(OFF)?);
    proxy.skew(behind);
    lab.azure.state().behaviour.clock_skew = behind;
    // By the cluster's clock, all but the last are less than a minute old. By our clock they are past every timeout.
    let creating = lab.worker("default-young").unregistered().launched_ago(OFF).create().await?;
    let settling = lab.worker("default-sttle").unregistered().without_vm().launched_ago(OFF).create().await?;
    let beating = with_last_heartbeat(&lab, "default-beats", Timestamp::now() - OFF).await?;
    let dead = with_last_heartbeat(&lab, "default-stuck", Timestamp::now() - 2 * OFF).await?;

    let reaper = lab.reaper().kubeconfig(&proxy.kubeconfig).without_flag("--settle");
    reaper.sweep_thoroughly().await?;

    assert!(lab.kube.is_gone(Kind::Claim, &dead.claim).await?);
    assert!(lab.kube.is_live(Kind::Claim, &creating.claim).await?);
    assert!(lab.kube.is_live(Kind::Claim, &settling.claim).await?);
    assert!(lab.kube.exists(Kind::Node, &beating.node).await?);
    Ok(())
}

#[tokio::test]
async fn a_clock_that_runs_behind_the_clusters_neither_shortens_a_grace_period_nor_stops_the_work() -> Result<()> {
    let lab = support::start().await?;
    let (proxy, ahead) = (Proxy::start(&lab).await?, SignedDuration::from_mins(20));
    proxy.skew(ahead);
    lab.azure.state().behaviour.clock_skew = ahead;
    let beating = with_last_heartbeat(&lab, "default-beats", Timestamp::now() + ahead).await?;
    let dead = with_last_heartbeat(&lab, "default-stuck", Timestamp::now()).await?;
    let reaper = lab.reaper().kubeconfig(&proxy.kubeconfig);

    let waiting = reaper.clone().flag("--grace", "10m").sweep_thoroughly().await?;
    assert!(waiting.has("stuck-finalizer", &dead.claim, "waiting"), "{waiting:#?}");

    reaper.sweep_until("the dead node is released", async |_| lab.kube.is_gone(Kind::Claim, &dead.claim).await).await?;
    assert!(lab.kube.exists(Kind::Node, &beating.node).await?);
    Ok(())
}

async fn with_ten_pages_of_vms() -> Result<lab::Lab> {
    let lab = support::start().await?;
    lab.azure.state().behaviour.page_size = 1;
    for index in 0..10 {
        lab.azure.state().add_vm(lab::azure::Vm::new(&format!("other-{index}"), lab::azure::Tags::new()));
    }
    Ok(lab)
}

#[tokio::test]
async fn a_run_with_a_wrong_setting_does_not_use_up_the_rate_limit_of_the_corrected_run() -> Result<()> {
    let lab = with_ten_pages_of_vms().await?;
    lab.worker("default-alive").create().await?;
    let foreign =
        |vm: &mut lab::azure::Vm| drop(vm.tags.insert(lab::azure::names::CLUSTER_TAG.into(), "staging".into()));
    lab.worker("default-other").vm(foreign).create().await?;
    let limited = lab.reaper().discovering().flag("--azure-share", "1").flag("--inventory-every", "1s");

    assert_eq!(limited.sweep().await?.code, 2);
    assert_eq!(limited.flag("--cluster-name", lab::azure::CLUSTER).sweep().await?.code, 0);
    Ok(())
}

#[tokio::test]
async fn a_sweep_that_fails_after_azures_lists_still_counts_them_against_the_rate_limit() -> Result<()> {
    let lab = with_ten_pages_of_vms().await?;
    let proxy = Proxy::start(&lab).await?;
    lab.reaper().sweep().await?;
    let reaper = lab.reaper().kubeconfig(&proxy.kubeconfig);
    let _throttle = proxy.inject(ProxyFault::Throttle, |request| request.starts_with("GET /api/v1/nodes?"));
    let pages = || lab.azure.calls(&Calls::guard().op(Op::ListVms)).len();

    // At a share of 1%, our rate limit needs over three minutes to recover from ten pages.
    let limited = reaper.flag("--azure-share", "1");
    assert_eq!(limited.sweep().await?.code, 1);
    let read = pages();
    assert_eq!(limited.flag("--inventory-every", "1s").sweep().await?.code, 1);

    assert_eq!((read, pages()), (20, 20));
    Ok(())
}

#[tokio::test]
async fn a_sweep_that_is_killed_after_azures_lists_still_counts_them_against_the_rate_limit() -> Result<()> {
    let lab = with_ten_pages_of_vms().await?;
    let proxy = Proxy::start(&lab).await?;
    let limited = lab.reaper().flag("--azure-share", "1").flag("--inventory-every", "1s");
    let nodes = proxy.inject(ProxyFault::Hold, |request| request.starts_with("GET /api/v1/nodes?"));

    let killed = limited.clone().kubeconfig(&proxy.kubeconfig).spawn()?;
    lab.until("it has come to the Nodes", async || Ok(nodes.hits() > 0)).await?;
    drop(killed);

    assert!(!limited.sweep().await?.complete);
    assert_eq!(lab.azure.calls(&Calls::guard().op(Op::ListVms)).len(), 10);
    Ok(())
}
