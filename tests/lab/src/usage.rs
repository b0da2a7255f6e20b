//! A process's memory, sockets and CPU time, read from Linux's `/proc`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::process::{Output, Process};

/// `USER_HZ`, which is the same on every architecture that Kubernetes runs on.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub resident_mib: f64,
    /// The resident memory without file-backed pages, which the kernel can drop.
    pub anonymous_mib: f64,
    pub peak_mib: f64,
    pub sockets: usize,
    /// User and system time, including the time of the children that the process has waited for.
    pub cpu: Duration,
}

impl Process {
    pub fn usage(&self) -> Result<Usage> {
        let status = self.proc("status")?;
        let targets = fs::read_dir(format!("/proc/{}/fd", self.id()))?.flatten().flat_map(|fd| fd.path().read_link());
        Ok(Usage {
            resident_mib: mib(&status, "VmRSS:").context("the program has ended")?,
            anonymous_mib: mib(&status, "RssAnon:").unwrap_or_default(),
            peak_mib: mib(&status, "VmHWM:").context("the program has ended")?,
            sockets: targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count(),
            cpu: self.cpu()?,
        })
    }

    /// Waits for the process to end, and returns the peak memory and the CPU time of the whole run.
    pub async fn run_out(mut self) -> Result<(Output, Usage)> {
        let mut peak_mib = 0.0;
        // The kernel keeps the peak, so only a rise in the last 5 ms can be missed.
        while let Some(peak) = mib(&self.proc("status")?, "VmHWM:") {
            peak_mib = peak;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        // The CPU times of an ended process stay readable until its parent waits for it.
        let cpu = self.cpu()?;
        Ok((self.wait().await?, Usage { peak_mib, cpu, ..Usage::default() }))
    }

    /// The larger of two lower bounds: `stat` counts in coarse ticks, and `schedstat` misses children and ended
    /// threads.
    fn cpu(&self) -> Result<Duration> {
        let stat = self.proc("stat")?;
        let (_, after_name) = stat.rsplit_once(')').context("/proc/PID/stat has no name")?;
        let ticks: u32 = after_name.split_whitespace().skip(11).take(4).flat_map(str::parse::<u32>).sum();
        let threads = fs::read_dir(format!("/proc/{}/task", self.id()))?.flatten();
        let schedules = threads.flat_map(|thread| fs::read_to_string(thread.path().join("schedstat")));
        let nanoseconds = schedules.filter_map(|line| line.split(' ').next()?.parse::<u64>().ok()).sum();
        Ok(Duration::from_nanos(nanoseconds).max(TICK * ticks))
    }

    fn proc(&self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/{file}", self.id());
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}, which needs Linux"))
    }
}

fn mib(status: &str, field: &str) -> Option<f64> {
    let kib = status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}
