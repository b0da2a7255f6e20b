//! The rules. Each is a pure function of one object and the [`World`], and reads like its row in `docs/rules.md`.

mod abandoned_create;
mod blocked_drain;
mod drain;
mod failed_create;
mod ghost_node;
mod idle_vm;
mod keep;
mod marks;
mod orphan_disk;
mod orphan_nic;
mod orphan_vm;
mod scale_up_frozen;
mod stalled_create;
mod stalled_termination;
mod stuck_finalizer;
mod unlaunched;
mod unrecognised;

use super::evidence::{Depth, Gap, Sight, World};
use crate::model::{
    azure::{Tags, Vm},
    cluster::{Claim, Node},
    finding::{Finding, Kind, Rule, Subject, Waste},
    id::{Name, ResourceId, ResourceType},
};

/// A finding, contrary evidence (`None`), or missing evidence.
type Verdict = Result<Option<Finding>, Gap>;

type Check<T> = for<'a> fn(&'a T, &World<'a>) -> Verdict;

/// In order: for one object the first that matches wins.
const CLAIM_RULES: &[(Rule, Check<Claim>)] = &[
    (Rule::StuckFinalizer, stuck_finalizer::claim),
    (Rule::StalledTermination, stalled_termination::claim),
    (Rule::FailedCreate, failed_create::claim),
    (Rule::AbandonedCreate, abandoned_create::claim),
    (Rule::StalledCreate, stalled_create::claim),
    (Rule::GhostNode, ghost_node::claim),
];
const NODE_RULES: &[(Rule, Check<Node>)] =
    &[(Rule::StuckFinalizer, stuck_finalizer::node), (Rule::GhostNode, ghost_node::node)];

/// Each that matches is reported.
const CLAIM_REPORTS: &[Check<Claim>] =
    &[scale_up_frozen::claim, blocked_drain::claim, idle_vm::claim, unrecognised::claim, |claim, world| {
        marks::on(&claim.meta, world)
    }];
const NODE_REPORTS: &[Check<Node>] =
    &[blocked_drain::node, unrecognised::node, |node, world| marks::on(&node.meta, world)];

/// All that the rules make of one object.
#[derive(Clone, Debug, Default)]
pub struct Examination {
    pub findings: Vec<Finding>,
    pub gaps: Vec<Gap>,
    /// The rules that act and got their answer, whatever the others lack.
    settled: Vec<Rule>,
}

impl Examination {
    /// Why the lack of a finding of `rule` proves nothing.
    pub fn gap(&self, rule: Rule) -> Option<&Gap> {
        let gap = self.gaps.iter().find(|gap| gap.failure().is_some()).or(self.gaps.first());
        gap.filter(|_| !self.settled.contains(&rule))
    }

    fn note(&mut self, verdict: Verdict) {
        match verdict {
            Ok(finding) => self.findings.extend(finding),
            Err(gap) => self.gaps.push(gap),
        }
    }

    fn object<'a, T>(
        &mut self,
        object: Option<&'a T>,
        rules: &[(Rule, Check<T>)],
        reports: &[Check<T>],
        world: &World<'a>,
    ) {
        let Some(object) = object else { return };
        // A rule that can't tell stops those after it, since it might have matched.
        let first = rules.iter().find_map(|(rule, check)| Some((rule, check(object, world).transpose()?)));
        let blind = first.as_ref().filter(|(_, verdict)| verdict.is_err()).map(|(rule, _)| *rule);
        self.settled = rules.iter().take_while(|(rule, _)| Some(rule) != blind).map(|(rule, _)| *rule).collect();
        self.note(first.map(|(_, verdict)| verdict).transpose());
        if matches!(world.depth, Depth::Survey(_)) {
            reports.iter().for_each(|report| self.note(report(object, world)));
        }
    }

    fn resource<'a, T>(&mut self, found: Result<Option<&'a T>, Gap>, rule: Check<T>, world: &World<'a>) {
        self.note(found.and_then(|found| found.map_or(Ok(None), |resource| rule(resource, world))));
    }
}

pub fn examine(kind: Kind, name: &str, world: &World<'_>) -> Examination {
    let mut all = Examination::default();
    match (kind, kind.is_in_azure().then(|| Name::new(name)).flatten()) {
        (Kind::Claim, _) => all.object(world.cluster.claim(name), CLAIM_RULES, CLAIM_REPORTS, world),
        (Kind::Node, _) => {
            let node = world.cluster.node(name).filter(|node| !world.cluster.is_other_provisioners(node));
            all.object(node, NODE_RULES, NODE_REPORTS, world)
        }
        (Kind::Machine, Some(name)) => all.resource(world.machine_named(&name), orphan_vm::machine, world),
        (Kind::Vm, Some(name)) => all.resource(world.vm(&name), orphan_vm::vm, world),
        (Kind::Nic, Some(name)) => all.resource(world.nic(&name), orphan_nic::nic, world),
        (Kind::Disk, Some(name)) => all.resource(world.disk(&name), orphan_disk::disk, world),
        (_, None) => {}
    }
    all
}

pub use stalled_create::unusable_timeouts;

fn subject(kind: Kind, name: &Name, incarnation: &str, tags: &Tags) -> Subject {
    Subject { kind, name: name.to_string(), incarnation: incarnation.to_owned(), pool: tags.pool.clone() }
}

fn vm_id(world: &World<'_>, vm: Option<&Name>) -> Option<ResourceId> {
    vm.map(|vm| world.settings.scope.id(ResourceType::Vm, vm))
}

fn billed(vm: Option<&Vm>) -> Option<Waste> {
    vm.map(|vm| Waste::Vm { size: vm.size.clone() })
}

/// "VM aks-a (Creating)" and the like.
fn describe(sight: Sight<'_>) -> String {
    match sight {
        Sight::Exists(vm) => format!("VM {} is {}", vm.id.name, vm.condition()),
        Sight::Gone(name, proof) => format!("VM {name} is gone ({proof})"),
        Sight::Awaited => "its VM has not appeared".to_owned(),
        Sight::NotInScope => "it has no VM in our scope".to_owned(),
    }
}

/// How we know that no kubelet is at work, given that none of `nodes` is live.
fn silence(nodes: &[&Node], world: &World<'_>) -> Result<String, Gap> {
    let Some(node) = nodes.first() else { return Ok("it has no Node".to_owned()) };
    Ok(match world.heartbeat(node)? {
        Some(last) => format!("Node {} has sent no heartbeat for {}", node.meta.name, world.ago(last)),
        None => format!("Node {} is not Ready and has no usable Lease", node.meta.name),
    })
}
