//! Findings as a table.

use anstyle::Style;

use super::page::{BAD, FAINT, GOOD, PLAIN, Page, WARN};
use crate::{
    model::{
        command::Command,
        finding::{Kind, Rule, State},
        reason::ReasonCode,
        text::count,
        time,
    },
    reaper::{
        plan::{Hold, Item, Step},
        report::Report,
    },
};

/// `nodeclaim/default-x7k2p`, which `explain` also takes.
pub fn label(kind: Kind, name: &str) -> String {
    format!("{}/{name}", if kind == Kind::Claim { kind.as_str() } else { kind.noun() }.to_lowercase())
}

pub fn cluster_name(report: &Report) -> &str {
    report.settings.cluster.as_ref().unwrap_or(&report.settings.scope.group).as_str()
}

pub fn style(state: State) -> Style {
    match state {
        State::Acted => GOOD,
        State::Held | State::Retrying | State::Due => WARN,
        State::Waiting | State::Reported => PLAIN,
    }
}

/// A finding whole: what is so, what happens next, and what to type where nothing will happen by itself.
pub fn details(page: &mut Page, indent: usize, report: &Report, item: &Item, with_commands: bool) {
    page.say(indent, PLAIN, &item.finding.message);
    if let Some(outlook) = report.outlook(item) {
        page.say(indent, style(item.state()), &format!("{}.", outlook.trim_end_matches('.')));
    }
    if with_commands {
        commands(page, indent, item, &report.commands(item));
    }
}

/// What typing its commands means.
pub fn lead(item: &Item, commands: &[Command]) -> Option<&'static str> {
    Some(match (&item.step, item.finding.rule, commands.len()) {
        (.., 0) => return None,
        (Step::Hold(Hold::Breaker(_)), ..) => {
            "To approve ALL that the breaker holds, once, after reading `status --details`:"
        }
        (Step::Hold(Hold::Pause(_)), ..) => "To resume all actions:",
        _ if item.finding.exemption_code == Some(ReasonCode::DataDiskWouldBeDeleted) => {
            "To keep the data disk, so that the VM can be deleted:"
        }
        (_, Rule::BlockedDrain, _) if commands.iter().all(|command| !command.is_destructive) => "To start with:",
        (_, Rule::BlockedDrain, _) => "To end it now, if Karpenter won't and that work may be interrupted:",
        (.., 1) => "To end it now:",
        _ => "To end it now, in this order, until it has ended:",
    })
}

pub fn commands(page: &mut Page, indent: usize, item: &Item, commands: &[Command]) {
    lead(item, commands).iter().for_each(|lead| page.say(indent, PLAIN, lead));
    for command in commands {
        command.warning.iter().for_each(|warning| page.comment(indent + 2, BAD, warning));
        page.command(indent + 2, command);
    }
}

/// The result of `reap`.
pub fn sweep(mut page: Page, report: &Report) -> String {
    let row = |item: &Item| {
        let subject = &item.finding.subject;
        let cells =
            [item.finding.rule.to_string(), label(subject.kind, &subject.name), time::age(item.first_seen, report.at)];
        (style(item.state()), cells.into_iter().chain([item.state().to_string()]).collect())
    };
    if !report.items.is_empty() {
        let rows: Vec<_> = report.items.iter().map(row).collect();
        page.table(&["RULE", "NAME", "SEEN", "STATE"], &rows, |page, row| {
            if let Some(item) = report.items.get(row) {
                details(page, 2, report, item, matches!(item.state(), State::Reported | State::Held));
            }
        });
        page.blank();
    }
    let acted = report.items.iter().filter(|item| item.state() == State::Acted).count();
    let (claims, findings) = (count(report.census.claims, "claim"), count(report.items.len(), "finding"));
    let mut line = format!("{}: {claims}, {findings}, {acted} acted on.", cluster_name(report));
    if report.deferred > 0 {
        line += &format!(" {} left to a later sweep.", count(report.deferred, "suspect"));
    }
    if !report.is_complete() {
        line += " Evidence is incomplete.";
    }
    page.say(0, FAINT, &line);
    page.finish()
}
