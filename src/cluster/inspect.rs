//! The calls that `doctor` makes to the cluster. Every write here is a dry run.

use k8s_openapi::{
    api::{
        admissionregistration::v1::ValidatingWebhookConfiguration, authorization::v1::SubjectAccessReview,
        core::v1::Secret,
    },
    apimachinery::pkg::version::Info,
};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{
    cluster::{
        Kubernetes, Workload,
        api::{Path, Write, unless_missing},
    },
    model::{cluster::Meta, error::ApiError},
};

const LABEL: &str = "app.kubernetes.io/name=nodeclaim-guard";
/// The name of an object that does not exist. The API server checks RBAC before it looks for the object, so "not found"
/// shows that we have the right.
const NOBODY: &str = "nodeclaim-guard-doctor";

/// One thing that RBAC may allow.
#[derive(Clone, Debug)]
pub struct Right {
    pub verb: &'static str,
    pub group: &'static str,
    pub resource: &'static str,
    pub namespace: Option<String>,
    pub name: Option<String>,
}

impl std::fmt::Display for Right {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        self.name.iter().try_for_each(|name| write!(f, "/{name}"))?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in {namespace}"))
    }
}

impl Kubernetes {
    pub async fn version(&self) -> Result<Option<Info>, ApiError> {
        self.api.get(&Path::new("/version")).await
    }

    /// Checks whether we have the right by using it. A read is real, and a write is a dry run.
    pub async fn try_right(&self, right: &Right) -> Result<(), ApiError> {
        let version = if right.group == "karpenter.sh" { self.served().await?.version } else { "v1" };
        let (base, api_version) = match right.group {
            "" => (Path::new("/api").join(version), version.to_owned()),
            group => (Path::new("/apis").join(group).join(version), format!("{group}/{version}")),
        };
        let all = right.namespace.iter().fold(base, |base, namespace| base.namespace(namespace)).join(right.resource);
        let name = right.name.as_deref().unwrap_or(NOBODY);
        let one = all.clone().join(name);
        let tried = match (right.verb, right.resource) {
            ("list" | "watch", _) => return self.api.discover::<IgnoredAny>(&all.with("limit", "1")).await.map(drop),
            ("get", _) => return self.api.get::<IgnoredAny>(&one).await.map(drop),
            ("patch", _) => self.api.dry_run(Write::Merge, one, &json!({})).await,
            ("delete", _) => self.api.dry_run(Write::Delete, one, &json!({})).await,
            (_, "events") => {
                let event = json!({"metadata": {"name": name}, "involvedObject": {"namespace": right.namespace}});
                self.api.dry_run(Write::Create, all, &event).await
            }
            (_, resource) => {
                let kind = if resource == "leases" { "Lease" } else { "ConfigMap" };
                let object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
                self.api.dry_run(Write::Apply, one, &object).await
            }
        };
        unless_missing(tried).map(drop)
    }

    /// Asks whether a service account of our namespace has the right.
    pub async fn has_right(&self, account: &str, right: &Right) -> Result<bool, ApiError> {
        let Right { verb, group, resource, namespace, name } = right;
        let groups = [
            "system:authenticated".to_owned(),
            "system:serviceaccounts".to_owned(),
            format!("system:serviceaccounts:{}", self.namespace),
        ];
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{}:{account}", self.namespace),
            "groups": groups,
            "resourceAttributes": {"verb": verb, "group": group, "resource": resource, "namespace": namespace, "name": name},
        }});
        // A SubjectAccessReview is never stored. `dryRun` only makes that clear to someone who reads the audit log.
        let path = Path::new("/apis/authorization.k8s.io/v1/subjectaccessreviews").with("dryRun", "All");
        let answer: SubjectAccessReview = self.api.write(Write::Create, path, &review).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }

    /// Removes Karpenter's finalizer as a dry run. The API server sends a dry run to the gate like a real write.
    pub async fn try_release(&self, object: &Meta) -> Result<Vec<String>, ApiError> {
        let patch = json!({"metadata": {"finalizers": object.foreign_finalizers().collect::<Vec<_>>()}});
        self.api.dry_run(Write::Merge, self.collection(object.kind).await?.join(&object.name), &patch).await
    }

    pub async fn webhook_configuration(
        &self,
        name: Option<&str>,
    ) -> Result<Option<ValidatingWebhookConfiguration>, ApiError> {
        let all = Path::new("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations");
        match name {
            Some(name) => self.api.get(&all.join(name)).await,
            None => {
                Ok(self.api.list::<_, _, Vec<_>>(&all.with("labelSelector", LABEL), Some).await?.into_iter().next())
            }
        }
    }

    /// Our workloads in our own namespace.
    pub async fn workloads(&self) -> Result<Vec<Workload>, ApiError> {
        self.workloads_in(Some(&self.namespace)).await
    }

    pub(super) async fn workloads_in(&self, namespace: Option<&str>) -> Result<Vec<Workload>, ApiError> {
        let ours = |group: &str, resource: &str| {
            let scope = namespace.into_iter().fold(Path::new(group), Path::namespace);
            scope.join(resource).with("labelSelector", LABEL)
        };
        let mut all: Vec<_> = self.api.list(&ours("/apis/apps/v1", "deployments"), Workload::of_deployment).await?;
        all.extend(self.api.list::<_, _, Vec<_>>(&ours("/apis/batch/v1", "cronjobs"), Workload::of_cron_job).await?);
        Ok(all)
    }

    pub async fn has_service(&self, namespace: &str, name: &str) -> Result<bool, ApiError> {
        Ok(self
            .api
            .get::<IgnoredAny>(&Path::new("/api/v1").namespace(namespace).join("services").join(name))
            .await?
            .is_some())
    }

    /// `tls.crt` of a Secret in our namespace.
    pub async fn certificate(&self, secret: &str) -> Result<Option<Vec<u8>>, ApiError> {
        let secret: Option<Secret> =
            self.api.get(&Path::new("/api/v1").namespace(&self.namespace).join("secrets").join(secret)).await?;
        Ok(secret.and_then(|secret| secret.data?.remove("tls.crt")).map(|pem| pem.0))
    }
}
