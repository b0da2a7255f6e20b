//! `explain`: one node's whole chain, what blocks it, and what ends it.

mod chain;

use std::sync::Arc;

use serde_json::json;
use tokio::time::Instant;

use self::chain::{Chain, Link};
use super::{
    Exit, Stop,
    args::{ExplainArgs, Output},
    inquiry::{Access, Inquiry, lock_on},
    json,
    page::{self, BAD, FAINT, GOOD, PLAIN, Page, STRONG, WARN},
    table,
    target::Target,
};
use crate::{
    azure::access::Lock,
    gate::{
        Gate,
        verdict::{self, Change, OnUnknown, Verdict},
    },
    model::{
        cluster::Meta,
        command::Command,
        finding::Kind,
        keys,
        time::{self, secs},
    },
    reaper::{
        evidence::{Gap, Kin, World},
        gather::Ration,
        ledger::history::History,
        report::Report,
        survey::Survey,
    },
};

pub async fn run(mut args: ExplainArgs) -> Result<Exit, Stop> {
    let mut access = Access::open(&mut args.sweep).await?;
    let Inquiry { mut survey, mut report } = access.inquire().await?;
    let target = Target::parse(&args.name, &survey.settings.scope).map_err(Stop::usage)?;
    target.refuse_other_provisioners(&survey.cluster).map_err(Stop::usage)?;
    let known = target.find(&survey.world(&access.reaper));
    let Some(kin) = known.clone().or_else(|| target.as_resource()) else {
        return Err(not_found(&target, &access, &survey));
    };

    // Each round may learn names for the next: a Machine's VM, then the VM's NIC and disk.
    let (mut ration, started) = (Ration::unlimited_for(secs(60)), Instant::now());
    loop {
        let wanted = Chain::draw(&kin, &survey.world(&access.reaper)).wanted;
        if wanted.is_empty() {
            break;
        }
        access.reaper.read_all(&survey.settings.scope, wanted, &mut survey.looks, &mut ration, started).await;
    }
    let world = survey.world(&access.reaper);
    let mut chain = Chain::draw(&kin, &world);
    if known.is_none() && !chain.has_resource {
        let mut stop = not_found(&target, &access, &survey);
        if let Some(error) = chain.errors.values().next() {
            stop = Stop::failed(format!("Azure could not be asked ({error}), and in the cluster {}", stop.message));
        }
        return Err(stop);
    }

    let has = |kind: Kind, name: &str| {
        chain.links.iter().any(|link| link.kind == kind.as_str() && link.name.eq_ignore_ascii_case(name))
    };
    report.items.retain(|item| has(item.finding.subject.kind, &item.finding.subject.name));
    let gaps = survey
        .examinations
        .iter()
        .filter(|((kind, name), _)| has(*kind, name))
        .flat_map(|(_, examination)| &examination.gaps);
    let gaps: Vec<_> = gaps.filter_map(Gap::failure).collect();
    gaps.into_iter().for_each(|failure| chain.missing(failure));
    chain.errors.values().for_each(|failure| report.missing(target.name.clone(), failure));
    chain.add_reaper_times(&report, &access.store.ledger);
    let verdicts = verdicts(&kin, &world, &access).await;

    page::print(&match args.sweep.output {
        Output::Json => {
            let gate = verdicts.iter().map(|(object, Verdict { allowed, reason, message })| {
                json!({"kind": object.kind, "name": object.name, "allowed": allowed, "reason": reason, "message": message})
            });
            json::report(
                &report,
                &args.sweep.cluster,
                json!({"chain": chain.links, "timeline": chain.timeline, "gate": Vec::from_iter(gate)}),
            )
        }
        Output::Table => {
            render(Page::new(&args.sweep.cluster), &chain, &verdicts, &report, &access.locks(&report).await)
        }
    });
    Ok(if chain.errors.is_empty() { Exit::Done } else { Exit::Failed })
}

fn not_found(target: &Target, access: &Access, survey: &Survey) -> Stop {
    let History { cases, .. } = &access.store.ledger.history;
    let mut ended = cases.iter().flat_map(|(fate, cases)| cases.iter().map(move |case| (fate, case)));
    Stop::usage(match ended.find(|(_, case)| case.name.eq_ignore_ascii_case(&target.name)) {
        Some((fate, case)) => {
            format!("{} is gone. It was a finding of {}, {fate} at {}", case.name, case.rule, case.ended_at)
        }
        None => target.not_found(survey),
    })
}

