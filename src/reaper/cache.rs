//! What a process keeps of Azure from one sweep to the next.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    facts::{Inventory, Query, ReadCache, Response},
    model::presence::Presence,
};

/// This makes three reads of a VM a minute. Our rate limit allows four, which leaves one for a confirmation.
pub const READ_CACHED_FOR: Duration = Duration::from_secs(20);
/// Without the list of NICs, disks or Machines, only a confirmation sees a `keep` tag on one. If that read expired as soon
/// as the others, its finding would be due again in each sweep, and the confirmations would use up our rate limits.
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
        let Inventory { nics, disks, machines, .. } = &self.inventory;
        match read {
            Response::Nic(_, Presence::Exists(Ok(nic))) => nic.tags.keep.is_some() && nics.items.is_err(),
            Response::Disk(_, Presence::Exists(Ok(disk))) => disk.tags.keep.is_some() && disks.items.is_err(),
            Response::Machine(_, Presence::Exists(Ok(it))) => it.tags.keep.is_some() && machines.items.is_err(),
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

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::fixture::Scenario;

    #[tokio::test(start_paused = true)]
    async fn a_keep_tag_that_no_list_can_show_is_remembered_for_two_minutes() {
        for (keep, has_lists, after_a_minute) in [(Some("why"), false, 3), (Some("why"), true, 0), (None, false, 0)] {
            let Scenario { mut nics, mut disks, mut machines, .. } = Scenario::with_machine();
            let (mut nic, mut disk, mut machine) = (nics.remove(0), disks.remove(0), machines.remove(0));
            for tags in [&mut nic.tags, &mut disk.tags, &mut machine.tags] {
                tags.keep = keep.map(str::to_owned);
            }
            let (of_nic, of_disk, id) = (nic.id.name.clone(), disk.id.name.clone(), machine.id.clone());
            let reads = [
                (Query::Nic(of_nic.clone()), Response::Nic(of_nic, Presence::Exists(Ok(nic)))),
                (Query::Disk(of_disk.clone()), Response::Disk(of_disk, Presence::Exists(Ok(disk)))),
                (Query::Machine(id.clone().into()), Response::Machine(id.into(), Presence::Exists(Ok(machine)))),
            ];
            let mut cache = AzureCache::default();
            if has_lists {
                let Inventory { nics, disks, machines, .. } = &mut cache.inventory;
                (nics.items, disks.items, machines.items) = (Ok([].into()), Ok([].into()), Ok([].into()));
            }
            cache.absorb(reads.map(|(query, response)| (query, Arc::new(response))), Instant::now());

            for left in [after_a_minute, 0] {
                // A sweep that uses the reads does not make them last longer.
                cache.replace_reads(&cache.unexpired(), Instant::now());
                advance(Duration::from_mins(1)).await;
                assert_eq!(cache.unexpired().0.len(), left, "{keep:?}, with lists: {has_lists}");
            }
        }
    }
}
