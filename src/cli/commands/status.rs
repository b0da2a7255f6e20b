//! `status`: the answer first, then the findings.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;

use crate::{
    azure::access::Lock,
    cli::{
        Exit, Fatal,
        args::{Output, StatusArgs},
        commands::{history, reap},
        render::{
            causes::{self, Group},
            json,
            page::{self, BAD, FAINT, GOOD, PLAIN, Page, STRONG, WARN},
            table,
        },
        session::{Inspection, Session},
    },
    facts::Snapshot,
    ledger::summary::State,
    model::{
        command::Command,
        kind::Kind,
        reason::{Notice, ReasonCode},
        rule::Rule,
    },
    plan::{
        entry::{Decision, Hold, PlanEntry},
        report::Report,
    },
    rules::{
        finding::{Cost, release_command},
        spec::Verb,
    },
    util::{
        text::{self, count},
        time,
    },
};

/// The answer and a few rows fit a terminal of 24 lines, with the prompt.
const SCREEN: usize = 22;
const FEWEST_ROWS: usize = 3;
const MOST_GROUPS: usize = 12;

pub async fn run(mut args: StatusArgs) -> Result<Exit, Fatal> {
    if args.history {
        return history::run(&mut args).await;
    }
    let mut session = Session::open(&mut args.sweep).await?;
    let Inspection { observation, mut report } = session.inspect().await?;
    let unknown_pools = unknown_pools(&args.pool, &observation.cluster, &report);
    report.warnings.extend(unknown_pools);
    let in_pool = |pool: &Option<String>| {
        args.pool.is_empty() || pool.as_ref().is_some_and(|pool| args.pool.contains(&pool.to_lowercase()))
    };
    report.items.retain(|item| {
        in_pool(&item.finding.subject.pool) && (args.rule.is_empty() || args.rule.contains(&item.finding.rule))
    });
    report.unverified.retain(|object| in_pool(&object.pool));

    page::print(&match args.sweep.output {
        Output::Json => {
            let unverified = report.unverified.iter().map(|object| {
                json!({"kind": object.kind, "name": object.name, "nodePool": object.pool, "condition": object.condition, "since": object.since})
            });
            let last_sweep = session.store.summary.at.map(time::whole_seconds);
            json::report(
                &report,
                &args.sweep.cluster,
                json!({"leaks": Leaks::of(&report), "unverified": Vec::from_iter(unverified), "lastSweep": last_sweep}),
            )
        }
        Output::Table => render(&args, &report, &session.locks(&report).await),
    });
    Ok(reap::exit(&report))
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
            None => format!("no NodePool is named {name}. The cluster has: {}", text::some_of(&known, 8)),
        }
    };
    given
        .iter()
        .filter(|name| !known.contains(*name))
        .map(note)
        .map(|note| ReasonCode::UnknownNodePool.with(note))
        .collect()
}

/// What the findings use up for as long as they last.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Leaks {
    vms_by_size: BTreeMap<String, usize>,
    addresses: usize,
    #[serde(rename = "diskGiB")]
    disk_gib: usize,
}

impl Leaks {
    fn of(report: &Report) -> Self {
        let (mut leaks, mut counted) = (Self::default(), BTreeSet::new());
        let number = |amount: &u32| usize::try_from(*amount).unwrap_or_default();
        // Two NodeClaims can have the same VM.
        let findings = report.items.iter().map(|item| &item.finding);
        for cost in findings.filter_map(|finding| finding.problem.cost.as_ref().filter(|_| counted.insert(&finding.id)))
        {
            match cost {
                Cost::Vm { size } => {
                    *leaks.vms_by_size.entry(size.clone().unwrap_or_else(|| "unknown size".to_owned())).or_default() +=
                        1
                }
                Cost::Addresses(addresses) => leaks.addresses += number(addresses),
                Cost::DiskGib(gib) => leaks.disk_gib += number(gib),
            }
        }
        leaks
    }

