//! What people, Azure and bad luck do to a node.

use super::{
    Chain, Course, World,
    chain::{Claimed, Resource, new_meta},
};
use crate::{
    gate::verdict::Change,
    model::{azure::Tags, cluster::Claim, cluster::Meta, finding::Kind, words},
    simulation::env::{Env, Mark},
};

words! {
    Mishap {
        DeleteClaim = "someone deletes the claim",
        DeleteNode = "someone deletes the Node",
        StripClaim = "someone strips the claim's finalizer",
        StripNode = "someone strips the Node's finalizer",
        Override = "someone forces the claim or the Node away with the override",
        ClearProviderId = "someone clears the providerID",
        LoseStatus = "the claim is restored from a backup, without its status",
        Twin = "a second claim is restored for the VM",
        ForeignFinalizer = "another controller adds its finalizer",
        Cordon = "someone cordons the Node, and mostly empties it",
        Reopen = "someone reopens the Node, and may close it again",
        Keep = "someone marks a part of it to be kept",
        Evict = "the VM vanishes",
        Stop = "the VM is deallocated",
        LoseMachine = "the Machine vanishes and leaves its VM",
        Join = "the kubelet registers",
        Schedule = "the scheduler places pods",
        Launch = "a launch that hung returns",
        Reclaim = "a new claim takes the name",
        Recreate = "new resources take the names",
    }
}

impl Mishap {
    /// Those that make an action wrong which was right a moment ago.
    pub const REVERSALS: &[Self] =
        &[Self::Join, Self::Schedule, Self::Reopen, Self::Launch, Self::Reclaim, Self::Recreate, Self::Keep];
}

impl World {
    /// Returns whether the chain was in a state for it.
    pub fn befall(&mut self, index: usize, mishap: Mishap) -> bool {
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
                updates.push(Change::Claim(Box::new([old.clone(), Claim { provider_id: None, ..old }])));
            }
            Mishap::LoseStatus => {
                let old = claim.filter(|claim| claim.registered.is_some() && claim.meta.deleting_since.is_none())?;
                chain.claims.pop_if(|only| only.shown.meta.name == chain.names.claim && only.shown == old)?;
                chain.add_claim(env, Course { refused: false, ..chain.course });
                let restored = chain.claims[0].edit(env);
                (restored.machine, restored.machine_annotation) = (old.machine.clone(), old.machine_annotation.clone());
                restored.meta.keep.clone_from(&old.meta.keep);
            }
            Mishap::Twin => {
                let first = claim.filter(|claim| claim.registered.is_some() && claim.meta.deleting_since.is_none())?;
                let name = Some(format!("twin-{}", chain.names.token)).filter(|name| chain.claim(name).is_none())?;
                let meta = new_meta(env, Kind::Claim, &name, first.meta.pool.clone());
                let meta = Meta { finalizers: first.meta.finalizers.clone(), ..meta };
                chain.claims.push(Claimed::new(Claim { meta, ..(*first).clone() }, env));
            }
            Mishap::ForeignFinalizer => {
                let name = chain.objects().find(|object| object.deleting_since.is_none())?.name.clone();
                chain.update(env, &name, |meta| meta.finalizers.push("example.com/backup".to_owned()));
            }
            Mishap::Cordon => {
                let host = chain.node.as_mut()?;
                host.fence(env);
                if env.chance(70) {
                    host.pods.retain(|(pod, _)| !pod.is_work);
                }
            }
            Mishap::Reopen => {
                let host = chain.node.as_mut().filter(|host| host.shown.fenced)?;
                (host.edit(env).fenced, host.rejoined) = (false, env.now);
                host.schedule(env);
                if env.chance(30) {
                    host.fence(env);
                }
            }
            Mishap::Keep => keep(chain, env)?,
            Mishap::Evict => {
                chain.vm.as_ref()?;
                chain.remove_vm(env);
            }
            Mishap::Stop => {
                chain.vm.as_mut().filter(|_| chain.has_joined)?.shown.power = Some("deallocated".to_owned());
                chain.silence(env);
            }
            Mishap::LoseMachine => drop(chain.machine.take_if(|_| chain.vm.is_some())?),
            Mishap::Join => (node.is_none() && chain.can_join()).then(|| chain.join(env))?,
            Mishap::Schedule => chain.node.as_mut().filter(|host| !host.has_work())?.schedule(env).then_some(())?,
            Mishap::Launch => {
                chain.claims.first()?.launch_ends?;
                karpenter.end_launch(chain, 0, env);
            }
            Mishap::Reclaim | Mishap::Recreate if claim.is_some() || is_foreign(chain) => return None,
            Mishap::Reclaim => {
                let course = Course::draw(env);
                chain.add_claim(env, course);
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
        Kind::Claim => chain.claims.first_mut()?.edit(env).meta.keep = reason,
        Kind::Node => chain.node.as_mut()?.edit(env).meta.keep = reason,
        Kind::Machine => chain.machine.as_mut()?.shown.tags.keep = reason,
        Kind::Vm => chain.vm.as_mut()?.shown.tags.keep = reason,
        Kind::Nic => chain.nic.as_mut()?.shown.tags.keep = reason,
        Kind::Disk => chain.disk.as_mut()?.shown.tags.keep = reason,
    }
    chain.kept_since = Some(env.now);
    Some(())
}

/// Deletes what a claim has left, and makes the like under the same names: for us again, or for someone else.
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
        chain.disown(&Tags::default());
    }
    Some(())
}

impl Chain {
    /// Makes all its resources someone else's, with these tags.
    pub(super) fn disown(&mut self, tags: &Tags) {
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
