//! Limits the number of open connections. At the limit a new connection replaces the least useful one, so that idle
//! connections cannot lock the API server out.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// An API server has at most 200 writes in flight by default, each on its own connection.
/// This is enough for three API servers.
const MOST: usize = 640;
/// This many connections may be waiting to send their first review, however many others are idle.
const MOST_NEW: usize = 200;

#[derive(Default)]
pub struct Connection {
    /// When it last carried a real review.
    last_review: Mutex<Option<Instant>>,
    pub evicted: CancellationToken,
}

impl Connection {
    pub fn note_review(&self) {
        *self.last_review.lock() = Some(Instant::now());
    }

    pub fn has_carried_review(&self) -> bool {
        self.last_review.lock().is_some()
    }
}

/// Keyed by order of arrival.
#[derive(Default)]
pub struct Connections(Mutex<BTreeMap<u64, Arc<Connection>>>);

impl Connections {
    /// Returns the new connection, and whether another was closed to make room for it.
    pub fn admit(&self, number: u64) -> (Arc<Connection>, bool) {
        let made_room = self.0.lock().len() >= MOST && self.evict();
        let connection = Arc::<Connection>::default();
        self.0.lock().insert(number, connection.clone());
        (connection, made_room)
    }

    /// Closes the oldest connection that has never carried a review.
    /// If there are few of those, it closes the connection whose last review is oldest.
    pub fn evict(&self) -> bool {
        let mut open = self.0.lock();
        let all = open.iter().map(|(number, connection)| (*connection.last_review.lock(), *number));
        let (last_review, new): (Vec<_>, Vec<_>) = all.partition(|(last_review, _)| last_review.is_some());
        let candidates = if new.len() > MOST_NEW.min(last_review.len()) { new } else { last_review };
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
        let idle: Vec<_> = admit.by_ref().take(MOST).inspect(|connection| connection.note_review()).collect();
        let busy = &idle[0];
        *busy.last_review.lock() = Some(Instant::now() + std::time::Duration::from_secs(1));

        let burst: Vec<_> = admit.by_ref().take(MOST_NEW).collect();
        assert!(!burst.iter().chain([busy]).any(|connection| connection.evicted.is_cancelled()));

        // Beyond `MOST_NEW`, new connections replace other new connections.
        admit.take(2000).for_each(drop);
        assert_eq!(idle.iter().filter(|connection| connection.evicted.is_cancelled()).count(), MOST_NEW + 1);
        assert!(!busy.evicted.is_cancelled());
    }
}
