//! Finds the programs that the lab runs, fetching them once if need be.
//!
//! The order is `KUBEBUILDER_ASSETS`, `PATH`, conda-forge, and the official envtest archive.

mod archive;
mod product;
#[cfg(test)]
mod tests;

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use self::archive::Archive;
pub use self::product::{Profile, product};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Etcd,
    ApiServer,
    Kubectl,
    Helm3,
    Helm4,
}

impl Program {
    /// The program's path. If the program cannot be found or fetched, the error says what was tried.
    pub async fn find(self) -> Result<PathBuf> {
        Finder::from_env()?.find(self).await
    }

    fn file_name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::Kubectl => "kubectl",
            Self::Helm3 | Self::Helm4 => "helm",
        }
    }

    fn conda_package(self) -> &'static str {
        match self {
            Self::Etcd => "etcd=3",
            Self::ApiServer => "kubernetes-server=1.34",
            Self::Kubectl => "kubernetes-client=1.34",
            Self::Helm3 => "kubernetes-helm=3",
            Self::Helm4 => "kubernetes-helm=4",
        }
    }

    /// Helm's two major versions share one file name.
    fn is(self, file: &Path) -> bool {
        let major = match self {
            Self::Helm3 => b"v3.",
            Self::Helm4 => b"v4.",
            _ => return true,
        };
        Command::new(file).args(["version", "--short"]).output().is_ok_and(|output| output.stdout.starts_with(major))
    }
}

struct Finder {
    assets: Option<PathBuf>,
    path: Vec<PathBuf>,
    cache: PathBuf,
    archive: Option<Archive>,
}

impl Finder {
    fn from_env() -> Result<Self> {
        Ok(Self {
            assets: env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty()).map(PathBuf::from),
            path: env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect(),
            cache: dirs::cache_dir().context("this user has no cache folder; set HOME")?.join("nodeclaim-guard-lab"),
            archive: Archive::official(env::consts::OS, env::consts::ARCH),
        })
    }

    async fn find(&self, program: Program) -> Result<PathBuf> {
        let name = program.file_name();
        let mut installed = self.assets.iter().chain(&self.path).map(|dir| dir.join(name));
        if let Some(file) = installed.find(|file| is_executable(file) && program.is(file)) {
            return Ok(file);
        }

        let _lock = self.lock().await?;
        let prefix = self.cache.join(program.conda_package().replace('=', "-"));
        let unpacked = self.cache.join(archive::NAME);
        let (from_conda, from_archive) = (prefix.join("bin").join(name), unpacked.join(name));
        if prefix.join(COMPLETE).exists() && is_executable(&from_conda) {
            return Ok(from_conda);
        }
        if is_executable(&from_archive) {
            return Ok(from_archive);
        }

        let Err(conda) = self.install_with_conda(program, &prefix).await else { return Ok(from_conda) };
        let Err(archive) = self.download(program, &unpacked).await else { return Ok(from_archive) };
        bail!(
            "the lab needs {name} ({}) and cannot get it.\n  \
             It is neither in KUBEBUILDER_ASSETS nor on PATH.\n  \
             conda-forge: {conda:#}\n  \
             The envtest archive: {archive:#}\n\
             Put it on PATH, or install micromamba.",
            program.conda_package()
        )
    }

    /// Lets one thread of one process use the cache at a time.
    async fn lock(&self) -> Result<File> {
        fs::create_dir_all(&self.cache).with_context(|| format!("cannot create {}", self.cache.display()))?;
        let file = File::create(self.cache.join("lock"))?;
        Ok(tokio::task::spawn_blocking(|| file.lock().map(|()| file)).await??)
    }

    async fn install_with_conda(&self, program: Program, prefix: &Path) -> Result<()> {
        let conda = ["micromamba", "mamba", "conda"]
            .iter()
            .flat_map(|name| self.path.iter().map(move |dir| dir.join(name)))
            .find(|file| is_executable(file))
            .context("none of micromamba, mamba and conda is on PATH")?;
        progress(&format!("installing {} from conda-forge into {}", program.conda_package(), prefix.display()));
        if prefix.exists() {
            fs::remove_dir_all(prefix).context("cannot remove an unfinished installation")?;
        }
        let output = tokio::process::Command::new(&conda)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
            .arg(prefix)
            .arg(program.conda_package())
            .kill_on_drop(true)
            .output()
            .await?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed: {}", conda.display(), said.trim());
        ensure!(is_executable(&prefix.join("bin").join(program.file_name())), "the package lacks the program");
        Ok(fs::write(prefix.join(COMPLETE), "")?)
    }

    async fn download(&self, program: Program, into: &Path) -> Result<()> {
        ensure!(archive::PROGRAMS.contains(&program.file_name()), "it does not hold this program");
        self.archive.as_ref().context("there is none for this platform")?.unpack(into).await
    }
}

/// Marks a finished installation. A conda prefix cannot be built elsewhere and then moved into place.
const COMPLETE: &str = ".complete";

fn is_executable(file: &Path) -> bool {
    fs::metadata(file).is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
}

/// Unlike `eprintln!`, this gets past the test harness's capture, so a first run does not look hung.
fn progress(message: &str) {
    let _ = writeln!(std::io::stderr(), "lab: {message}");
}
