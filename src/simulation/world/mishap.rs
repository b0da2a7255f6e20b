//! Mishaps: the changes that people, Azure and other controllers make to a node at random times.

use crate::{
    gate::verdict::Change,
    model::{
        azure::Tags,
        cluster::{Meta, NodeClaim},
        kind::Kind,
    },
    simulation::{
        env::{Env, Mark},
        world::{
            Chain, CreatePlan, World,
            chain::{ModelNodeClaim, Resource, new_meta},
        },
    },
    util::macros::words,
};

words! {
    Mishap {
        DeleteClaim = "someone deletes the NodeClaim",
        DeleteNode = "someone deletes the Node",
        StripClaim = "someone removes the NodeClaim's finalizer",
        StripNode = "someone removes the Node's finalizer",
        Override = "someone sets the override on the NodeClaim or the Node, and usually deletes it",
        ClearProviderId = "someone clears the providerID",
        LoseStatus = "the NodeClaim is restored from a backup, without its status",
        SecondClaim = "a second NodeClaim is restored for the VM",
        ForeignFinalizer = "another controller adds its finalizer",
        Cordon = "someone cordons the Node, and usually removes its pods",
        Uncordon = "someone uncordons the Node, and may cordon it again",
        Keep = "someone sets keep on one of the node's objects or resources",
        Evict = "the VM vanishes",
        Stop = "the VM is deallocated",
        LoseMachine = "the Machine vanishes and leaves its VM",
        Join = "the kubelet registers",
        Schedule = "the scheduler places pods",
        Launch = "a launch that hung returns",
        ReuseName = "a new NodeClaim takes the name",
        Recreate = "new resources take the names",
    }
}

impl Mishap {
    /// The mishaps that can make an action wrong just after the reaper has confirmed it.
    pub const RACES: &[Self] =
        &[Self::Join, Self::Schedule, Self::Uncordon, Self::Launch, Self::ReuseName, Self::Recreate, Self::Keep];
}

impl World {
    /// Returns whether the mishap was possible in the chain's current state.
    pub fn apply_mishap(&mut self, index: usize, mishap: Mishap) -> bool {
        let happened = self.attempt(index, mishap).is_some();
        if happened {
            self.env.count(Mark::Mishap(mishap));
            self.env.note(format_args!("{}: {mishap}", self.chains[index].names.claim));
        }
        happened
    }

    fn attempt(&mut self, index: usize, mishap: Mishap) -> Option<()> {
        let Self { chains, env, karpenter, updates, .. } = self;
        let chain = &mut chains[index];
        let claim = chain.claims.first().map(|claim| claim.shown.clone());
        let node = chain.node.as_ref().map(|node| node.shown.meta.name.clone());
        match mishap {
            Mishap::StripClaim | Mishap::DeleteClaim | Mishap::Evict => {}
            _ if chain.is_other_provisioners => return None,
            _ => {}
        }
        match mishap {
            Mishap::DeleteClaim => chain.delete(env, &claim?.meta.name),
            Mishap::DeleteNode => chain.delete(env, &node?),
            Mishap::StripClaim => updates.push(chain.release_of(&claim?.meta.name)?),
            Mishap::StripNode => updates.push(chain.release_of(&node?)?),
            Mishap::Override => {
                let name = &node.filter(|_| env.chance(25)).or(claim.map(|claim| claim.meta.name.clone()))?;
                chain.update(env, name, |meta| meta.overridden = Some("in a hurry".to_owned()));
                if env.chance(90) {
                    chain.delete(env, name);
                    updates.extend(chain.release_of(name));
                }
            }
            Mishap::ClearProviderId => {
                let old =
                    (*claim.filter(|claim| claim.provider_id.is_some() && claim.meta.overridden.is_none())?).clone();
                updates.push(Change::NodeClaim(Box::new([old.clone(), NodeClaim { provider_id: None, ..old }])));
            }
            Mishap::LoseStatus => {
                let old = claim.filter(|claim| claim.registered.is_some() && claim.meta.deleting_since.is_none())?;
                chain.claims.pop_if(|only| only.shown.meta.name == chain.names.claim && only.shown == old)?;
                chain.add_claim(env, CreatePlan { refused: false, ..chain.plan });
                let restored = chain.claims[0].edit(env);
                (restored.machine, restored.machine_annotation) = (old.machine.clone(), old.machine_annotation.clone());
                restored.meta.keep.clone_from(&old.meta.keep);
            }
            Mishap::SecondClaim => {
                let first = claim.filter(|claim| claim.registered.is_some() && claim.meta.deleting_since.is_none())?;
                let name = Some(format!("twin-{}", chain.names.token)).filter(|name| chain.claim(name).is_none())?;
                let meta = new_meta(env, Kind::NodeClaim, &name, first.meta.pool.clone());
                let meta = Meta { finalizers: first.meta.finalizers.clone(), ..meta };
                chain.claims.push(ModelNodeClaim::new(NodeClaim { meta, ..(*first).clone() }, env));
            }
            Mishap::ForeignFinalizer => {
                let name = chain.objects().find(|object| object.deleting_since.is_none())?.name.clone();
                chain.update(env, &name, |meta| meta.finalizers.push("example.com/backup".to_owned()));
            }
            Mishap::Cordon => {
                let host = chain.node.as_mut()?;
                host.cordon(env);
                if env.chance(70) {
                    host.pods.retain(|(pod, _)| !pod.is_work);
                }
            }
            Mishap::Uncordon => {
                let host = chain.node.as_mut().filter(|host| host.shown.cordoned_or_tainted)?;
                (host.edit(env).cordoned_or_tainted, host.in_service_since) = (false, env.now);
                host.schedule(env);
                if env.chance(30) {
                    host.cordon(env);
                }
            }
            Mishap::Keep => keep(chain, env)?,
            Mishap::Evict => {
                chain.vm.as_ref()?;
                chain.remove_vm(env);
            }
            Mishap::Stop => {
                chain.vm.as_mut().filter(|_| chain.has_joined)?.shown.power = Some("deallocated".to_owned());
                chain.stop_heartbeat(env);
            }
            Mishap::LoseMachine => drop(chain.machine.take_if(|_| chain.vm.is_some())?),
            Mishap::Join => (node.is_none() && chain.can_join()).then(|| chain.join(env))?,
            Mishap::Schedule => chain.node.as_mut().filter(|host| !host.has_work())?.schedule(env).then_some(())?,
            Mishap::Launch => {
                chain.claims.first()?.launch_ends?;
                karpenter.end_launch(chain, 0, env);
            }
            Mishap::ReuseName | Mishap::Recreate if claim.is_some() || is_foreign(chain) => return None,
            Mishap::ReuseName => {
                let plan = CreatePlan::draw(env);
                chain.add_claim(env, plan);
            }
            Mishap::Recreate => recreate(chain, env)?,
        }
        Some(())
    }
}

