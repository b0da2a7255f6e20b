//! A JSON document, with accessors for the fields of NodeClaims and Nodes.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::FINALIZER;

/// Indexes like a [`Value`]. A missing field reads as empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Object(pub Value);

impl std::ops::Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Object {
    /// The string at a JSON pointer.
    pub fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    /// The array at a JSON pointer.
    pub fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self["metadata"]["labels"][key].as_str()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    pub fn finalizers(&self) -> Vec<&str> {
        self.items("/metadata/finalizers").iter().filter_map(Value::as_str).collect()
    }

    pub fn has_karpenter_finalizer(&self) -> bool {
        self.finalizers().contains(&FINALIZER)
    }

    pub fn is_deleting(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }

    /// The providerID of a NodeClaim or a Node.
    pub fn provider_id(&self) -> Option<&str> {
        [self.text("/status/providerID"), self.text("/spec/providerID")].into_iter().find(|id| !id.is_empty())
    }

    /// Whether a condition is `True`.
    pub fn is(&self, condition: &str) -> bool {
        self.items("/status/conditions").iter().any(|it| it["type"] == condition && it["status"] == "True")
    }

    /// How long ago the time at a JSON pointer was.
    pub fn since(&self, pointer: &str) -> Duration {
        let then = self.text(pointer).parse::<Timestamp>().ok();
        then.and_then(|then| Timestamp::now().duration_since(then).try_into().ok()).unwrap_or_default()
    }

    pub fn age(&self) -> Duration {
        self.since("/metadata/creationTimestamp")
    }
}

/// Applies a JSON merge patch (RFC 7386).
pub fn merge(target: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else {
        *target = patch;
        return;
    };
    let mut merged = if let Value::Object(existing) = target.take() { existing } else { serde_json::Map::new() };
    for (key, value) in fields {
        if value.is_null() {
            merged.remove(&key);
        } else {
            merge(merged.entry(key).or_insert(Value::Null), value);
        }
    }
    *target = merged.into();
}
