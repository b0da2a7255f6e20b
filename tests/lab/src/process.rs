//! Child processes, files and ports that cannot outlive this process, however it ends.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow};
use rustix::process::Pid;
pub use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::wait;

/// Two shells that each block on a pipe from this process. The kernel closes the pipes when this process ends, even
/// after `kill -9`. Then one shell kills its process group, which all our children join, and the other removes our
/// files.
struct Keeper {
    group: Child,
    _janitor: Child,
    root: PathBuf,
}

impl Keeper {
    fn start() -> Result<Self> {
        let root = tempfile::Builder::new().prefix("nodeclaim-guard-lab-").tempdir()?.keep();
        let shell = |script: &str| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", script, "lab-keeper"]).arg(&root).process_group(0);
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };
        let group = shell("read -r _; kill -s KILL 0")?;
        let _janitor = shell(r#"read -r _; sleep 1; rm -rf "$1""#)?;
        Ok(Self { group, _janitor, root })
    }

    fn shared() -> Result<&'static Self> {
        static KEEPER: LazyLock<Result<Keeper>> = LazyLock::new(Keeper::start);
        KEEPER.as_ref().map_err(|error| anyhow!("cannot start the lab's keeper: {error:#}"))
    }

    fn spawn(&self, command: &mut Command) -> Result<Child> {
        let child = command.process_group(self.group.id().try_into()?).spawn();
        child.with_context(|| format!("cannot run {}", command.get_program().display()))
    }
}

/// A folder that is removed when it is dropped, or when this process ends.
pub fn scratch_dir() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(&Keeper::shared()?.root)?)
}

/// A free loopback port. The port is below the ephemeral range, so that no outgoing connection takes it before its
/// server starts, or while its server restarts.
pub fn free_port() -> Result<u16> {
    const FIRST: u32 = 10_000;
    const COUNT: u32 = 22_000;
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..COUNT).into());
    (0..COUNT)
        .filter_map(|_| u16::try_from(FIRST + NEXT.fetch_add(1, Ordering::Relaxed) % COUNT).ok())
        .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .context("no loopback port is free")
}

/// A running program, killed when dropped. Its output goes to files, so it never blocks on a pipe.
pub struct Process {
    child: Child,
    log: Log,
}

impl Process {
    /// Starts `command` with nothing on its standard input.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let log = Log { title: title(&command), dir: Arc::new(scratch_dir()?) };
        let file = |name| File::create(log.dir.path().join(name));
        command.stdin(Stdio::null()).stdout(file("stdout")?).stderr(file("stderr")?);
        Ok(Self { child: Keeper::shared()?.spawn(&mut command)?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Sends `signal`, unless the program has ended.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if self.is_running()? {
            rustix::process::kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_none())
    }

    /// Waits for the program to end.
    pub async fn wait(&mut self) -> Result<Output> {
        let ended = wait::until_some("the program ends", async || Ok(self.child.try_wait()?)).await;
        let status = ended.with_context(|| self.log.tail())?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1);
        Ok(Output { code, stdout: self.log.stdout(), stderr: self.log.stderr() })
    }

    /// Waits until `ready` returns true. If the program ends first, fails at once with the end of the program's output.
    pub async fn wait_until(&mut self, what: &str, mut ready: impl AsyncFnMut(&Log) -> bool) -> Result<()> {
        let waited = wait::until(what, async || {
            let ended = self.child.try_wait()?;
            match (ready(&self.log).await, ended) {
                (false, Some(status)) => Err(anyhow!("the program ended ({status})")),
                (ready, _) => Ok(ready),
            }
        });
        waited.await.with_context(|| self.log.tail())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both calls fail only if the program has already ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn title(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words: Vec<_> = [program].into_iter().chain(command.get_args()).map(|word| word.to_string_lossy()).collect();
    words.join(" ")
}

/// What a program has written so far. It stays readable after the program has gone.
#[derive(Clone)]
pub struct Log {
    title: String,
    dir: Arc<TempDir>,
}

impl Log {
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// The command line and the end of both streams, for a failure's report.
    pub fn tail(&self) -> String {
        let last = |text: String| {
            let lines: Vec<_> = text.lines().collect();
            lines[lines.len().saturating_sub(40)..].join("\n")
        };
        format!("$ {}\n{}\n{}", self.title, last(self.stderr()), last(self.stdout()))
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join(stream)).unwrap_or_default()).into_owned()
    }
}

/// How a program ended.
#[derive(Clone, Debug)]
pub struct Output {
    /// The exit code, or 128 plus the signal that ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.stdout).with_context(|| format!("the output is not JSON: {self}"))
    }

    /// Turns any exit code but 0 into an error.
    pub fn success(self) -> Result<Self> {
        if self.code == 0 { Ok(self) } else { Err(anyhow!("{self}")) }
    }
}

impl std::fmt::Display for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "exit code {}\n--- stdout\n{}\n--- stderr\n{}", self.code, self.stdout, self.stderr)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn children_and_files_go_when_the_keepers_pipes_close() -> Result<()> {
        let keeper = Keeper::start()?;
        let mut child = keeper.spawn(Command::new("sleep").arg("600"))?;
        let root = keeper.root.clone();

        // Dropping closes the pipes and does nothing else, exactly as if this process had died.
        drop(keeper);

        let status = wait::until_some("the child is killed", async || Ok(child.try_wait()?)).await?;
        assert_eq!(status.signal(), Some(Signal::KILL.as_raw()));
        wait::until("the files are removed", async || Ok(!root.exists())).await
    }
}
