//! Holds the product to its promises, by the model's truth alone. It calls none of the product's predicates.
//!
//! [`safety`] judges each write as it takes effect. [`progress`] judges what is left once the faults have stopped.

mod progress;
mod safety;

use std::collections::{BTreeMap, BTreeSet};

use super::{env::Time, world::World};
use crate::{
    model::{finding::Kind, words},
    reaper::policy::Policy,
};

words! {
    /// What no software could have known, as `docs/safety.md` lists it. The judge counts these and lets them pass.
    Excuse {
        Race = "it changed after the last read",
        LateFalse404 = "Azure denied a VM that had settled or registered",
    }
}

words! {
    Write { Delete = "delete", Release = "release" }
}

/// What the world has told one process.
#[derive(Default)]
pub struct Told {
    /// When it last had a true answer about a chain's resource of some kind.
    reads: BTreeMap<(usize, Kind), Time>,
    /// What it has read since it wrote the ledger, which it does before each round of actions.
    read_in_round: BTreeSet<(usize, Kind)>,
    /// Whether each list that it asked for in this sweep arrived.
    pub lists: BTreeMap<Kind, bool>,
    /// How many ledgers had been lost before the one that it last wrote.
    ledger: u32,
}

impl Told {
    /// A round's last looks run side by side, and none sees what another reads later. So the first read stands.
    pub fn read(&mut self, what: (usize, Kind), now: Time) {
        if self.read_in_round.insert(what) {
            self.reads.insert(what, now);
        }
    }

    pub fn wrote_ledger(&mut self, lost_before: u32) {
        self.ledger = lost_before;
        self.read_in_round.clear();
    }
}

#[derive(Default)]
pub struct Judge {
    policy: Policy,
    /// The first promise that was broken.
    pub breach: Option<String>,
    /// When a reaper last deleted or released something.
    pub last_action: Option<Time>,
    /// The chains on which nothing more may happen.
    closed: Vec<usize>,
    /// The latest false 404 about each chain's VM, to the gate (`true`) and to a reaper.
    lies: BTreeMap<(usize, bool), Time>,
    /// Who wrote the Lease last, and when.
    lease: Option<(String, Time)>,
    /// Of unclaimed VMs, Machines and disks: by ledger, chain, kind and creation.
    deletions: BTreeMap<(u32, usize, Kind, Time), Time>,
    progress: progress::Progress,
}

impl Judge {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub fn lied(&mut self, chain: usize, to_gate: bool, now: Time) {
        self.lies.insert((chain, to_gate), now);
    }

    pub fn convict(&mut self, world: &mut World, breach: String) {
        world.env.note(format_args!("BREACH: {breach}"));
        self.breach.get_or_insert(breach);
    }
}
