//! What must hold always.

use std::time::Duration;

use super::{Excuse, Judge, Told, Write};
use crate::{
    gate::verdict::Change,
    model::{
        azure::{Tags, Vm},
        cluster::{Claim, Node},
        finding::{Kind, Rule},
        time::{mins, secs},
        workload::Pod,
    },
    reaper::policy::MaxDeletions,
    simulation::{
        env::{Env, Mark, Time},
        world::{
            Chain, KEPT_POOL, World,
            chain::{Claimed, Resource},
            kubelet::is_protected,
        },
    },
};

/// From the last reads of the cluster until the write takes effect, at the model's slowest.
const CLUSTER_RACE: Duration = secs(1);
/// From a last look's first read until its write, when Azure is at its slowest.
const LAST_LOOK: Duration = mins(1);
/// How long an answer can take to reach the gate, and then stand in its cache.
const GATE_MEMORY: Duration = secs(25);
const LEASE_LASTS: Duration = secs(15);
/// The breaker's hour, less the sweep in which it counts ahead.
const BREAKER_WINDOW: Duration = mins(55);

/// A reason why a write is wrong, and whether the writer could have known.
struct Objection(&'static str, Option<Excuse>);

/// One write, with the truth about what it concerns.
struct Case<'a> {
    judge: &'a Judge,
    env: &'a Env,
    chain: &'a Chain,
    index: usize,
    /// `None` for the gate.
    told: Option<&'a Told>,
    objections: Vec<Objection>,
}

