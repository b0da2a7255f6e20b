//! Gets tokens for ARM. All calls share one token, and it is never logged.

use std::{path::PathBuf, sync::Arc, time::Duration};

use azure_core::{
    cloud::CustomConfiguration,
    credentials::{AccessToken, Secret, TokenCredential},
    error::ErrorKind,
    http::{ClientOptions, RetryOptions, Transport},
};
use azure_identity::{
    AzureCliCredential, AzureCliCredentialOptions, ClientAssertionCredentialOptions, ClientSecretCredential,
    ClientSecretCredentialOptions, ManagedIdentityCredential, ManagedIdentityCredentialOptions, UserAssignedId,
    WorkloadIdentityCredential, WorkloadIdentityCredentialOptions,
};
use base64::prelude::*;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::{sync::OwnedMutexGuard, time::Instant};

use crate::{
    azure::{Cloud, ConfigError, az},
    model::{error::ApiError, reason::ReasonCode},
    util::text,
};

/// The Azure CLI can take this long to start on a slow laptop.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(20);
/// The shortest time before we sign in again, after a sign-in fails or ARM rejects a new token.
const RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Identity {
    Workload {
        tenant: String,
        client: String,
        token_file: PathBuf,
    },
    ClientSecret {
        tenant: String,
        client: String,
        secret: Secret,
    },
    Managed {
        client: Option<String>,
    },
    Cli,
    /// The Azure CLI did not say which cloud it uses. Every sign-in fails with `why`, so no call goes to another cloud.
    CliWithoutCloud {
        why: String,
    },
}

impl Identity {
    /// Chooses the identity by the environment variables that are set. Managed identity is never a fallback, because
    /// the probe for it hangs outside Azure.
    pub fn choose(managed: bool, variable: impl Fn(&str) -> Option<String>) -> Result<Self, ConfigError> {
        let required = |name: &str, with: &str| {
            variable(name).ok_or_else(|| ConfigError(format!("{with} is set, so {name} must be set too")))
        };
        let ids = |with| Ok::<_, ConfigError>((required("AZURE_TENANT_ID", with)?, required("AZURE_CLIENT_ID", with)?));
        if managed {
            Ok(Self::Managed { client: variable("AZURE_CLIENT_ID") })
        } else if let Some(file) = variable("AZURE_FEDERATED_TOKEN_FILE") {
            let (tenant, client) = ids("AZURE_FEDERATED_TOKEN_FILE")?;
            Ok(Self::Workload { tenant, client, token_file: file.into() })
        } else if let Some(secret) = variable("AZURE_CLIENT_SECRET") {
            let (tenant, client) = ids("AZURE_CLIENT_SECRET")?;
            Ok(Self::ClientSecret { tenant, client, secret: Secret::new(secret) })
        } else {
            Ok(Self::Cli)
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Workload { .. } => "workload identity",
            Self::ClientSecret { .. } => "a client secret",
            Self::Managed { .. } => "managed identity",
            Self::Cli | Self::CliWithoutCloud { .. } => {
                "the Azure CLI (run `az login`, or in a pod set up workload identity)"
            }
        }
    }
}

#[derive(Clone)]
struct CachedToken {
    token: Result<HeaderValue, ApiError>,
    /// When to sign in again. This is before the token expires.
    renew_at: Instant,
    usable_until: Instant,
    /// If this token replaced a rejected one, we keep it until this time, even if ARM rejects it too.
    not_before: Instant,
}

impl CachedToken {
    fn was_rejected(&self, rejected: Option<&HeaderValue>) -> bool {
        rejected.is_some() && self.token.as_ref().ok() == rejected && Instant::now() >= self.not_before
    }
}

pub struct Credentials {
    identity: Identity,
    cloud: Cloud,
    http: reqwest::Client,
    cached: Mutex<Option<CachedToken>>,
    /// This lock is held during a sign-in, so that only one runs at a time.
    sign_in_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Credentials {
    pub fn new(identity: Identity, cloud: Cloud, http: reqwest::Client) -> Arc<Self> {
        Arc::new(Self { identity, cloud, http, cached: Mutex::default(), sign_in_lock: Arc::default() })
    }

    /// The `Authorization` header. `rejected` is one that ARM has just answered with 401.
    pub async fn bearer(
        self: &Arc<Self>,
        subscription: &str,
        rejected: Option<&HeaderValue>,
    ) -> Result<HeaderValue, ApiError> {
        let current = || self.cached.lock().clone().filter(|cached| !cached.was_rejected(rejected));
        let sign_in = |sign_in_lock: OwnedMutexGuard<()>| {
            let (this, subscription, is_rejected) = (self.clone(), subscription.to_owned(), rejected.is_some());
            // The sign-in runs in its own task, so that it still gets a token for the next caller if this caller times
            // out.
            tokio::spawn(async move {
                let token = this.renew(&subscription, is_rejected).await;
                drop(sign_in_lock);
                token
            })
        };
        let now = Instant::now();
        match current() {
            Some(cached) if now < cached.renew_at => return cached.token,
            // While the old token is still valid, callers use it and do not wait for Microsoft Entra ID.
            Some(cached) if now < cached.usable_until => {
                drop(self.sign_in_lock.clone().try_lock_owned().map(sign_in));
                return cached.token;
            }
            _ => {}
        }
        let sign_in_lock = self.sign_in_lock.clone().lock_owned().await;
        match current().filter(|cached| Instant::now() < cached.renew_at) {
            Some(cached) => cached.token,
            None => sign_in(sign_in_lock)
                .await
                .unwrap_or_else(|_| Err(self.failure("the response to the sign-in could not be processed"))),
        }
    }

    /// The `oid` in the current token, if the token is a JWT. We only display it, and no decision depends on it.
    pub fn object_id(&self) -> Option<String> {
        let token = self.cached.lock().as_ref()?.token.clone().ok()?;
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.to_str().ok()?.split('.').nth(1)?).ok()?;
        Some(serde_json::from_slice::<serde_json::Value>(&payload).ok()?.get("oid")?.as_str()?.to_owned())
    }

