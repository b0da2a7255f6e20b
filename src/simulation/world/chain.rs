//! The truth about one node: its claims, its Node and its Azure resources.
//!
//! Each keeps what an API shows of it, in the product's plain types, beside what only the model knows.

use std::{sync::Arc, time::Duration};

use jiff::SignedDuration;

use super::{CLUSTER, cloud::Course, machine_pool, name, scope};
use crate::{
    model::{
        azure::{Disk, Machine, Nic, Tags, Vm},
        cluster::{Claim, Meta, Node, Volumes},
        finding::Kind,
        id::{MachineId, Name, ProviderId, ResourceType},
        keys,
        workload::Pod,
    },
    simulation::env::{Env, NEVER, Time},
};

pub struct Names {
    /// A part of all the other names, and of no other chain's.
    pub token: String,
    pub pool: Option<String>,
    pub claim: String,
    pub node: String,
    /// Of the NIC and the disk too.
    pub vm: Name,
    pub machine: Option<MachineId>,
}

impl Names {
    pub fn direct(index: usize, pool: Option<&str>) -> Self {
        let token = format!("x{index:04}");
        let claim = format!("{}-{token}", pool.unwrap_or("solo"));
        let node = format!("aks-{claim}");
        Self { token, pool: pool.map(Into::into), claim, vm: name(&node), node, machine: None }
    }

    /// A long claim's name is hashed, so that only tag and annotation tell whose Machine it is.
    pub fn through_machine(self, hashed: bool) -> Self {
        let machine = if hashed { format!("3fa9-{}", self.token) } else { self.claim.clone() };
        let node = format!("aks-{}-{machine}-39451505-vm", machine_pool().name);
        Self { vm: name(&node), node, machine: Some(MachineId { pool: machine_pool(), name: name(&machine) }), ..self }
    }

    pub fn tags(&self) -> Tags {
        let claim = self.machine.as_ref().map(|_| self.claim.clone());
        Tags { cluster: Some(name(CLUSTER)), pool: self.pool.clone(), claim, keep: None }
    }

    pub fn provider_id(&self) -> Option<ProviderId> {
        ProviderId::parse(&format!("azure://{}", scope().id(ResourceType::Vm, &self.vm)))
    }
}

pub struct Resource<T> {
    pub shown: T,
    /// Made by this cluster's Karpenter, and put to no other use since.
    pub ours: bool,
    pub since: Time,
    /// Set once a delete has begun.
    pub gone_at: Option<Time>,
}

pub struct Claimed {
    pub shown: Arc<Claim>,
    pub since: Time,
    /// When the launch that Karpenter is in the middle of will return.
    pub launch_ends: Option<Time>,
    /// When it got its providerID, which ties it to a Node and a VM.
    pub tied: Time,
    /// Karpenter's background task is following the create.
    pub polled: bool,
    pub next_release: Time,
}

pub struct Host {
    pub shown: Arc<Node>,
    pub since: Time,
    /// When a kubelet last took it over, or someone last reopened it.
    pub rejoined: Time,
    pub pods: Vec<(Pod, Time)>,
    pub volume: Option<Volume>,
    pub silent_since: Option<Time>,
    /// Of the kubelet's clock, which stamps its Lease.
    pub skew: SignedDuration,
    /// The scheduler has pods for it.
    pub in_demand: bool,
    pub next_release: Time,
}

#[derive(Clone, Copy)]
pub struct Volume {
    pub since: Time,
    /// It stays attached after its pod has gone.
    pub sticks: bool,
}

/// Each name belongs to at most one incarnation at a time, and can pass to another.
pub struct Chain {
    pub names: Names,
    /// A second one is a twin: another claim for the same VM.
    pub claims: Vec<Claimed>,
    pub node: Option<Host>,
    pub machine: Option<Resource<Machine>>,
    pub vm: Option<Resource<Vm>>,
    pub nic: Option<Resource<Nic>>,
    pub disk: Option<Resource<Disk>>,
    pub course: Course,
    /// A PersistentVolume names the disk.
    pub disk_is_volume: bool,
    /// Another provisioner made the claim and the VM, and Karpenter ignores both.
    pub is_other_provisioners: bool,
    /// AKS leaves `resourceId` out of the Machine.
    pub hides_resource_id: bool,
    /// The Machine has not made its VM yet.
    pub awaits_vm: bool,
    /// The VM was made in `bootstrappingclient` mode.
    pub needs_extension: bool,
    pub has_joined: bool,
    /// When Karpenter added the extensions.
    pub bootstrapped_at: Time,
    pub reserved_until: Time,
    pub vm_removed: Time,
    pub unclaimed_since: Time,
    /// When `keep` was put on some part of it.
    pub kept_since: Option<Time>,
}

