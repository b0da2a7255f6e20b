//! Who did what to which object, and why. It is only shown to people: no decision reads it.

mod entry;
pub mod format;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::Serialize;

use self::entry::Distinct;
pub use self::entry::{Actor, Entry, Via, What};
use crate::{model::capacity::Resources, util::time};

/// The ConfigMap that holds the history.
pub const NAME: &str = "nodeclaim-guard-history";
pub const KEPT_FOR: Duration = Duration::from_hours(30 * 24);
pub const MOST_ENTRIES: usize = 2_000;

/// Copies share their entries, because a gate under load holds several copies of a full history.
#[derive(Clone, Debug, Default)]
pub struct History(BTreeSet<Distinct>);

/// The releases of one user that the gate would have denied.
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WouldDeny<'a> {
    pub user: &'a str,
    pub count: u32,
    pub objects: usize,
    pub last_at: Timestamp,
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter().map(|it| &*it.0)
    }

    /// Oldest first.
    pub fn entries(&self) -> Vec<&Entry> {
        let mut all = Vec::from_iter(self.iter());
        all.sort_by_key(|entry| entry.at);
        all
    }

    pub fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.0.into_iter().map(|it| Arc::unwrap_or_clone(it.0))
    }

    /// Counts a repeat into the entry that it repeats.
    pub fn add(&mut self, entry: Entry) {
        let mut new = Distinct(entry.into());
        if let Some(Distinct(known)) = self.0.take(&new) {
            let entry = new.0;
            new.0 = Arc::new(Entry {
                count: known.count.saturating_add(entry.count),
                first_at: known.first_at.min(entry.first_at),
                reclaimed: known.reclaimed.max(entry.reclaimed),
                ..Arc::unwrap_or_clone(if known.at > entry.at { known } else { entry })
            });
        }
        self.0.insert(new);
    }

    /// Adds an entry, and drops the oldest ones whenever there are a tenth more than can be stored.
    pub fn add_within_limit(&mut self, entry: Entry, now: Timestamp) {
        self.add(entry);
        if self.len() > MOST_ENTRIES + MOST_ENTRIES / 10 {
            self.trim(MOST_ENTRIES, now);
        }
    }

    /// Adds the entries of our Events. Most of them are counted here already, and those are left out.
    pub fn add_events(&mut self, events: Vec<Entry>) {
        let is_counted = |event: &Distinct| {
            self.0.get(event).is_some_and(|Distinct(known)| (known.first_at..=known.at).contains(&event.0.at))
        };
        let new = Vec::from_iter(events.into_iter().map(|it| Distinct(it.into())).filter(|it| !is_counted(it)));
        self.extend(new.into_iter().map(|it| Arc::unwrap_or_clone(it.0)));
    }

    pub fn retain(&mut self, keeps: impl Fn(&Entry) -> bool) {
        self.0.retain(|it| keeps(&it.0));
    }

    /// Keeps the newest `most` entries of the past 30 days.
    pub fn trim(&mut self, most: usize, now: Timestamp) {
        self.retain(|entry| time::between(entry.at, now) <= KEPT_FOR);
        let mut oldest_first = Vec::from_iter(self.0.iter().cloned());
        // An entry from a clock that was far ahead must not outlast all others.
        oldest_first.sort_by_cached_key(|Distinct(it)| (!time::is_far_ahead(it.at, now), it.at));
        for entry in oldest_first.iter().take(self.len().saturating_sub(most)) {
            self.0.remove(entry);
        }
    }

    /// Several actions on one object give its resources back only once.
    pub fn reclaimed(&self) -> Resources {
        let mut by_object = BTreeMap::<_, Resources>::new();
        for entry in self.iter() {
            let most = by_object.entry((entry.kind, &entry.uid)).or_default();
            *most = entry.reclaimed.max(*most);
        }
        by_object.into_values().sum()
    }

    /// The user with the most comes first.
    pub fn would_deny(&self) -> Vec<WouldDeny<'_>> {
        let mut by_user = BTreeMap::<_, Vec<_>>::new();
        for entry in self.iter().filter(|entry| entry.what == What::WouldDeny) {
            by_user.entry(entry.actor.name.as_str()).or_default().push(entry);
        }
        let mut all = Vec::from_iter(by_user.into_iter().map(|(user, entries)| WouldDeny {
            user,
            count: entries.iter().map(|entry| entry.count).fold(0, u32::saturating_add),
            objects: entries.iter().map(|entry| &entry.uid).collect::<BTreeSet<_>>().len(),
            last_at: time::whole_seconds(entries.iter().map(|entry| entry.at).max().unwrap_or_default()),
        }));
        all.sort_by_key(|it| std::cmp::Reverse(it.count));
        all
    }
}

impl Extend<Entry> for History {
    fn extend<I: IntoIterator<Item = Entry>>(&mut self, entries: I) {
        entries.into_iter().for_each(|entry| self.add(entry));
    }
}

impl FromIterator<Entry> for History {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut history = Self::default();
        history.extend(entries);
        history
    }
}
