//! What `release` says to the person, and asks of them.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write},
    sync::atomic::{AtomicUsize, Ordering},
};

use tokio::time::{Instant, sleep_until};

use super::Stay;
use crate::{
    cli::{
        Stop,
        args::ReleaseArgs,
        causes,
        page::{BAD, GOOD, PLAIN, Page, STRONG, WARN},
        table,
    },
    model::{text, time},
    reaper::{
        plan::{Item, Step},
        report::Report,
    },
};

/// More than this are shown by `--dry-run` alone.
const SHOWN: usize = 10;

fn list_staying(page: &mut Page, staying: &[Stay]) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    staying.iter().for_each(|(kind, name, why)| groups.entry((*kind, why)).or_default().push(name));
    for ((kind, why), names) in groups {
        page.say(2, PLAIN, &format!("{} {why}: {}", causes::so_many(names.len(), kind), text::some_of(names, 2)));
    }
}

pub fn proposal(args: &ReleaseArgs, report: &Report, staying: &[Stay], is_unverified: bool) -> String {
    let mut page = Page::new(&args.sweep.cluster);
    let proven: Vec<_> = report.items.iter().filter(|item| item.step == Step::Act).collect();
    let answer = if proven.is_empty() {
        "nothing is".to_owned()
    } else {
        format!("{} {}", proven.len(), if proven.len() == 1 { "is" } else { "are" })
    };
    page.say(0, STRONG, &format!("{}: {answer} proven safe to release.", table::cluster_name(report)));
    let shown = if args.dry_run { usize::MAX } else { SHOWN };
    for Item { finding, .. } in proven.iter().take(shown) {
        page.say(2, GOOD, &table::label(finding.subject.kind, &finding.subject.name));
        page.say(4, PLAIN, &finding.message);
    }
    if proven.len() > shown {
        page.say(2, PLAIN, &format!("And {} more, which --dry-run lists.", proven.len() - shown));
    }
    if !staying.is_empty() {
        page.say(0, STRONG, &format!("{} will stay:", staying.len()));
        list_staying(&mut page, staying);
    }
    report.warnings.iter().for_each(|warning| page.hanging((WARN, "Note: "), PLAIN, warning));
    report.errors().iter().filter(|_| is_unverified).for_each(|error| page.hanging((BAD, "Missing: "), PLAIN, error));
    page.finish()
}

pub fn outcome(args: &ReleaseArgs, report: &Report, asked: usize, left: &[Stay]) -> String {
    let mut page = Page::new(&args.sweep.cluster);
    let released = report.items.iter().filter(|item| matches!(item.step, Step::Acted(_))).count();
    page.say(0, if left.is_empty() { GOOD } else { BAD }, &format!("Released {released} of {asked}."));
    let cleared = asked.saturating_sub(released + left.len());
    if cleared > 0 {
        page.say(2, PLAIN, &format!("{cleared} had been released by someone else."));
    }
    list_staying(&mut page, left);
    if !left.is_empty() || !report.troubles.is_empty() {
        report.errors().iter().for_each(|error| page.hanging((BAD, "Error: "), PLAIN, error));
    }
    page.finish()
}

pub async fn confirm(args: &ReleaseArgs, report: &Report, count: usize) -> Result<(), Stop> {
    if args.yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(Stop::usage("there is no terminal to ask on, so nothing was released. Pass --yes, or --dry-run"));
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
        _ => Err(Stop::failed("the answer was not yes, so nothing was released")),
    }
}

/// On stderr: one line that counts up on a terminal, and a line for each tenth elsewhere.
pub struct Progress {
    done: AtomicUsize,
    total: usize,
}

impl Progress {
    pub async fn start(total: usize, second_look: Instant) -> Self {
        let wait = second_look.saturating_duration_since(Instant::now());
        if !wait.is_zero() {
            writeln!(
                std::io::stderr(),
                "Looking again in {}, as one answer may be a passing one.",
                time::show(wait + time::secs(1) / 2)
            )
            .ok();
            sleep_until(second_look).await;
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
