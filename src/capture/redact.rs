//! Replaces the names of subscriptions, resource groups, clusters, namespaces, pods and users, wherever a capture has them.

use std::{cmp::Reverse, collections::BTreeMap, mem::take};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use jiff::Timestamp;
use serde_json::Value;

use super::{
    Capture,
    names::{Names, Secret},
};

/// A name this long is replaced even inside a word. A shorter one would too often be part of an ordinary word.
const DISTINCTIVE: usize = 8;
/// The fields whose keys are data. All other keys are ours.
const MAPS: [&str; 5] = ["labels", "findings", "deletions", "brakes", "joins"];
/// The fields whose values are our own words, or Azure's.
const WORDS: [&str; 14] = [
    "kind",
    "code",
    "reasonCode",
    "azureCode",
    "rule",
    "what",
    "via",
    "state",
    "power",
    "size",
    "vmSize",
    "operator",
    "effect",
    "writtenBy",
];

struct Redactor {
    finder: AhoCorasick,
    /// For each of the finder's patterns: the name, its kind and its substitute.
    names: Vec<(String, Secret, String)>,
}

/// It fails rather than return a capture whose findings differ.
pub fn redact(capture: &Capture) -> Result<Capture, String> {
    let mut json = serde_json::to_value(capture).map_err(|why| why.to_string())?;
    Redactor::new(&json)?.replace_in(&mut json, "");
    // `from_value` would add a second copy of the whole parser to the binary.
    let redacted = serde_json::from_str(&json.to_string()).ok().map(|redacted| Capture { redacted: true, ..redacted });
    redacted.filter(|redacted| outline(redacted) == outline(capture)).ok_or_else(|| {
        "a name that has to go is also part of a name that the rules depend on, so the findings would change".to_owned()
    })
}

/// All of a report that has no name in it.
pub(super) fn outline(capture: &Capture) -> Vec<String> {
    let report = capture.replay(&capture.policy).0.report;
    let findings = report
        .items
        .iter()
        .map(|it| format!("{:?}", (it.finding.rule, it.finding.subject.kind, it.state(), it.reason_code(), it.due_at)));
    let diagnoses = report.diagnoses.all.iter().map(|it| format!("{:?}", (it.code, it.kind, it.pods.len())));
    let mut all =
        Vec::from_iter(findings.chain(diagnoses).chain([format!("{:?}", (report.is_complete(), report.deferred))]));
    all.sort();
    all
}

impl Redactor {
    fn new(json: &Value) -> Result<Self, String> {
        let (text, mut counts) = (json.to_string().to_lowercase(), BTreeMap::<Secret, usize>::new());
        // No substitute may equal a name that the capture has already.
        let prefixes = BTreeMap::from_iter(Secret::ALL.iter().map(|kind| {
            let mut prefix = format!("{kind}x");
            while text.contains(&format!("{prefix}0")) {
                prefix.push('x');
            }
            (*kind, prefix)
        }));
        let mut names = Vec::new();
        for (name, kind) in Names::find_in(json).0 {
            let number = *counts.entry(kind).and_modify(|count| *count += 1).or_insert(1);
            // A rule tells Karpenter's Lease from others by this word.
            let karpenter = if name.contains("karpenter") { "karpenter" } else { "" };
            let substitute = format!("{karpenter}{}0{number}", prefixes.get(&kind).map_or("", String::as_str));
            // The finder ignores only the case of ASCII letters.
            names.extend(
                (kind <= Secret::Group && !name.is_ascii()).then(|| (name.to_uppercase(), kind, substitute.clone())),
            );
            names.push((name, kind, substitute));
        }
        let mut finder = AhoCorasick::builder();
        let finder = finder
            .ascii_case_insensitive(true)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(names.iter().map(|(name, ..)| name));
        Ok(Self { finder: finder.map_err(|why| why.to_string())?, names })
    }

    fn replace_in(&self, value: &mut Value, field: &str) {
        match value {
            Value::String(text) if !WORDS.contains(&field) && text.parse::<Timestamp>().is_err() => {
                *text = self.replace(text)
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.replace_in(item, field)),
            Value::Object(map) if MAPS.contains(&field) => {
                for (key, mut value) in take(map) {
                    self.replace_in(&mut value, "");
                    map.insert(self.replace(&key), value);
                }
            }
            Value::Object(map) => map.iter_mut().for_each(|(key, value)| self.replace_in(value, key)),
            _ => {}
        }
    }

    fn replace(&self, text: &str) -> String {
        let mut found = Vec::from_iter(self.finder.find_overlapping_iter(text).filter_map(|it| {
            let (name, kind, substitute) = self.names.get(it.pattern().as_usize())?;
            let (before, matched, after) = (text.get(..it.start())?, text.get(it.range())?, text.get(it.end()..)?);
            let is_word = !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric);
            // Kubernetes' names have one spelling, so the namespace `compute` does not touch `Microsoft.Compute`.
            let is_spelled_so = *kind <= Secret::User || matched == name;
            (is_spelled_so && (is_word || name.len() >= DISTINCTIVE)).then_some((
                it.start(),
                Reverse(it.end()),
                substitute,
            ))
        }));
        found.sort();
        let (mut result, mut done) = (String::new(), 0);
        for (start, Reverse(end), substitute) in found {
            if let Some(before) = text.get(done..start) {
                result.extend([before, substitute]);
                done = end;
            }
        }
        result + text.get(done..).unwrap_or_default()
    }
}
