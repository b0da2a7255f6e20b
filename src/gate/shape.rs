//! Limits the memory that a body can use once it is parsed: the three bytes `{},` in a list become a hundred in memory.
//! This module does no I/O.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The longest list of a real Node is its 50 images.
const MOST_ITEMS: usize = 10_000;
/// A body up to this size cannot use enough memory to matter.
/// It is not checked, so normal reviews are parsed only once.
const HARMLESS: usize = 64 << 10;

/// Refuses a large body with an overlong list, or nested past `serde_json`'s 128 levels.
pub fn check(body: &str) -> serde_json::Result<()> {
    if body.len() <= HARMLESS { Ok(()) } else { serde_json::from_str::<Bounded>(body).map(drop) }
}

/// Parses any JSON value and keeps nothing of it.
struct Bounded;

impl<'de> Deserialize<'de> for Bounded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($type:ty)?)),+) => {$(
        fn $visit<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )+};
}

impl<'de> Visitor<'de> for Bounded {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        for _ in 0..=MOST_ITEMS {
            if items.next_element::<Self>()?.is_none() {
                return Ok(self);
            }
        }
        Err(A::Error::custom(format_args!("a list has more than {MOST_ITEMS} items")))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        while members.next_entry::<IgnoredAny, Self>()?.is_some() {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_have_ten_thousand_items_of_any_kind_and_no_more() {
        let body = |items| format!("[{}]", vec![r#"{"a":[null,true,-1,1,0.5,"\n"]}"#; items].join(","));
        assert!(check(&body(MOST_ITEMS)).is_ok());
        assert!(check(&body(MOST_ITEMS + 1)).is_err());
    }
}
