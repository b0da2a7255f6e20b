//! `doctor`: checks the installation, and says how to fix each failure.

mod azure;
mod diagnosis;
mod gate;
mod reaper;
mod rights;

use std::time::Duration;

use serde_json::json;

use crate::{
    cli::{
        Exit, Fatal,
        args::{DoctorArgs, Output},
        fleet::{self, Row, State},
        render::{
            json,
            page::{self, BAD, FAINT, GOOD, PLAIN, Page, STRONG, WARN},
        },
        session::Session,
        values,
    },
    cluster::{Cluster, Workload},
    config::policy::Policy,
    model::{
        Mode,
        command::Command,
        error::ErrorKind,
        reason::{Notice, ReasonCode},
        rule::Rule,
    },
    plan::inspection::Inspection,
    rules::modes::ForRule,
    util::{macros::words, text::count, time},
};

const REINSTALL: &str = "Install or upgrade the chart, which restores it: see docs/install.md.";
const OLDEST_MINOR: u32 = 30;
/// Half of the minute for which a heartbeat counts as live.
const SKEW: std::time::Duration = Duration::from_secs(30);

words! {
    Status { Ok = "ok", Skipped = "skipped", Warning = "warning", Failed = "failed" }
}

struct Check {
    name: &'static str,
    status: Status,
    /// Set for a warning or a failure.
    codes: Option<(ReasonCode, Option<String>)>,
    message: String,
    fix: Option<String>,
    command: Option<Command>,
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn note(&mut self, status: Status, name: &'static str, message: impl ToString) {
        self.0.push(Check { name, status, codes: None, message: message.to_string(), fix: None, command: None });
    }

    fn ok(&mut self, name: &'static str, message: impl ToString) {
        self.note(Status::Ok, name, message);
    }

    fn skip(&mut self, name: &'static str, why: impl ToString) {
        self.note(Status::Skipped, name, why);
    }

    fn warn(&mut self, name: &'static str, problem: Notice, fix: impl ToString) -> &mut Self {
        self.fail_or_warn(false, name, problem, fix)
    }

    fn fail(&mut self, name: &'static str, problem: Notice, fix: impl ToString) -> &mut Self {
        self.fail_or_warn(true, name, problem, fix)
    }

    fn fail_or_warn(&mut self, is_failure: bool, name: &'static str, problem: Notice, fix: impl ToString) -> &mut Self {
        let status = if is_failure { Status::Failed } else { Status::Warning };
        let (codes, fix) = (Some((problem.reason_code, problem.azure_code)), Some(fix.to_string()));
        self.0.push(Check { name, status, codes, message: problem.message, fix, command: None });
        self
    }

    /// Adds a command to the fix of the last check.
    fn run(&mut self, command: impl Into<Option<Command>>) {
        if let Some(check) = self.0.last_mut() {
            check.command = command.into();
        }
    }

    /// Returns the worst status, how many checks have it, and one line about them.
    fn summarise(&self) -> (State, usize, String) {
        for (status, state) in [(Status::Failed, State::Failed), (Status::Warning, State::Warnings)] {
            let all = self.0.iter().filter(|check| check.status == status);
            let named = all.filter_map(|check| Some(format!("{} [{}]", check.name, check.codes.as_ref()?.0)));
            if self.count(status) > 0 {
                return (state, self.count(status), crate::util::text::some_of(named, 3));
            }
        }
        (State::Ok, 0, format!("{} passed", count(self.count(Status::Ok), "check")))
    }

    fn count(&self, status: Status) -> usize {
        self.0.iter().filter(|check| check.status == status).count()
    }
}

/// What the checks look at.
struct Installation<'a> {
    session: &'a Session,
    /// `None` if the cluster could not be observed.
    inspection: Option<&'a Inspection>,
    gate: Option<&'a Workload>,
    reaper: Option<&'a Workload>,
    namespace: &'a str,
    /// The API server could not convert NodeClaims or NodePools to the version that we read.
    cannot_list: bool,
}

