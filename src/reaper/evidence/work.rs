//! *Holds no work*: the question on which every VM delete turns.

use std::collections::BTreeSet;

use super::{Gap, World};
use crate::model::{
    azure::Vm,
    cluster::{Claim, Node, Volumes},
    workload::{Budget, Pod},
};

/// What is still on a Node.
pub struct Load<'a> {
    /// Those that a drain must move, and any other that is protected.
    pub pods: Vec<&'a Pod>,
    /// Over those pods.
    pub budgets: Vec<&'a Budget>,
    pub volumes: BTreeSet<&'a str>,
    /// How many volumes those are. The Node may know one by another name than its attachment does.
    attached: usize,
}

impl<'a> World<'a> {
    pub fn load(&self, node: &'a Node) -> Result<Load<'a>, Gap> {
        let (pods, budgets) = (self.looks.pods_on(&node.meta.name)?, self.looks.budgets()?);
        let is_protected = |pod: &Pod| pod.do_not_disrupt || budgets.iter().any(|budget| budget.covers(pod));
        let pods: Vec<_> = pods.iter().filter(|pod| pod.is_work || is_protected(pod)).collect();
        let attachments = self.looks.attachments()?.iter().filter(|attachment| attachment.node == node.meta.name);
        Ok(Load {
            budgets: budgets.iter().filter(|budget| pods.iter().any(|pod| budget.covers(pod))).collect(),
            attached: attachments.clone().count().max(node.volumes.len()),
            volumes: attachments
                .map(|attachment| &attachment.volume)
                .chain(&node.volumes)
                .map(String::as_str)
                .collect(),
            pods,
        })
    }

    /// Those of a VM's Nodes that may still run pods. The VM holds no work if there is none.
    pub fn busy(&self, nodes: &[&'a Node], claim: Option<&Claim>, vm: Option<&Vm>) -> Result<Vec<&'a Node>, Gap> {
        if vm.is_some_and(|vm| vm.state.is("Deleting")) {
            return Ok(Vec::new());
        }
        let mut busy = Vec::new();
        for node in nodes {
            if !self.is_drained_by_karpenter(node, claim)? && !self.is_closed_and_empty(node)? {
                busy.push(*node);
            }
        }
        Ok(busy)
    }

    /// Karpenter's marks stay on the claim when someone reopens the Node, or its kubelet registers it anew. So they
    /// count only while all that is on the Node is what Karpenter's drain would have left there.
    fn is_drained_by_karpenter(&self, node: &'a Node, claim: Option<&Claim>) -> Result<bool, Gap> {
        let Some(claim) = claim.filter(|claim| claim.drained.is_some()) else { return Ok(false) };
        let Load { pods, attached, .. } = self.load(node)?;
        let is_left = |pod: &Pod| pod.is_left_by_karpenter || pod.ends.is_some_and(|end| end < self.cluster.at);
        let left = self.looks.pods_on(&node.meta.name)?.iter().filter(|pod| is_left(pod));
        let volumes_left: usize = left.map(|pod| pod.persistent_volumes).sum();
        let awaits_volume = match claim.volumes {
            Volumes::Awaited => true,
            Volumes::Unsaid => attached > 0,
            Volumes::Detached => attached > volumes_left,
            Volumes::GivenUp => false,
        };
        let is_back_in_use = pods.iter().any(|pod| !is_left(pod) || (pod.is_work && !node.fenced));
        Ok(!awaits_volume && !is_back_in_use)
    }

    fn is_closed_and_empty(&self, node: &'a Node) -> Result<bool, Gap> {
        if !node.meta.is_deleting() || !node.fenced {
            return Ok(false);
        }
        let load = self.load(node)?;
        Ok(load.pods.is_empty() && load.volumes.is_empty())
    }
}