    async fn renew(&self, subscription: &str, is_rejected: bool) -> Result<HeaderValue, ApiError> {
        let not_before = Instant::now() + if is_rejected { RETRY_AFTER } else { Duration::ZERO };
        let answer = self.sign_in(subscription).await;
        let (now, mut cached) = (Instant::now(), self.cached.lock());
        let (token, renew_in, usable_until) = match (answer, cached.take()) {
            (Ok((token, life)), _) => (Ok(token), life - Duration::from_mins(5).min(life / 2), now + life),
            (Err(_), Some(old)) if now < old.usable_until => (old.token, RETRY_AFTER, old.usable_until),
            (Err(failure), _) => (Err(failure), RETRY_AFTER, now),
        };
        cached.insert(CachedToken { token, renew_at: now + renew_in, usable_until, not_before }).token.clone()
    }

    async fn sign_in(&self, subscription: &str) -> Result<(HeaderValue, Duration), ApiError> {
        let scope = self.cloud.token_scope();
        let asking = async { self.credential(subscription)?.get_token(&[&scope], None).await };
        let AccessToken { token, expires_on } = tokio::time::timeout(SIGN_IN_TIMEOUT, asking)
            .await
            .map_err(|_| self.failure("no answer in time"))?
            .map_err(|error| self.failure(&text::with_causes(&error)))?;
        let mut header = HeaderValue::try_from(format!("Bearer {}", token.secret()))
            .map_err(|_| self.failure("the token is not one line of text"))?;
        header.set_sensitive(true);
        let life = Duration::try_from(expires_on - time::OffsetDateTime::now_utc()).unwrap_or_default();
        Ok((header, life.clamp(RETRY_AFTER, Duration::from_mins(24 * 60))))
    }

    /// Each sign-in gets a new credential. A new credential reads the rotated token file, and has no rejected token in
    /// its cache.
    fn credential(&self, subscription: &str) -> azure_core::Result<Arc<dyn TokenCredential>> {
        let mut cloud = CustomConfiguration::default();
        cloud.authority_host = self.cloud.authority.to_string();
        let client_options = ClientOptions {
            retry: RetryOptions::none(),
            transport: Some(Transport::new(Arc::new(self.http.clone()))),
            cloud: Some(Arc::new(cloud.into())),
            ..ClientOptions::default()
        };
        Ok(match self.identity.clone() {
            Identity::Workload { tenant, client, token_file } => {
                WorkloadIdentityCredential::new(Some(WorkloadIdentityCredentialOptions {
                    credential_options: ClientAssertionCredentialOptions { client_options },
                    client_id: Some(client),
                    tenant_id: Some(tenant),
                    token_file_path: Some(token_file),
                }))?
            }
            Identity::ClientSecret { tenant, client, secret } => ClientSecretCredential::new(
                &tenant,
                client,
                secret,
                Some(ClientSecretCredentialOptions { client_options }),
            )?,
            Identity::Managed { client } => ManagedIdentityCredential::new(Some(ManagedIdentityCredentialOptions {
                user_assigned_id: client.map(UserAssignedId::ClientId),
                client_options,
            }))?,
            // Naming the subscription picks its tenant, for people who are signed in to several.
            Identity::Cli => AzureCliCredential::new(Some(AzureCliCredentialOptions {
                subscription: Some(subscription.to_lowercase()),
                executor: Some(Arc::new(az::Unquoted)),
                ..AzureCliCredentialOptions::default()
            }))?,
            Identity::CliWithoutCloud { why } => {
                return Err(azure_core::Error::with_message(ErrorKind::Credential, why));
            }
        })
    }

    fn failure(&self, why: &str) -> ApiError {
        let why = why.split(" To troubleshoot, visit").next().unwrap_or(why);
        ApiError::other(ReasonCode::SignInFailed, format!("cannot sign in to Azure with {}", self.identity.name()), why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(managed: bool, set: &[&str]) -> Result<&'static str, String> {
        let identity = Identity::choose(managed, |name| set.contains(&name).then(|| "x".to_owned()));
        identity.map(|identity| identity.name()).map_err(|error| error.to_string())
    }

    #[test]
    fn workload_identity_comes_first_and_managed_identity_only_when_asked_for() {
        let all = ["AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"];
        assert_eq!(chosen(false, &all), Ok("workload identity"));
        assert_eq!(chosen(false, &all[..3]), Ok("a client secret"));
        assert_eq!(chosen(false, &all[..2]), Ok(Identity::Cli.name()));
        assert_eq!(chosen(true, &all), Ok("managed identity"));
    }

    #[test]
    fn an_incomplete_identity_is_an_error_and_does_not_fall_back_to_another() {
        let error = chosen(false, &["AZURE_FEDERATED_TOKEN_FILE", "AZURE_TENANT_ID"]).unwrap_err();
        assert_eq!(error, "AZURE_FEDERATED_TOKEN_FILE is set, so AZURE_CLIENT_ID must be set too");
    }
}
