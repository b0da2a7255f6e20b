//! Keeps the ledger and the summary readable by version 0.1.0, so that a rollback works.
//!
//! That version ignores unknown fields. But one unknown name, such as that of a new rule or Azure operation, makes it take
//! the ledger for damaged and the summary for zeros. So each item with such a name is moved to the field `added`. A
//! version that knows the name puts the item back. An older version drops it, which only restarts its grace period.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use self::{NameIn::*, Set::*};
use crate::{
    ledger::{
        history::Resolution,
        summary::{ActionResult, State},
    },
    model::{
        azure::ProvisionMode,
        calls::{Limit, Operation},
        kind::Kind,
        rule::Rule,
    },
};

/// At most this much is added to the size of an item that is moved.
pub const EXTRA_BYTES: usize = 160;

/// A closed set of names that is stored.
#[derive(Clone, Copy)]
pub enum Set {
    Rules,
    Kinds,
    States,
    Resolutions,
    Results,
    Operations,
    Outcomes,
    Limits,
    ProvisionModes,
}

impl Set {
    const ALL: [Self; 9] = [Rules, Kinds, States, Resolutions, Results, Operations, Outcomes, Limits, ProvisionModes];

    /// The names that this version has, and those that 0.1.0 had. Never add to the latter.
    fn names(self) -> (Vec<&'static str>, &'static str) {
        macro_rules! all {
            ($set:ty) => {
                <$set>::ALL.iter().map(|name| name.as_str()).collect()
            };
        }
        match self {
            Rules => (
                all!(Rule),
                "scale-up-frozen stalled-create failed-create abandoned-create stuck-finalizer blocked-drain \
                 stalled-termination ghost-node foreign-finalizer orphan-vm unclaimed-node uninitialized-node \
                 stopped-vm missing-node orphan-nic orphan-disk standing-override unrecognised",
            ),
            Kinds => (all!(Kind), "NodeClaim Node Machine VirtualMachine NetworkInterface Disk"),
            States => (all!(State), "waiting due acted retrying held reported"),
            Resolutions => (all!(Resolution), "acted resolved healthy superseded"),
            Results => (all!(ActionResult), "done failed refused"),
            Operations => (
                all!(Operation),
                "get_vm list_vms delete_vm get_nic list_nics delete_nic get_disk list_disks delete_disk get_machine \
                 list_machines delete_machine list_access",
            ),
            Outcomes => (all!(crate::model::calls::Outcome), "ok not_found throttled denied failed timeout paced"),
            Limits => (all!(Limit), "identity-reads vm-reads compute-deletes network-reads network-deletes machines"),
            ProvisionModes => {
                (all!(ProvisionMode), "aksscriptless bootstrappingclient aksmachineapi aksmachineapiheaderbatch")
            }
        }
    }

    fn was_in_0_1_0(self, name: &str) -> bool {
        self.names().1.split(' ').any(|old| old == name)
    }
}

/// The names of this version that 0.1.0 did not have.
static NEW_NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let new = |set: Set| set.names().0.into_iter().filter(move |name| !set.was_in_0_1_0(name));
    Set::ALL.into_iter().flat_map(new).collect()
});

pub fn is_new(name: &str) -> bool {
    NEW_NAMES.contains(&name)
}