fn is_foreign(chain: &Chain) -> bool {
    let Chain { machine, vm, nic, disk, .. } = chain;
    chain.names.vm.as_str().ends_with("-copy")
        || machine.iter().any(|machine| !machine.ours)
        || vm.iter().any(|vm| !vm.ours)
        || nic.iter().any(|nic| !nic.ours)
        || disk.iter().any(|disk| !disk.ours)
}

fn keep(chain: &mut Chain, env: &mut Env) -> Option<()> {
    if chain.kept_since.is_some() || env.chance(50) {
        return None;
    }
    let reason = Some("evidence".to_owned());
    match env.pick(Kind::ALL) {
        Kind::NodeClaim => chain.claims.first_mut()?.edit(env).meta.keep = reason,
        Kind::Node => chain.node.as_mut()?.edit(env).meta.keep = reason,
        Kind::Machine => chain.machine.as_mut()?.shown.tags.keep = reason,
        Kind::Vm => chain.vm.as_mut()?.shown.tags.keep = reason,
        Kind::Nic => chain.nic.as_mut()?.shown.tags.keep = reason,
        Kind::Disk => chain.disk.as_mut()?.shown.tags.keep = reason,
    }
    chain.kept_since = Some(env.now);
    Some(())
}

/// Replaces the resources that a NodeClaim left behind with new ones of the same names.
/// They are ours or someone else's.
fn recreate(chain: &mut Chain, env: &mut Env) -> Option<()> {
    if chain.machine.is_some() || chain.node.is_some() {
        return None;
    }
    match (chain.vm.take(), chain.nic.take(), chain.disk.take()) {
        (None, None, None) => return None,
        (Some(_), ..) => chain.put_vm(env),
        (None, nic, disk) => {
            nic.into_iter().for_each(|_| chain.put_nic(env));
            disk.into_iter().for_each(|_| chain.put_disk(env));
        }
    }
    if env.chance(50) {
        chain.make_foreign(&Tags::default());
    }
    Some(())
}

impl Chain {
    /// Makes all its resources someone else's, with these tags.
    pub(super) fn make_foreign(&mut self, tags: &Tags) {
        fn one<T>(resource: &mut Option<Resource<T>>, retag: impl Fn(&mut T)) {
            if let Some(resource) = resource {
                resource.ours = false;
                retag(&mut resource.shown);
            }
        }
        one(&mut self.machine, |machine| machine.tags = tags.clone());
        one(&mut self.vm, |vm| vm.tags = tags.clone());
        one(&mut self.nic, |nic| nic.tags = tags.clone());
        one(&mut self.disk, |disk| disk.tags = tags.clone());
    }
}
