//! A certificate from files that are replaced while we run.
//!
//! The files are read again on a timer. The kubelet updates them by replacing a symlink two levels above them, which a
//! watch on the files would miss. If that happens between our two reads, the key does not match the certificate, and
//! the next reload fixes that.

use std::{
    path::{Path, PathBuf},
    sync::Weak,
    time::Duration,
};

use jiff::Timestamp;

use crate::tls::{Error, FailureLog, Pair, Slot};

const RELOAD_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Files {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Files {
    pub fn load(&self) -> Result<Pair, Error> {
        Pair::parse(&read(&self.cert)?, &read(&self.key)?)
            .and_then(|pair| pair.unexpired(Timestamp::now()))
            .map_err(|cause| Error::Files { cert: self.cert.clone(), key: self.key.clone(), cause: cause.into() })
    }

    pub(super) async fn follow(self, slot: Weak<Slot>) {
        let mut failures = FailureLog::default();
        loop {
            tokio::time::sleep(RELOAD_EVERY).await;
            let files = self.clone();
            let loaded = tokio::task::spawn_blocking(move || files.load()).await;
            let (Ok(loaded), Some(slot)) = (loaded, slot.upgrade()) else { return };
            failures.note(loaded.map(|pair| slot.serve(pair)), "keeping the last good certificate");
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(|cause| Error::Read { path: path.to_owned(), cause })
}

#[cfg(test)]
mod tests {
    use super::{
        super::pair::tests::{expiring_in, start_of},
        *,
    };

    fn written((cert, key): (String, String)) -> (tempfile::TempDir, Files) {
        let dir = tempfile::tempdir().unwrap();
        let files = Files { cert: dir.path().join("tls.crt"), key: dir.path().join("tls.key") };
        std::fs::write(&files.cert, cert).unwrap();
        std::fs::write(&files.key, key).unwrap();
        (dir, files)
    }

    #[test]
    fn a_good_pair_loads() {
        let (_dir, files) = written(expiring_in(2200));
        assert_eq!(files.load().unwrap().expires_at, start_of(2200));
    }

    #[test]
    fn a_failure_names_the_file_and_the_cause() {
        let (_dir, files) = written(expiring_in(2021));
        let expired = files.load().unwrap_err().to_string();
        assert!(expired.contains("tls.crt") && expired.contains("expired at 2021-01-01"), "{expired}");

        std::fs::remove_file(&files.key).unwrap();
        let missing = files.load().unwrap_err().to_string();
        assert!(missing.starts_with("cannot read") && missing.contains("tls.key"), "{missing}");
    }
}