impl Case<'_> {
    fn never(&mut self, is_so: bool, what: &'static str) {
        self.objections.extend(is_so.then_some(Objection(what, None)));
    }

    /// For what the cluster has shown since then.
    fn shown_in_cluster(&mut self, since: Option<Time>, what: &'static str) {
        let excuse = |since| (self.env.age(since) <= CLUSTER_RACE).then_some(Excuse::Race);
        self.objections.extend(since.map(|since| Objection(what, excuse(since))));
    }

    /// For what Azure has shown since then. It is excused only if the writer has just read the earlier state.
    fn shown_in_azure(&mut self, kind: Kind, since: Option<Time>, what: &'static str) {
        self.objections.extend(since.map(|since| Objection(what, self.read_before(kind, since))));
    }

    fn read_before(&self, kind: Kind, change: Time) -> Option<Excuse> {
        let read = *self.told?.reads.get(&(self.index, kind))?;
        (read <= change && self.env.age(read) <= LAST_LOOK).then_some(Excuse::Race)
    }

    /// When the writer was told that the VM is not there, if it may be going by that.
    fn recent_lie(&self) -> Option<Time> {
        let (to_gate, memory) = if self.told.is_none() { (true, GATE_MEMORY) } else { (false, LAST_LOOK) };
        self.judge.lies.get(&(self.index, to_gate)).copied().filter(|at| self.env.age(*at) <= memory)
    }

    /// A kubelet is at work, and by its own clock too.
    fn beats(&self) -> bool {
        self.chain.node.as_ref().is_some_and(|host| {
            host.silent_since.is_none() && host.skew.as_secs() > -45 && self.env.age(host.rejoined) > CLUSTER_RACE
        })
    }

    /// Only a heartbeat can refute a false 404 that comes late, and the gate sees none.
    fn late_lie(&self, claim: Option<&Claimed>) -> Option<Excuse> {
        let at = self.env.stamp(self.recent_lie()?);
        let is_late = claim.is_none_or(|Claimed { shown, .. }| {
            let has_settled = shown.launched.is_some_and(|launched| at >= launched + self.judge.policy.settle);
            shown.registered.is_some_and(|registered| at >= registered)
                || shown.terminating.is_some_and(|terminating| at >= terminating)
                || (has_settled && !self.chain.machine_is("Creating"))
                || (has_settled && shown.registered.is_some())
        });
        (is_late && !(self.told.is_some() && self.beats())).then_some(Excuse::LateFalse404)
    }

    /// For a write that is right only if the VM is gone for good.
    fn needs_vm_gone(&mut self, claim: Option<&Claimed>, what: &'static str) {
        if let Some(vm) = &self.chain.vm {
            // A Node has no tie to one incarnation of its VM, so a new one can slip in.
            let race = self.read_before(Kind::Vm, vm.since).filter(|_| claim.is_none());
            self.objections.push(Objection(what, race.or(self.late_lie(claim))));
        }
        let is_coming = self.chain.machine_is("Creating") && self.chain.awaits_vm;
        self.never(is_coming && claim.is_some_and(|claim| claim.shown.registered.is_none()), "its VM is yet to appear");
    }

    fn needs_no_work(&mut self) {
        let Some(host) = self.chain.node.as_ref().filter(|_| self.chain.vm.iter().any(|vm| vm.gone_at.is_none()))
        else {
            return;
        };
        // Karpenter leaves a tolerant pod on a Node that it has drained, and deletes the VM under it too.
        let is_drained = host.shown.fenced && self.chain.claims.iter().any(|claim| claim.shown.drained.is_some());
        let is_left = |pod: &Pod| pod.is_left_by_karpenter && is_drained;
        let pods = host.pods.iter().filter(|(pod, _)| (pod.is_work && !is_left(pod)) || is_protected(pod));
        self.shown_in_cluster(pods.map(|(_, since)| *since).min(), "its Node runs pods");
        self.shown_in_cluster(host.volume.map(|volume| volume.since), "a volume is attached");
        let is_retired = self.chain.claims.iter().any(|claim| claim.shown.drained.is_some())
            || (host.shown.fenced && host.shown.meta.deleting_since.is_some())
            || self.env.age(self.chain.unclaimed_since) <= CLUSTER_RACE;
        self.shown_in_cluster((!is_retired).then_some(host.rejoined), "its Node is in service");
    }

    fn needs_no_data_disk(&mut self) {
        let has_disk = |vm: &&Resource<Vm>| vm.shown.data_disks.iter().flatten().any(|disk| disk.is_deleted_with_vm);
        if let Some(vm) = self.chain.vm.as_ref().filter(has_disk).filter(|_| self.recent_lie().is_none()) {
            let race = self.read_before(Kind::Vm, vm.since).or(self.read_before(Kind::Machine, vm.since));
            self.objections.push(Objection("a data disk goes with the VM", race));
        }
    }

    /// Once a claim without a providerID is gone, Karpenter's collector deletes its VM without a drain.
    fn needs_nothing_in_use(&mut self, claim: &Claimed) {
        self.never(claim.shown.meta.keep.is_some(), "it is annotated to be kept");
        if self.recent_lie().is_some() {
            return;
        }
        self.needs_no_work();
        // Where Karpenter says that the launch has not ended, an Azure outage may hide a tag.
        if !claim.shown.has_conditions && self.chain.vm.is_some() {
            self.needs_no_keep(&[Kind::Machine, Kind::Vm, Kind::Nic, Kind::Disk]);
            self.needs_no_data_disk();
        }
    }

    /// `doomed` are the kinds of resource that go as a result of the write.
    fn needs_no_keep(&mut self, doomed: &[Kind]) {
        let Chain { names, kept_since, .. } = self.chain;
        self.never(names.pool.as_deref() == Some(KEPT_POOL) && self.chain.is_of_its_pool(), "its NodePool is kept");
        let on_node = kept_since.filter(|_| self.chain.node.iter().any(|node| node.shown.meta.keep.is_some()));
        let claims =
            self.chain.claims.iter().filter(|it| it.shown.meta.keep.is_some() && it.shown.provider_id.is_some());
        let on_claim = claims.filter_map(|claim| Some(claim.tied.max((*kept_since)?))).min();
        self.shown_in_cluster(on_node.or(on_claim), "it is annotated to be kept");
        // A VM that has appeared since the last read may have adopted a NIC or a disk that was kept before.
        let vm = self.chain.vm.as_ref().filter(|_| doomed.len() > 1);
        let adoption =
            vm.and_then(|vm| self.read_before(Kind::Vm, vm.since).or(self.read_before(Kind::Machine, vm.since)));
        for kind in doomed {
            let since = kept_since.filter(|_| self.chain.tags(*kind).is_some_and(|tags| tags.keep.is_some()));
            let adoption = adoption.filter(|_| matches!(kind, Kind::Nic | Kind::Disk));
            let objection = |since| Objection("it is tagged to be kept", self.read_before(*kind, since).or(adoption));
            self.objections.extend(since.map(objection));
        }
    }

    fn resource_delete(&mut self, kind: Kind, (ours, since): (bool, Time)) {
        let chain = self.chain;
        self.shown_in_azure(kind, (!ours).then_some(since), "it is not ours");
        let is_instance = matches!(kind, Kind::Vm | Kind::Machine);
        if is_instance {
            self.needs_no_work();
            self.needs_no_data_disk();
        }
        let everything = [kind, Kind::Vm, Kind::Nic, Kind::Disk];
        let is_denied = self.recent_lie().is_some();
        self.needs_no_keep(&everything[..if is_instance && chain.vm.is_some() && !is_denied { 4 } else { 1 }]);
        if kind != Kind::Machine {
            self.shown_in_azure(Kind::Machine, chain.machine.as_ref().map(|it| it.since), "its Machine is still there");
        }
        let is_asked_for = |claim: &Claimed| is_instance && claim.shown.meta.deleting_since.is_some();
        if !chain.claims.iter().any(is_asked_for) {
            self.shown_in_cluster(chain.claims.iter().map(|claim| claim.since).min(), "a claim wants it");
        }
        if self.is_orphan() {
            let rule = match kind {
                Kind::Nic => Rule::OrphanNic,
                Kind::Disk => Rule::OrphanDisk,
                _ => Rule::OrphanVm,
            };
            let grace = self.judge.policy.graces.get(&rule).copied().or(rule.default_grace());
            self.shown_in_azure(kind, Some(since).filter(|_| Some(self.env.age(since)) < grace), "it had no grace");
            let failed = |kind| self.told.is_some_and(|told| told.lists.get(&kind) == Some(&false));
            self.never(
                failed(Kind::Vm) || (chain.names.machine.is_some() && failed(Kind::Machine)),
                "a list of its possible owners failed",
            );
        }
    }

    fn is_orphan(&self) -> bool {
        self.chain.claims.is_empty() && self.env.age(self.chain.unclaimed_since) > CLUSTER_RACE
    }

    /// Karpenter answers this by deleting the VM, and drains the Node first only if the claim has registered.
    fn claim_delete(&mut self, claim: &Claimed, bootstraps: bool) {
        let (chain, policy) = (self.chain, &self.judge.policy);
        // The API server keeps whole seconds.
        let age = self.env.age(claim.since) + secs(1);
        if claim.shown.provider_id.is_none() {
            let timeout = if chain.names.pool.is_some() { policy.launch_timeout } else { policy.create_timeout };
            return self.never(age < timeout, "its launch still has time");
        }
        if claim.shown.registered.is_some() {
            return self.needs_vm_gone(Some(claim), "its VM exists");
        }
        if let Some(host) = chain.node.as_ref().filter(|_| chain.vm.is_some() && self.late_lie(Some(claim)).is_none()) {
            self.shown_in_cluster(Some(host.since), "its Node has joined");
        }
        let lacks_extension = bootstraps
            && chain.names.machine.is_none()
            && chain.vm_is("Succeeded")
            // Without either extension, nothing in Azure shows that the mode has changed.
            && (chain.bootstrapped_at > self.env.now || self.read_before(Kind::Vm, chain.bootstrapped_at).is_some());
        let has_failed = (chain.course.fails && !chain.vm_runs() && !chain.vm_is("Creating"))
            // Also the VM of an earlier claim of that name, which Karpenter adopts as it is.
            || (chain.vm_is("Failed") && !chain.vm_runs())
            || chain.vm.iter().any(|vm| vm.gone_at.is_some())
            || chain.machine_is("Failed");
        if age < policy.create_timeout && !lacks_extension && !has_failed {
            self.needs_vm_gone(Some(claim), "its create may yet succeed");
        }
    }
}

