//! `status`: the symptom first, then each cause, then the findings.

mod leaks;
mod text;
mod watch;

use std::collections::BTreeSet;

use serde_json::json;

use self::leaks::Leaks;
use crate::{
    azure::access::Lock,
    cli::{
        Exit, Fatal,
        args::{Output, StatusArgs},
        commands::{history, reap},
        render::{json, page},
        session::{Inspection, Session},
        values::FailOn,
    },
    facts::Snapshot,
    model::reason::{Notice, ReasonCode},
    plan::report::Report,
    util::{text::some_of, time},
};

pub async fn run(mut args: StatusArgs) -> Result<Exit, Fatal> {
    if args.history {
        return history::run(&mut args).await;
    }
    let mut session = Session::open(&mut args.sweep).await?;
    if args.watch {
        return watch::run(&args, session).await;
    }
    let (mut inspection, _) = session.diagnose().await?;
    filter(&args, &mut inspection);
    let report = &inspection.report;
    let locks = if args.sweep.output == Output::Table { session.locks(report).await } else { Vec::new() };
    page::print(&render(&args, &session, report, &locks));
    Ok(if args.fail_on.iter().any(|wanted| matches(*wanted, report)) { Exit::Matched } else { reap::exit(report) })
}

/// Applies `--pool` and `--rule`.
fn filter(args: &StatusArgs, Inspection { observation, report }: &mut Inspection) {
    let unknown_pools = unknown_pools(&args.pool, &observation.cluster, report);
    report.warnings.extend(unknown_pools);
    let in_pool = |pool: &Option<String>| {
        args.pool.is_empty() || pool.as_ref().is_some_and(|pool| args.pool.contains(&pool.to_lowercase()))
    };
    report.items.retain(|item| {
        in_pool(&item.finding.subject.pool) && (args.rule.is_empty() || args.rule.contains(&item.finding.rule))
    });
    report.unverified.retain(|object| in_pool(&object.pool));
    report.diagnoses.all.retain(|it| {
        (args.pool.is_empty() || args.pool.iter().any(|pool| it.concerns(pool)))
            && (args.rule.is_empty() || report.items.iter().any(|item| it.effects.contains(&item.key)))
    });
}

fn matches(wanted: FailOn, report: &Report) -> bool {
    let of_findings =
        report.problems().flat_map(|it| [it.finding.rule.code(), it.finding.reason_code(), it.reason_code()]);
    let mut codes = of_findings.chain(report.diagnoses.all.iter().map(|diagnosis| diagnosis.code));
    codes.any(|code| wanted == FailOn::Any || wanted == FailOn::Code(code))
}

fn render(args: &StatusArgs, session: &Session, report: &Report, locks: &[Lock]) -> String {
    if args.sweep.output == Output::Table {
        return text::render(args, report, locks);
    }
    let unverified = report.unverified.iter().map(|object| {
        json!({"kind": object.kind, "name": object.name, "nodePool": object.pool, "condition": object.condition, "since": object.since})
    });
    let (leaks, last_sweep) = (Leaks::of(&report.items), session.store.summary.at.map(time::whole_seconds));
    let more = json!({"leaks": leaks, "unverified": Vec::from_iter(unverified), "lastSweep": last_sweep});
    json::report(report, &args.sweep.cluster, more)
}

/// A note for each `--pool` that names no NodePool, since an empty answer about it would look like good news.
fn unknown_pools(given: &[String], cluster: &Snapshot, report: &Report) -> Vec<Notice> {
    let Ok(pools) = &cluster.pools else { return Vec::new() };
    let of_claims = cluster.claims().map(|claim| &claim.meta.pool);
    let in_use = of_claims.chain(report.items.iter().map(|item| &item.finding.subject.pool)).flatten();
    let known: BTreeSet<_> =
        pools.iter().map(|pool| &pool.name).chain(in_use).map(|name| name.to_lowercase()).collect();
    let note = |name: &String| {
        let near = known.iter().map(|pool| (strsim::damerau_levenshtein(name, pool), pool)).min();
        match near.filter(|(edits, _)| *edits <= 2) {
            Some((_, pool)) => format!("no NodePool is named {name}. Did you mean {pool}?"),
            None if known.is_empty() => format!("no NodePool is named {name}, and the cluster has none"),
            None => format!("no NodePool is named {name}. The cluster has: {}", some_of(&known, 8)),
        }
    };
    given
        .iter()
        .filter(|name| !known.contains(*name))
        .map(note)
        .map(|note| ReasonCode::UnknownNodePool.with(note))
        .collect()
}
