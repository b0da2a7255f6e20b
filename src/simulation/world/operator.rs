//! A person who types the commands that a report prints, to find out whether they are the way out.

use super::{World, kubelet::is_protected};
use crate::model::{command::Command, finding::Kind, keys};

impl World {
    pub fn type_command(&mut self, index: usize, command: &Command) {
        self.env.note(format_args!("$ {command}"));
        let text = command.to_string();
        let words: Vec<_> = text.split(' ').collect();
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
        let is_about_a_workload = matches!(words[..], ["kubectl", "describe", ..]);
        assert!(is_about_a_workload || self.index_of(&text) == Some(index), "this names something else: {command}");
        let (chain, env) = (&mut self.chains[index], &mut self.env);
        match words[..] {
            ["kubectl", "delete", _, name, ..] => chain.delete(env, name),
            // The workload's owner is asked, and moves it, but sometimes not while a drain is under way.
            ["kubectl", "describe", ..] => {
                if let Some(host) = chain.node.as_mut().filter(|host| !host.shown.meta.is_deleting() || env.chance(50))
                {
                    host.pods.retain(|(pod, _)| !pod.is_work || !is_protected(pod));
                }
            }
            ["kubectl", "cordon", _] => chain.node.iter_mut().for_each(|host| host.fence(env)),
            ["kubectl", "patch", _, name, "--subresource=status", ..] => {
                if let Some(claim) = chain.claims.iter_mut().find(|claim| claim.shown.meta.name == name) {
                    claim.tied = env.now;
                    claim.edit(env).provider_id = chain.names.provider_id();
                }
            }
            ["az", "vm", "update", ..] => {
                let disks = chain.vm.iter_mut().flat_map(|vm| &mut vm.shown.data_disks).flatten();
                disks.for_each(|disk| disk.is_deleted_with_vm = false);
            }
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
