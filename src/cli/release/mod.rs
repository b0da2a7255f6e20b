//! `release`: frees the proven set, and says why the rest stay.

mod dialogue;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use self::dialogue::{Progress, confirm, outcome, proposal};
use super::{
    Exit, Stop,
    args::{Output, ReleaseArgs},
    causes,
    inquiry::{Access, Inquiry},
    json, page,
    target::Target,
};
use crate::{
    model::{
        cluster::Meta,
        finding::{Action, Address, Kind, Rule},
    },
    reaper::{
        act::{Acted, Outcome},
        evidence::{Gap, Kin, Sight, World},
        ledger::{self, Controls, history::Fate},
        plan::{Hold, Item, Step},
        report::Report,
        survey::Survey,
    },
};

pub async fn run(mut args: ReleaseArgs) -> Result<Exit, Stop> {
    let mut access = Access::open(&mut args.sweep).await?;
    let Inquiry { survey, mut report } = access.inquire().await?;
    let mut is_pause_known = read_pause(&access, &mut report).await?;
    // A `--namespace` typed out of habit must not get past the pause of the real installation.
    if let Some(namespace) = args.sweep.cluster.installed_elsewhere().filter(|_| report.paused.is_none()) {
        access.reaper.cluster = Arc::new(access.cluster.in_namespace(namespace));
        report.namespace = namespace.to_owned();
        is_pause_known = read_pause(&access, &mut report).await?;
    }
    let second_look = Instant::now() + access.reaper.policy.grace(Rule::StuckFinalizer).unwrap_or_default();
    let world = survey.world(&access.reaper);
    let chosen = choose(&args, &survey, &world)?;

    report.items.retain(|item| chosen.contains_key(&item.finding.subject.address()));
    report.items.iter_mut().filter(|item| causes::is_safe_to_release(item)).for_each(|item| item.step = Step::Act);
    let proven = covered(&report, |step| *step == Step::Act);
    let mut staying: Vec<_> = leaders(&chosen, &world)
        .filter(|object| !proven.contains(&address(object)))
        .map(|object| (object.kind, object.name.clone(), why_it_stays(object, &report, &world)))
        .collect();
    // A list that failed is no matter here unless a suspect needed it.
    let is_unverified = chosen.keys().any(|address| survey.gap(address, Rule::StuckFinalizer).is_some());
    let mut has_failed = is_unverified || (!args.all && !staying.is_empty());

    let is_table = args.sweep.output == Output::Table;
    let count = report.items.iter().filter(|item| item.step == Step::Act).count();
    // With JSON on stdout, a person who is asked still has to see what about.
    let proposal = proposal(&args, &report, &staying, is_unverified);
    if is_table {
        page::print(&proposal);
    } else if !args.yes && !args.dry_run {
        write!(anstream::stderr(), "{proposal}").ok();
    }

    if count > 0 && !args.dry_run {
        if let Some(reason) = &report.paused {
            let resume = Hold::Pause(String::new()).command(&report.namespace);
            let resume = resume.map(|command| args.sweep.cluster.aim(&command)).unwrap_or_default();
            return Err(Stop::failed(format!("all actions are paused ({reason}). To resume: {resume}")));
        }
        confirm(&args, &report, count).await?;
        let progress = Progress::start(count, second_look).await;
        let asked: BTreeMap<_, _> =
            report.items.iter().map(|item| (item.key.clone(), item.finding.subject.clone())).collect();
        let left = Mutex::new(Vec::new());
        let on_each = |acted: &Acted| {
            let stay = asked.get(&acted.key).zip(why_it_was_left(&acted.outcome));
            left.lock().extend(stay.map(|(subject, why)| (subject.kind, subject.name.clone(), why)));
            progress.advance();
        };
        let ledger_uid = is_pause_known.then(|| access.store.uid());
        access.reaper.release(&survey, &mut report, ledger_uid, &on_each).await;

        let left = left.into_inner();
        has_failed |= !left.is_empty() || !report.troubles.is_empty();
        if is_table {
            page::print(&outcome(&args, &report, count, &left));
        }
        staying.extend(left);
    }
    if !is_table {
        let name = |(kind, name): Address| json!({"kind": kind, "name": name});
        let released: Vec<_> = covered(&report, |step| matches!(step, Step::Acted(_))).into_iter().map(name).collect();
        let staying: Vec<_> =
            staying.iter().map(|(kind, name, why)| json!({"kind": kind, "name": name, "reason": why})).collect();
        page::print(&json::report(&report, &args.sweep.cluster, json!({"released": released, "staying": staying})));
    }
    Ok(if has_failed { Exit::Failed } else { Exit::Done })
}

/// Reads the pause apart from the ledger, whose content may be beyond us. Returns whether we may read it.
async fn read_pause(access: &Access, report: &mut Report) -> Result<bool, Stop> {
    report.warnings = Vec::from_iter(access.namespace_warning.clone());
    match access.reaper.cluster.record_annotations(ledger::NAME).await {
        Ok(annotations) => report.paused = Controls::read(&annotations, report.at).paused,
        // A person may have no rights in a namespace where nothing is installed.
        Err(failure) if failure.is_refusal() => {
            report.warnings.push(format!("cannot tell whether actions are paused: {failure}"));
            return Ok(false);
        }
        Err(failure) => return Err(Stop::failed(format!("cannot tell whether actions are paused: {failure}"))),
    }
    Ok(true)
}

