//! Adds the flags that select this cluster to a command that we print, so that pasting it cannot hit another cluster.

use super::args;
use crate::{
    cli::args::ClusterArgs,
    model::command::{Command, Program},
    util::text,
};

impl ClusterArgs {
    pub fn with_context(&self, command: &Command) -> String {
        let flag = |name: &str, value: Option<&str>| {
            value.into_iter().flat_map(|value| [name, value]).map(String::from).collect::<Vec<_>>()
        };
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.to_string_lossy());
        let cluster =
            [flag("--kubeconfig", kubeconfig.as_deref()), flag("--context", self.context.as_deref())].concat();
        let namespace = flag("-n", self.given_namespace.as_deref().filter(|name| *name != "nodeclaim-guard"));
        let own = command.args.clone();
        let (program, words) = match command.program {
            Program::Az => return command.to_string(),
            Program::Kubectl => ("kubectl", [cluster, own].concat()),
            Program::NodeClaimGuard => (args::program(), [own, cluster, namespace, self.scope_flags.clone()].concat()),
        };
        words.iter().fold(program.to_owned(), |line, word| line + " " + &text::quote(word))
    }
}
