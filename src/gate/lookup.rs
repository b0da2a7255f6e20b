//! Caches Azure's answers and shares them among reviews,
//! so that retries neither use up our rate limit nor change the verdict.

use std::{
    hash::Hash,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use jiff::Timestamp;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::{
    azure::Azure,
    model::{
        azure::{Machine, Vm},
        calls::Operation,
        cluster::Meta,
        error::{ApiError, ErrorKind},
        id::{MachineId, Name, Scope},
        presence::Presence,
    },
    util::time,
};

const CACHED_FOR: Duration = Duration::from_secs(15);
/// Our rate limit allows fewer new answers than this within `CACHED_FOR`.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
/// Enough for a NodeClaim, a second NodeClaim for the same VM, and their Node.
const MOST_UIDS: usize = 4;

type Lookup<T> = Shared<BoxFuture<'static, (Instant, Arc<Presence<T>>)>>;

/// A request to Azure, which sets the flag if it has to wait for our own rate limit first.
trait Ask<T>: FnOnce(Arc<AtomicBool>) -> BoxFuture<'static, Presence<T>> {}

impl<T, F: FnOnce(Arc<AtomicBool>) -> BoxFuture<'static, Presence<T>>> Ask<T> for F {}

struct Entry<T> {
    lookup: Lookup<T>,
    was_delayed: Arc<AtomicBool>,
    /// When we asked Azure, by our own clock.
    asked_at: Timestamp,
    /// The UIDs of the objects that we know existed when we asked Azure.
    /// Their creation times are too coarse to show that.
    object_uids: Vec<String>,
}

impl<T> Entry<T> {
    /// Our own rate limit refused the read. Nothing was sent to Azure, so the next review may try again.
    fn was_not_sent(&self) -> bool {
        let answer = self.lookup.peek().map(|(_, presence)| &**presence);
        matches!(answer, Some(Presence::Unknown(why)) if why.kind == ErrorKind::ClientThrottled)
    }

    fn serves(&self, object: &Meta) -> bool {
        let answer = self.lookup.peek();
        if self.was_not_sent() || answer.is_some_and(|(answered, _)| answered.elapsed() >= CACHED_FOR) {
            return false;
        }
        // For a 404, use Azure's time.
        // Then an error in our clock cannot apply an old 404 to a new object of the same name.
        let asked_at = match answer.map(|(_, presence)| &**presence) {
            Some(Presence::Gone(proof)) => proof.at(),
            _ => self.asked_at,
        };
        self.object_uids.contains(&object.uid) || asked_at >= time::after(object.created, Duration::from_secs(1))
    }
}

struct Cache<K, T>(Mutex<LruCache<K, Entry<T>>>);

impl<K: Hash + Eq + Clone, T: Send + Sync + 'static> Cache<K, T> {
    fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }

    fn join(&self, key: &K, object: &Meta, ask: impl Ask<T>) -> (Lookup<T>, Arc<AtomicBool>) {
        let mut entries = self.0.lock();
        if let Some(entry) = entries.get(key).filter(|entry| entry.serves(object)) {
            return (entry.lookup.clone(), entry.was_delayed.clone());
        }
        let was_delayed = Arc::<AtomicBool>::default();
        let lookup = ask(was_delayed.clone()).map(|presence| (Instant::now(), Arc::new(presence))).boxed().shared();
        // The request continues after a review has timed out, so that the retry finds the answer in the cache.
        tokio::spawn(lookup.clone());
        let earlier = entries.pop(key).into_iter().flat_map(|entry| entry.object_uids).filter(|uid| *uid != object.uid);
        let object_uids = std::iter::once(object.uid.clone()).chain(earlier).take(MOST_UIDS).collect();
        let entry =
            Entry { lookup: lookup.clone(), was_delayed: was_delayed.clone(), asked_at: Timestamp::now(), object_uids };
        entries.put(key.clone(), entry);
        (lookup, was_delayed)
    }

    async fn answer(&self, key: &K, object: &Meta, deadline: Instant, ask: impl Ask<T>) -> Arc<Presence<T>> {
        let (lookup, was_delayed) = self.join(key, object, ask);
        let Ok((_, presence)) = timeout_at(deadline, lookup).await else {
            return Arc::new(Presence::Unknown(match was_delayed.load(Ordering::Relaxed) {
                true => ApiError::new(
                    ErrorKind::ClientThrottled,
                    "the read had to wait for our share of Azure's rate limit",
                    "",
                ),
                false => ApiError::new(
                    ErrorKind::Timeout,
                    "Azure timed out: it did not answer before the review's deadline",
                    "",
                ),
            }));
        };
        // Throttled reads do not use up our rate limit, so enough of them could evict an answer that is still valid.
        match &*presence {
            Presence::Unknown(why) if why.kind == ErrorKind::Throttled => drop(self.0.lock().demote(key)),
            Presence::Unknown(why) if why.kind == ErrorKind::ClientThrottled => {
                let mut entries = self.0.lock();
                // Another review may have started a new read since.
                if entries.peek(key).is_some_and(Entry::was_not_sent) {
                    entries.pop(key);
                }
            }
            _ => {}
        }
        presence
    }
}

