//! Keeps the certificate Secret and the webhook configuration's `caBundle` current.
//!
//! Every replica runs this, and there is no leader. Each write has the resourceVersion that was read as a precondition.
//! If two replicas write at once, one succeeds and the other uses its result.

use std::{sync::Weak, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::ValidatingWebhookConfiguration as Configuration, core::v1::Secret},
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use rustls::pki_types::ServerName;
use serde_json::json;

use crate::tls::{
    Error, FailureLog, Managed, Slot,
    keyring::Keyring,
    renewal::{Lifetimes, Step, next_step},
};

const MANAGER: &str = "nodeclaim-guard";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A certificate's dates are in whole seconds, and a renewal takes several rounds of checks.
const SHORTEST_VALIDITY: Duration = Duration::from_secs(5);

pub struct Keeper {
    secrets: Api<Secret>,
    secret: String,
    configurations: Api<Configuration>,
    configuration: String,
    names: Vec<String>,
    lifetimes: Lifetimes,
    /// The bundle that was last known to be in `caBundle`, and since when.
    published: Option<(Vec<u8>, Timestamp)>,
}

impl Keeper {
    pub fn new(settings: Managed) -> Result<Self, Error> {
        let Managed { client, namespace, secret, webhook_configuration, names, validity, ca_validity } = settings;
        let lifetimes = Lifetimes::new(validity, ca_validity);
        check(&names, lifetimes).map_err(Error::Settings)?;
        if lifetimes.certificate < validity {
            tracing::warn!(
                validity = ?lifetimes.certificate,
                "the certificate's validity is cut to a third of the CA's"
            );
        }
        Ok(Self {
            secrets: Api::namespaced(client.clone(), &namespace),
            secret,
            configurations: Api::all(client),
            configuration: webhook_configuration,
            names,
            lifetimes,
            published: None,
        })
    }

    pub(super) async fn run(mut self, slot: Weak<Slot>) {
        let mut failures = FailureLog::default();
        while let Some(slot) = slot.upgrade() {
            let outcome = self.converge(&slot).await;
            let limit = if outcome.is_ok() { Duration::MAX } else { RETRY_AFTER };
            failures.note(outcome, "cannot keep the certificate and caBundle up to date; retrying");
            tokio::time::sleep(self.lifetimes.check_every().min(limit)).await;
        }
    }

    /// Runs one round of checks. A good certificate is served even if the renewal or the update of the webhook
    /// configuration fails.
    async fn converge(&mut self, slot: &Slot) -> Result<(), Error> {
        // Read the configuration before the Secret. Its `caBundle` is then no newer than the bundle in the Secret, so a
        // slow replica cannot replace a new bundle with an old one.
        let reading = format!("read ValidatingWebhookConfiguration {}", self.configuration);
        let configuration = call(reading, self.configurations.get(&self.configuration)).await;

        let mut secret = self.read_secret().await?;
        let renewed = self.renew(&mut secret).await;
        let keyring = keyring_of(&secret);

        let published = match configuration {
            Ok(configuration) => self.publish(&configuration, &keyring).await,
            Err(error) => Err(error),
        };
        let served = keyring.pair().map(|pair| slot.serve(pair));
        renewed.and(published).and(served)
    }

