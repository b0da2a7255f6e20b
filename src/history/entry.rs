//! One thing that happened to one object.

use std::{cmp::Ordering, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    model::{capacity::Resources, kind::Kind, reason::Notice},
    util::macros::words,
};

words! {
    /// The part of nodeclaim-guard that records an entry.
    Via { Reaper = "reaper", Clean = "clean", Release = "release", Gate = "gate" }
}

words! {
    What {
        Released = "released",
        Deleted = "deleted",
        Failed = "failed",
        Denied = "denied",
        /// The gate is in observe mode.
        WouldDeny = "would-deny",
        Overridden = "overridden",
        /// The gate allowed a release, although Azure had not confirmed that the VM is gone.
        AllowedUnproven = "allowed-unproven",
    }
}

/// Who acts, and through what.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Actor {
    /// A Kubernetes user, or `reaper`.
    #[serde(rename = "actor")]
    pub name: String,
    pub via: Via,
}

impl Actor {
    pub fn reaper() -> Self {
        Self { name: Via::Reaper.to_string(), via: Via::Reaper }
    }

    pub fn is_command(&self) -> bool {
        matches!(self.via, Via::Clean | Via::Release)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// When it last happened. The other fields describe that time.
    pub at: Timestamp,
    pub first_at: Timestamp,
    pub count: u32,
    pub kind: Kind,
    pub name: String,
    pub uid: String,
    /// The ID of the object in Azure, or that of its VM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(flatten)]
    pub actor: Actor,
    pub what: What,
    #[serde(flatten)]
    pub why: Notice,
    #[serde(default, skip_serializing_if = "Resources::is_nothing")]
    pub reclaimed: Resources,
}

impl Entry {
    pub fn new(at: Timestamp, (kind, name, uid): (Kind, &str, &str), actor: Actor, what: What, why: Notice) -> Self {
        let (name, uid, reclaimed) = (name.to_owned(), uid.to_owned(), Resources::default());
        Self { at, first_at: at, count: 1, kind, name, uid, id: None, actor, what, why, reclaimed }
    }
}

/// An entry that is equal to its repeats, and differs from all other entries.
#[derive(Clone, Debug)]
pub(super) struct Distinct(pub Arc<Entry>);

impl Distinct {
    /// The message is left out, because it has ages and Azure's IDs in it.
    fn key(&self) -> impl Ord {
        let Entry { kind, name, uid, actor, what, why, .. } = &*self.0;
        (kind, name, uid, actor, what, why.reason_code, &why.azure_code)
    }
}

impl Ord for Distinct {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl PartialOrd for Distinct {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Distinct {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Distinct {}