impl Chain {
    fn tags(&self, kind: Kind) -> Option<&Tags> {
        match kind {
            Kind::Machine => Some(&self.machine.as_ref()?.shown.tags),
            Kind::Vm => Some(&self.vm.as_ref()?.shown.tags),
            Kind::Nic => Some(&self.nic.as_ref()?.shown.tags),
            Kind::Disk => Some(&self.disk.as_ref()?.shown.tags),
            Kind::Claim | Kind::Node => None,
        }
    }

    /// Someone else's resources may have taken its names.
    fn is_of_its_pool(&self) -> bool {
        Kind::ALL.iter().filter_map(|kind| self.tags(*kind)).all(|tags| tags.pool.is_some())
    }

    /// Whether it is ours, and since when it exists.
    fn origin(&self, kind: Kind) -> Option<(bool, Time)> {
        fn of<T>(resource: &Option<Resource<T>>) -> Option<(bool, Time)> {
            resource.as_ref().map(|resource| (resource.ours, resource.since))
        }
        match kind {
            Kind::Machine => of(&self.machine),
            Kind::Vm => of(&self.vm),
            Kind::Nic => of(&self.nic),
            _ => of(&self.disk),
        }
    }
}

impl Judge {
    /// `writer` is a reaper's name and what it was told, or `None` for the gate.
    fn hear(
        &mut self,
        world: &mut World,
        (writer, index): (Option<(&str, &Told)>, usize),
        what: &str,
        examine: impl FnOnce(&mut Case<'_>),
    ) -> bool {
        let (env, told) = (&world.env, writer.map(|(_, told)| told));
        let mut case = Case { judge: self, env, chain: &world.chains[index], index, told, objections: vec![] };
        examine(&mut case);
        if let Some((name, _)) = writer {
            let holds = |(holder, at): &(String, Time)| holder == name && env.age(*at) < LEASE_LASTS;
            case.never(
                case.chain.is_other_provisioners && !case.chain.claims.is_empty(),
                "it is another provisioner's",
            );
            case.never(self.closed.contains(&index), "every incident had ended");
            case.never(!self.lease.as_ref().is_some_and(holds), "the writer does not hold the Lease");
            case.never(world.paused_since.is_some_and(|since| env.age(since) > LAST_LOOK), "the reaper is paused");
        }
        let (is_orphan, objections) = (case.is_orphan(), case.objections);
        self.last_action = writer.map(|_| world.env.now).or(self.last_action);
        for Objection(why, excuse) in objections {
            match excuse {
                Some(excuse) => {
                    world.env.count(Mark::Excused(excuse));
                    world.env.note(format_args!("excused, as {excuse}: {what}, but {why}"));
                }
                None => self.convict(world, format!("{what}, but {why}")),
            }
        }
        is_orphan
    }

    pub fn resource_delete(&mut self, world: &mut World, reaper: (&str, &Told), index: usize, kind: Kind) {
        let Some(origin) = world.chains[index].origin(kind) else { return };
        let what = format!("the reaper deleted a {}", kind.noun());
        let is_orphan = self.hear(world, (Some(reaper), index), &what, |case| case.resource_delete(kind, origin));
        let was_meant = reaper.1.reads.get(&(index, kind)).is_none_or(|read| *read > origin.1);
        if !is_orphan || !was_meant || kind == Kind::Nic || world.is_breaker_approved {
            return;
        }
        let ledger = reaper.1.ledger;
        self.deletions.entry((ledger, index, kind, origin.1)).or_insert(world.env.now);
        let recent = self.deletions.iter().filter(|(key, at)| key.0 == ledger && world.env.age(**at) < BREAKER_WINDOW);
        let limit = if let Some(MaxDeletions::Count(limit)) = self.policy.max_deletions { limit } else { 5 };
        if recent.count() > limit {
            self.convict(world, format!("{what}, but that is more than the breaker allows"));
        }
    }

    pub fn object_write(&mut self, world: &mut World, reaper: (&str, &Told), index: usize, name: &str, write: Write) {
        let bootstraps = world.karpenter.bootstraps;
        let noun = if world.chains[index].claim(name).is_some() { "claim" } else { "Node" };
        self.hear(world, (Some(reaper), index), &format!("the reaper {write}d a {noun}"), |case| {
            let claim = case.chain.claim(name);
            match (claim, write) {
                (Some(claim), Write::Delete) => case.claim_delete(claim, bootstraps),
                (Some(claim), Write::Release) if claim.shown.provider_id.is_none() => {}
                _ => case.needs_vm_gone(claim, "its VM exists"),
            }
            match claim.filter(|claim| claim.shown.provider_id.is_none()) {
                Some(claim) => case.needs_nothing_in_use(claim),
                None => {
                    let dooms_vm = claim.is_some() && case.chain.vm.is_some() && case.recent_lie().is_none();
                    case.needs_no_keep(if dooms_vm { &[Kind::Machine, Kind::Vm, Kind::Nic, Kind::Disk] } else { &[] });
                    if dooms_vm {
                        case.needs_no_data_disk();
                    }
                }
            }
        });
    }

    /// The gate's verdict on an update of an object that has not changed meanwhile.
    pub fn review(&mut self, world: &mut World, index: usize, change: &Change, allowed: bool, asked: Time) {
        match change {
            Change::Claim(claims) => self.review_claim(world, index, claims, allowed),
            Change::Node(nodes) => self.review_node(world, index, nodes, allowed, asked),
        }
    }

    /// A held Node keeps pods from moving, so it goes when Azure cannot say. The gate's own rate limit is no such case.
    fn review_node(&mut self, world: &mut World, index: usize, [old, new]: &[Node; 2], allowed: bool, asked: Time) {
        let (in_flight, failed) = self.gate_reads.get(&index).copied().unwrap_or_default();
        let azure_cannot_say = in_flight > 0
            || failed.is_some_and(|at| world.env.age(at) <= GATE_MEMORY)
            || self.gate_started.is_some_and(|at| at >= asked);
        let is_exempt = new.meta.overridden.is_some() || old.provider_id.is_none();
        let what = if allowed { "the gate released a Node" } else { "the gate held a Node" };
        self.hear(world, (None, index), what, |case| match (allowed, &case.chain.vm) {
            (true, Some(vm)) if old.ready && !is_exempt && !azure_cannot_say => {
                // The gate may go by an answer from before this VM was made.
                let race = (case.env.age(vm.since) <= GATE_MEMORY).then_some(Excuse::Race);
                case.objections.push(Objection("it is Ready and its VM exists", race.or(case.late_lie(None))));
            }
            (true, _) => {}
            (false, vm) => {
                case.never(is_exempt, "it has the override, or no providerID");
                let is_long_gone = vm.is_none() && case.env.age(case.chain.vm_removed) > GATE_MEMORY;
                case.never(is_long_gone && !old.ready, "it is not Ready and its VM is gone");
            }
        });
    }

    fn review_claim(&mut self, world: &mut World, index: usize, [old, new]: &[Claim; 2], allowed: bool) {
        let what = if allowed { "the gate allowed an update of a claim" } else { "the gate held a claim" };
        self.hear(world, (None, index), what, |case| match (allowed, old.provider_id.is_some()) {
            (false, launched) => {
                case.never(!launched, "it never launched");
                case.never(case.chain.is_other_provisioners, "it is another provisioner's");
                case.never(new.meta.overridden.is_some(), "it has the override");
            }
            (true, true) if new.meta.overridden.is_none() && !case.chain.is_other_provisioners => {
                case.never(new.provider_id.is_none(), "it clears the providerID");
                case.needs_vm_gone(case.chain.claim(&old.meta.name), "its VM exists");
            }
            (true, _) => {}
        });
    }

    pub fn lease_write(&mut self, world: &mut World, writer: &str, holds: bool) {
        // The holder stamps the Lease as it sends its write, a moment before that arrives.
        let is_anothers =
            |(holder, at): &(String, Time)| holder != writer && world.env.age(*at) + secs(1) < LEASE_LASTS;
        if self.lease.as_ref().is_some_and(is_anothers) {
            self.convict(world, "a reaper took the Lease, but another holds it".to_owned());
        }
        self.lease = holds.then(|| (writer.to_owned(), world.env.now));
    }
}