    async fn read_secret(&self) -> Result<Secret, Error> {
        if let Some(secret) = call(format!("read Secret {}", self.secret), self.secrets.get_opt(&self.secret)).await? {
            return Ok(secret);
        }
        // Unlike a POST, an apply names the object in its URL, so RBAC can limit `create` to this one Secret.
        let empty = Patch::Apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self.secret}}));
        let params = PatchParams::apply(MANAGER);
        call(format!("create Secret {}", self.secret), self.secrets.patch(&self.secret, &params, &empty)).await
    }

    /// Takes the renewal step that is due, if any, and updates `secret` to what the cluster now holds.
    async fn renew(&self, secret: &mut Secret) -> Result<(), Error> {
        let doing = format!("write Secret {}", self.secret);
        let mut keyring = keyring_of(secret);
        if let Some(cause) = keyring.foreign() {
            return Err(Error::ForeignSecret { doing, cause });
        }
        let now = Timestamp::now();
        let trusted_since = keyring.bundle().and_then(|bundle| self.published_since(bundle));
        let step = next_step(keyring.holdings(&self.names, trusted_since), self.lifetimes, now);
        if step == Step::Keep {
            return Ok(());
        }
        keyring.take(step, &self.names, self.lifetimes, now)?;
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": secret.resource_version(), "labels": {"app.kubernetes.io/name": MANAGER}},
            "data": keyring.data(),
        }));
        *secret = match call(doing, unless_conflict(self.secrets.patch(&self.secret, &params(), &patch))).await? {
            Some(written) => {
                tracing::info!(secret = self.secret, ?step, "renewed the certificate Secret");
                written
            }
            None => self.read_secret().await?,
        };
        Ok(())
    }

    /// Sets `caBundle` in each entry that differs, and touches no other field.
    async fn publish(&mut self, configuration: &Configuration, keyring: &Keyring) -> Result<(), Error> {
        let Some(bundle) = keyring.bundle() else { return Ok(()) };
        let wanted = Some(ByteString(bundle.to_vec()));
        let entries: Vec<_> = (configuration.webhooks.iter().flatten())
            .filter(|webhook| webhook.client_config.ca_bundle != wanted)
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": wanted}}))
            .collect();
        if !entries.is_empty() {
            self.published = None;
            let patch = json!({"metadata": {"resourceVersion": configuration.resource_version()}, "webhooks": entries});
            let (name, params, patch) = (&self.configuration, params(), Patch::Strategic(patch));
            let doing = format!("set caBundle in ValidatingWebhookConfiguration {name}");
            if call(doing, unless_conflict(self.configurations.patch(name, &params, &patch))).await?.is_none() {
                return Ok(());
            }
            tracing::info!(configuration = name, "set caBundle");
        }
        self.published = Some((bundle.to_vec(), self.published_since(bundle).unwrap_or_else(Timestamp::now)));
        Ok(())
    }

    fn published_since(&self, bundle: &[u8]) -> Option<Timestamp> {
        self.published.as_ref().filter(|(published, _)| published == bundle).map(|(_, since)| *since)
    }
}

fn check(names: &[String], lifetimes: Lifetimes) -> Result<(), String> {
    if names.is_empty() {
        return Err("it needs a name; pass the Service's DNS name with --tls-dns-name".into());
    }
    if let Some(name) = names.iter().find(|name| ServerName::try_from(name.as_str()).is_err() || name.ends_with('.')) {
        return Err(format!("{name:?} is neither a DNS name, such as guard.system.svc, nor an IP address"));
    }
    if lifetimes.certificate < SHORTEST_VALIDITY {
        let least = SHORTEST_VALIDITY;
        return Err(format!(
            "--tls-validity must be at least {least:?} and --tls-ca-validity at least {:?}",
            3 * least
        ));
    }
    Ok(())
}

fn keyring_of(secret: &Secret) -> Keyring {
    Keyring::read(secret.data.as_ref().unwrap_or(&Default::default()))
}

fn params() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() }
}

/// `None` if someone else wrote first.
async fn unless_conflict<T>(write: impl Future<Output = kube::Result<T>>) -> kube::Result<Option<T>> {
    match write.await {
        Err(kube::Error::Api(status)) if status.is_conflict() => Ok(None),
        outcome => outcome.map(Some),
    }
}

async fn call<T>(doing: String, request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let cause = match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("the API server did not answer in {CALL_TIMEOUT:?}"),
    };
    Err(Error::Cluster { doing, cause })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_could_never_work_are_refused_at_startup() {
        let refusal = |names: &[&str], certificate, ca| {
            let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
            check(&names, Lifetimes::new(Duration::from_secs(certificate), Duration::from_secs(ca))).err()
        };
        assert_eq!(refusal(&["guard.system.svc", "::1"], 5, 15), None);
        assert!(refusal(&[], 60, 600).unwrap().contains("--tls-dns-name"));
        assert!(refusal(&["https://guard"], 60, 600).unwrap().contains("https://guard"));
        assert!(refusal(&["guard"], 0, 600).unwrap().contains("at least 5s"));
        assert!(refusal(&["guard"], 60, 14).unwrap().contains("at least 15s"));
    }
}
