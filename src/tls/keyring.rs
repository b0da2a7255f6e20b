//! Reads and writes the content of the certificate Secret, and makes its keys and certificates.
//!
//! Format 1:
//!
//! | Key | Holds |
//! |---|---|
//! | `format` | `1` |
//! | `ca.crt` | The CAs to trust. The first is the one that signs |
//! | `ca.key` | The key of the CA that signs |
//! | `tls.crt`, `tls.key` | The certificate that the replicas serve, and its key |
//!
//! Later formats must keep the meaning of `ca.crt`, `tls.crt` and `tls.key`: after a rollback we serve from them.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use time::OffsetDateTime;

use crate::tls::{
    Error, Pair, pem_text,
    renewal::{Holdings, Lifetimes, Step},
    validity_of,
};

pub type Data = BTreeMap<String, ByteString>;

const FORMAT: &str = "1";
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----\n";
/// An API server whose clock is behind ours must accept a new certificate too.
const BACKDATE: Duration = Duration::from_secs(3600);

/// This type has no `Debug`, because it holds private keys.
#[derive(Clone, Default)]
pub struct Keyring {
    format: String,
    bundle: String,
    ca_key: String,
    cert: String,
    key: String,
}

impl Keyring {
    pub fn read(data: &Data) -> Self {
        let text = |key| data.get(key).map(|value| pem_text(&value.0)).unwrap_or_default();
        Self {
            format: if data.is_empty() { FORMAT.into() } else { text("format") },
            bundle: text("ca.crt"),
            ca_key: text("ca.key"),
            cert: text("tls.crt"),
            key: text("tls.key"),
        }
    }

    pub fn data(&self) -> Data {
        let Self { format, bundle, ca_key, cert, key } = self;
        [("format", format), ("ca.crt", bundle), ("ca.key", ca_key), ("tls.crt", cert), ("tls.key", key)]
            .map(|(name, text)| (name.to_owned(), ByteString(text.clone().into_bytes())))
            .into()
    }

    /// Why we must not change this Secret. `None` if we may.
    pub fn foreign(&self) -> Option<String> {
        match self.format.as_str() {
            FORMAT => None,
            "" => Some("nodeclaim-guard did not make it; delete it, or name another with --tls-secret".into()),
            other => Some(format!("it has format {other:?} and this version writes {FORMAT}; upgrade, or delete it")),
        }
    }

    pub fn bundle(&self) -> Option<&[u8]> {
        Some(self.bundle.as_bytes()).filter(|bundle| validity_of(bundle).is_ok())
    }

    pub fn pair(&self) -> Result<Pair, Error> {
        Pair::parse(self.cert.as_bytes(), self.key.as_bytes())
    }

    pub fn holdings(&self, names: &[String], trusted_since: Option<Timestamp>) -> Holdings {
        Holdings {
            ca: Pair::parse(self.bundle.as_bytes(), self.ca_key.as_bytes()).ok().map(|ca| ca.expires_at),
            certificate: self.pair().ok().filter(|pair| pair.covers(names)).map(|pair| pair.expires_at),
            trusted_since,
        }
    }

    pub fn take(&mut self, step: Step, names: &[String], lifetimes: Lifetimes, now: Timestamp) -> Result<(), Error> {
        if matches!(step, Step::Start | Step::AddCa) {
            self.add_ca(lifetimes.ca, now)?;
        }
        if matches!(step, Step::Start | Step::Issue) {
            self.issue(names, lifetimes.certificate, now)?;
        }
        Ok(())
    }

    fn add_ca(&mut self, lifetime: Duration, now: Timestamp) -> Result<(), Error> {
        let mut params = params(&format!("nodeclaim-guard CA {}", now.as_second()), &[], lifetime, now)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        self.bundle = params.self_signed(&key)?.pem().replace('\r', "") + &self.live_cas(now);
        self.ca_key = key.serialize_pem();
        Ok(())
    }

    fn issue(&mut self, names: &[String], lifetime: Duration, now: Timestamp) -> Result<(), Error> {
        let mut params = params("nodeclaim-guard", names, lifetime, now)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_pem(&self.bundle, KeyPair::from_pem(&self.ca_key)?)?;
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        self.cert = params.signed_by(&key, &issuer)?.pem();
        self.key = key.serialize_pem();
        Ok(())
    }

    fn live_cas(&self, now: Timestamp) -> String {
        let live = |pem: &&str| validity_of(pem.as_bytes()).is_ok_and(|dates| dates.iter().all(|(_, end)| *end > now));
        self.bundle.split_inclusive(END_OF_CERTIFICATE).filter(live).collect()
    }
}

fn params(subject: &str, names: &[String], lifetime: Duration, now: Timestamp) -> Result<CertificateParams, Error> {
    let date = |time: Result<Timestamp, jiff::Error>| {
        time.ok()
            .and_then(|time| OffsetDateTime::from_unix_timestamp(time.as_second()).ok())
            .ok_or_else(|| Error::Settings(format!("a validity of {} s ends after the year 9999", lifetime.as_secs())))
    };
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, subject);
    params.not_before = date(now.checked_sub(BACKDATE))?;
    params.not_after = date(now.checked_add(lifetime))?;
    Ok(params)
}

