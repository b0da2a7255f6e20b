//! A person who types the commands that a report prints, to find out whether they are the way out.

use super::{World, kubelet::is_protected};
use crate::model::{finding::Kind, keys};

impl World {
    pub fn type_command(&mut self, command: &str) {
        self.env.note(format_args!("$ {command}"));
        let words: Vec<_> = command.split(' ').collect();
        if let ["kubectl", "annotate", .., "configmap", _, change] = words[..] {
            match change.split_once('=') {
                Some((keys::APPROVED, time)) => {
                    self.is_breaker_approved = true;
                    self.annotate_ledger(keys::APPROVED, Some(time));
                }
                _ => {
                    self.paused_since = None;
                    self.annotate_ledger(change.trim_end_matches('-'), None);
                }
            }
            return;
        }
        let index = self.index_of(command).unwrap_or_else(|| panic!("this names nothing: {command}"));
        let (chain, env) = (&mut self.chains[index], &mut self.env);
        match words[..] {
            ["kubectl", "delete", _, name, ..] => chain.delete(env, name),
            ["kubectl", "patch", _, name, "--type=merge", ..] => {
                chain.update(env, name, |meta| meta.finalizers.retain(|finalizer| finalizer != keys::FINALIZER));
            }
            ["kubectl", "patch", _, name, ..] => {
                chain.update(env, name, |meta| meta.finalizers.retain(|finalizer| finalizer == keys::FINALIZER));
            }
            ["kubectl", "annotate", _, name, _] => chain.update(env, name, |meta| meta.overridden = None),
            ["kubectl", "drain", ..] => {
                let Some(host) = &mut chain.node else { return };
                let past_budgets = words.contains(&"--disable-eviction");
                host.fence(env);
                host.pods
                    .retain(|(pod, _)| !pod.is_work || (!past_budgets && !pod.do_not_disrupt && is_protected(pod)));
            }
            ["az", "vm", "delete", ..] => drop(chain.delete_resource(env, Kind::Vm)),
            ["az", "aks", "nodepool", "delete-machines", ..] => drop(chain.delete_resource(env, Kind::Machine)),
            _ => panic!("the model does not know the command: {command}"),
        }
    }
}