/// What the gate, with its default flags, would say if Karpenter's finalizer were taken off now.
async fn verdicts<'a>(kin: &Kin, world: &World<'a>, access: &Access) -> Vec<(&'a Meta, Verdict)> {
    let policy = verdict::Policy { on_unknown: OnUnknown::Deny, settle: world.policy.settle };
    let gate = Gate::new(Arc::clone(&access.reaper.azure), policy);
    gate.set_scope(Ok(world.settings.scope.clone()));
    fn released<T: Clone>(object: &T, meta: fn(&mut T) -> &mut Meta) -> Box<[T; 2]> {
        let mut after = object.clone();
        meta(&mut after).finalizers.retain(|finalizer| finalizer != keys::FINALIZER);
        Box::new([object.clone(), after])
    }
    let claims = world
        .cluster
        .claims_of(kin)
        .into_iter()
        .map(|claim| (&claim.meta, Change::Claim(released(claim, |claim| &mut claim.meta))));
    let nodes = world
        .cluster
        .nodes_of(kin)
        .into_iter()
        .map(|node| (&node.meta, Change::Node(released(node, |node| &mut node.meta))));
    let mut all = Vec::new();
    for (object, change) in claims.chain(nodes).filter(|(object, _)| object.has_karpenter_finalizer()) {
        all.push((object, gate.judge(&change, Instant::now() + secs(10)).await));
    }
    all
}

fn render(mut page: Page, chain: &Chain, verdicts: &[(&Meta, Verdict)], report: &Report, locks: &[Lock]) -> String {
    for (at, Link { depth, kind, name, state, error, .. }) in chain.links.iter().enumerate() {
        let later = || chain.links.iter().skip(at + 1);
        let goes_on = |level: usize| later().take_while(|link| link.depth >= level).any(|link| link.depth == level);
        let stem: String = (1..=*depth).map(|level| if goes_on(level) { "│  " } else { "   " }).collect();
        let fork =
            stem.chars().take(depth.saturating_sub(1) * 3).chain(if goes_on(*depth) { "├─ " } else { "└─ " }.chars());
        let lead = if *depth == 0 { String::new() } else { fork.collect() };
        page.branch(
            &lead,
            &stem,
            &format!("{kind} {name}"),
            &[state.as_str()].into_iter().chain(error.as_deref()).collect::<Vec<_>>().join(". "),
        );
    }
    if !chain.timeline.is_empty() {
        page.blank();
        page.say(0, STRONG, "Timeline");
    }
    for moment in &chain.timeline {
        page.hanging(
            (FAINT, &format!("  {}  {:>7} ago  ", moment.at, time::age(moment.at, report.at))),
            PLAIN,
            &moment.what,
        );
    }
    if !verdicts.is_empty() {
        page.blank();
        page.say(0, STRONG, "The gate, asked now to let Karpenter's finalizer go");
    }
    for (object, Verdict { allowed, reason, message }) in verdicts {
        let why = message.clone().unwrap_or_else(|| {
            if *reason == verdict::Reason::VmGone { "its VM is gone." } else { "it has no providerID." }.to_owned()
        });
        let (style, answer) = if *allowed { (GOOD, "allows") } else { (WARN, "denies") };
        page.hanging(
            (style, &format!("  {answer} ")),
            PLAIN,
            &format!("{}: {why}", table::label(object.kind, &object.name)),
        );
    }
    for item in &report.items {
        page.blank();
        page.say(
            0,
            STRONG,
            &format!(
                "{} on {}",
                item.finding.rule,
                table::label(item.finding.subject.kind, &item.finding.subject.name)
            ),
        );
        table::details(&mut page, 2, report, item, false);
        let lock = lock_on(item, locks);
        lock.iter().for_each(|lock| page.say(2, WARN, &format!("The lock {} refuses the delete.", lock.name())));
        let commands: Vec<_> = lock
            .map(|lock| Command::az(&["lock", "delete", "--ids", &lock.id]).destructive())
            .into_iter()
            .chain(report.commands(item))
            .collect();
        table::commands(&mut page, 2, item, &commands);
    }
    page.blank();
    chain.errors.values().for_each(|error| page.hanging((BAD, "Missing: "), PLAIN, &error.to_string()));
    if report.items.is_empty() && chain.errors.is_empty() {
        page.say(0, GOOD, "No rule finds anything wrong with it.");
    }
    page.finish().trim_end().to_owned() + "\n"
}
