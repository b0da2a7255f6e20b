//! Finds the namespace that nodeclaim-guard is installed in.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::PartialObjectMeta;

use super::{Kubernetes, api::Path};

impl Kubernetes {
    /// Looks for the reaper, then for the gate, then for the ConfigMap `ledger`, and prefers our own namespace where
    /// there are several. A person may lack the right to list any of them, so each failure only moves on to the next.
    pub async fn find_installation(&self, ledger: &str) -> Option<String> {
        let choose = |namespaces: Vec<String>| {
            namespaces.iter().find(|namespace| **namespace == self.namespace).or(namespaces.first()).cloned()
        };
        let workloads = self.workloads_in(None).await.unwrap_or_default();
        let running = |command| {
            choose(workloads.iter().filter(|it| it.has_arg(command)).map(|it| it.namespace.clone()).collect())
        };
        if let Some(namespace) = running("reap").or_else(|| running("webhook")) {
            return Some(namespace);
        }
        let webhooks = self.webhook_configuration(None).await.ok().flatten().and_then(|found| found.webhooks);
        if let Some(service) = webhooks.into_iter().flatten().find_map(|webhook| webhook.client_config.service) {
            return Some(service.namespace);
        }
        let ledgers = Path::new("/api/v1/configmaps").with("fieldSelector", &format!("metadata.name={ledger}"));
        choose(self.api.list(&ledgers, |found: PartialObjectMeta<ConfigMap>| found.metadata.namespace).await.ok()?)
    }
}