/// Where an item of a map or a list has a name.
pub enum NameIn {
    Key(Set),
    /// At this JSON pointer within the item.
    Field(&'static str, Set),
    /// The item with this key is itself a name.
    ValueOf(&'static str, Set),
}

/// The maps and lists of a document whose items have names. A final `/*` stands for each child. Children come before
/// their parent.
pub type Places = &'static [(&'static str, &'static [NameIn])];

pub const IN_LEDGER: Places = &[
    ("/settings", &[ValueOf("provisionMode", ProvisionModes)]),
    ("/policy/modes", &[Key(Rules)]),
    ("/policy/graces", &[Key(Rules)]),
    ("/spent/refilledAt", &[Key(Limits)]),
    ("/spent/throttledUntil", &[Key(Operations)]),
    ("/findings", &[Field("/rule", Rules), Field("/subject/kind", Kinds), Field("/deletes", Kinds)]),
    ("/refusals", &[Key(Kinds)]),
    ("/history/days/*", &[Key(Rules)]),
    ("/history/cases/*", &[Field("/rule", Rules), Field("/kind", Kinds)]),
    ("/history/cases", &[Key(Resolutions)]),
];

pub const IN_SUMMARY: Places = &[
    ("/findings/*", &[Key(States)]),
    ("/findings", &[Key(Rules)]),
    ("/oldest", &[Key(Rules)]),
    ("/actions/*", &[Key(Results)]),
    ("/actions", &[Key(Rules)]),
    ("/calls/*", &[Key(Outcomes)]),
    ("/calls", &[Key(Operations)]),
];

/// An item that was moved.
#[derive(Serialize, Deserialize)]
struct Added {
    /// The names that a reader must know in order to put it back.
    names: Vec<String>,
    /// The JSON pointer of its map or list.
    from: String,
    /// Its key in the map, or its index in the list.
    key: String,
    value: Value,
}

pub fn encode(content: &impl Serialize, places: Places) -> String {
    #[derive(Serialize)]
    struct Versioned<T> {
        format: u64,
        #[serde(flatten)]
        content: T,
    }
    let document = Versioned { format: super::FORMAT, content };
    // Serialising fails only on a map whose keys are not text, and we store none.
    let text = serde_json::to_string(&document).unwrap_or_default();
    if NEW_NAMES.iter().any(|name| text.contains(name)) { move_out(json!(document), places).to_string() } else { text }
}

pub fn decode<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    if !text.contains(r#""added""#) {
        return serde_json::from_str(text);
    }
    // `from_value` would add a second copy of the whole parser to the binary.
    serde_json::from_str(&put_back(serde_json::from_str(text)?, is_new)?.to_string()).map_err(|why| {
        // The position is in the text that we just made, and not in the stored text that a person would open.
        let position = format!(" at line {} column {}", why.line(), why.column());
        serde::de::Error::custom(why.to_string().trim_end_matches(&position))
    })
}

fn keys_of(collection: Option<&Value>) -> Vec<String> {
    match collection {
        Some(Value::Object(map)) => map.keys().cloned().collect(),
        Some(Value::Array(list)) => (0..list.len()).map(|index| index.to_string()).collect(),
        _ => Vec::new(),
    }
}

pub(super) fn move_out(mut document: Value, places: Places) -> Value {
    let mut added = Vec::new();
    for (place, names_in) in places {
        let pointers = match place.strip_suffix("/*") {
            Some(parent) => keys_of(document.pointer(parent)).iter().map(|key| format!("{parent}/{key}")).collect(),
            None => vec![place.to_string()],
        };
        for from in pointers {
            let Some(collection) = document.pointer_mut(&from) else { continue };
            // Backwards, so that removing an item of a list leaves the indexes of the earlier ones as they are.
            for key in keys_of(Some(collection)).into_iter().rev() {
                added.extend(take_if_new(collection, &from, key, names_in));
            }
        }
    }
    if let Some(fields) = document.as_object_mut() {
        fields.insert("added".to_owned(), json!(added));
    }
    document
}

fn take_if_new(collection: &mut Value, from: &str, key: String, names_in: &[NameIn]) -> Option<Added> {
    let item = collection.get(&key).or_else(|| collection.get(key.parse::<usize>().ok()?))?;
    let names = names_in.iter().filter_map(|name_in| match *name_in {
        Key(set) => Some((set, key.as_str())),
        Field(pointer, set) => Some((set, item.pointer(pointer)?.as_str()?)),
        ValueOf(wanted, set) => Some((set, item.as_str().filter(|_| key == wanted)?)),
    });
    let names: Vec<_> = names.filter(|(set, name)| !set.was_in_0_1_0(name)).map(|(_, name)| name.to_owned()).collect();
    let value = match collection {
        _ if names.is_empty() => return None,
        Value::Array(list) => list.remove(key.parse().ok()?),
        map => map.as_object_mut()?.remove(&key)?,
    };
    Some(Added { names, from: from.to_owned(), key, value })
}

pub(super) fn put_back(mut document: Value, knows: impl Fn(&str) -> bool) -> serde_json::Result<Value> {
    let added = document.as_object_mut().and_then(|fields| fields.remove("added"));
    let added: Vec<Added> = added.map(serde_json::from_value).transpose()?.unwrap_or_default();
    for Added { from, key, value, .. } in
        added.into_iter().rev().filter(|item| item.names.iter().all(|name| knows(name)))
    {
        match document.pointer_mut(&from) {
            Some(Value::Object(map)) => drop(map.insert(key, value)),
            Some(Value::Array(list)) => list.insert(key.parse().unwrap_or(0).min(list.len()), value),
            _ => {}
        }
    }
    Ok(document)
}
