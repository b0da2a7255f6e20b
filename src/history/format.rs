//! The history in its ConfigMap: a JSON list of entries, in gzip and then in base64. Plain JSON would not fit in 1 MiB.
//! `history-1.json` is a sample that every version must read.

use std::{
    collections::BTreeMap,
    fmt,
    io::{BufReader, BufWriter, Read},
};

use base64::prelude::*;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use jiff::Timestamp;
use serde::de::{Deserializer, SeqAccess, Visitor};

use crate::{
    history::{Entry, History, MOST_ENTRIES},
    util::text,
};

const FORMAT: &str = "1";
const FORMAT_KEY: &str = "format";
const ENTRIES_KEY: &str = "entries";
const DAMAGED_KEY: &str = "damaged";
/// The rest of the ConfigMap is for a copy of entries that could not be read.
const MOST_STORED_BYTES: usize = 500 << 10;
const MOST_JSON_BYTES: u64 = 8 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it has format {0}, and this version knows only {FORMAT}")]
    Newer(String),
    #[error("it is damaged ({0})")]
    Damaged(String),
}

pub fn decode(data: &BTreeMap<String, String>) -> Result<History, Unreadable> {
    let mut history = History::default();
    read_each(data, |entry| history.add(entry))?;
    Ok(history)
}

fn read_each(data: &BTreeMap<String, String>, on_each: impl FnMut(Entry)) -> Result<(), Unreadable> {
    if let Some(format) = data.get(FORMAT_KEY).filter(|format| *format != FORMAT) {
        return Err(Unreadable::Newer(text::one_line(format, 20)));
    }
    let Some(stored) = data.get(ENTRIES_KEY) else { return Ok(()) };
    let damaged = |why: &dyn ToString| Unreadable::Damaged(text::excerpt(&why.to_string()));
    let gzip = BASE64_STANDARD.decode(stored).map_err(|why| damaged(&why))?;
    let json = BufReader::new(GzDecoder::new(gzip.as_slice()).take(MOST_JSON_BYTES));
    let mut json = serde_json::Deserializer::from_reader(json);
    json.deserialize_seq(EachEntry(on_each)).and_then(|()| json.end()).map_err(|why| damaged(&why))
}

/// Hands over the entries of a list one at a time, so that the whole list is never in memory.
struct EachEntry<F>(F);

impl<'de, F: FnMut(Entry)> Visitor<'de> for EachEntry<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of entries")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        while let Some(entry) = entries.next_element()? {
            self.0(entry);
        }
        Ok(())
    }
}

/// The keys to set in a ConfigMap that has `data`, so that it has the `new` entries too.
pub fn append(
    data: &BTreeMap<String, String>,
    new: History,
    now: Timestamp,
) -> Result<BTreeMap<String, String>, Unreadable> {
    let mut changes = BTreeMap::from([(FORMAT_KEY.to_owned(), FORMAT.to_owned())]);
    let mut history = new.clone();
    match read_each(data, |entry| history.add_within_limit(entry, now)) {
        Err(Unreadable::Damaged(_)) => {
            let copy = data.get(ENTRIES_KEY).filter(|text| text.len() <= MOST_STORED_BYTES);
            changes.extend(copy.map(|text| (DAMAGED_KEY.to_owned(), text.clone())));
            history = new;
        }
        result => result?,
    }
    history.trim(MOST_ENTRIES, now);
    loop {
        let encoded = encode(&history).unwrap_or_default();
        if encoded.len() <= MOST_STORED_BYTES {
            changes.insert(ENTRIES_KEY.to_owned(), encoded);
            return Ok(changes);
        }
        history.trim(history.len() * 3 / 4, now);
    }
}

/// It writes to memory, which cannot fail.
fn encode(history: &History) -> Option<String> {
    let mut gzip = BufWriter::new(GzEncoder::new(Vec::new(), Compression::default()));
    serde_json::to_writer(&mut gzip, &history.entries()).ok()?;
    Some(BASE64_STANDARD.encode(gzip.into_inner().ok()?.finish().ok()?))
}
