//! `status`: the answer first, then the findings.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::{
    Exit, Stop,
    args::{Output, StatusArgs},
    causes::{self, Group},
    history,
    inquiry::{Access, Inquiry},
    json,
    page::{self, BAD, FAINT, GOOD, PLAIN, Page, STRONG, WARN},
    reap, table,
};
use crate::{
    azure::access::Lock,
    model::{
        command::Command,
        finding::{Kind, Rule, State, Waste, release_command},
        text::{self, count},
        time,
    },
    reaper::{
        evidence::Snapshot,
        plan::{Hold, Item, Step},
        report::Report,
    },
};

/// The answer and a few rows fit a terminal of 24 lines, with the prompt.
const SCREEN: usize = 22;
const FEWEST_ROWS: usize = 3;
const MOST_GROUPS: usize = 12;

pub async fn run(mut args: StatusArgs) -> Result<Exit, Stop> {
    if args.history {
        return history::run(&mut args).await;
    }
    let mut access = Access::open(&mut args.sweep).await?;
    let Inquiry { survey, mut report } = access.inquire().await?;
    let unknown_pools = unknown_pools(&args.pool, &survey.cluster, &report);
    report.warnings.extend(unknown_pools);
    let in_pool = |pool: &Option<String>| {
        args.pool.is_empty() || pool.as_ref().is_some_and(|pool| args.pool.contains(&pool.to_lowercase()))
    };
    report.items.retain(|item| {
        in_pool(&item.finding.subject.pool) && (args.rule.is_empty() || args.rule.contains(&item.finding.rule))
    });
    report.unverified.retain(|suspect| in_pool(&suspect.pool));

    page::print(&match args.sweep.output {
        Output::Json => {
            let unverified = report.unverified.iter().map(|suspect| {
                json!({"kind": suspect.kind, "name": suspect.name, "nodePool": suspect.pool, "condition": suspect.condition, "since": suspect.since})
            });
            let last_sweep = access.store.summary.at.map(time::whole);
            json::report(
                &report,
                &args.sweep.cluster,
                json!({"leaks": Leaks::of(&report), "unverified": Vec::from_iter(unverified), "lastSweep": last_sweep}),
            )
        }
        Output::Table => render(&args, &report, &survey.cluster, &access.locks(&report).await),
    });
    Ok(reap::exit(&report))
}

/// A note for each `--pool` that names no NodePool, since an empty answer about it would look like good news.
fn unknown_pools(given: &[String], cluster: &Snapshot, report: &Report) -> Vec<String> {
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
    given.iter().filter(|name| !known.contains(*name)).map(note).collect()
}

/// What the findings cost while they stand.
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
        // Two claims can stand for one VM.
        let findings = report.items.iter().map(|item| &item.finding);
        for waste in findings.filter_map(|finding| finding.waste.as_ref().filter(|_| counted.insert(&finding.id))) {
            match waste {
                Waste::Vm { size } => {
                    *leaks.vms_by_size.entry(size.clone().unwrap_or_else(|| "unknown size".to_owned())).or_default() +=
                        1
                }
                Waste::Addresses(addresses) => leaks.addresses += number(addresses),
                Waste::DiskGib(gib) => leaks.disk_gib += number(gib),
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
        (!parts.is_empty()).then(|| format!("The leaks hold {}.", parts.join(", ")))
    }
}

fn render(args: &StatusArgs, report: &Report, cluster: &Snapshot, locks: &[Lock]) -> String {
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
    report.errors().iter().for_each(|error| page.hanging((BAD, "Missing: "), PLAIN, error));
    report.warnings.iter().for_each(|warning| page.hanging((WARN, "Note: "), PLAIN, warning));
    if !report.has_reaper && report.items.iter().any(|item| item.due_at.is_some()) {
        page.say(0, FAINT, "No reaper runs here, so NEXT is what one would do.");
    }
    if let Some(reason) = &report.paused {
        page.hanging((WARN, "Note: "), PLAIN, &format!("the reaper is paused ({reason})"));
    }
    if !groups.is_empty() {
        page.blank();
        findings(&mut page, report, cluster, &groups, args.details || is_filtered);
    }
    page.finish()
}

fn headline(page: &mut Page, report: &Report, is_filtered: bool) {
    let (name, census) = (table::cluster_name(report), report.census);
    let moving = [(census.creating, "creating"), (census.deleting, "deleting")];
    let moving: Vec<_> =
        moving.iter().filter(|(claims, _)| *claims > 0).map(|(claims, doing)| format!(", {claims} {doing}")).collect();
    let claims = format!("{}{}", count(census.claims, "claim"), moving.concat());
    let (style, answer) = match report.items.len() {
        0 if !report.is_complete() || report.deferred > 0 => (WARN, "cannot tell whether all is well".to_owned()),
        0 if is_filtered => (PLAIN, "no finding matches".to_owned()),
        0 => (GOOD, "nothing is stuck or leaking".to_owned()),
        findings => (STRONG, count(findings, "finding")),
    };
    page.say(0, style, &format!("{name}: {answer} ({claims})"));
}

