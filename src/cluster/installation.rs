//! Finds the namespace that nodeclaim-guard is installed in.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::PartialObjectMeta;

use crate::{
    cluster::{Kubernetes, api::Path},
    model::error::ApiError,
};

impl Kubernetes {
    /// Looks for the reaper, then for the gate, then for the ConfigMap named `ledger`. If several namespaces have one,
    /// it prefers our own. A person may lack the right to list any of these, so the search fails only if it finds
    /// nothing and could list neither the workloads nor the ConfigMaps.
    pub async fn find_installation(&self, ledger: &str) -> Result<Option<String>, ApiError> {
        let choose = |namespaces: Vec<String>| {
            namespaces.iter().find(|namespace| **namespace == self.namespace).or(namespaces.first()).cloned()
        };
        let workloads = self.workloads_in(None).await;
        let running = |command| {
            let workloads = workloads.iter().flatten().filter(|workload| workload.has_arg(command));
            choose(workloads.map(|workload| workload.namespace.clone()).collect())
        };
        if let Some(namespace) = running("reap").or_else(|| running("webhook")) {
            return Ok(Some(namespace));
        }
        let webhooks = self.webhook_configuration(None).await.ok().flatten().and_then(|found| found.webhooks);
        if let Some(service) = webhooks.into_iter().flatten().find_map(|webhook| webhook.client_config.service) {
            return Ok(Some(service.namespace));
        }
        let ledgers = Path::new("/api/v1/configmaps").with("fieldSelector", &format!("metadata.name={ledger}"));
        let ledgers = self.api.list(&ledgers, |found: PartialObjectMeta<ConfigMap>| found.metadata.namespace).await;
        ledgers.map(choose).or_else(|_| workloads.map(|_| None))
    }
}
