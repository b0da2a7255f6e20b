use std::time::Duration;

use proptest::{prelude::*, sample::select};
use serde_json::Value;

use super::*;
use crate::{
    ledger::{history::Resolution, summary::Summary},
    model::{
        kind::Kind,
        properties::seeded,
        reason::{Notice, ReasonCode},
        rule::Rule,
    },
    rules::finding::{Subject, Timing},
    util::time,
};

const SAMPLE: &str = include_str!("format-1.json");
/// A ConfigMap's limit, less room for the summary.
const MOST_BYTES: usize = (1 << 20) - (32 << 10);
const DAY: Duration = Duration::from_hours(24);

fn sample() -> Ledger {
    Ledger::decode(SAMPLE).unwrap()
}

fn at(wait: Duration) -> Timestamp {
    time::after("2026-01-05T00:00:00.123456789Z".parse().unwrap(), wait)
}

fn uid(n: usize) -> String {
    format!("{n:036}")
}

/// With the longest names, and as much text as is ever kept, in the widest characters.
fn largest(rule: Rule, kind: Kind, n: usize) -> (String, Entry) {
    let (name, seen) = ("n".repeat(253), at(Duration::from_secs(n as u64)));
    let codes =
        ErrorCodes::of(&Notice { azure_code: Some("𝕏".repeat(80)), ..ReasonCode::UnreadableResponse.with("") });
    let attempts =
        Attempts {
            count: u32::MAX, last: seen, retry_at: seen, accepted: false, error: Some("𝕏".repeat(240)), codes
        };
    let entry = Entry {
        rule,
        subject: Subject { kind, name: name.clone(), uid: uid(n), pool: Some("p".repeat(63)) },
        first_seen: seen,
        deletes: Some(Kind::Nic),
        exemption: Some(Exemption::Kept(format!("nodeclaim-guard/keep is on NodeClaim {name}: {}", "𝕏".repeat(400)))),
        fell_due: Some(seen),
        at_breaker: Some(seen),
        is_urgent: false,
        attempts: Some(attempts),
        unconfirmed_at: Some(seen),
        timing: Timing { short_grace: Some(DAY), not_before: Some(seen), last_heartbeat: Some(seen) },
        holds_no_data: true,
        had_unlisted_vm: true,
    };
    (format!("{rule}/{}/{}", uid(n), uid(n)), entry)
}

/// Forty days on each of which a finding of every rule ended in every way.
fn long_history() -> History {
    let mut history = History::default();
    for now in (0..40).map(|day| at(DAY * day)) {
        history.advance(now);
        for (rule, resolution) in
            Rule::acting().flat_map(|rule| Resolution::ALL.iter().map(move |resolution| (rule, *resolution)))
        {
            history.fell_due(rule, now);
            history.ended(&Entry { fell_due: Some(now), ..largest(rule, Kind::Nic, 0).1 }, resolution, now);
        }
    }
    history
}

/// Whether all that `old` says is in `new` too. A later version may add fields.
fn is_within(old: &Value, new: &Value) -> bool {
    match old {
        Value::Object(fields) => fields.iter().all(|(key, old)| new.get(key).is_some_and(|new| is_within(old, new))),
        _ => old == new,
    }
}

#[test]
fn a_ledger_of_format_1_opens_whole() {
    let written = sample().encode();
    assert!(is_within(&serde_json::from_str(SAMPLE).unwrap(), &serde_json::from_str(&written).unwrap()), "{written}");
    assert_eq!(Ledger::decode(&written), Ok(sample()));
}

#[test]
fn a_summary_of_format_1_opens_whole() {
    let sample = include_str!("summary-1.json");
    let written = Summary::decode(sample).unwrap().encode();
    assert!(is_within(&serde_json::from_str(sample).unwrap(), &serde_json::from_str(&written).unwrap()), "{written}");
}

