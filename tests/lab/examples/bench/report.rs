//! Measurements, and how they are printed.

use std::fs;

use comfy_table::{Table, presets};

pub struct Row {
    what: String,
    figure: String,
    baseline: String,
    target: String,
    pub holds: bool,
}

impl Row {
    pub fn new(what: impl Into<String>, figure: impl Into<String>) -> Self {
        Self { what: what.into(), figure: figure.into(), baseline: String::new(), target: String::new(), holds: true }
    }

    pub fn memory(what: impl Into<String>, mib: f64, most: f64) -> Self {
        Self::new(what, format!("{mib:.1} MiB")).target(format!("{most} MiB"), mib <= most)
    }

    pub fn beside(self, baseline: impl Into<String>) -> Self {
        Self { baseline: baseline.into(), ..self }
    }

    pub fn target(self, target: impl Into<String>, holds: bool) -> Self {
        Self { target: target.into(), holds, ..self }
    }
}

pub fn table(rows: &[Row]) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(["What", "Result", "Baseline", "Target", "Met"]);
    for Row { what, figure, baseline, target, holds } in rows {
        table.add_row([what.as_str(), figure, baseline, target, if *holds { "yes" } else { "NO" }]);
    }
    table
}

/// The value that this share of `samples` does not exceed.
pub fn quantile(samples: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    let rank = (share * samples.len() as f64).ceil() as usize;
    samples.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    quantile(samples, 0.5)
}

pub fn load() -> String {
    fs::read_to_string("/proc/loadavg").unwrap_or_default().split(' ').next().unwrap_or_default().to_owned()
}

pub fn machine() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": ")).unwrap_or_default().1;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{cores} cores, {model}; load average {} at the start", load())
}
