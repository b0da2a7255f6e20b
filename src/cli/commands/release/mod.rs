//! `release`: removes Karpenter's finalizer where the VM is confirmed gone, and says why the other objects stay.

mod dialogue;

use std::{collections::BTreeMap, io::Write};

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use self::dialogue::{outcome, proposal, wait_for_second_look};
use crate::{
    cli::{
        Exit, Fatal,
        acting::{self, Progress},
        args::{Output, ReleaseArgs},
        render::{causes, json, page},
        session::Session,
        setup,
        target::{Target, unknown_pools},
    },
    facts::Facts,
    history::Via,
    model::{
        cluster::Meta,
        kind::Kind,
        reason::{Notice, ReasonCode},
        rule::Rule,
    },
    plan::{
        entry::Decision,
        inspection::Inspection,
        observation::Observation,
        record::Attempt,
        release::{self, Selection, Staying, Why},
    },
};

pub async fn run(mut args: ReleaseArgs) -> Result<Exit, Fatal> {
    if let Some(other) = args.filters.rule.iter().find(|rule| **rule != Rule::StuckFinalizer) {
        let message = format!("`release` runs only the rule stuck-finalizer. Use `clean --rule {other}`");
        return Err(Fatal::usage(ReasonCode::InvalidUsage, message));
    }
    let mut session = Session::open(&mut args.sweep).await?;
    let Inspection { observation, mut report } = session.inspect().await?;
    let ledger_uid = session.find_pause(&args.sweep.cluster, &mut report).await?;
    let check_again_at = Instant::now() + session.reaper.policy.grace(Rule::StuckFinalizer).unwrap_or_default();
    let (filter, now) = (args.filters.filter(), observation.cluster.at);
    let (chosen, left_out): (Vec<_>, Vec<_>) =
        choose(&args, &observation.facts(&session.reaper.policy), &observation)?.into_iter().partition(|it| {
            filter.admits_pool(it.pool.as_deref()) && filter.admits_age(it.deleting_since.or(Some(it.created)), now)
        });
    let Selection { mut staying, is_unverified } = release::select(&mut report, &chosen, &observation);
    report.warnings.extend(unknown_pools(&args.filters.pool, &observation.cluster, &report));
    if !args.names.is_empty() {
        report.warnings.extend(release::warn_of_left_out(&left_out, &chosen, &observation.cluster));
    }
    let mut has_failed = is_unverified || (!args.names.is_empty() && !staying.is_empty());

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
        acting::refuse_if_paused(&report, &args.sweep.cluster)?;
        if !args.yes {
            acting::need_terminal("--yes, or --dry-run")?;
            let question = if count == 1 { "Release it".to_owned() } else { format!("Release these {count}") };
            acting::ask(&question, &report, &args.sweep.cluster).await?;
        }
        wait_for_second_look(check_again_at).await;
        session.act_as_user(Via::Release, &args.sweep.cluster).await;
        session.reaper.stopping = setup::stop_signal()?;
        let progress = Progress::start(count);
        let asked: BTreeMap<_, _> =
            report.items.iter().map(|item| (item.key.clone(), item.finding.subject.clone())).collect();
        let left = Mutex::new(Vec::new());
        let on_each = |attempt: &Attempt| {
            if let Some((subject, why)) = asked.get(&attempt.key).zip(release::why_attempt_left_it(&attempt.outcome)) {
                left.lock().push(Staying { kind: subject.kind, name: subject.name.clone(), why: Why::Other(why) });
            }
            progress.advance();
        };
        session.reaper.release(&observation, &mut report, ledger_uid, &on_each).await;
        progress.finish();
        let unrecorded = session.finish_history().await;
        report.warnings.extend(unrecorded.clone());

        let left = left.into_inner();
        has_failed |= !left.is_empty() || !report.other_errors.is_empty();
        if is_table {
            page::print(&outcome(&args, &report, count, &left, unrecorded));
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

/// The NodeClaims and Nodes that the arguments name.
fn choose<'a>(args: &ReleaseArgs, facts: &Facts<'_>, observation: &'a Observation) -> Result<Vec<&'a Meta>, Fatal> {
    let cluster = &observation.cluster;
    let mut chosen: Vec<_> = release::all_deleting(cluster).filter(|_| args.names.is_empty()).collect();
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
