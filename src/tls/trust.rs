//! Checks a certificate as the API server would, for `doctor`.

use std::sync::Arc;

use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{ServerName, UnixTime},
};

use crate::tls::{Error, pair};

/// Whether a client that trusts `bundle` accepts `chain` for `name` now. Both are PEM.
pub fn verify(chain: &[u8], bundle: &[u8], name: &str) -> Result<(), Error> {
    let unusable = |why: &dyn std::fmt::Display| Error::Certificate(why.to_string());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(pair::certificates(bundle)?);
    let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), Arc::new(pair::provider()));
    let (verifier, chain) = (verifier.build().map_err(|why| unusable(&why))?, pair::certificates(chain)?);
    let (leaf, intermediates) = chain.split_first().ok_or_else(|| unusable(&"it is empty"))?;
    let name = ServerName::try_from(name).map_err(|why| unusable(&why))?;
    verifier.verify_server_cert(leaf, intermediates, &name, &[], UnixTime::now()).map(drop).map_err(Error::Untrusted)
}
