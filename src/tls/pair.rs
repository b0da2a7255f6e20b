//! Parses PEM: certificates, their dates, and a certificate with its key in the form that rustls serves.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::{
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};
use x509_parser::time::ASN1Time;

use crate::tls::Error;

/// A certificate chain and the key that belongs to its first certificate.
#[derive(Debug)]
pub struct Pair {
    pub key: Arc<CertifiedKey>,
    pub expires_at: Timestamp,
}

impl Pair {
    pub fn parse(cert: &[u8], key: &[u8]) -> Result<Self, Error> {
        let chain = certificates(cert)?;
        let key =
            PrivateKeyDer::from_pem_slice(pem_text(key).as_bytes()).map_err(|error| Error::Key(error.to_string()))?;
        let key = CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => Error::Mismatch,
            rustls::Error::InvalidCertificate(_) => Error::Certificate(error.to_string()),
            _ => Error::Key(error.to_string()),
        })?;
        let (_, expires_at) = validity(key.end_entity_cert()?)?;
        Ok(Self { key: Arc::new(key), expires_at })
    }

    pub fn unexpired(self, now: Timestamp) -> Result<Self, Error> {
        if self.expires_at > now { Ok(self) } else { Err(Error::Expired(self.expires_at)) }
    }

    /// Whether a client would accept the certificate under each of these names.
    pub fn covers(&self, names: &[String]) -> bool {
        let Ok(cert) = self.key.end_entity_cert().and_then(ParsedCertificate::try_from) else { return false };
        names.iter().all(|name| {
            ServerName::try_from(name.as_str())
                .is_ok_and(|name| rustls::client::verify_server_name(&cert, &name).is_ok())
        })
    }
}

pub fn provider() -> CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}

/// The not-before and not-after times of each certificate in a bundle. It fails if the bundle has no certificate. It
/// also fails if a certificate follows a byte order mark, because the API server would not find that certificate in a
/// `caBundle`.
pub fn validity_of(pem: &[u8]) -> Result<Vec<(Timestamp, Timestamp)>, Error> {
    let all = certificates(pem)?;
    if CertificateDer::pem_slice_iter(pem).flatten().count() < all.len() {
        return Err(Error::Certificate("it has a byte order mark, and must be UTF-8 without one".into()));
    }
    all.iter().map(validity).collect()
}

/// Removes byte order marks from PEM, because a parser misses the section that follows one. Concatenated files can have
/// several.
pub fn pem_text(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace('\u{feff}', "")
}

pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(pem_text(pem).as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err(Error::Certificate("it has no BEGIN CERTIFICATE section".into())),
        Ok(all) => Ok(all),
        Err(error) => Err(Error::Certificate(error.to_string())),
    }
}

fn validity(der: &CertificateDer<'_>) -> Result<(Timestamp, Timestamp), Error> {
    let (_, cert) = x509_parser::parse_x509_certificate(der).map_err(|error| Error::Certificate(error.to_string()))?;
    // "Never expires" is written as the last second of 9999, a day beyond what a `Timestamp` holds.
    let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
    Ok((time(cert.validity().not_before), time(cert.validity().not_after)))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A self-signed certificate for `localhost` and its key, valid from 2020 to the start of `year`.
    pub fn expiring_in(year: i32) -> (String, String) {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
        params.not_before = rcgen::date_time_ymd(2020, 1, 1);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
    }

    pub fn start_of(year: i32) -> Timestamp {
        format!("{year}-01-01T00:00:00Z").parse().unwrap()
    }

    #[test]
    fn each_certificate_of_a_bundle_gives_its_dates() {
        let bundle = expiring_in(2030).0 + &expiring_in(2140).0;
        let dates = validity_of(bundle.as_bytes()).unwrap();
        assert_eq!(dates, [(start_of(2020), start_of(2030)), (start_of(2020), start_of(2140))]);
    }

    #[test]
    fn a_byte_order_mark_hides_no_section() {
        let ((cert, key), (ca, _)) = (expiring_in(2030), expiring_in(2040));
        let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        let (chain, key) = (format!("\u{feff}{cert}\u{feff}{ca}"), format!("\u{feff}{key}"));
        for pair in [Pair::parse(chain.as_bytes(), key.as_bytes()), Pair::parse(&utf16(&chain), &utf16(&key))] {
            let pair = pair.unwrap();
            assert_eq!((pair.expires_at, pair.key.cert.len()), (start_of(2030), 2));
        }
    }

    #[test]
    fn text_that_is_not_a_certificate_is_an_error() {
        let (cert, key) = expiring_in(2030);
        let not_der = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        for text in ["", "hello", &key, &cert[..200], not_der] {
            assert!(matches!(validity_of(text.as_bytes()), Err(Error::Certificate(_))), "{text}");
        }
    }

    #[test]
    fn a_key_of_another_certificate_is_refused() {
        let pair = Pair::parse(expiring_in(2030).0.as_bytes(), expiring_in(2030).1.as_bytes());
        assert!(matches!(pair, Err(Error::Mismatch)), "{pair:?}");
    }
}