/// Says one cause, and returns what to type next about it.
fn cause(page: &mut Page, report: &Report, group: &Group<'_>, groups: usize, is_filtered: bool) -> Option<Command> {
    let first = group.items.first()?;
    let subject = &first.finding.subject;
    if first.finding.rule == Rule::ScaleUpFrozen {
        let names = text::some_of(group.items.iter().map(|item| &item.finding.subject.name), 2);
        page.say(2, BAD, &format!("Scale-up is frozen by {names}: no providerID."));
    } else {
        page.say(2, PLAIN, &format!("{} {}.", causes::so_many(group.items.len(), group.kind), group.phrase));
    }
    match &first.step {
        // The approval, like `--all`, would reach past a filter.
        Step::Hold(Hold::Breaker(_)) if is_filtered => Some(Command::nodeclaim_guard(&["status"])),
        Step::Hold(hold @ (Hold::Breaker(_) | Hold::Pause(_))) => hold.command(&report.namespace),
        _ if causes::is_safe_to_release(first) && !is_filtered => Some(release_command("--all")),
        _ if causes::is_safe_to_release(first) && group.items.len() == 1 => Some(release_command(&subject.name)),
        _ if first.finding.rule == Rule::ScaleUpFrozen || groups <= MOST_GROUPS / 2 => {
            let name = if subject.kind == Kind::Claim {
                subject.name.clone()
            } else {
                table::label(subject.kind, &subject.name)
            };
            Some(Command::nodeclaim_guard(&["explain", &name]))
        }
        _ => None,
    }
}

/// What the cluster alone knows of the suspects that Azure would not speak of.
fn unverified(page: &mut Page, report: &Report) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    report
        .unverified
        .iter()
        .for_each(|suspect| groups.entry((suspect.kind, suspect.condition)).or_default().push(suspect));
    for ((kind, condition), mut suspects) in groups {
        suspects.sort_by_key(|suspect| suspect.since);
        let names = text::some_of(
            suspects.iter().map(|suspect| format!("{} ({})", suspect.name, time::age(suspect.since, report.at))),
            3,
        );
        page.say(
            2,
            WARN,
            &format!("{} {condition}, and could not be checked: {names}.", causes::so_many(suspects.len(), kind)),
        );
    }
}

fn findings(page: &mut Page, report: &Report, cluster: &Snapshot, groups: &[Group<'_>], in_full: bool) {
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

    let row = |(.., item): &(usize, usize, &Item)| {
        let subject = &item.finding.subject;
        let age = since(item, cluster, report).map_or_else(|| "-".to_owned(), |since| time::age(since, report.at));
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

/// Since when it has been so: by the object where that says, else by the reaper's first sighting.
fn since(item: &Item, cluster: &Snapshot, report: &Report) -> Option<Timestamp> {
    let subject = &item.finding.subject;
    let own = match subject.kind {
        Kind::Claim => cluster
            .claim(&subject.name)
            .and_then(|claim| claim.meta.deleting_since.or(claim.is_creating().then_some(claim.meta.created))),
        Kind::Node => cluster.node(&subject.name).and_then(|node| node.meta.deleting_since),
        _ => None,
    };
    own.or(Some(item.first_seen).filter(|first_seen| *first_seen < report.at))
}

/// [`Report::outlook`] in a few words.
fn next(item: &Item, report: &Report) -> String {
    let rule = item.finding.rule;
    let verb = if rule == Rule::StuckFinalizer { "release" } else { "delete" };
    let wait = |until| time::age(report.at, until);
    match (&item.step, item.due_at.filter(|due_at| *due_at > report.at)) {
        (Step::Report, _) => "up to you".to_owned(),
        (Step::Exempt(_) | Step::Hold(_), _) => if item.state() == State::Held { "held" } else { "kept" }.to_owned(),
        (Step::Retry { at, .. }, _) if report.has_reaper => format!("retry in {}", wait(*at)),
        (Step::WaitForRoom, _) => "waits for the ledger".to_owned(),
        (_, Some(due_at)) if !report.has_reaper || !report.policy.enforces(rule) => {
            format!("would {verb} in {}", wait(due_at))
        }
        (_, None) if !report.has_reaper || !report.policy.enforces(rule) => format!("would {verb} now"),
        (_, Some(due_at)) => format!("{verb} in {}", wait(due_at)),
        (_, None) => format!("{verb} next sweep"),
    }
}
