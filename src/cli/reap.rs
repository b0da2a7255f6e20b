//! `reap`: one sweep, or with `--watch` one after another.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    Exit, Stop,
    args::{Output, ReapArgs, SweepArgs},
    json,
    page::{self, Page},
    setup, table,
};
use crate::{
    admin::{self, figures::Figures, process},
    azure::Role,
    cluster::{Cues, Kubernetes},
    model::calls::Operation,
    reaper::{Reaper, policy::Policy, report::Report},
};

pub async fn run(mut args: ReapArgs) -> Result<Exit, Stop> {
    let (cluster, azure) = (args.sweep.cluster.connect().await?, args.sweep.azure.connect(Role::Reaper).await?);
    let stopping = setup::stop_signal()?;
    // When a person runs it, it has to share the installed reaper's Lease and obey its pause.
    if args.sweep.cluster.given_namespace.is_none() {
        stopping.run_until_cancelled(args.sweep.cluster.find_installation(&cluster)).await;
    }
    let cluster = Arc::new(cluster.in_namespace(args.sweep.cluster.namespace()));
    let mut reaper = args.sweep.reaper(cluster.clone(), azure, Policy::default());
    reaper.is_unattended |= args.watch;
    if args.watch {
        return watch(&args, &reaper, cluster, stopping).await;
    }
    // Stopping anywhere is safe: the next sweep starts from what is true then.
    let Some(report) = stopping.run_until_cancelled(reaper.sweep_once()).await else {
        reaper.lease().give_back().await;
        return Err(Stop::failed("stopped by a signal before the sweep ended"));
    };
    let report = report?;
    show(&report, &args.sweep);
    Ok(exit(&report))
}

pub fn exit(report: &Report) -> Exit {
    match (&report.trip, report.errors().is_empty()) {
        (Some(_), _) => Exit::Breaker,
        (None, false) => Exit::Failed,
        (None, true) => Exit::Done,
    }
}

fn show(report: &Report, args: &SweepArgs) {
    report.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    report.errors().iter().for_each(|error| tracing::error!("{error}"));
    if let Some(trip) = &report.trip {
        tracing::error!("{}. To approve them, once: {}", trip.message, args.cluster.aim(&trip.command));
    }
    page::print(&match args.output {
        Output::Json => json::report(report, &args.cluster, serde_json::json!({})),
        Output::Table => table::sweep(Page::new(&args.cluster), report),
    });
}

async fn watch(
    args: &ReapArgs,
    reaper: &Reaper,
    cluster: Arc<Kubernetes>,
    stopping: CancellationToken,
) -> Result<Exit, Stop> {
    let mut registry = process::registry(reaper.azure.clone(), Operation::OF_REAPER);
    let figures = Figures::register(&mut registry, cluster.clone(), reaper.holder.clone());
    // A replica that stands by is ready too, or a rollout would wait for ever.
    let admin = admin::serve(setup::bind(args.admin_listen, "admin")?, registry, || Ok(()));

    let last = Mutex::new(None);
    let on_sweep = |report: &Report| {
        let states: Vec<_> = report.items.iter().map(|item| (item.key.clone(), item.state())).collect();
        let gist = Some((states, report.is_complete(), report.errors().len(), report.warnings.clone()));
        if std::mem::replace(&mut *last.lock(), gist.clone()) != gist {
            show(report, &args.sweep);
        }
    };
    let cues = Cues::default();
    let result = tokio::select! {
        () = stopping.cancelled() => Ok(Exit::Done),
        error = reaper.watch(&cues, &on_sweep) => Err(error.into()),
        never = cluster.follow(&cues) => match never {},
        never = figures.follow() => match never {},
        never = admin => match never {},
    };
    let lease = reaper.lease();
    tokio::join!(lease.give_back(), figures.hand_over());
    result
}
