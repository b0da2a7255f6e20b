//! The command line: arguments, a file for each command, and rendering.

mod aim;
mod args;
mod causes;
mod doctor;
mod explain;
mod history;
mod inquiry;
mod json;
mod logging;
mod page;
mod reap;
mod release;
mod setup;
mod status;
mod table;
mod target;
mod values;
mod webhook;

use std::process::ExitCode;

use self::args::{Cli, Command, Output};
use crate::{azure, cluster, model::text, reaper, tls};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    /// With or without findings.
    Done = 0,
    /// Evidence is incomplete, or an action or a check failed.
    Failed = 1,
    /// Bad usage or configuration, the wrong cluster included.
    Usage = 2,
    Breaker = 3,
}

/// Why a command could not do its job.
#[derive(Debug)]
struct Stop {
    exit: Exit,
    message: String,
}

impl Stop {
    fn usage(message: impl ToString) -> Self {
        Self { exit: Exit::Usage, message: message.to_string() }
    }

    fn failed(message: impl ToString) -> Self {
        Self { exit: Exit::Failed, message: message.to_string() }
    }
}

impl From<reaper::Error> for Stop {
    fn from(error: reaper::Error) -> Self {
        if error.is_configuration() { Self::usage(error) } else { Self::failed(error) }
    }
}

impl From<azure::ConfigError> for Stop {
    fn from(error: azure::ConfigError) -> Self {
        Self::usage(error)
    }
}

impl From<cluster::ConnectError> for Stop {
    fn from(error: cluster::ConnectError) -> Self {
        Self::usage(error)
    }
}

impl From<tls::Error> for Stop {
    fn from(error: tls::Error) -> Self {
        Self::usage(text::with_causes(&error))
    }
}

pub fn main() -> ExitCode {
    let Cli { mut command, log_format } = args::parse();
    logging::start(log_format, !matches!(command, Command::Reap(_) | Command::Webhook(_)));
    // Fails only if one is installed already.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();

    let wants_json = command.sweep_args().is_some_and(|sweep| sweep.output == Output::Json);
    let exit = run(command).unwrap_or_else(|Stop { exit, message }| {
        if wants_json {
            page::print(&json::failure(&message));
        }
        page::print_error(&message);
        exit
    });
    ExitCode::from(exit as u8)
}

fn run(command: Command) -> Result<Exit, Stop> {
    let mut runtime = match command {
        Command::Webhook(_) => {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            // A pod sees all of its node's cores, and each thread costs memory.
            builder.worker_threads(std::thread::available_parallelism().map_or(1, usize::from).min(4));
            builder
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build().map_err(|error| Stop::failed(format!("cannot start: {error}")))?;
    let result = runtime.block_on(async {
        match command {
            Command::Webhook(args) => Box::pin(webhook::run(args)).await,
            Command::Reap(args) => Box::pin(reap::run(args)).await,
            Command::Status(args) => Box::pin(status::run(args)).await,
            Command::Explain(args) => Box::pin(explain::run(args)).await,
            Command::Release(args) => Box::pin(release::run(args)).await,
            Command::Doctor(args) => Box::pin(doctor::run(args)).await,
            Command::Completions { shell } => {
                page::print(&args::completions(shell));
                Ok(Exit::Done)
            }
        }
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
