//! `capture`: saves what `status` and `explain` decide from.

use std::{collections::BTreeSet, io::Write, time::Duration};

use serde_json::json;

use crate::{
    capture::{Capture, Extras, redact::redact},
    cli::{
        Exit, Fatal,
        args::{CaptureArgs, Output},
        commands::explain,
        files,
        render::{
            json,
            page::{self, GOOD, PLAIN, Page},
            table,
        },
        session::Session,
        source::Source,
    },
    facts::{Query, RelatedNames},
    model::reason::ReasonCode,
    plan::{inspection::Inspection, observation::Observation},
    util::text::count,
};

/// Each takes three direct reads, and this many fit into our share of Azure's rate limits at once.
const MOST_NODES_READ: usize = 150;
const TIME_FOR_READS: Duration = Duration::from_secs(30);

pub async fn run(mut args: CaptureArgs) -> Result<Exit, Fatal> {
    let mut session = Session::open(&mut args.sweep).await?;
    let ledger = session.store.ledger.clone();
    let (mut inspection, symptoms) = session.diagnose().await?;
    let (installed, remembered, capacity) =
        (session.installed(), session.store.summary.diagnoses.clone(), session.capacity().clone());
    let source = Source::Live(session.into());

    let of_rules = inspection.observation.reads.clone();
    let nodes = nodes_to_read(&inspection);
    let wanted = |observation: &Observation| {
        let facts = observation.facts(source.policy());
        // AKS allows few reads of Machines, and its list has all that a read would show.
        let is_listed = |query: &Query| matches!(query, Query::Machine(id) if facts.lists().machines.get(&id.name).is_ok_and(|it| it.is_some()));
        let all =
            nodes.iter().flat_map(|related| explain::wanted_reads(related, &facts)).filter(|query| !is_listed(query));
        Vec::from_iter(BTreeSet::from_iter(all))
    };
    source.read(&mut inspection.observation, TIME_FOR_READS, wanted).await;
    let mut reads = std::mem::replace(&mut inspection.observation.reads, of_rules).0;
    reads.retain(|query, response| !inspection.observation.reads.0.contains_key(query) && !response.was_not_sent());

    let report = &inspection.report;
    let (locks, history) = futures::join!(source.locks(report), source.history());
    let (locks, history) = (locks.into_iter().map(|lock| lock.id).collect(), history.into_entries().collect());
    let extras = Extras { symptoms, remembered, capacity, locks, history, reads: reads.into_iter().collect() };
    let capture = Capture::new(&inspection, ledger, installed, extras);
    let failed = |doing: &str, why| {
        Fatal::failed(ReasonCode::InvalidFile, format!("cannot {doing} the capture, so nothing was written: {why}"))
    };
    let capture = if args.redact { redact(&capture).map_err(|why| failed("redact", why))? } else { capture };
    files::write(&args.out, &capture.encode().map_err(|why| failed("save", why))?)?;

    let mut page = Page::new(&args.sweep.cluster);
    let (findings, file) = (count(report.items.len(), "finding"), args.out.display());
    page.say(0, GOOD, &format!("{}: saved the evidence for {findings} to {file}.", table::cluster_name(report)));
    page.say(
        0,
        PLAIN,
        match args.redact {
            true => "It still has labels, and the names of NodePools, nodes, volumes and PodDisruptionBudgets. Read it before you share it.",
            false => "It names your subscription, cluster, namespaces, pods and users. --redact replaces those.",
        },
    );
    page.errors(&report.errors());
    let more = json!({"file": file.to_string(), "redacted": args.redact});
    match args.sweep.output {
        _ if files::is_standard_stream(&args.out) => drop(write!(anstream::stderr(), "{}", page.finish())),
        Output::Table => page::print(&page.finish()),
        Output::Json if args.redact => page::print(&json::without_names(report, more)),
        Output::Json => page::print(&json::report(report, &args.sweep.cluster, more)),
    }
    Ok(if report.errors().is_empty() { Exit::Done } else { Exit::Failed })
}

/// Those with a finding come first.
fn nodes_to_read(Inspection { observation, report }: &Inspection) -> Vec<RelatedNames> {
    let facts = observation.facts(&report.policy);
    let found = report.items.iter().map(|item| (item.finding.subject.kind, item.finding.subject.name.as_str()));
    let objects = facts.cluster.claims().map(|claim| &claim.meta).chain(facts.cluster.nodes().map(|node| &node.meta));
    let all = found.chain(objects.map(|object| (object.kind, object.name.as_str())));
    let related = all.filter_map(|(kind, name)| facts.names_of(kind, name).ok()?);
    let mut seen = BTreeSet::new();
    related.filter(|related| seen.insert((related.vm.clone(), related.machine.clone()))).take(MOST_NODES_READ).collect()
}
