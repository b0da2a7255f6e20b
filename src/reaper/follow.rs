//! `status --watch`: observes again and again, and reads Azure no more often than `reap --watch` does.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use crate::{
    ledger::{LastListing, Ledger},
    model::kind::Address,
    plan::observation::Observation,
    reaper::{
        Error, Reaper,
        observe::{AzureCache, Purpose},
        watch::Ages,
    },
};

/// What one observation passes to the next.
#[derive(Default)]
pub struct Follower {
    cache: AzureCache,
    ages: Ages,
    last_listing: Option<LastListing>,
    last_machines_listing: Option<LastListing>,
    observations: usize,
    /// The Azure resources that had a finding when the lists were new.
    found_in_lists: BTreeSet<Address>,
}

impl Follower {
    /// `ledger` is the reaper's, and is changed only in memory.
    pub async fn observe(&mut self, reaper: &Reaper, ledger: &mut Ledger) -> Result<Observation, Error> {
        let started = Instant::now();
        (ledger.last_listing, ledger.sweeps) = (self.last_listing.clone(), self.observations);
        ledger.last_machines_listing = self.last_machines_listing.clone();
        let cache = AzureCache { reads: self.ages.unexpired(), inventory: self.cache.inventory.take() };
        let lists = reaper.list_azure(ledger, cache, Purpose::Sweep).await?;
        self.last_listing = reaper.cost_of(&lists).or(self.last_listing.take());
        let mut observation = reaper.observe_from(lists, ledger, Purpose::Sweep).await?;
        self.ages.note(&observation.reads, started);
        self.observations = self.observations.wrapping_add(1);
        self.last_machines_listing = observation.last_machines_listing.clone();

        // An older list still has the VM, NIC and disk of a node that has just gone, and they would look like orphans.
        if observation.last_listing.is_some() {
            self.found_in_lists = observation.evaluations.keys().cloned().collect();
        }
        observation.evaluations.retain(|address, _| !address.0.is_in_azure() || self.found_in_lists.contains(address));
        Ok(observation)
    }

    /// Takes the lists back for the next observation.
    pub fn keep(&mut self, observation: Observation) {
        self.cache.inventory = observation.inventory;
    }

    /// The rest after an observation that took this long. A large cluster changes all the time.
    pub fn rest_after(took: Duration) -> Duration {
        (took * 4).clamp(Duration::from_secs(2), Duration::from_mins(1))
    }
}