fn would_wait(azure: &dyn Azure, read: Operation, vm: Option<&Name>) -> bool {
    azure.may(read, vm).is_err_and(|error| error.kind == ErrorKind::ClientThrottled)
}

pub struct Lookups {
    azure: Arc<dyn Azure>,
    vms: Cache<Name, Vm>,
    machines: Cache<MachineId, Machine>,
}

impl Lookups {
    pub fn new(azure: Arc<dyn Azure>) -> Self {
        Self { azure, vms: Cache::new(), machines: Cache::new() }
    }

    pub async fn vm(&self, scope: &Scope, name: &Name, object: &Meta, deadline: Instant) -> Arc<Presence<Vm>> {
        let ask = |was_delayed: Arc<AtomicBool>| {
            let (azure, scope, name) = (self.azure.clone(), scope.clone(), name.clone());
            async move {
                was_delayed.store(would_wait(&*azure, Operation::GetVm, Some(&name)), Ordering::Relaxed);
                azure.vm(&scope, &name).await
            }
            .boxed()
        };
        self.vms.answer(name, object, deadline, ask).await
    }

    pub async fn machine(&self, id: &MachineId, object: &Meta, deadline: Instant) -> Arc<Presence<Machine>> {
        let ask = |was_delayed: Arc<AtomicBool>| {
            let (azure, id) = (self.azure.clone(), id.clone());
            async move {
                was_delayed.store(would_wait(&*azure, Operation::GetMachine, None), Ordering::Relaxed);
                azure.machine(&id).await
            }
            .boxed()
        };
        self.machines.answer(id, object, deadline, ask).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::wire, model::kind::Kind};

    #[tokio::test]
    async fn throttled_reads_never_evict_a_cached_answer() {
        let object = serde_json::from_str(r#"{"metadata": {"name": "a"}}"#).unwrap();
        let (cache, object) = (Cache::<usize, ()>::new(), wire::meta(object, Kind::NodeClaim));
        let ask = async |key, presence: Presence<()>| {
            cache.answer(&key, &object, Instant::now() + CACHED_FOR, |_| async { presence }.boxed()).await
        };
        ask(0, Presence::Exists(Ok(()))).await;
        for (kind, cached) in [(ErrorKind::ClientThrottled, 1), (ErrorKind::Throttled, CAPACITY.get())] {
            let refusal = || Presence::Unknown(ApiError::new(kind, "", ""));
            for key in 1..=2 * CAPACITY.get() {
                ask(key, refusal()).await;
            }
            assert!(matches!(*ask(0, refusal()).await, Presence::Exists(_)));
            assert_eq!(cache.0.lock().len(), cached);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_deadline_that_passes_while_we_wait_for_our_own_rate_limit_is_not_an_azure_timeout() {
        let object = serde_json::from_str(r#"{"metadata": {"name": "a"}}"#).unwrap();
        let (cache, object) = (Cache::<bool, ()>::new(), wire::meta(object, Kind::Node));
        for (waits, cause) in [(true, ErrorKind::ClientThrottled), (false, ErrorKind::Timeout)] {
            let ask = |was_delayed: Arc<AtomicBool>| {
                was_delayed.store(waits, Ordering::Relaxed);
                std::future::pending().boxed()
            };
            let answer = cache.answer(&waits, &object, Instant::now() + Duration::from_secs(1), ask).await;
            assert!(matches!(&*answer, Presence::Unknown(why) if why.kind == cause));
        }
    }
}
