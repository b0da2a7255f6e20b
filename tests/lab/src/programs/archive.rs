//! The control-plane archive that kubernetes-sigs/controller-tools publishes for envtest.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha512};

use super::progress;

pub const NAME: &str = "envtest-v1.34.1";
pub const PROGRAMS: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];
const RELEASES: &str = "https://github.com/kubernetes-sigs/controller-tools/releases/download";

pub struct Archive {
    pub url: String,
    pub sha512: String,
}

impl Archive {
    pub fn official(os: &str, arch: &str) -> Option<Self> {
        let (platform, sha512) = match (os, arch) {
            ("macos", "x86_64") => (
                "darwin-amd64",
                "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651\
                 b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
            ),
            ("macos", "aarch64") => (
                "darwin-arm64",
                "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffc\
                 af759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
            ),
            ("linux", "x86_64") => (
                "linux-amd64",
                "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0\
                 f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
            ),
            ("linux", "aarch64") => (
                "linux-arm64",
                "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63\
                 d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
            ),
            _ => return None,
        };
        Some(Self { url: format!("{RELEASES}/{NAME}/{NAME}-{platform}.tar.gz"), sha512: sha512.into() })
    }

    /// Puts the verified programs into the new folder `into`. After a failure, none of them is there.
    pub async fn unpack(&self, into: &Path) -> Result<()> {
        let bytes = self.download().await.with_context(|| format!("cannot download {}", self.url))?;
        let sha512 = format!("{:x}", Sha512::digest(&bytes));
        ensure!(sha512 == self.sha512, "{} has the wrong checksum: {sha512}, not {}", self.url, self.sha512);

        let staging = tempfile::tempdir_in(into.parent().context("the cache has no parent folder")?)?;
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(bytes.as_slice())).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            if let Some(name) = PROGRAMS.iter().find(|name| path.ends_with(name)) {
                entry.unpack(staging.path().join(name))?;
            }
        }
        ensure!(PROGRAMS.iter().all(|name| staging.path().join(name).exists()), "{} lacks a program", self.url);
        Ok(fs::rename(staging.keep(), into)?)
    }

    async fn download(&self) -> Result<Vec<u8>> {
        const REPORT_EVERY: usize = 10 << 20;
        progress(&format!("downloading {}", self.url));
        let client = reqwest::Client::builder().read_timeout(Duration::from_secs(60)).build()?;
        let mut response = client.get(&self.url).send().await?.error_for_status()?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            let before = bytes.len();
            bytes.extend_from_slice(&chunk);
            if bytes.len() / REPORT_EVERY > before / REPORT_EVERY {
                progress(&format!("{} MiB so far", bytes.len() >> 20));
            }
        }
        Ok(bytes)
    }
}
