//! Points a command that we print at the cluster that we were pointed at, so that pasting it can't hit another.

use super::args::{self, ClusterArgs};
use crate::model::text;

impl ClusterArgs {
    pub fn aim(&self, command: &impl ToString) -> String {
        let command = command.to_string();
        let flag = |name: &str, value: Option<&str>| {
            value.map(|value| format!(" {name} {}", text::quote(value))).unwrap_or_default()
        };
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.to_string_lossy());
        let cluster = flag("--kubeconfig", kubeconfig.as_deref()) + &flag("--context", self.context.as_deref());
        let namespace = flag("-n", self.given_namespace.as_deref().filter(|name| *name != "nodeclaim-guard"));
        let scope: String = self.scope_flags.iter().map(|word| format!(" {}", text::quote(word))).collect();
        match command.split_once(' ') {
            Some(("kubectl", rest)) => format!("kubectl{cluster} {rest}"),
            Some(("nodeclaim-guard", rest)) => format!("{} {rest}{cluster}{namespace}{scope}", args::program()),
            _ => command,
        }
    }
}
