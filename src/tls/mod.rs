//! The webhook's serving certificate: read from files, or made and renewed by the webhook itself.
//!
//! For either source, a background task keeps the current certificate in a `Slot`. Each handshake reads it from there,
//! so a new certificate needs no restart and breaks no connection.

mod files;
mod keyring;
mod managed;
mod pair;
mod renewal;
mod trust;

use std::{path::PathBuf, sync::Arc, time::Duration};

use jiff::Timestamp;
use pair::Pair;
pub use pair::{certificates, pem_text, validity_of};
use parking_lot::RwLock;
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
pub use trust::verify;

use crate::model::reason::ReasonCode;

/// Where the certificate comes from.
pub enum Source {
    /// PEM files that someone else renews, such as a mounted Secret.
    Files { cert: PathBuf, key: PathBuf },
    /// A CA and certificate of our own, shared by the replicas through a Secret.
    Managed(Managed),
}

/// Settings of the self-managed certificate.
pub struct Managed {
    pub client: kube::Client,
    pub namespace: String,
    pub secret: String,
    /// The ValidatingWebhookConfiguration whose `caBundle` fields are kept current.
    pub webhook_configuration: String,
    /// DNS names or IP addresses.
    pub names: Vec<String>,
    /// The certificate's validity. It is limited to a third of `ca_validity`, so that no certificate expires after its
    /// CA.
    pub validity: Duration,
    pub ca_validity: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("{} and {} are not a usable pair: {cause}", cert.display(), key.display())]
    Files { cert: PathBuf, key: PathBuf, cause: Box<Error> },
    #[error("not a PEM certificate: {0}")]
    Certificate(String),
    #[error("not a usable PEM private key: {0}")]
    Key(String),
    #[error("the private key does not belong to the certificate")]
    Mismatch,
    #[error("{0}")]
    Untrusted(rustls::Error),
    #[error("the certificate expired at {0}")]
    Expired(Timestamp),
    #[error("cannot manage a certificate: {0}")]
    Settings(String),
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("cannot {doing}: {cause}")]
    Cluster { doing: String, cause: String },
    #[error("cannot {doing}: {cause}")]
    ForeignSecret { doing: String, cause: String },
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

impl Error {
    fn code(&self) -> ReasonCode {
        match self {
            Self::Cluster { .. } => ReasonCode::RequestFailed,
            _ => ReasonCode::InvalidCertificate,
        }
    }
}

/// The current certificate. The task that renews it ends when the last clone and server configuration are dropped.
#[derive(Clone, Debug)]
pub struct Certificates(Arc<Slot>);

impl Certificates {
    /// Files are loaded before this returns. A managed certificate arrives later: see [`Self::ready`].
    pub fn start(source: Source) -> Result<Self, Error> {
        let slot = Arc::new(Slot::default());
        match source {
            Source::Files { cert, key } => {
                let files = files::Files { cert, key };
                slot.serve(files.load()?);
                tokio::spawn(files.follow(Arc::downgrade(&slot)));
            }
            Source::Managed(settings) => {
                tokio::spawn(managed::Keeper::new(settings)?.run(Arc::downgrade(&slot)));
            }
        }
        Ok(Self(slot))
    }

    pub fn server_config(&self) -> Result<rustls::ServerConfig, Error> {
        Ok(rustls::ServerConfig::builder_with_provider(Arc::new(pair::provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self.0.clone()))
    }

    /// Whether there is a certificate that has not expired.
    pub fn ready(&self) -> bool {
        self.expires_at().is_some_and(|expiry| expiry > Timestamp::now())
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.0.0.read().as_ref().map(|pair| pair.expires_at)
    }
}

#[derive(Debug, Default)]
struct Slot(RwLock<Option<Pair>>);

impl Slot {
    fn serve(&self, pair: Pair) {
        if self.0.read().as_ref().is_some_and(|current| current.key.cert == pair.key.cert) {
            return;
        }
        tracing::info!(expires_at = %pair.expires_at, "serving a new certificate");
        *self.0.write() = Some(pair);
    }
}

impl ResolvesServerCert for Slot {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().as_ref().map(|pair| pair.key.clone())
    }
}

/// Logs a failure when it first appears, and not again while the same failure repeats.
#[derive(Default)]
struct FailureLog(Option<String>);

impl FailureLog {
    fn note(&mut self, outcome: Result<(), Error>, consequence: &str) {
        let failure = outcome.as_ref().err().map(Error::to_string);
        if let Err(error) = outcome
            && failure != self.0
        {
            tracing::warn!(reason = %error.code(), %error, "{consequence}");
        }
        self.0 = failure;
    }
}
