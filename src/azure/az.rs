//! Runs the Azure CLI.

use std::{
    ffi::OsStr,
    io,
    process::{Output, Stdio},
    time::Duration,
};

use async_trait::async_trait;
use azure_identity::Executor;
use tokio::process::Command;

use crate::util::text;

/// What `az cloud show` prints, or why it failed.
pub async fn cloud_show() -> Result<String, String> {
    // On Windows `az` is az.cmd or az.bat, depending on how it was installed, and only the shell finds both.
    let (program, args) = if cfg!(windows) { ("cmd", &["/C", "az"][..]) } else { ("az", &[][..]) };
    let mut az = command(program.as_ref());
    az.args(args).args(["cloud", "show", "-o", "json"]);
    match tokio::time::timeout(Duration::from_secs(15), az.output()).await {
        Err(_) => Err("it did not answer in time".to_owned()),
        Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => Err(format!("{program} is not on PATH")),
        Ok(Err(error)) => Err(error.to_string()),
        Ok(Ok(output)) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(Ok(output)) => {
            let said = text::excerpt(&String::from_utf8_lossy(&output.stderr));
            Err(format!("it ended with {}: {}", output.status, text::clip(&said, 200)))
        }
    }
}

/// Runs the shell command of `azure_identity` without its double quotes.
///
/// That crate quotes the subscription. On Windows the standard library escapes those quotes with backslashes, which
/// `cmd` passes on, so `az` would look for a subscription whose name has quotes in it. Our IDs need no quoting.
#[derive(Debug)]
pub struct Unquoted;

#[async_trait]
impl Executor for Unquoted {
    async fn run(&self, program: &OsStr, args: &[&OsStr]) -> io::Result<Output> {
        command(program).args(args.iter().map(|arg| arg.to_string_lossy().replace('"', ""))).output().await
    }
}

fn command(program: &OsStr) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).kill_on_drop(true);
    // `cmd` would prefer an `az` in the current folder to the one on PATH.
    command.env("NoDefaultCurrentDirectoryInExePath", "1");
    command
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_double_quote_reaches_the_shell() {
        let output = Unquoted.run("echo".as_ref(), &[r#"az --subscription "5ab5-c21b""#.as_ref()]).await.unwrap();
        assert_eq!(output.stdout, b"az --subscription 5ab5-c21b\n");
    }
}
