//! Logs, on stderr.

use std::io::IsTerminal;

use tracing::{Level, Metadata};
use tracing_subscriber::{EnvFilter, Layer, filter::filter_fn, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::cli::{args::LogFormat, values};

/// Libraries that handle tokens print them with their requests, so no `RUST_LOG` turns their logs on.
fn is_safe(event: &Metadata<'_>) -> bool {
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| event.target().starts_with(prefix));
    if is(&["azure_", "typespec"]) {
        return false;
    }
    is(&[env!("CARGO_CRATE_NAME")])
        || *event.level() <= Level::INFO
        || (is(&["kube"]) && *event.level() == Level::DEBUG)
}

/// `is_for_a_person` commands show their own progress, which log lines on the same terminal would bury.
pub fn start(format: LogFormat, is_for_a_person: bool) {
    let level = if is_for_a_person && std::io::stderr().is_terminal() { "warn" } else { "info" };
    // The Kubernetes client logs each error that it also returns to us.
    let wanted = EnvFilter::new(values::variable("RUST_LOG").unwrap_or_else(|| format!("{level},kube=off")));
    let colour = std::io::stderr().is_terminal() && values::variable("NO_COLOR").is_none();
    // Reporting a failed write would panic if stderr is closed.
    let layer = fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.with_ansi(colour).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(wanted).with(filter_fn(is_safe)).try_init().ok();
}
