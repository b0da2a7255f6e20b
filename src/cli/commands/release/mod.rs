//! `release`: removes Karpenter's finalizer where the VM is confirmed gone, and says why the other objects stay.

mod dialogue;

use std::{collections::BTreeMap, io::Write, sync::Arc};

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use self::dialogue::{Progress, confirm, outcome, proposal};
use crate::{
    cli::{
        Exit, Fatal,
        args::{Output, ReleaseArgs},
        render::{causes, json, page},
        session::{Inspection, Session},
        target::Target,
    },
    facts::Facts,
    ledger::{
        self,
        controls::{self, Controls},
    },
    model::{
        cluster::Meta,
        kind::Kind,
        reason::{Notice, ReasonCode},
        rule::Rule,
    },
    plan::{
        entry::Decision,
        observation::Observation,
        record::Attempt,
        release::{self, Selection, Staying, Why},
        report::Report,
    },
};

pub async fn run(mut args: ReleaseArgs) -> Result<Exit, Fatal> {
    let mut session = Session::open(&mut args.sweep).await?;
    let Inspection { observation, mut report } = session.inspect().await?;
    let mut is_pause_known = read_pause(&session, &mut report).await?;
    // A `--namespace` typed out of habit must not get past the pause of the real installation.
    if let Some(namespace) = args.sweep.cluster.installed_elsewhere().filter(|_| report.paused.is_none()) {
        session.reaper.cluster = Arc::new(session.cluster.in_namespace(namespace));
        report.namespace = namespace.to_owned();
        is_pause_known = read_pause(&session, &mut report).await?;
    }
    let check_again_at = Instant::now() + session.reaper.policy.grace(Rule::StuckFinalizer).unwrap_or_default();
    let chosen = choose(&args, &observation.facts(&session.reaper.policy), &observation)?;
    let Selection { mut staying, is_unverified } = release::select(&mut report, &chosen, &observation);
    let mut has_failed = is_unverified || (!args.all && !staying.is_empty());

    let is_table = args.sweep.output == Output::Table;
    let count = report.items.iter().filter(|item| item.decision == Decision::Act).count();
    let proposal = proposal(&args, &report, &staying, is_unverified);
    if is_table {
        page::print(&proposal);
    } else if !args.yes && !args.dry_run {
        // stdout is for the JSON, but the person still has to see what they are asked about.
        write!(anstream::stderr(), "{proposal}").ok();
    }

    if count > 0 && !args.dry_run {
        if let Some(reason) = &report.paused {
            let resume = args.sweep.cluster.with_context(&controls::resume_command(&report.namespace));
            return Err(Fatal::failed(
                ReasonCode::Paused,
                format!("all actions are paused ({reason}). To resume: {resume}"),
            ));
        }
        confirm(&args, &report, count).await?;
        let progress = Progress::start(count, check_again_at).await;
        let asked: BTreeMap<_, _> =
            report.items.iter().map(|item| (item.key.clone(), item.finding.subject.clone())).collect();
        let left = Mutex::new(Vec::new());
        let on_each = |attempt: &Attempt| {
            if let Some((subject, why)) = asked.get(&attempt.key).zip(release::why_attempt_left_it(&attempt.outcome)) {
                left.lock().push(Staying { kind: subject.kind, name: subject.name.clone(), why: Why::Other(why) });
            }
            progress.advance();
        };
        let ledger_uid = is_pause_known.then(|| session.store.uid());
        session.reaper.release(&observation, &mut report, ledger_uid, &on_each).await;

        let left = left.into_inner();
        has_failed |= !left.is_empty() || !report.other_errors.is_empty();
        if is_table {
            page::print(&outcome(&args, &report, count, &left));
        }
        staying.extend(left);
    }
    if !is_table {
        let released = release::released_by(&report, |decision| matches!(decision, Decision::Acted(_)));
        let released = released.into_iter().map(|(kind, name)| json!({"kind": kind, "name": name}));
        let staying = staying.iter().map(|Staying { kind, name, why }| {
            let Notice { reason_code, message, .. } = in_words(why);
            json!({"kind": kind, "name": name, "reason": message, "reasonCode": reason_code})
        });
        let more = json!({"released": Vec::from_iter(released), "staying": Vec::from_iter(staying)});
        page::print(&json::report(&report, &args.sweep.cluster, more));
    }
    Ok(if has_failed { Exit::Failed } else { Exit::Done })
}

fn in_words(why: &Why) -> Notice {
    match why {
        Why::Finding(item) => item.reason_code().with(causes::phrase(item, &[])),
        Why::Other(notice) => notice.clone(),
    }
}

/// Reads the pause annotation by itself, so that it counts even if the ledger cannot be parsed. Returns whether we have
/// the right to read it.
async fn read_pause(session: &Session, report: &mut Report) -> Result<bool, Fatal> {
    report.warnings = Vec::from_iter(session.namespace_warning.clone());
    match session.reaper.cluster.config_map_annotations(ledger::NAME).await {
        Ok(annotations) => report.paused = Controls::read(&annotations, report.at).paused,
        Err(error) => {
            let notice = error.notice(format!("cannot tell whether actions are paused: {error}"));
            // A person may have no rights in a namespace where nothing is installed.
            if !error.is_refusal() {
                return Err(Fatal { exit: Exit::Failed, error: notice });
            }
            report.warnings.push(notice);
            return Ok(false);
        }
    }
    Ok(true)
}

/// The NodeClaims and Nodes that the arguments name.
fn choose<'a>(args: &ReleaseArgs, facts: &Facts<'_>, observation: &'a Observation) -> Result<Vec<&'a Meta>, Fatal> {
    let cluster = &observation.cluster;
    let mut chosen: Vec<_> = release::all_deleting(cluster).filter(|_| args.all).collect();
    for name in &args.names {
        let target = Target::of(name, observation)?;
        // If a VM has two NodeClaims, naming one must not release the other.
        if let Some(claim) =
            cluster.claim(&target.name).filter(|_| target.kind.is_none_or(|kind| kind == Kind::NodeClaim))
        {
            chosen.push(&claim.meta);
            continue;
        }
        let related =
            target.find(facts).ok_or_else(|| Fatal::usage(ReasonCode::NotFound, target.not_found(observation)))?;
        let before = chosen.len();
        chosen.extend(cluster.claims_of(&related).iter().map(|claim| &claim.meta));
        chosen.extend(cluster.nodes_of(&related).iter().map(|node| &node.meta));
        if chosen.len() == before {
            let message = format!("{} has no NodeClaim and no Node, so there is nothing to release", target.name);
            return Err(Fatal::usage(ReasonCode::NotFound, message));
        }
    }
    Ok(chosen)
}
