//! Sends SIGTERM and `kill -9` at any point of a sweep.
//! To choose the point, a proxy holds one request to the API server.

use std::time::{Duration, Instant};

use anyhow::Result;
use lab::azure::{Calls, Fault};
use lab::fleet::{Fleet, Stage};
use lab::guard::Guard;
use lab::process::{Output, Process, Signal};
use lab::{Lab, line};

use super::proxy::{Proxy, ProxyFault};
use super::scenario::{Scenario, hand_lease_to, lease_holder};
use crate::support;

/// As `docs/performance.md` states them.
const REAPER_DEADLINE: Duration = Duration::from_secs(3);
const GATE_DEADLINE: Duration = Duration::from_secs(10);
/// Extra time for a busy machine. Each wait that a signal must interrupt here is longer than the deadline plus this.
const SLACK: Duration = Duration::from_secs(6);

async fn end(process: &mut Process, signal: Signal, deadline: Duration) -> Result<Output> {
    let sent = Instant::now();
    process.signal(signal)?;
    let output = process.wait().await?;
    assert!(sent.elapsed() < deadline + SLACK, "it took {:?}: {output}", sent.elapsed());
    Ok(output)
}

/// Signals `reaper` once `requests` have passed and the next has hit `fault`, unless the reaper exits first.
async fn interrupt(
    reaper: &Guard<'_>,
    proxy: &Proxy,
    (requests, fault): (usize, ProxyFault),
    signal: Signal,
) -> Result<Output> {
    let moment = proxy.inject_after(requests, fault);
    let mut process = reaper.clone().kubeconfig(&proxy.kubeconfig).spawn()?;
    // An error says only that the sweep needed fewer requests.
    process.wait_until("the chosen request is held", async |_| moment.hits() > 0).await.ok();
    let output = end(&mut process, signal, REAPER_DEADLINE).await;
    moment.lift();
    output
}

/// Frees the Lease, so that the next reaper need not wait for a killed reaper's Lease to expire.
async fn expire_lease(lab: &Lab) -> Result<()> {
    if lease_holder(lab).await?.is_some() { hand_lease_to(lab, None).await } else { Ok(()) }
}

#[tokio::test]
async fn kill_9_at_random_moments_causes_no_wrong_action_and_the_work_resumes() -> Result<()> {
    let lab = support::start().await?;
    let (scenario, proxy) = (Scenario::set(&lab).await?, Proxy::start(&lab).await?);
    let (mut random, mut killed) = (fastrand::Rng::with_seed(9), 0);

    // Each kill comes later than the last, so that every step is interrupted before a sweep finishes all the work.
    for earliest in (0..60).step_by(2) {
        expire_lease(&lab).await?;
        let moment =
            (earliest + random.usize(..3), if random.bool() { ProxyFault::Hold } else { ProxyFault::HoldAnswer });
        killed += usize::from(interrupt(&lab.reaper(), &proxy, moment, Signal::KILL).await?.code == 137);
        scenario.assert_unharmed().await?;
    }

    assert!(killed >= 10, "only {killed} sweeps were killed");
    expire_lease(&lab).await?;
    scenario.assert_work_resumes().await
}

#[tokio::test]
async fn the_run_after_a_killed_one_waits_out_its_lease() -> Result<()> {
    let lab = support::start().await?;
    let silence = lab.azure.inject(Calls::guard(), Fault::Hang);
    let killed = lab.reaper().spawn()?;
    silence.reached().await?;
    drop(killed);
    silence.lift();
    assert!(lease_holder(&lab).await?.is_some());

    let sweep = lab.reaper().sweep().await?;

    assert!(sweep.code == 0 && sweep.complete, "{sweep:#?}");
    Ok(())
}

#[tokio::test]
async fn sigterm_ends_the_reaper_in_time_wherever_the_api_server_stops_answering() -> Result<()> {
    let lab = support::start().await?;
    let (scenario, proxy) = (Scenario::set(&lab).await?, Proxy::start(&lab).await?);
    lab.reaper().sweep().await?;
    let resident = lab.reaper().args(["--watch"]).flag("--admin-listen", "127.0.0.1:0");

    for (reaper, requests, code) in
        [(&lab.reaper(), 0, 1), (&lab.reaper(), 5, 1), (&lab.reaper(), 16, 1), (&resident, 12, 0)]
    {
        let stopped = interrupt(reaper, &proxy, (requests, ProxyFault::Hold), Signal::TERM).await?;
        assert_eq!(stopped.code, code, "after {requests} requests: {stopped}");
        expire_lease(&lab).await?;
    }
    scenario.assert_work_resumes().await
}

#[tokio::test]
async fn sigterm_ends_a_sweep_that_waits_for_azure_and_gives_the_lease_back() -> Result<()> {
    let lab = support::start().await?;
    let silence = lab.azure.inject(Calls::guard(), Fault::Hang);
    let mut sweep = lab.reaper().flag("--azure-timeout", "1m").spawn()?;
    silence.reached().await?;

    assert_eq!(end(&mut sweep, Signal::TERM, REAPER_DEADLINE).await?.code, 1);
    assert_eq!(lease_holder(&lab).await?, None);
    Ok(())
}

#[tokio::test]
async fn sigterm_ends_the_gate_in_time_whatever_its_clients_and_azure_do() -> Result<()> {
    let lab = support::start().await?;
    let mut gate = lab.gate()?.flag("--azure-timeout", "1m").serve().await?;
    let (dialer, fleet) = (lab.dialer(&gate.url)?, Fleet::new("default", 1, Stage::Ready));
    let silence = lab.azure.inject(Calls::guard(), Fault::Hang);
    let review = fleet.release(&fleet.worker(0)).to_string();
    let (_mute, _idle) = (dialer.tcp().await?, dialer.line().await?);
    let (mut slow, mut patient, mut hasty) = (dialer.line().await?, dialer.line().await?, dialer.line().await?);
    slow.send(&line::head(100, 10)).await?;
    patient.send(&[&line::head(review.len(), 30), review.as_bytes()].concat()).await?;
    hasty.send(&[&line::head(review.len(), 6), review.as_bytes()].concat()).await?;
    silence.reached().await?;
    // An answer on a later connection shows that the gate has read the earlier ones.
    dialer.ask(&line::request("")).await?;

    end(&mut gate.process, Signal::TERM, GATE_DEADLINE).await?.success()?;

    assert_eq!(hasty.reply().await?.allowed(), Some(false), "a review in flight is still answered");
    assert!(patient.reply().await.is_err());
    Ok(())
}
