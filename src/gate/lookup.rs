//! Azure's answers, shared among reviews, so that retrying can neither spend the budget nor change the verdict.

use std::{hash::Hash, num::NonZeroUsize, sync::Arc, time::Duration};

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
        cluster::Meta,
        failure::{Cause, Failure},
        id::{MachineId, Name, Scope},
        presence::Presence,
        time::{self, secs},
    },
};

const STANDS_FOR: Duration = secs(15);
/// The budget allows fewer new answers than this while one stands.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
/// A claim, its twin and their Node.
const ASKERS: usize = 4;

type Lookup<T> = Shared<BoxFuture<'static, (Instant, Arc<Presence<T>>)>>;

struct Entry<T> {
    lookup: Lookup<T>,
    /// By our clock.
    asked_at: Timestamp,
    /// The objects that are known to have existed when it was asked, however coarse their timestamps are.
    askers: Vec<String>,
}

impl<T> Entry<T> {
    fn serves(&self, object: &Meta) -> bool {
        let answer = self.lookup.peek();
        if answer.is_some_and(|(answered, _)| answered.elapsed() >= STANDS_FOR) {
            return false;
        }
        // A proof has Azure's time on it, so our clock can't make an old one pass for a new object of the same name.
        let asked_at = match answer.map(|(_, presence)| &**presence) {
            Some(Presence::Gone(proof)) => proof.at(),
            _ => self.asked_at,
        };
        self.askers.contains(&object.uid) || asked_at >= time::after(object.created, secs(1))
    }
}

struct Cache<K, T>(Mutex<LruCache<K, Entry<T>>>);

impl<K: Hash + Eq + Clone, T: Send + Sync + 'static> Cache<K, T> {
    fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }

    fn join(&self, key: &K, object: &Meta, ask: impl FnOnce() -> BoxFuture<'static, Presence<T>>) -> Lookup<T> {
        let mut entries = self.0.lock();
        if let Some(entry) = entries.get(key).filter(|entry| entry.serves(object)) {
            return entry.lookup.clone();
        }
        let lookup = ask().map(|presence| (Instant::now(), Arc::new(presence))).boxed().shared();
        // It outlives a review that runs out of time, so that the retry finds the answer.
        tokio::spawn(lookup.clone());
        let earlier = entries.pop(key).into_iter().flat_map(|entry| entry.askers).filter(|uid| *uid != object.uid);
        let askers = std::iter::once(object.uid.clone()).chain(earlier).take(ASKERS).collect();
        entries.put(key.clone(), Entry { lookup: lookup.clone(), asked_at: Timestamp::now(), askers });
        lookup
    }

    async fn answer(
        &self,
        key: &K,
        object: &Meta,
        deadline: Instant,
        ask: impl FnOnce() -> BoxFuture<'static, Presence<T>>,
    ) -> Arc<Presence<T>> {
        let Ok((_, presence)) = timeout_at(deadline, self.join(key, object, ask)).await else {
            return Arc::new(Presence::Unknown(Failure::new(Cause::Timeout, "Azure timed out: no answer in time", "")));
        };
        // Our own refusals cost no budget, so enough of them could push out an answer that still stands.
        if matches!(&*presence, Presence::Unknown(why) if matches!(why.cause, Cause::Paced | Cause::Throttled)) {
            self.0.lock().demote(key);
        }
        presence
    }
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
        let ask = || {
            let (azure, scope, name) = (self.azure.clone(), scope.clone(), name.clone());
            async move { azure.vm(&scope, &name).await }.boxed()
        };
        self.vms.answer(name, object, deadline, ask).await
    }

    pub async fn machine(&self, id: &MachineId, object: &Meta, deadline: Instant) -> Arc<Presence<Machine>> {
        let ask = || {
            let (azure, id) = (self.azure.clone(), id.clone());
            async move { azure.machine(&id).await }.boxed()
        };
        self.machines.answer(id, object, deadline, ask).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::wire, model::finding::Kind};

    #[tokio::test]
    async fn no_number_of_refusals_displaces_an_answer() {
        let object = serde_json::from_str(r#"{"metadata": {"name": "a"}}"#).unwrap();
        let (cache, object) = (Cache::<usize, ()>::new(), wire::meta(object, Kind::Claim));
        let ask = async |key, presence: Presence<()>| {
            cache.answer(&key, &object, Instant::now() + STANDS_FOR, || async { presence }.boxed()).await
        };
        let refusal = || Presence::Unknown(Failure::new(Cause::Paced, "", ""));
        ask(0, Presence::Exists(Ok(()))).await;
        for key in 1..=2 * CAPACITY.get() {
            ask(key, refusal()).await;
        }
        assert!(matches!(*ask(0, refusal()).await, Presence::Exists(_)));
    }
}
