//! Bounds the open connections without letting idle ones lock the API server out: a newcomer takes the place of
//! the least useful one.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// An API server has at most 200 writes in flight by default, each on a connection of its own. This is room for three.
const MOST: usize = 640;
/// So many may be on their way to a first review at once, however many others lie idle.
const NEWCOMERS: usize = 200;

#[derive(Default)]
pub struct Connection {
    /// When it last carried a real review.
    proven: Mutex<Option<Instant>>,
    pub evicted: CancellationToken,
}

impl Connection {
    pub fn prove(&self) {
        *self.proven.lock() = Some(Instant::now());
    }

    pub fn is_proven(&self) -> bool {
        self.proven.lock().is_some()
    }
}

/// Keyed by order of arrival.
#[derive(Default)]
pub struct Connections(Mutex<BTreeMap<u64, Arc<Connection>>>);

impl Connections {
    /// Returns the new connection, and whether another had to go.
    pub fn admit(&self, number: u64) -> (Arc<Connection>, bool) {
        let made_room = self.0.lock().len() >= MOST && self.evict();
        let connection = Arc::<Connection>::default();
        self.0.lock().insert(number, connection.clone());
        (connection, made_room)
    }

    /// Closes the oldest that never carried a review. If those are few, closes the one whose last review is oldest.
    pub fn evict(&self) -> bool {
        let mut open = self.0.lock();
        let all = open.iter().map(|(number, connection)| (*connection.proven.lock(), *number));
        let (proven, new): (Vec<_>, Vec<_>) = all.partition(|(proven, _)| proven.is_some());
        let candidates = if new.len() > NEWCOMERS.min(proven.len()) { new } else { proven };
        let evicted = candidates.into_iter().min().and_then(|(_, number)| open.remove(&number));
        evicted.map(|connection| connection.evicted.cancel()).is_some()
    }

    pub fn forget(&self, number: u64) {
        self.0.lock().remove(&number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_connections_that_once_carried_a_review_make_way_for_a_burst_of_new_ones() {
        let connections = Connections::default();
        let mut admit = (0..).map(|number| connections.admit(number).0);
        let idle: Vec<_> = admit.by_ref().take(MOST).inspect(|connection| connection.prove()).collect();
        let busy = &idle[0];
        *busy.proven.lock() = Some(Instant::now() + std::time::Duration::from_secs(1));

        let burst: Vec<_> = admit.by_ref().take(NEWCOMERS).collect();
        assert!(!burst.iter().chain([busy]).any(|connection| connection.evicted.is_cancelled()));

        // A flood displaces its own kind.
        admit.take(2000).for_each(drop);
        assert_eq!(idle.iter().filter(|connection| connection.evicted.is_cancelled()).count(), NEWCOMERS + 1);
        assert!(!busy.evicted.is_cancelled());
    }
}
