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
    /// How many reads of each chain's VM the gate has in flight, and when Azure last failed to answer one.
    gate_reads: BTreeMap<usize, (u32, Option<Time>)>,
    /// When the gate was last without a scope.
    gate_started: Option<Time>,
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

    /// `is_answered` is `None` as the read sets out. The gate's own rate limit is no failure of Azure's.
    pub fn gate_read(&mut self, chain: usize, is_answered: Option<bool>, now: Time) {
        let (in_flight, failed) = self.gate_reads.entry(chain).or_default();
        *in_flight = if is_answered.is_none() { *in_flight + 1 } else { *in_flight - 1 };
        *failed = (is_answered == Some(false)).then_some(now).or(*failed);
    }

    pub fn gate_restarted(&mut self, now: Time) {
        self.gate_started = Some(now);
    }

    pub fn convict(&mut self, world: &mut World, breach: String) {
        world.env.note(format_args!("BREACH: {breach}"));
        self.breach.get_or_insert(breach);
    }
}