/// An object that is not released, and the end of "it is ...".
type Stay = (Kind, String, String);

fn address(object: &Meta) -> Address {
    (object.kind, object.name.clone())
}

/// Every deleting object, or all the claims and Nodes that the names lead to.
fn choose<'a>(args: &ReleaseArgs, survey: &'a Survey, world: &World<'a>) -> Result<BTreeMap<Address, &'a Meta>, Stop> {
    let cluster = &survey.cluster;
    let nodes = cluster.nodes().filter(|node| !cluster.is_other_provisioners(node));
    let mut chosen: Vec<_> = cluster.claims().map(|claim| &claim.meta).chain(nodes.map(|node| &node.meta)).collect();
    chosen.retain(|object| args.all && object.is_deleting());
    for name in &args.names {
        let target = Target::parse(name, &survey.settings.scope).map_err(Stop::usage)?;
        target.refuse_other_provisioners(cluster).map_err(Stop::usage)?;
        // Naming one of two claims for a VM must not release the other.
        if let Some(claim) = cluster.claim(&target.name).filter(|_| target.kind.is_none_or(|kind| kind == Kind::Claim))
        {
            chosen.push(&claim.meta);
            continue;
        }
        let kin = target.find(world).ok_or_else(|| Stop::usage(target.not_found(survey)))?;
        let before = chosen.len();
        chosen.extend(
            cluster
                .claims_of(&kin)
                .iter()
                .map(|claim| &claim.meta)
                .chain(cluster.nodes_of(&kin).iter().map(|node| &node.meta)),
        );
        if chosen.len() == before {
            return Err(Stop::usage(format!(
                "{} has no claim and no Node, so there is nothing to release",
                target.name
            )));
        }
    }
    Ok(chosen.into_iter().map(|object| (address(object), object)).collect())
}

/// Leaves out each Node whose claim is there to speak for it.
fn leaders<'a>(chosen: &'a BTreeMap<Address, &'a Meta>, world: &'a World<'_>) -> impl Iterator<Item = &'a Meta> {
    chosen.values().copied().filter(|object| {
        let node = world.cluster.node(&object.name).filter(|_| object.kind == Kind::Node);
        node.is_none_or(|node| {
            !world.cluster.claims_of(&Kin::of_node(node)).iter().any(|claim| chosen.contains_key(&address(&claim.meta)))
        })
    })
}

/// The objects that the items at such a step release.
fn covered(report: &Report, is_at: impl Fn(&Step) -> bool) -> BTreeSet<Address> {
    let actions = report.items.iter().filter(|item| is_at(&item.step)).filter_map(|item| item.finding.action.as_ref());
    actions
        .flat_map(|action| if let Action::Release(objects) = action { &objects[..] } else { &[] })
        .map(address)
        .collect()
}

fn why_it_stays(object: &Meta, report: &Report, world: &World<'_>) -> String {
    if !object.is_deleting() {
        return "not deleting".to_owned();
    }
    let about_it =
        |item: &&Item| item.finding.subject.address() == address(object) && item.finding.rule != Rule::ScaleUpFrozen;
    if let Some(item) = report.items.iter().find(about_it) {
        return causes::phrase(item, &[]);
    }
    let sight = match (object.kind, world.cluster.claim(&object.name), world.cluster.node(&object.name)) {
        (Kind::Claim, Some(claim), _) if claim.provider_id.is_none() => {
            return "without a providerID, and may have a Node in use".to_owned();
        }
        (Kind::Claim, Some(claim), _) => world.vm_of(claim),
        (_, _, Some(node)) => world.vm_of_node(node),
        _ => Ok(Sight::NotInScope),
    };
    match sight {
        Ok(Sight::Exists(_)) => "waiting for a VM that still exists",
        Ok(Sight::Awaited) => "so new that the VM may be yet to appear",
        Ok(Sight::NotInScope) => "not backed by a VM in our subscription and group",
        // The rule asks Azure nothing while the Node is live.
        Ok(Sight::Gone(..)) | Err(Gap::Need(_)) => "backed by a Node that still sends heartbeats",
        Err(_) => "not proven: Azure has not said that the VM is gone",
    }
    .to_owned()
}

/// `None` if it is released, by us or meanwhile by someone else.
fn why_it_was_left(outcome: &Outcome) -> Option<String> {
    Some(match outcome {
        Outcome::Done(..) | Outcome::Contradicted(Fate::Resolved) => return None,
        Outcome::Contradicted(_) => "no longer proven safe at the second look".to_owned(),
        Outcome::Exempt(_) => "kept on purpose".to_owned(),
        Outcome::Paused(_) => "held by the pause".to_owned(),
        Outcome::Failed(_, failure) | Outcome::Unverified(failure) => format!("not released, as {}", failure.headline),
        Outcome::Later(why) => format!("not released, as {why}; run this again"),
        Outcome::Refused => "not released".to_owned(),
    })
}
