//! The soak test: a gate and a `reap --watch` face creates that never end and Azure calls that get no response. A test
//! runs the soak at a small size, and a benchmark runs it at a large size.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use crate::azure::{Calls, Fault, Op};
use crate::fleet::{Fleet, Stage};
use crate::guard::{Guard, Resident, Webhook};
use crate::usage::Usage;
use crate::{Lab, line};

/// As many writes as an API server has in flight by default.
const REVIEWS_AT_ONCE: usize = 200;
/// The reaper must read a VM before it ends that VM's create. At our share of the rate limits, ending thousands of
/// creates would take most of an hour.
const ENDED_BY_THE_REAPER: usize = 100;
/// How much more memory than at idle a process may hold after the soak. Bounded caches and the ledger's history stay
/// full.
pub const SPARE_MIB: f64 = 8.0;
/// The reaper checks a thousand deleted NodeClaims for leaked resources, which takes six minutes at its share of the
/// rate limit for NIC reads. Unused connections then take three more minutes to close.
const QUIET_WITHIN: Duration = Duration::from_mins(12);

/// The resource usage of the gate and the reaper at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    pub gate: Usage,
    pub gate_tasks: f64,
    pub reaper: Usage,
    pub azure_connections: usize,
}

impl Level {
    async fn read(lab: &Lab, gate: &Webhook, reaper: &Resident) -> Result<Self> {
        Ok(Self {
            gate: gate.process.usage()?,
            reaper: reaper.process.usage()?,
            azure_connections: lab.azure.open_connections(),
            gate_tasks: gate.metrics().await?.sum("nodeclaim_guard_gate_tasks", &[]),
        })
    }

    /// Whether tasks, sockets and memory are back at their `idle` levels, except for `pooled` API server connections.
    pub fn is_back_to(&self, idle: &Self, pooled: usize) -> bool {
        self.gate_tasks <= idle.gate_tasks
            && self.gate.sockets <= idle.gate.sockets
            && self.azure_connections <= idle.azure_connections
            && self.reaper.sockets <= idle.reaper.sockets + pooled
            && self.gate.anonymous_mib <= idle.gate.anonymous_mib + SPARE_MIB
            && self.reaper.anonymous_mib <= idle.reaper.anonymous_mib + SPARE_MIB
    }
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub creates: usize,
    /// How many unused connections from the reaper to the API server may still be open at the end. The reaper's client
    /// takes up to three minutes to close them.
    pub pooled: usize,
}

#[derive(Debug)]
pub struct Soak {
    pub idle: Level,
    /// Measured after the last review was answered, while Azure still does not respond.
    pub busy: Level,
    pub after: Level,
    pub unanswered_calls: usize,
    pub denied: usize,
    /// How many creates the reaper had ended when the lab removed the remaining NodeClaims.
    pub ended: usize,
}

pub async fn run(lab: &Lab, Plan { creates, pooled }: Plan, gate: Guard<'_>, reaper: Guard<'_>) -> Result<Soak> {
    let reaper = reaper.flag("--mode", "enforce").flag("--grace", "stalled-create=0s").flag("--create-timeout", "1s");
    let (gate, reaper) = tokio::try_join!(gate.serve(), reaper.watch())?;
    let (dialer, fleet) = (lab.dialer(&gate.url)?, Fleet::new("soak", creates, Stage::Creating));
    let warm = Fleet::new("warm", 1, Stage::Stuck);
    dialer.ask(&line::request(warm.release(&warm.worker(0)).to_string())).await?;
    lab.until("the reaper has swept", async || Ok(reaper.has_swept())).await?;
    let idle = Level::read(lab, &gate, &reaper).await?;

    let silence = lab.azure.inject(Calls::guard(), Fault::Hang);
    fleet.create(lab).await?;
    let review = async |worker| {
        let body = fleet.release(&worker).to_string();
        dialer.ask(&[&line::head(body.len(), 2), body.as_bytes()].concat()).await
    };
    let replies: Vec<_> =
        stream::iter(fleet.workers()).map(review).buffer_unordered(REVIEWS_AT_ONCE).try_collect().await?;
    let busy = Level::read(lab, &gate, &reaper).await?;
    let timeouts = async || {
        anyhow::Ok(reaper.metrics().await?.sum("nodeclaim_guard_azure_requests_total", &[("outcome", "timeout")]))
    };
    lab.until("the reaper has given up on a call", async || Ok(timeouts().await? > 0.0)).await?;
    let ended = || {
        let writes = lab.control_plane().audit_log()?;
        anyhow::Ok(
            writes.iter().filter(|it| it.verb == "delete" && it.resource == "nodeclaims" && it.code == 200).count(),
        )
    };
    ensure!(ended()? == 0, "the reaper deleted a claim without an answer from Azure");

    let pages = || lab.azure.calls(&Calls::guard().op(Op::ListVms)).len();
    let listed = pages() + creates.div_ceil(lab.azure.state().behaviour.page_size);
    silence.lift();
    // The worst case for memory: the reaper holds a list of every VM at the moment when all VMs are removed.
    patiently(async || Ok(pages() >= listed)).await?;
    patiently(async || Ok(ended()? >= creates.min(ENDED_BY_THE_REAPER))).await?;
    let ended = ended()?;
    fleet.remove(lab).await?;
    let mut after = busy;
    patiently(async || {
        after = Level::read(lab, &gate, &reaper).await?;
        Ok(after.is_back_to(&idle, pooled))
    })
    .await?;

    gate.stop().await?.success()?;
    reaper.stop().await?.success()?;
    let denied = replies.iter().filter(|reply| reply.allowed() == Some(false)).count();
    Ok(Soak { idle, busy, after, unanswered_calls: silence.hits(), denied, ended })
}

/// A timeout is not an error here, because the caller checks the measurements.
async fn patiently(mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + QUIET_WITHIN;
    while !holds().await? && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