#[test]
fn the_fields_that_were_added_to_format_1_open_whole() {
    let (ledger, summary) = (include_str!("format-1-additions.json"), include_str!("summary-1-additions.json"));
    let written = [Ledger::decode(ledger).unwrap().encode(), Summary::decode(summary).unwrap().encode()];
    for (sample, written) in [ledger, summary].into_iter().zip(written) {
        assert!(is_within(&sample.parse().unwrap(), &written.parse().unwrap()), "{written}");
    }
}

#[test]
fn a_newer_format_is_refused_whatever_it_holds() {
    assert_eq!(Ledger::decode(r#"{"findings": "of another type", "format": 2}"#), Err(Unreadable::Newer(2)));
}

#[test]
fn a_ledger_that_names_no_usable_format_is_damaged() {
    for text in ["", "{}", r#"{"format": 0}"#, r#"{"format": "1"}"#, r#"{"format": 1, "findings": 7}"#] {
        assert!(matches!(Ledger::decode(text), Err(Unreadable::Damaged(_))), "{text}");
    }
}

#[test]
fn an_error_gives_a_position_only_if_that_is_in_the_stored_text() {
    let damaged = |why: &str| Err(Unreadable::Damaged(why.to_owned()));
    assert_eq!(
        Ledger::decode(r#"{"findings":7,"format":1}"#),
        damaged("invalid type: integer `7`, expected a map at line 1 column 13")
    );
    assert_eq!(
        Ledger::decode(r#"{"added":[],"findings":7,"format":1}"#),
        damaged("invalid type: integer `7`, expected a map")
    );
}

#[test]
fn no_entry_is_larger_than_those_that_always_fit() {
    let (key, entry) = largest(Rule::StalledTermination, Kind::Nic, 0);
    assert!(
        (key.len() + serde_json::to_vec(&entry).unwrap().len() + added_names::EXTRA_BYTES) * ALWAYS_FIT
            <= FINDINGS_BYTES
    );
}

/// The numbers of the findings that a full ledger keeps. The lower a number, the older the finding.
fn kept(findings: impl Iterator<Item = (Rule, usize)>, edit: impl Fn(&mut Entry)) -> Vec<usize> {
    let plain = |(rule, n)| {
        let (key, entry) = largest(rule, Kind::Nic, n);
        let mut entry = Entry { exemption: None, attempts: None, ..entry };
        if n < 3000 {
            edit(&mut entry);
        }
        (key, entry)
    };
    let mut ledger = Ledger { findings: findings.map(plain).collect(), ..Ledger::default() };
    ledger.trim_to_fit();
    let mut numbers = Vec::from_iter(ledger.findings.values().map(|entry| entry.subject.uid.parse().unwrap()));
    numbers.sort_unstable();
    numbers
}

#[test]
fn in_a_full_ledger_newer_findings_wait_and_no_rule_crowds_out_another() {
    let (reports, disks) = ((0..10).map(|n| (Rule::BlockedDrain, n)), (10..3000).map(|n| (Rule::OrphanDisk, n)));
    let newer = [(Rule::OrphanVm, 3000), (Rule::OrphanNic, 3001), (Rule::StuckFinalizer, 3002)];
    let kept = kept(reports.chain(disks).chain(newer), |_| ());
    assert!((ALWAYS_FIT..2000).contains(&kept.len()));
    assert_eq!(kept, Vec::from_iter((10..7 + kept.len()).chain(3000..3003)));
}

#[test]
fn findings_that_are_kept_or_always_fail_make_room_for_a_newer_one_of_their_rule() {
    let nics = || (0..=3000).map(|n| (Rule::OrphanNic, n));
    let worst = largest(Rule::OrphanNic, Kind::Nic, 0).1;
    assert!(!kept(nics(), |_| ()).contains(&3000));
    assert!(kept(nics(), |entry| entry.exemption = worst.exemption.clone()).contains(&3000));
    assert!(kept(nics(), |entry| entry.attempts = worst.attempts.clone()).contains(&3000));
}

#[test]
fn history_keeps_thirty_days_and_the_latest_cases_of_each_resolution() {
    let history = long_history();
    assert_eq!(history.since, Some(at(DAY * 9)));
    // Today, and the thirty days before it.
    assert_eq!(history.by_rule()[&Rule::OrphanNic].healthy, 31);
    for cases in Resolution::ALL.iter().map(|resolution| &history.cases[resolution]) {
        assert_eq!((cases.len(), cases.back().unwrap().due_at), (20, time::whole_seconds(at(DAY * 39))));
    }
}

#[test]
fn history_forgets_what_is_old_even_if_nothing_new_happens() {
    let mut history = long_history();
    history.advance(at(DAY * 71));
    assert!(history.by_rule().is_empty() && history.cases.values().all(|cases| cases.is_empty()));
}

fn timestamp() -> impl Strategy<Value = Timestamp> {
    (0..Timestamp::MAX.as_nanosecond()).prop_map(|nanos| Timestamp::from_nanosecond(nanos).unwrap())
}

prop_compose! {
    fn entry()(
        rule in select(Rule::ALL), kind in select(Kind::ALL), name: String, uid: String, pool: Option<String>,
        first_seen in timestamp(), deletes in prop::option::of(select(Kind::ALL)), kept: (Option<String>, bool),
        fell_due in prop::option::of(timestamp()), attempts: Option<(u32, bool, Option<String>)>, last in timestamp(),
    ) -> Entry {
        let attempts =
            attempts.map(|(count, accepted, error)| Attempts { count, last, retry_at: first_seen, accepted, error, codes: ErrorCodes::default() });
        let (kept, is_urgent) = kept;
        let (subject, exemption) = (Subject { kind, name, uid, pool }, kept.map(Exemption::Kept));
        Entry {
            rule, subject, first_seen, deletes, exemption, fell_due, at_breaker: fell_due, is_urgent, attempts,
            unconfirmed_at: fell_due, timing: Timing { short_grace: fell_due.map(|_| DAY), not_before: fell_due, last_heartbeat: fell_due },
            holds_no_data: is_urgent, had_unlisted_vm: !is_urgent,
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn what_is_written_is_read_back(sweeps: usize, findings in prop::collection::btree_map(".*", entry(), 0..4)) {
        let ledger = Ledger { sweeps, findings, ..sample() };
        prop_assert_eq!(Ledger::decode(&ledger.encode()), Ok(ledger));
    }

    #[test]
    fn a_ledger_that_is_cut_off_is_damaged(length in 0..SAMPLE.trim_end().len()) {
        prop_assert!(matches!(Ledger::decode(&SAMPLE[..length]), Err(Unreadable::Damaged(_))));
    }

    #[test]
    fn a_mangled_ledger_is_refused_or_can_be_written_again(
        start in 0..SAMPLE.len(), length in 0..4usize, noise in r#"[0-9]{0,22}|[-"{}\[\],:\\eé ]{0,3}"#,
    ) {
        let mut text = SAMPLE.to_owned();
        text.replace_range(start..SAMPLE.len().min(start + length), &noise);
        if let Ok(mut ledger) = Ledger::decode(&text) {
            ledger.history.advance(at(Duration::from_mins(1)));
            prop_assert_eq!(Ledger::decode(&ledger.encode()), Ok(ledger));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, ..seeded() })]

    /// Our rate limit allows 6,000 deletes in the breaker's hour.
    #[test]
    fn any_number_of_findings_fit_in_a_config_map(findings in 0..1500usize, deletions in 0..=6000usize) {
        let mut ledger = Ledger { history: long_history(), ..sample() };
        ledger.findings.extend((0..findings).map(|n| largest(Rule::StalledTermination, Kind::NodeClaim, n)));
        ledger.deletions.extend((0..deletions).map(|n| (format!("orphan-disk/{}", uid(n)), at(Duration::from_mins(1)))));
        ledger.trim_to_fit();
        prop_assert!(ledger.encode().len() <= MOST_BYTES, "{} bytes", ledger.encode().len());
    }
}
