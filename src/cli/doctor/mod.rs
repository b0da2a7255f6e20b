//! `doctor`: checks the installation, and says how to mend each failure.

mod azure;
mod gate;
mod reaper;
mod rights;

use serde::Serialize;
use serde_json::json;

use super::{
    Exit, Stop,
    args::{DoctorArgs, Output},
    inquiry::{Access, Inquiry},
    json,
    page::{self, BAD, FAINT, GOOD, PLAIN, Page, STRONG, WARN},
};
use crate::{
    cluster::{Cluster, inspect::Workload},
    model::{failure::Cause, finding::Rule, text::count, time, words},
};

const REINSTALL: &str = "Install or upgrade the chart, which restores it: see docs/install.md.";
const OLDEST_MINOR: u32 = 30;
/// Half of the minute for which a heartbeat counts as live.
const SKEW: std::time::Duration = time::secs(30);

words! {
    Status { Ok = "ok", Skipped = "skipped", Warning = "warning", Failed = "failed" }
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    message: String,
    fix: Option<String>,
    command: Option<String>,
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn note(&mut self, status: Status, name: &'static str, message: impl ToString, fix: Option<String>) -> &mut Self {
        self.0.push(Check { name, status, message: message.to_string(), fix, command: None });
        self
    }

    fn ok(&mut self, name: &'static str, message: impl ToString) {
        self.note(Status::Ok, name, message, None);
    }

    fn skip(&mut self, name: &'static str, why: impl ToString) {
        self.note(Status::Skipped, name, why, None);
    }

    fn warn(&mut self, name: &'static str, message: impl ToString, fix: impl ToString) -> &mut Self {
        self.note(Status::Warning, name, message, Some(fix.to_string()))
    }

    fn fail(&mut self, name: &'static str, message: impl ToString, fix: impl ToString) -> &mut Self {
        self.note(Status::Failed, name, message, Some(fix.to_string()))
    }

    /// A failure where the thing is `needed` as the modes stand, and otherwise a warning.
    fn lack(&mut self, needed: bool, name: &'static str, message: impl ToString, fix: impl ToString) -> &mut Self {
        self.note(if needed { Status::Failed } else { Status::Warning }, name, message, Some(fix.to_string()))
    }

    /// Adds a command to the fix of the last check.
    fn run(&mut self, command: impl Into<Option<String>>) {
        if let Some(check) = self.0.last_mut() {
            check.command = command.into();
        }
    }

    fn count(&self, status: Status) -> usize {
        self.0.iter().filter(|check| check.status == status).count()
    }
}

/// What the checks look at.
struct Patient<'a> {
    access: &'a Access,
    /// `None` if no survey could be made.
    inquiry: Option<&'a Inquiry>,
    gate: Option<&'a Workload>,
    reaper: Option<&'a Workload>,
    namespace: &'a str,
}

impl Patient<'_> {
    fn enforces(&self) -> bool {
        Rule::acting().any(|rule| self.access.reaper.policy.enforces(rule))
    }

    fn logs(&self, component: &str) -> String {
        format!(
            "kubectl logs -n {} -l app.kubernetes.io/name=nodeclaim-guard,app.kubernetes.io/component={component}",
            self.namespace
        )
    }
}

pub async fn run(mut args: DoctorArgs) -> Result<Exit, Stop> {
    let mut access = Access::open(&mut args.sweep).await?;
    let (mut checks, mut is_misconfigured) = (Checks::default(), false);
    if api_server(&access, &mut checks).await {
        let inquiry = access.inquire().await;
        scope(&inquiry, &mut checks);
        is_misconfigured = inquiry.as_ref().is_err_and(crate::reaper::Error::is_configuration);

        let workloads = &access.workloads;
        let running = |command| workloads.iter().flatten().find(|workload| workload.has_arg(command));
        let (inquiry, namespace) = (inquiry.as_ref().ok(), args.sweep.cluster.namespace());
        let patient =
            Patient { access: &access, inquiry, gate: running("webhook"), reaper: running("reap"), namespace };
        if let Err(failure) = workloads {
            checks.skip("workloads", format!("cannot read our Deployments and CronJob: {failure}"));
        }
        rights::check(&patient, &mut checks).await;
        azure::check(&patient, &mut checks).await;
        gate::check(&patient, args.webhook_configuration.as_deref(), &mut checks).await;
        reaper::check(&patient, &mut checks);
        clocks(&access, &mut checks);
    }
    let failures = checks.count(Status::Failed);
    page::print(&match args.sweep.output {
        Output::Json => {
            checks
                .0
                .iter_mut()
                .filter_map(|check| check.command.as_mut())
                .for_each(|command| *command = args.sweep.cluster.aim(command));
            json::line(&json!({"version": json::VERSION, "healthy": failures == 0, "checks": checks.0}))
        }
        Output::Table => render(Page::new(&args.sweep.cluster), &checks),
    });
    Ok(match (is_misconfigured, failures) {
        (true, _) => Exit::Usage,
        (false, 0) => Exit::Done,
        (false, _) => Exit::Failed,
    })
}

