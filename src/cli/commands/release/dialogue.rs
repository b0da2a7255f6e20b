//! What `release` says to the person, and asks of them.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use crate::{
    cli::{
        Fatal,
        args::ReleaseArgs,
        render::{
            causes,
            page::{BAD, GOOD, PLAIN, Page, STRONG},
            table,
        },
    },
    model::reason::ReasonCode,
    plan::{
        entry::{Decision, PlanEntry},
        release::Staying,
        report::Report,
    },
    util::{text, time},
};

/// Only `--dry-run` lists more objects than this.
const SHOWN: usize = 10;

fn list_staying(page: &mut Page, staying: &[Staying]) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for Staying { kind, name, why } in staying {
        groups.entry((*kind, super::in_words(why).message)).or_default().push(name);
    }
    for ((kind, why), names) in groups {
        page.say(2, PLAIN, &format!("{} {why}: {}", causes::so_many(names.len(), kind), text::some_of(names, 2)));
    }
}

pub fn proposal(args: &ReleaseArgs, report: &Report, staying: &[Staying], is_unverified: bool) -> String {
    let mut page = Page::new(&args.sweep.cluster);
    let proven: Vec<_> = report.items.iter().filter(|item| item.decision == Decision::Act).collect();
    let answer = if proven.is_empty() {
        "nothing is".to_owned()
    } else {
        format!("{} {}", proven.len(), if proven.len() == 1 { "is" } else { "are" })
    };
    page.say(0, STRONG, &format!("{}: {answer} proven safe to release.", table::cluster_name(report)));
    let shown = if args.dry_run { usize::MAX } else { SHOWN };
    for PlanEntry { finding, .. } in proven.iter().take(shown) {
        page.say(2, GOOD, &table::label(finding.subject.kind, &finding.subject.name));
        page.say(4, PLAIN, &finding.problem.message);
    }
    if proven.len() > shown {
        page.say(2, PLAIN, &format!("And {} more, which --dry-run lists.", proven.len() - shown));
    }
    if !staying.is_empty() {
        page.say(0, STRONG, &format!("{} will stay:", staying.len()));
        list_staying(&mut page, staying);
    }
    page.notes(&report.warnings);
    // A failed list matters here only if one of the chosen objects needed it.
    page.errors(report.errors().iter().filter(|_| is_unverified));
    page.finish()
}

pub fn outcome(args: &ReleaseArgs, report: &Report, asked: usize, left: &[Staying]) -> String {
    let mut page = Page::new(&args.sweep.cluster);
    let released = report.items.iter().filter(|item| matches!(item.decision, Decision::Acted(_))).count();
    page.say(0, if left.is_empty() { GOOD } else { BAD }, &format!("Released {released} of {asked}."));
    let cleared = asked.saturating_sub(released + left.len());
    if cleared > 0 {
        page.say(2, PLAIN, &format!("{cleared} had been released by someone else."));
    }
    list_staying(&mut page, left);
    if !left.is_empty() || !report.other_errors.is_empty() {
        page.errors(&report.errors());
    }
    page.finish()
}

pub async fn confirm(args: &ReleaseArgs, report: &Report, count: usize) -> Result<(), Fatal> {
    if args.yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(Fatal::usage(
            ReasonCode::InvalidUsage,
            "there is no terminal to ask on, so nothing was released. Pass --yes, or --dry-run",
        ));
    }
    write!(
        std::io::stderr(),
        "Cluster {}{}: Release {}? [y/N] ",
        table::cluster_name(report),
        args.sweep
            .cluster
            .context
            .as_ref()
            .map(|context| format!(" (context {})", text::excerpt(context)))
            .unwrap_or_default(),
        if count == 1 { "it".to_owned() } else { format!("these {count}") }
    )
    .ok();
    let answer =
        tokio::task::spawn_blocking(|| std::io::stdin().lines().next()?.ok()).await.ok().flatten().unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Fatal::failed(ReasonCode::Cancelled, "the answer was not yes, so nothing was released")),
    }
}

/// On stderr: one line that counts up on a terminal, and a line for each tenth elsewhere.
pub struct Progress {
    done: AtomicUsize,
    total: usize,
}

impl Progress {
    pub async fn start(total: usize, check_again_at: Instant) -> Self {
        let wait = check_again_at.saturating_duration_since(Instant::now());
        if !wait.is_zero() {
            writeln!(
                std::io::stderr(),
                "Checking again in {} before removing finalizers. Ctrl-C cancels.",
                time::show(wait + Duration::from_secs(1) / 2)
            )
            .ok();
            sleep_until(check_again_at).await;
        }
        Self { done: AtomicUsize::new(0), total }
    }

    pub fn advance(&self) {
        let (done, total, mut stderr) = (self.done.fetch_add(1, Ordering::Relaxed) + 1, self.total, std::io::stderr());
        if stderr.is_terminal() {
            write!(stderr, "\r{done}/{total}{}", if done == total { "\n" } else { "" }).ok();
        } else if done == total || done % total.div_ceil(10).max(1) == 0 {
            writeln!(stderr, "{done}/{total}").ok();
        }
    }
}