pub fn new_meta(env: &mut Env, kind: Kind, name: &str, pool: Option<String>) -> Meta {
    Meta {
        kind,
        name: name.to_owned(),
        uid: env.unique(),
        version: env.unique(),
        created: env.whole_stamp(),
        deleting_since: None,
        finalizers: vec![],
        pool,
        overridden: None,
        keep: None,
    }
}

fn touch(meta: &mut Meta, env: &mut Env) {
    meta.version = env.unique();
    env.watchers.iter().for_each(|cues| cues.change());
}

impl Claimed {
    pub fn new(claim: Claim, env: &mut Env) -> Self {
        let mut new = Self {
            shown: Arc::new(claim),
            since: env.now,
            launch_ends: None,
            tied: env.now,
            polled: false,
            next_release: env.now,
        };
        new.edit(env);
        new
    }

    pub fn edit(&mut self, env: &mut Env) -> &mut Claim {
        let claim = Arc::make_mut(&mut self.shown);
        touch(&mut claim.meta, env);
        claim
    }
}

impl Host {
    pub fn edit(&mut self, env: &mut Env) -> &mut Node {
        let node = Arc::make_mut(&mut self.shown);
        touch(&mut node.meta, env);
        node
    }

    /// When its kubelet last renewed the Lease, which it does every ten seconds.
    pub fn last_beat(&self, now: Time) -> Time {
        self.silent_since.unwrap_or(now - Duration::from_secs((now - self.since).as_secs() % 10))
    }
}

impl Chain {
    pub fn new(names: Names) -> Self {
        Self {
            names,
            claims: vec![],
            node: None,
            machine: None,
            vm: None,
            nic: None,
            disk: None,
            course: Course::USUAL,
            disk_is_volume: false,
            is_other_provisioners: false,
            hides_resource_id: false,
            awaits_vm: false,
            needs_extension: false,
            has_joined: false,
            bootstrapped_at: NEVER,
            reserved_until: Time::ZERO,
            vm_removed: Time::ZERO,
            unclaimed_since: Time::ZERO,
            kept_since: None,
        }
    }

    pub fn add_claim(&mut self, env: &mut Env, course: Course) {
        let meta = new_meta(env, Kind::Claim, &self.names.claim, self.names.pool.clone());
        let claim = Claim {
            meta: Meta { finalizers: vec![keys::FINALIZER.to_owned()], ..meta },
            other_provisioner: None,
            has_conditions: false,
            provider_id: None,
            machine_annotation: None,
            machine: None,
            node_name: None,
            launched: None,
            registered: None,
            initialized: None,
            drained: None,
            terminating: None,
            volumes: Volumes::Unsaid,
            launch_error: None,
            create_timeout: None,
        };
        env.note(format_args!("{} is created: {course:?}", claim.meta.name));
        self.course = course;
        self.claims.push(Claimed::new(claim, env));
    }

    pub fn claim(&self, name: &str) -> Option<&Claimed> {
        self.claims.iter().find(|claim| claim.shown.meta.name == name)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Meta> {
        self.claims.iter().map(|claim| &claim.shown.meta).chain(self.node.iter().map(|node| &node.shown.meta))
    }

    /// No claim has the name of a Node.
    pub fn object(&self, name: &str) -> Option<&Meta> {
        self.objects().find(|object| object.name == name)
    }

    /// Changes a claim or the Node, and lets it go if it is deleting and no finalizer is left.
    pub fn update(&mut self, env: &mut Env, name: &str, change: impl FnOnce(&mut Meta)) {
        let claim = self.claims.iter().position(|claim| claim.shown.meta.name == name);
        let meta = match (claim, &mut self.node) {
            (Some(at), _) => &mut self.claims[at].edit(env).meta,
            (None, Some(node)) if node.shown.meta.name == name => &mut node.edit(env).meta,
            _ => return,
        };
        change(meta);
        if meta.deleting_since.is_none() || !meta.finalizers.is_empty() {
            return;
        }
        env.note(format_args!("{} {name} is gone", meta.kind));
        let Some(at) = claim else { return self.node = None };
        let vm = self.claims.remove(at).shown.vm_name();
        env.watchers.iter().for_each(|cues| vm.iter().for_each(|vm| cues.departure(vm.clone())));
        self.unclaimed_since = env.now;
    }

    pub fn delete(&mut self, env: &mut Env, name: &str) {
        if let Some(object) = self.object(name).filter(|object| object.deleting_since.is_none()) {
            env.note(format_args!("{} {name} is deleting", object.kind));
            let now = env.whole_stamp();
            self.update(env, name, |meta| meta.deleting_since = Some(now));
        }
    }

    pub fn release(&mut self, env: &mut Env, name: &str) {
        self.update(env, name, |meta| meta.finalizers.retain(|finalizer| finalizer != keys::FINALIZER));
    }
}
