//! What a process keeps of Azure from one sweep to the next.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    facts::{Inventory, Query, ReadCache, Response},
    model::presence::Presence,
};

/// This makes three reads of a VM a minute. Our rate limit allows four, which leaves one for a confirmation.
pub const READ_CACHED_FOR: Duration = Duration::from_secs(20);
/// Without the list of NICs or disks, only a confirmation sees a `keep` tag on one. If that read expired as soon as the
/// others, its finding would be due again in each sweep, and the confirmations would use up the reads of its VM.
const KEEP_TAG_CACHED_FOR: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct AzureCache {
    pub inventory: Inventory,
    /// Each with the time at which it expires.
    reads: BTreeMap<Query, (Arc<Response>, Instant)>,
}

fn is_worth_keeping(query: &Query, response: &Response) -> bool {
    query.is_for_azure() && !response.was_not_sent()
}

impl AzureCache {
    pub fn unexpired(&self) -> ReadCache {
        let unexpired = self.reads.iter().filter(|(_, (_, expiry))| Instant::now() < *expiry);
        ReadCache(unexpired.map(|(query, (response, _))| (query.clone(), response.clone())).collect())
    }

    /// Keeps the reads of an observation and no others. Those that it took from this cache keep their expiry.
    pub fn replace_reads(&mut self, reads: &ReadCache, made: Instant) {
        let expiry = |query, response| {
            let known = self.reads.get(query).filter(|(old, _)| Arc::ptr_eq(old, response));
            known.map_or(made + READ_CACHED_FOR, |(_, expiry)| *expiry)
        };
        let kept = reads.0.iter().filter(|(query, response)| is_worth_keeping(query, response));
        self.reads =
            kept.map(|(query, response)| (query.clone(), (response.clone(), expiry(query, response)))).collect();
    }

    /// Adds newer reads, and corrects the lists with them.
    pub fn absorb(&mut self, reads: impl IntoIterator<Item = (Query, Arc<Response>)>, made: Instant) {
        for (query, response) in reads.into_iter().filter(|(query, response)| is_worth_keeping(query, response)) {
            self.inventory.correct(&response);
            let cached_for = if self.only_it_shows_keep(&response) { KEEP_TAG_CACHED_FOR } else { READ_CACHED_FOR };
            self.reads.insert(query, (response, made + cached_for));
        }
    }

    fn only_it_shows_keep(&self, read: &Response) -> bool {
        let Inventory { nics, disks, .. } = &self.inventory;
        match read {
            Response::Nic(_, Presence::Exists(Ok(nic))) => nic.tags.keep.is_some() && nics.items.is_err(),
            Response::Disk(_, Presence::Exists(Ok(disk))) => disk.tags.keep.is_some() && disks.items.is_err(),
            _ => false,
        }
    }

    pub fn forget(&mut self, is_outdated: impl Fn(&Query) -> bool) {
        self.reads.retain(|query, _| !is_outdated(query));
    }

    pub fn first_expiry(&self) -> Option<Instant> {
        self.reads.values().map(|(_, expiry)| *expiry).min()
    }
}