#[cfg(test)]
mod tests {
    use rustls::pki_types::{CertificateDer, UnixTime, pem::PemObject};

    use super::{
        super::pair::{
            provider,
            tests::{expiring_in, start_of},
        },
        *,
    };

    const HOUR: Duration = Duration::from_secs(3600);

    fn names() -> Vec<String> {
        vec!["guard.system.svc".into(), "127.0.0.1".into()]
    }

    fn after(mut keyring: Keyring, step: Step, hours: u32) -> Keyring {
        keyring.take(step, &names(), Lifetimes::new(10 * HOUR, 30 * HOUR), start_of(2030) + hours * HOUR).unwrap();
        keyring
    }

    fn started() -> Keyring {
        after(Keyring::read(&Data::new()), Step::Start, 0)
    }

    fn data(entries: &[(&str, &str)]) -> Data {
        entries.iter().map(|(key, text)| (key.to_string(), ByteString(text.as_bytes().to_vec()))).collect()
    }

    /// Whether a client with the bundle of `truster` accepts the certificate of `server`.
    fn trusts(truster: &Keyring, server: &Keyring, hours: u32) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(truster.bundle().unwrap()).flatten());
        let pair = server.pair().unwrap();
        let now = (start_of(2030) + hours * HOUR).as_duration().unsigned_abs();
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &pair.key.end_entity_cert().unwrap().try_into().unwrap(),
            &roots,
            &[],
            UnixTime::since_unix_epoch(now),
            provider().signature_verification_algorithms.all,
        )
        .is_ok()
    }

    #[test]
    fn format_1_is_read_and_written_as_documented() {
        let ((signing, ca_key), (older, _), (cert, key)) = (expiring_in(2040), expiring_in(2033), expiring_in(2031));
        let stored = data(&[
            ("format", "1"),
            ("ca.crt", &(signing + &older)),
            ("ca.key", &ca_key),
            ("tls.crt", &cert),
            ("tls.key", &key),
        ]);
        let keyring = Keyring::read(&stored);
        let held = keyring.holdings(&["localhost".into()], None);
        assert_eq!((keyring.foreign(), held.ca, held.certificate), (None, Some(start_of(2040)), Some(start_of(2031))));
        assert!(keyring.data() == stored);

        let written = started().data();
        assert!(written.keys().eq(stored.keys()));
        assert_eq!(written["format"].0, b"1");
    }

    #[test]
    fn new_keys_use_p256_and_a_stored_ca_with_p384_still_signs() {
        let algorithm = |pem: &str| KeyPair::from_pem(pem).unwrap().algorithm();
        let new = started();
        assert_eq!([algorithm(&new.ca_key), algorithm(&new.key)], [&PKCS_ECDSA_P256_SHA256; 2]);

        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
        let mut ca = params("stored", &[], 30 * HOUR, start_of(2030)).unwrap();
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let stored = Keyring { bundle: ca.self_signed(&key).unwrap().pem(), ca_key: key.serialize_pem(), ..new };
        assert!(trusts(&stored, &after(stored.clone(), Step::Issue, 1), 1));
    }

    #[test]
    fn a_byte_order_mark_in_the_secret_does_not_reach_the_ca_bundle() {
        let (plain, mut marked) = (started(), started().data());
        for key in ["ca.crt", "ca.key", "tls.crt", "tls.key"] {
            marked.insert(key.into(), ByteString(["\u{feff}".as_bytes(), &plain.data()[key].0].concat()));
        }
        assert!(Keyring::read(&marked).data() == plain.data());
    }

    #[test]
    fn a_newer_format_or_someone_elses_secret_is_not_ours_to_change() {
        assert!(Keyring::read(&data(&[("format", "2")])).foreign().unwrap().contains("format \"2\""));
        assert!(Keyring::read(&data(&[("password", "x")])).foreign().unwrap().contains("did not make it"));
    }

    #[test]
    fn a_new_ca_overlaps_with_the_old_until_that_expires() {
        let old = after(started(), Step::Issue, 19);
        let both = after(old.clone(), Step::AddCa, 21);
        let new = after(both.clone(), Step::Issue, 26);
        assert!(trusts(&both, &old, 26) && trusts(&both, &new, 26));
        assert!(!trusts(&old, &new, 26));

        let third = after(new, Step::AddCa, 42);
        let ends: Vec<_> = validity_of(third.bundle().unwrap()).unwrap().into_iter().map(|(_, end)| end).collect();
        assert_eq!(ends, [start_of(2030) + 72 * HOUR, start_of(2030) + 51 * HOUR]);
    }

    #[test]
    fn a_certificate_that_lacks_one_of_our_names_counts_as_none() {
        assert!(started().holdings(&names(), None).certificate.is_some());
        assert!(started().holdings(&["127.0.0.1".into(), "other.svc".into()], None).certificate.is_none());
    }

    #[test]
    fn a_lost_ca_key_is_replaced_and_its_certificates_stay_trusted() {
        let damaged = Keyring { ca_key: "garbage".into(), ..started() };
        assert!(damaged.holdings(&names(), None).ca.is_none());
        let repaired = after(damaged.clone(), Step::Start, 1);
        assert!(trusts(&repaired, &repaired, 1) && trusts(&repaired, &damaged, 1));
    }
}