impl Installation<'_> {
    fn enforces(&self) -> bool {
        Rule::acting().any(|rule| self.session.reaper.policy.enforces(rule))
    }

    /// The rules that the workload's own flags enforce, and those that the ledger or the person's flags do.
    fn enforced_rules(&self, workload: &Workload) -> Vec<Rule> {
        let mut of_flags = Policy::default();
        of_flags.set_modes(&workload_modes(workload));
        Rule::acting().filter(|rule| of_flags.enforces(*rule) || self.session.reaper.policy.enforces(*rule)).collect()
    }

    fn logs(&self, component: &str) -> Command {
        let labels = format!("app.kubernetes.io/name=nodeclaim-guard,app.kubernetes.io/component={component}");
        Command::kubectl(&["logs", "-n", self.namespace, "-l", &labels])
    }
}

fn workload_modes(workload: &Workload) -> Vec<ForRule<Mode>> {
    let lists = workload.args.iter().filter_map(|arg| arg.strip_prefix("--mode="));
    lists.flat_map(|list| list.split(',')).filter_map(|mode| values::mode(mode).ok()).collect()
}

pub async fn run(mut args: DoctorArgs) -> Result<Exit, Fatal> {
    if args.contexts.is_given() {
        let of_cluster = async |sweep, session| {
            let row = check(&DoctorArgs { sweep, ..args.clone() }, session).await;
            Ok(if args.sweep.output == Output::Json { row } else { Row { output: String::new(), ..row } })
        };
        return fleet::run("doctor", (&args.contexts, &args.sweep), of_cluster).await;
    }
    let session = Session::open(&mut args.sweep).await?;
    let Row { output, exit, .. } = check(&args, session).await;
    page::print(&output);
    Ok(exit)
}

async fn check(args: &DoctorArgs, mut session: Session) -> Row {
    let (mut checks, mut is_misconfigured) = (Checks::default(), false);
    if api_server(&session, &mut checks).await {
        let inspection = session.inspect().await;
        scope(&inspection, &mut checks);
        is_misconfigured = inspection.as_ref().is_err_and(crate::reaper::Error::is_configuration);

        let cannot_list = match &inspection {
            Ok(it) => it.observation.cluster.pools.as_ref().is_err_and(|it| it.code == ReasonCode::CrdBroken),
            Err(error) => error.notice().reason_code == ReasonCode::CrdBroken,
        };
        let workloads = &session.workloads;
        let running = |command| workloads.iter().flatten().find(|workload| workload.has_arg(command));
        let (inspection, namespace) = (inspection.as_ref().ok(), args.sweep.cluster.namespace());
        let installation = Installation {
            session: &session,
            inspection,
            gate: running("webhook"),
            reaper: running("reap"),
            namespace,
            cannot_list,
        };
        if let Err(failure) = workloads {
            checks.skip("workloads", format!("cannot read our Deployments and CronJob: {failure}"));
        }
        rights::check(&installation, &mut checks).await;
        azure::check(&installation, &mut checks).await;
        diagnosis::check(&installation, &mut checks).await;
        gate::check(&installation, args.webhook_configuration.as_deref(), &mut checks).await;
        reaper::check(&installation, &mut checks);
        clocks(&session, &mut checks);
    }
    let failures = checks.count(Status::Failed);
    let output = match args.sweep.output {
        Output::Json => {
            let checks = checks.0.iter().map(|Check { name, status, codes, message, fix, command }| {
                let (reason_code, azure_code) = codes.clone().unzip();
                let command = command.as_ref().map(|command| args.sweep.cluster.with_context(command));
                json!({
                    "name": name, "status": status, "message": message, "fix": fix, "command": command,
                    "reasonCode": reason_code, "azureCode": azure_code,
                })
            });
            json::line(&json!({"version": json::VERSION, "healthy": failures == 0, "checks": Vec::from_iter(checks)}))
        }
        Output::Table => render(Page::new(&args.sweep.cluster), &checks),
    };
    let exit = match (is_misconfigured, failures) {
        (true, _) => Exit::Usage,
        (false, 0) => Exit::Done,
        (false, _) => Exit::Failed,
    };
    let (state, count, summary) = checks.summarise();
    Row { state, count, summary, output, exit }
}

