use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sha2::{Digest, Sha512};
use tempfile::TempDir;

use super::*;

/// A machine with an empty `PATH`, an empty cache and a local server for the archive.
struct Host {
    dir: TempDir,
    finder: Finder,
    downloads: Arc<AtomicUsize>,
}

impl Host {
    async fn new() -> Result<Self> {
        let bytes = tarball()?;
        let sha512 = format!("{:x}", Sha512::digest(&bytes));
        let downloads = Arc::new(AtomicUsize::new(0));
        let counter = downloads.clone();
        let files = axum::Router::new().fallback(async move || {
            counter.fetch_add(1, Ordering::SeqCst);
            bytes
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}/envtest.tar.gz", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, files).into_future());

        let dir = tempfile::tempdir()?;
        let finder = Finder {
            assets: Some(dir.path().join("assets")),
            path: vec![dir.path().join("bin")],
            cache: dir.path().join("cache"),
            archive: Some(Archive { url, sha512 }),
        };
        Ok(Self { dir, finder, downloads })
    }

    /// A child process writes the script. If this process had the file open while another test forks, running the
    /// script would fail with `ETXTBSY`.
    fn install(&self, file: &str, script: &str) -> Result<PathBuf> {
        let file = self.dir.path().join(file);
        let write = r#"mkdir -p "${1%/*}" && printf '#!/bin/sh\n%s\n' "$2" >"$1" && chmod +x "$1""#;
        ensure!(Command::new("sh").args(["-c", write, "sh"]).arg(&file).arg(script).status()?.success());
        Ok(file)
    }

    fn downloads(&self) -> usize {
        self.downloads.load(Ordering::SeqCst)
    }
}

fn tarball() -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for name in archive::PROGRAMS {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(name.len() as u64);
        tar.append_data(&mut header, format!("controller-tools/envtest/{name}"), name.as_bytes())?;
    }
    Ok(tar.into_inner()?.finish()?)
}

#[tokio::test]
async fn kubebuilder_assets_come_before_path() -> Result<()> {
    let host = Host::new().await?;
    let on_path = host.install("bin/etcd", "")?;
    assert_eq!(host.finder.find(Program::Etcd).await?, on_path);

    let asset = host.install("assets/etcd", "")?;
    assert_eq!(host.finder.find(Program::Etcd).await?, asset);
    Ok(())
}

#[tokio::test]
async fn conda_comes_before_the_archive_and_runs_once() -> Result<()> {
    let host = Host::new().await?;
    let installs = r#"mkdir -p "$8/bin" && echo "$*" >"$8/bin/etcd" && chmod +x "$8/bin/etcd""#;
    let conda = host.install("bin/mamba", installs)?;

    let etcd = host.finder.find(Program::Etcd).await?;
    assert!(fs::read_to_string(&etcd)?.contains("--override-channels --channel conda-forge"));

    fs::remove_file(conda)?;
    assert_eq!(host.finder.find(Program::Etcd).await?, etcd);
    assert_eq!(host.downloads(), 0);
    Ok(())
}

#[tokio::test]
async fn the_archive_is_downloaded_once_for_all_who_ask_when_conda_fails() -> Result<()> {
    let host = Host::new().await?;
    host.install("bin/micromamba", "exit 1")?;

    let (etcd, server) = tokio::try_join!(host.finder.find(Program::Etcd), host.finder.find(Program::ApiServer))?;

    assert_eq!(fs::read_to_string(etcd)?, "etcd");
    assert!(is_executable(&server));
    assert_eq!(host.downloads(), 1);
    Ok(())
}

#[tokio::test]
async fn an_archive_with_the_wrong_checksum_is_refused_and_not_kept() -> Result<()> {
    let mut host = Host::new().await?;
    host.finder.archive.as_mut().unwrap().sha512 = "0".repeat(128);

    let error = host.finder.find(Program::Etcd).await.unwrap_err().to_string();

    assert!(error.contains("wrong checksum") && error.contains("install micromamba"), "{error}");
    assert!(!host.finder.cache.join(archive::NAME).exists());
    Ok(())
}

#[tokio::test]
async fn a_helm_of_the_other_major_version_is_passed_over() -> Result<()> {
    let host = Host::new().await?;
    let helm = host.install("bin/helm", "echo v3.19.0")?;

    assert_eq!(host.finder.find(Program::Helm3).await?, helm);
    assert!(host.finder.find(Program::Helm4).await.unwrap_err().to_string().contains("kubernetes-helm=4"));
    assert_eq!(host.downloads(), 0);
    Ok(())
}