    fn sentence(&self) -> Option<String> {
        let sizes = self.vms_by_size.iter().map(|(size, vms)| format!("{vms} {size}"));
        let parts = [
            (!self.vms_by_size.is_empty())
                .then(|| format!("{} ({})", count(self.vms_by_size.values().sum(), "VM"), text::some_of(sizes, 4))),
            (self.addresses > 0)
                .then(|| format!("{} subnet address{}", self.addresses, if self.addresses == 1 { "" } else { "es" })),
            (self.disk_gib > 0).then(|| format!("{} GiB of disk", self.disk_gib)),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| format!("These findings use: {}.", parts.join(", ")))
    }
}

fn render(args: &StatusArgs, report: &Report, locks: &[Lock]) -> String {
    let mut page = Page::new(&args.sweep.cluster);
    let is_filtered = !args.rule.is_empty() || !args.pool.is_empty();
    let groups = causes::group(&report.items, locks);
    headline(&mut page, report, is_filtered);
    let mut shown = BTreeSet::new();
    for group in groups.iter().take(MOST_GROUPS) {
        let command = cause(&mut page, report, group, groups.len(), is_filtered);
        command
            .into_iter()
            .filter(|command| shown.insert(command.to_string()))
            .for_each(|command| page.command(6, &command));
    }
    if let Some(more) = groups.get(MOST_GROUPS..).filter(|more| !more.is_empty()) {
        page.say(2, PLAIN, &format!("And {} more.", count(more.len(), "cause")));
    }
    unverified(&mut page, report);
    Leaks::of(report).sentence().iter().for_each(|leaks| page.say(0, PLAIN, leaks));
    page.errors(&report.errors());
    page.notes(&report.warnings);
    if !report.has_reaper && report.items.iter().any(|item| item.due_at.is_some()) {
        page.say(0, FAINT, "Automatic clean-up is not running. Nothing below happens unless you run it.");
    }
    if let Some(reason) = &report.paused {
        page.hanging((WARN, "Note: "), PLAIN, &format!("the reaper is paused ({reason})"));
    }
    if !groups.is_empty() {
        page.blank();
        findings(&mut page, report, &groups, args.details || is_filtered);
    }
    page.finish()
}

fn headline(page: &mut Page, report: &Report, is_filtered: bool) {
    let (name, claim_counts) = (table::cluster_name(report), report.claim_counts);
    let moving = [(claim_counts.creating, "creating"), (claim_counts.deleting, "deleting")];
    let moving: Vec<_> =
        moving.iter().filter(|(claims, _)| *claims > 0).map(|(claims, doing)| format!(", {claims} {doing}")).collect();
    let claims = format!("{}{}", count(claim_counts.claims, "NodeClaim"), moving.concat());
    let (style, answer) = match report.items.len() {
        0 if !report.is_complete() || report.deferred > 0 => (WARN, "cannot tell whether all is well".to_owned()),
        0 if is_filtered => (PLAIN, "no finding matches".to_owned()),
        0 => (GOOD, "nothing is stuck or leaking".to_owned()),
        findings => (STRONG, count(findings, "finding")),
    };
    page.say(0, style, &format!("{name}: {answer} ({claims})"));
}

/// Prints one cause, and returns the command to run next about it.
fn cause(page: &mut Page, report: &Report, group: &Group<'_>, groups: usize, is_filtered: bool) -> Option<Command> {
    let first = group.items.first()?;
    let subject = &first.finding.subject;
    if first.finding.rule == Rule::ScaleUpFrozen {
        let names = text::some_of(group.items.iter().map(|item| &item.finding.subject.name), 2);
        page.say(
            2,
            BAD,
            &format!("Scale-up is frozen by {} without a providerID: {names}.", count(group.items.len(), "NodeClaim")),
        );
    } else {
        page.say(2, PLAIN, &format!("{} {}.", causes::so_many(group.items.len(), group.kind), group.phrase));
    }
    match &first.decision {
        // The approval, like `release --all`, would also cover findings that the filter hides.
        Decision::Hold(Hold::Breaker(_)) if is_filtered => Some(Command::nodeclaim_guard(&["status"])),
        Decision::Hold(hold @ (Hold::Breaker(_) | Hold::Pause(_))) => hold.command(&report.namespace),
        _ if first.is_safe_to_release() && !is_filtered => Some(release_command("--all")),
        _ if first.is_safe_to_release() && group.items.len() == 1 => Some(release_command(&subject.name)),
        _ if first.finding.rule == Rule::ScaleUpFrozen || groups <= MOST_GROUPS / 2 => {
            let name = if subject.kind == Kind::NodeClaim {
                subject.name.clone()
            } else {
                table::label(subject.kind, &subject.name)
            };
            Some(Command::nodeclaim_guard(&["explain", &name]))
        }
        _ => None,
    }
}