/// Returns whether there is any use in going on.
async fn api_server(access: &Access, checks: &mut Checks) -> bool {
    let version = match access.cluster.version().await {
        Ok(version) => version.unwrap_or_default(),
        Err(failure) => {
            checks
                .fail("cluster", failure, "Check the kubeconfig's context, its credentials and the network.")
                .run("kubectl version".to_owned());
            return false;
        }
    };
    match version.minor.trim_end_matches('+').parse::<u32>() {
        Ok(minor) if minor < OLDEST_MINOR => {
            let message = format!(
                "Kubernetes {} is older than 1.{OLDEST_MINOR}, which the gate's matchConditions need",
                version.git_version
            );
            checks.fail("cluster", message, "Upgrade the cluster, or install the reaper alone.");
        }
        _ => checks.ok("cluster", format!("Kubernetes {}", version.git_version)),
    }
    true
}

fn scope(inquiry: &Result<Inquiry, crate::reaper::Error>, checks: &mut Checks) {
    let Inquiry { survey, .. } = match inquiry {
        Ok(inquiry) => inquiry,
        Err(error) => {
            let fix = match error {
                crate::reaper::Error::Cluster(_, failure) if failure.cause == Cause::Denied => {
                    "Grant the rights named below."
                }
                _ => {
                    "Point the kubeconfig at the cluster that Karpenter runs in, and set the flags that the message names."
                }
            };
            checks.fail("scope", error, fix);
            return;
        }
    };
    let settings = &survey.settings;
    match (&settings.cluster, settings.doubt()) {
        (_, Some(doubt)) => {
            checks.fail("scope", doubt, "Set --cluster-name to what Karpenter has as CLUSTER_NAME.").run(None)
        }
        (Some(name), None) => checks.ok("scope", format!("cluster {name}, with Nodes in {}", settings.scope)),
        (None, None) => {
            let message = format!(
                "Nodes lie in {}, but no VM shows the cluster's name yet, so nothing in Azure can be deleted",
                settings.scope
            );
            checks.warn("scope", message, "Set --cluster-name, or wait until a claim has registered.");
        }
    }
}

fn clocks(access: &Access, checks: &mut Checks) {
    let cluster_ahead = access.cluster.now().duration_since(jiff::Timestamp::now());
    let apart = |ahead: jiff::SignedDuration| Some(ahead.unsigned_abs()).filter(|apart| *apart > SKEW).map(time::show);
    if let Some(apart) = access.azure.clock_ahead().and_then(|azure_ahead| apart(azure_ahead - cluster_ahead)) {
        let fix =
            "Mend the time on the control plane or on a proxy in between, and until then raise --settle by that much.";
        checks.fail("clocks", format!("Azure's clock and the API server's are {apart} apart"), fix);
    } else if let Some(apart) = apart(cluster_ahead) {
        let message = format!(
            "this machine's clock is {apart} off the API server's. Decisions go by the servers' clocks, but tokens and certificates by this one"
        );
        checks.warn("clocks", message, "Turn on time synchronisation here.");
    } else {
        checks.ok("clocks", "they agree");
    }
}

fn render(mut page: Page, checks: &Checks) -> String {
    for Check { name, status, message, fix, command } in &checks.0 {
        let (style, word) = match status {
            Status::Ok => (GOOD, "ok"),
            Status::Skipped => (FAINT, "skip"),
            Status::Warning => (WARN, "warn"),
            Status::Failed => (BAD, "FAIL"),
        };
        page.hanging((style, &format!("{word:<6}")), PLAIN, &format!("{name}: {message}"));
        fix.iter().for_each(|fix| page.hanging((STRONG, "      Fix: "), PLAIN, fix));
        command.iter().for_each(|command| page.command(11, command));
    }
    page.blank();
    let (failures, warnings) = (checks.count(Status::Failed), checks.count(Status::Warning));
    page.say(
        0,
        if failures == 0 { GOOD } else { BAD },
        &format!("{}, {}.", count(failures, "failure"), count(warnings, "warning")),
    );
    page.finish()
}
