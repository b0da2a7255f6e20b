use std::{collections::BTreeMap, time::Duration};

use base64::prelude::*;
use proptest::prelude::*;

use super::{format::Unreadable, *};
use crate::{
    fixture::{Kind, NOW, ReasonCode, ago, ahead},
    model::properties::seeded,
};

fn entry(name: &str, user: &str, what: What, at: Timestamp) -> Entry {
    let actor = Actor { name: user.to_owned(), via: Via::Gate };
    Entry::new(at, (Kind::NodeClaim, name, name), actor, what, ReasonCode::VmExists.with(format!("seen at {at}")))
}

fn denial(name: &str, at: Timestamp) -> Entry {
    entry(name, "script", What::Denied, at)
}

fn stored(entries: impl IntoIterator<Item = Entry>) -> BTreeMap<String, String> {
    format::append(&BTreeMap::new(), entries.into_iter().collect(), NOW).unwrap()
}

#[test]
fn a_repeat_is_counted_in_whatever_order_it_arrives() {
    let others = [denial("b", ago(2)), entry("a", "another", What::Denied, ago(2))];
    let history = History::from_iter([ago(5), ago(1), ago(9)].map(|at| denial("a", at)).into_iter().chain(others));
    let repeated = Entry { count: 3, first_at: ago(9), ..denial("a", ago(1)) };
    assert_eq!((history.len(), history.entries().pop()), (3, Some(&repeated)));
}

#[test]
fn an_event_is_not_counted_a_second_time() {
    let mut history = History::from_iter([denial("a", ago(9)), denial("a", ago(5))]);
    history.add_events(vec![denial("a", ago(9)), denial("a", ago(5)), denial("a", ago(1)), denial("b", ago(9))]);
    assert_eq!(Vec::from_iter(history.entries().iter().map(|it| it.count)), [1, 3]);
}

#[test]
fn the_newest_two_thousand_entries_of_thirty_days_are_kept() {
    let read = |entries: Vec<Entry>| format::decode(&stored(entries)).unwrap();
    let day = 24 * 60;
    assert_eq!(
        read(vec![denial("a", ago(30 * day + 1)), denial("b", ago(30 * day))]).entries(),
        [&denial("b", ago(30 * day))]
    );

    let many = (0..2_100).map(|age| denial(&format!("n{age}"), ago(age))).chain([denial("wrong-clock", ahead(day))]);
    let history = read(many.collect());
    let entries = history.entries();
    assert_eq!((entries.len(), entries[0].name.as_str(), entries[1_999].name.as_str()), (2_000, "n1999", "n0"));
}

#[test]
fn a_full_history_and_as_many_new_entries_merge_into_the_newest_of_both() {
    let every_second = |from: u64| (0..2_000).map(move |n| denial(&format!("n{}", from + 2 * n), ago(from + 2 * n)));
    let repeat = denial("n3999", NOW);
    let new = History::from_iter(every_second(2).take(1_999).chain([repeat.clone()]));
    let history = format::decode(&format::append(&stored(every_second(1)), new, NOW).unwrap()).unwrap();

    let newest = Vec::from_iter((1..2_000).rev().map(|age| denial(&format!("n{age}"), ago(age))));
    let counted = Entry { count: 2, first_at: ago(3_999), ..repeat };
    assert_eq!(history.entries(), Vec::from_iter(newest.iter().chain([&counted])));
}

#[test]
fn entries_that_do_not_compress_still_fit_in_a_config_map() {
    let mut rng = fastrand::Rng::with_seed(1);
    let noisy = (0..700).map(|age| Entry {
        why: ReasonCode::VmExists.with(String::from_iter((0..1_400).map(|_| rng.alphanumeric()))),
        ..denial(&format!("n{age}"), ago(age))
    });
    let data = stored(noisy);
    assert!(data["entries"].len() <= 500 << 10);
    assert_eq!(format::decode(&data).unwrap().entries().last().unwrap().name, "n0");
}

#[test]
fn several_actions_on_one_object_reclaim_its_resources_once() {
    let vm = Resources { vms: 1, vcpus: 4, ..Resources::default() };
    let acted = |name, what| Entry { reclaimed: vm, ..entry(name, "reaper", what, NOW) };
    let history = History::from_iter([
        acted("a", What::Deleted),
        acted("a", What::Deleted),
        acted("a", What::Released),
        acted("b", What::Deleted),
    ]);
    assert_eq!(history.reclaimed().to_string(), "2 VMs, 8 vCPUs");
}

#[test]
fn would_be_denials_are_summed_by_user() {
    let would = |name, user| entry(name, user, What::WouldDeny, NOW);
    let history = History::from_iter([
        would("a", "ci"),
        would("a", "script"),
        would("a", "script"),
        would("b", "script"),
        denial("c", NOW),
    ]);
    let summed = Vec::from_iter(history.would_deny().iter().map(|it| (it.user, it.count, it.objects)));
    assert_eq!(summed, [("script", 3, 2), ("ci", 1, 1)]);
}

#[test]
fn a_newer_format_is_not_overwritten_and_damaged_entries_are_set_aside() {
    let new = || History::from_iter([denial("a", NOW)]);
    let newer = BTreeMap::from([("format".to_owned(), "2".to_owned())]);
    assert_eq!(format::append(&newer, new(), NOW), Err(Unreadable::Newer("2".to_owned())));

    let good = BASE64_STANDARD.decode(&stored([denial("b", NOW)])["entries"]).unwrap();
    // The checksum is in the last 8 bytes, so that damage shows only after the entry has been read.
    let wrong_checksum = [&good[..good.len() - 8], &[0; 8]].concat();
    for gzip in [&good[..30], &wrong_checksum] {
        let damaged = BTreeMap::from([("entries".to_owned(), BASE64_STANDARD.encode(gzip))]);
        let written = format::append(&damaged, new(), NOW).unwrap();
        assert_eq!(written["damaged"], damaged["entries"]);
        assert_eq!(format::decode(&written).unwrap().entries(), new().entries());
    }
}

#[test]
fn format_1_opens_whole() {
    let history = format::decode(&serde_json::from_str(include_str!("history-1.json")).unwrap()).unwrap();
    let [action, denial] = history.entries()[..] else { panic!("{history:?}") };
    assert_eq!((&action.actor, action.what, action.reclaimed.vcpus), (&Actor::reaper(), What::Deleted, 4));
    assert_eq!(
        (action.why.request.request_id.as_deref(), action.why.azure_code.as_deref()),
        (Some("r-1"), Some("AllocationFailed"))
    );
    assert_eq!((denial.count, time::between(denial.first_at, denial.at)), (12, Duration::from_mins(10)));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_changed_byte_causes_no_panic(at: prop::sample::Index, new in "[A-Za-z0-9+/=]") {
        let mut data = stored([denial("a", NOW)]);
        let entries = data.get_mut("entries").unwrap();
        let at = at.index(entries.len());
        entries.replace_range(at..=at, &new);
        let written = format::append(&data, History::from_iter([denial("b", NOW)]), NOW).unwrap();
        prop_assert!(format::decode(&written).unwrap().entries().contains(&&denial("b", NOW)));
    }
}
