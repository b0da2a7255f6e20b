//! The JSON that programs read. Fields may be added; none may go or change its meaning within a `version`.

use jiff::Timestamp;
use serde::Serialize;

use super::{args::ClusterArgs, table};
use crate::{
    model::{
        command::Command,
        finding::{Kind, Rule, State},
        text, time,
    },
    reaper::{plan::Item, report::Report},
};

pub const VERSION: u32 = 1;

#[derive(Default, Serialize)]
struct Sweep<'a> {
    version: u32,
    cluster: Option<&'a str>,
    complete: bool,
    errors: Vec<String>,
    warnings: &'a [String],
    deferred: usize,
    findings: Vec<Finding<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Finding<'a> {
    rule: Rule,
    kind: Kind,
    name: &'a str,
    node_pool: Option<&'a str>,
    id: Option<&'a str>,
    state: State,
    first_seen: Timestamp,
    due_at: Option<Timestamp>,
    message: String,
    commands: Vec<String>,
}

impl<'a> Sweep<'a> {
    fn new(report: &'a Report, cluster: &ClusterArgs) -> Self {
        Self {
            version: VERSION,
            cluster: report.settings.cluster.as_ref().map(|name| name.as_str()),
            complete: report.is_complete(),
            errors: report.errors(),
            warnings: &report.warnings,
            deferred: report.deferred,
            findings: report.items.iter().map(|item| Finding::new(report, item, cluster)).collect(),
        }
    }
}

impl<'a> Finding<'a> {
    fn new(report: &Report, item: &'a Item, cluster: &ClusterArgs) -> Self {
        let (finding, state) = (&item.finding, item.state());
        let commands = report.commands(item);
        let mut message = finding.message.clone();
        message.extend(report.outlook(item).map(|outlook| format!(" {}.", outlook.trim_end_matches('.'))));
        if let Some(lead) = table::lead(item, &commands).filter(|_| matches!(state, State::Reported | State::Held)) {
            let step = |command: &Command| match command.warning {
                Some(warning) => format!("({warning}) {}", cluster.aim(command)),
                None => cluster.aim(command),
            };
            message += &format!(" {lead} {}", Vec::from_iter(commands.iter().map(step)).join(" (then) "));
        }
        let commands = commands.iter().map(|command| cluster.aim(command)).collect();
        Self {
            rule: finding.rule,
            kind: finding.subject.kind,
            name: &finding.subject.name,
            node_pool: finding.subject.pool.as_deref(),
            id: finding.id.as_deref(),
            state,
            first_seen: time::whole(item.first_seen),
            due_at: item.due_at.map(time::whole),
            message,
            commands,
        }
    }
}

/// A sweep's document, with the fields that one command adds to it.
#[derive(Serialize)]
struct Extended<'a> {
    #[serde(flatten)]
    sweep: Sweep<'a>,
    #[serde(flatten)]
    more: serde_json::Value,
}

pub fn report(report: &Report, cluster: &ClusterArgs, more: serde_json::Value) -> String {
    line(&Extended { sweep: Sweep::new(report, cluster), more })
}

/// For a command that could not run, so that a program always has something to parse.
pub fn failure(message: &str) -> String {
    line(&Sweep { version: VERSION, errors: vec![message.to_owned()], ..Sweep::default() })
}

/// One document on one line. JSON itself would let some control characters through to a terminal.
pub fn line(value: &impl Serialize) -> String {
    // Our types have only text for keys, which is all that could make this fail.
    serde_json::to_string(value).unwrap_or_default().replace(text::is_unprintable, " ") + "\n"
}