/// Returns whether the API server answers.
async fn api_server(session: &Session, checks: &mut Checks) -> bool {
    let version = match session.cluster.version().await {
        Ok(version) => version.unwrap_or_default(),
        Err(failure) => {
            checks
                .fail(
                    "cluster",
                    failure.notice(failure.to_string()),
                    "Check the kubeconfig's context, its credentials and the network.",
                )
                .run(Command::kubectl(&["version"]));
            return false;
        }
    };
    match version.minor.trim_end_matches('+').parse::<u32>() {
        Ok(minor) if minor < OLDEST_MINOR => {
            let message = format!(
                "Kubernetes {} is older than 1.{OLDEST_MINOR}, which the gate's matchConditions need",
                version.git_version
            );
            checks.fail(
                "cluster",
                ReasonCode::KubernetesTooOld.with(message),
                "Upgrade the cluster, or install the reaper alone.",
            );
        }
        _ => checks.ok("cluster", format!("Kubernetes {}", version.git_version)),
    }
    true
}

fn scope(inspection: &Result<Inspection, crate::reaper::Error>, checks: &mut Checks) {
    let Inspection { observation, .. } = match inspection {
        Ok(inspection) => inspection,
        Err(error) => {
            let fix = match error {
                crate::reaper::Error::Cluster(_, failure) if failure.kind == ErrorKind::Denied => {
                    "Grant the rights named below."
                }
                _ => {
                    "Point the kubeconfig at the cluster that Karpenter runs in, and set the flags that the message names."
                }
            };
            checks.fail("scope", error.notice(), fix);
            return;
        }
    };
    let settings = &observation.settings;
    match (&settings.cluster, settings.name_mismatch_warning()) {
        (_, Some(mismatch)) => checks
            .fail(
                "scope",
                ReasonCode::ClusterNameMismatch.with(mismatch),
                "Set --cluster-name to what Karpenter has as CLUSTER_NAME.",
            )
            .run(None),
        (Some(name), None) => checks.ok("scope", format!("cluster {name}, with Nodes in {}", settings.scope)),
        (None, None) => {
            let message = format!(
                "the Nodes are in {}, but no VM shows the cluster's name yet, so nothing in Azure can be deleted",
                settings.scope
            );
            checks.warn(
                "scope",
                ReasonCode::SettingUnknown.with(message),
                "Set --cluster-name, or wait until a NodeClaim has registered.",
            );
        }
    }
}

fn clocks(session: &Session, checks: &mut Checks) {
    let cluster_ahead = session.cluster.now().duration_since(jiff::Timestamp::now());
    let apart = |ahead: jiff::SignedDuration| Some(ahead.unsigned_abs()).filter(|apart| *apart > SKEW).map(time::show);
    if let Some(apart) = session.azure.clock_ahead().and_then(|azure_ahead| apart(azure_ahead - cluster_ahead)) {
        let fix = "Correct the time on the control plane or on a proxy in between, and until then raise --settle by that much.";
        checks.fail(
            "clocks",
            ReasonCode::ClockSkew.with(format!("Azure's clock and the API server's are {apart} apart")),
            fix,
        );
    } else if let Some(apart) = apart(cluster_ahead) {
        let message = format!(
            "this machine's clock is {apart} off the API server's. Decisions use the servers' clocks, but tokens and certificates are checked against this one"
        );
        checks.warn("clocks", ReasonCode::ClockSkew.with(message), "Turn on time synchronisation here.");
    } else {
        checks.ok("clocks", "they agree");
    }
}

fn render(mut page: Page, checks: &Checks) -> String {
    for Check { name, status, message, fix, command, .. } in &checks.0 {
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