/// Prints what Kubernetes alone says about the objects that could not be checked in Azure.
fn unverified(page: &mut Page, report: &Report) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    report.unverified.iter().for_each(|object| groups.entry((object.kind, object.condition)).or_default().push(object));
    for ((kind, condition), mut objects) in groups {
        objects.sort_by_key(|object| object.since);
        let names = text::some_of(
            objects.iter().map(|object| format!("{} ({})", object.name, time::age(object.since, report.at))),
            3,
        );
        page.say(
            2,
            WARN,
            &format!("{} {condition}, and could not be checked: {names}.", causes::so_many(objects.len(), kind)),
        );
    }
}

fn findings(page: &mut Page, report: &Report, groups: &[Group<'_>], in_full: bool) {
    let room = if in_full { usize::MAX } else { SCREEN.saturating_sub(page.lines() + 2).max(FEWEST_ROWS) };
    // Each cause gets a row before any gets a second.
    let mut ranked: Vec<_> = groups
        .iter()
        .enumerate()
        .flat_map(|(group, all)| all.items.iter().enumerate().map(move |(rank, item)| (rank, group, *item)))
        .collect();
    ranked.sort_by_key(|(rank, group, _)| (*rank, *group));
    ranked.truncate(room);
    ranked.sort_by_key(|(rank, group, _)| (*group, *rank));

    let row = |(.., item): &(usize, usize, &PlanEntry)| {
        let subject = &item.finding.subject;
        let since = item.finding.problem.since.or(Some(item.first_seen).filter(|seen| *seen < report.at));
        let age = since.map_or_else(|| "-".to_owned(), |since| time::age(since, report.at));
        (
            table::style(item.state()),
            vec![item.finding.rule.to_string(), table::label(subject.kind, &subject.name), age, next(item, report)],
        )
    };
    page.table(&["RULE", "NAME", "AGE", "NEXT"], &ranked.iter().map(row).collect::<Vec<_>>(), |page, row| {
        if let Some((.., item)) = ranked.get(row).filter(|_| in_full) {
            table::details(page, 2, report, item, matches!(item.state(), State::Reported | State::Held));
        }
    });
    let left_out = report.items.len().saturating_sub(ranked.len());
    if left_out > 0 {
        page.say(0, FAINT, &format!("And {left_out} more. To see them: --details, --rule or --pool."));
    }
}

/// [`Report::outlook`] in a few words.
fn next(item: &PlanEntry, report: &Report) -> String {
    let rule = item.finding.rule;
    let verb = if rule.verb(item.finding.subject.kind) == Some(Verb::Release) { "release" } else { "delete" };
    let wait = |until| time::age(report.at, until);
    match (&item.decision, item.due_at.filter(|due_at| *due_at > report.at)) {
        (Decision::Report, _) => "up to you".to_owned(),
        (Decision::Protected(_) | Decision::Hold(_), _) => {
            if item.state() == State::Held { "held" } else { "kept" }.to_owned()
        }
        (Decision::Retry { at, .. }, _) if report.has_reaper => format!("retry in {}", wait(*at)),
        (Decision::LedgerFull, _) => "ledger is full".to_owned(),
        (_, Some(due_at)) if !report.has_reaper || !report.policy.enforces(rule) => {
            format!("would {verb} in {}", wait(due_at))
        }
        (_, None) if !report.has_reaper || !report.policy.enforces(rule) => format!("would {verb} now"),
        (_, Some(due_at)) => format!("{verb} in {}", wait(due_at)),
        (_, None) => format!("{verb} next sweep"),
    }
}
