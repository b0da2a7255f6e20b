//! Reads our own Deployments and CronJobs, to learn how nodeclaim-guard is installed.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;

use crate::util::macros::optional_fields;

// The types of `k8s_openapi` would add a parser for every field of a pod to the binary.
optional_fields! {
    Object { metadata: Metadata, spec: Spec }
    Metadata { name: String, namespace: String, labels: BTreeMap<String, String> }
    Spec { replicas: i32, suspend: bool, template: PodTemplate, job_template: Box<Object> }
    PodTemplate { metadata: Metadata, spec: PodSpec }
    PodSpec { containers: Vec<Container>, volumes: Vec<Volume>, service_account_name: String }
    Container { args: Vec<String>, env: Vec<Variable>, env_from: Vec<IgnoredAny> }
    Variable { name: String }
    Volume { name: String, secret: SecretVolume }
    SecretVolume { secret_name: String }
}

/// The gate's Deployment, or the reaper's CronJob or Deployment.
#[derive(Clone, Debug)]
pub struct Workload {
    /// As kubectl names it: `cronjob/nodeclaim-guard-reaper`.
    pub name: String,
    pub namespace: String,
    pub service_account: String,
    pub args: Vec<String>,
    /// Suspended, or scaled to zero.
    pub is_stopped: bool,
    /// Its pods have the workload identity label, or a setting that may supply a credential.
    pub has_identity: bool,
    /// Its variables and flags do not give both the subscription and the node resource group.
    pub needs_discovery: bool,
    /// The Secret that holds its certificate, whether the workload manages that Secret or mounts it.
    pub secret: Option<String>,
}

impl Workload {
    pub(super) fn of_deployment(Object { metadata, spec }: Object) -> Option<Self> {
        let spec = spec?;
        Self::new("deployment", metadata?, spec.template?, spec.replicas == Some(0))
    }

    pub(super) fn of_cron_job(Object { metadata, spec }: Object) -> Option<Self> {
        let spec = spec?;
        Self::new("cronjob", metadata?, spec.job_template?.spec?.template?, spec.suspend == Some(true))
    }

    fn new(kind: &str, metadata: Metadata, template: PodTemplate, is_stopped: bool) -> Option<Self> {
        let pod = template.spec?;
        let container = pod.containers?.into_iter().next()?;
        let args = container.args.unwrap_or_default();
        let variables = Vec::from_iter(container.env.into_iter().flatten().filter_map(|variable| variable.name));
        let labels = template.metadata.and_then(|metadata| metadata.labels).unwrap_or_default();
        let credentials = ["AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE", "NODECLAIM_GUARD_MANAGED_IDENTITY"];
        let has_identity = labels.get("azure.workload.identity/use").is_some_and(|value| value == "true")
            || variables.iter().any(|name| credentials.contains(&name.as_str()))
            || container.env_from.is_some_and(|sources| !sources.is_empty())
            || args.iter().any(|arg| arg == "--managed-identity");
        let is_given = |variable: &str, flag: &str| {
            variables.iter().any(|name| name == variable) || args.iter().any(|arg| arg.starts_with(flag))
        };
        let needs_discovery = !(is_given("AZURE_SUBSCRIPTION_ID", "--subscription-id")
            && is_given("AZURE_NODE_RESOURCE_GROUP", "--node-resource-group"));
        let managed = args.iter().find_map(|arg| Some(arg.strip_prefix("--tls-secret=")?.to_owned()));
        let tls = pod.volumes.into_iter().flatten().find(|volume| volume.name.as_deref() == Some("tls"));
        Some(Self {
            name: format!("{kind}/{}", metadata.name?),
            namespace: metadata.namespace?,
            service_account: pod.service_account_name.unwrap_or_else(|| "default".to_owned()),
            args,
            is_stopped,
            has_identity,
            needs_discovery,
            secret: managed.or_else(|| tls?.secret?.secret_name),
        })
    }

    pub fn has_arg(&self, arg: &str) -> bool {
        self.args.iter().any(|given| given == arg)
    }
}
