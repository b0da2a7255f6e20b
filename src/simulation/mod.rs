//! A deterministic simulation that tries to break the promises in `docs/safety.md`.
//!
//! The real gate and the real reaper run in virtual time ([`harness`]) against a model of the cluster, Azure and
//! Karpenter ([`world`]), and only their two API clients are replaced. A seed chooses the model's starting state and
//! all its faults ([`history`]), and the judge checks every promise against the model's true state ([`judge`]).
//!
//! `SIM_HISTORIES=n` runs n histories, starting at the seed `SIM_SEED`.
//! `SIM_SEED` alone replays one history and prints its trace.

mod cleaning;
mod env;
mod fairness;
mod harness;
mod history;
mod judge;
mod recovery;
mod scripted;
mod world;

use std::{collections::BTreeMap, num::NonZero, ops::Range, thread};

use crate::{
    gate::verdict::Reason,
    model::rule::Rule,
    plan::clean::Ending,
    simulation::{
        env::{Fault, Feature, Mark, Tally},
        history::Acting,
        judge::KnownLimit,
        world::Mishap,
    },
};

const HISTORIES: u64 = 2_000;
const HISTORIES_OF_CLEAN: u64 = 1_000;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

#[derive(Default)]
struct Outcome {
    tally: Tally,
    /// For each breach of a promise, the seeds that caused it.
    breaches: BTreeMap<String, Vec<u64>>,
}

impl Outcome {
    fn add(mut self, other: Self) -> Self {
        other.tally.into_iter().for_each(|(mark, count)| *self.tally.entry(mark).or_default() += count);
        other.breaches.into_iter().for_each(|(breach, seeds)| self.breaches.entry(breach).or_default().extend(seeds));
        self
    }

    fn of(acting: Acting, seed: u64) -> Self {
        let history = history::run(acting, seed, false);
        // Print a breach at once, so that nobody has to wait for the end of a long run.
        history.breach.iter().for_each(|breach| println!("seed {seed}: {breach}"));
        Self { tally: history.tally, breaches: history.breach.into_iter().map(|breach| (breach, vec![seed])).collect() }
    }

    /// Runs the histories on all cores.
    fn of_all(acting: Acting, seeds: Range<u64>) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        thread::scope(|scope| {
            let share = |core| {
                seeds
                    .clone()
                    .skip(core)
                    .step_by(cores)
                    .map(|seed| Self::of(acting, seed))
                    .fold(Self::default(), Self::add)
            };
            let workers: Vec<_> = (0..cores).map(|core| scope.spawn(move || share(core))).collect();
            workers.into_iter().map(|worker| worker.join().unwrap()).fold(Self::default(), Self::add)
        })
    }

    fn assert_no_breach(&self) {
        let line = |(breach, seeds): (&String, &Vec<u64>)| {
            format!("{breach} (in {}; replay with SIM_SEED={})", seeds.len(), seeds.iter().min().unwrap())
        };
        let lines: Vec<_> = self.breaches.iter().map(line).collect();
        assert!(lines.is_empty(), "promises were broken:\n{}", lines.join("\n"));
    }
}

/// Everything that must occur in a run. If one of these never occurs, a pass says nothing about it.
fn expected() -> impl Iterator<Item = Mark> {
    let faults = Fault::ALL.iter().copied().map(Mark::Fault);
    let mishaps = Mishap::ALL.iter().copied().map(Mark::Mishap);
    let rules = Rule::of_reaper().map(|rule| if rule.acts() { Mark::Acted(rule) } else { Mark::Reported(rule) });
    let verdicts =
        Reason::ALL.iter().copied().filter(|reason| ![Reason::Unrelated, Reason::OutOfScope].contains(reason));
    let held = ["keep", "unsafe", "breaker", "pause"].map(Mark::Held);
    faults
        .chain(mishaps)
        .chain(Feature::ALL.iter().copied().filter(|feature| !feature.is_of_clean()).map(Mark::Drawn))
        .chain(rules)
        .chain(verdicts.map(Mark::Verdict))
        .chain(held)
        .chain([Mark::Accepted(KnownLimit::Race)])
}

fn run_histories(acting: Acting, usual_count: u64, expected: impl Iterator<Item = Mark>) {
    let (first, count) = (setting("SIM_SEED"), setting("SIM_HISTORIES"));
    if let (Some(seed), None) = (first, count) {
        let history = history::run(acting, seed, true);
        println!("{}", history.trace.join("\n"));
        return assert_eq!(history.breach, None);
    }
    let (first, count) = (first.unwrap_or(0), count.unwrap_or(usual_count));
    let outcome = Outcome::of_all(acting, first..first + count);
    println!("{count} histories:");
    outcome.tally.iter().for_each(|(mark, count)| println!("{count:>10} {mark:?}"));
    outcome.assert_no_breach();
    let missing: Vec<_> = expected.filter(|mark| !outcome.tally.contains_key(mark)).collect();
    assert!(count < usual_count || missing.is_empty(), "these occurred in no history: {missing:?}");
}

#[test]
fn no_history_breaks_a_promise() {
    run_histories(Acting::Reaper, HISTORIES, expected());
}

#[test]
fn no_clean_breaks_a_promise() {
    let features = Feature::ALL.iter().copied().filter(|feature| feature.is_of_clean()).map(Mark::Drawn);
    let rules = crate::plan::clean::teardown::rules().into_iter().chain([Rule::FailedCreate]).map(Mark::Acted);
    let endings = Ending::ALL.iter().copied().map(Mark::Cleaned);
    run_histories(Acting::Clean, HISTORIES_OF_CLEAN, features.chain(rules).chain(endings));
}

/// Each seed gives one of the few histories that fail when `tests/mutants` removes the named check.
/// After a change to the model a seed gives a different history. That script then says so, and finds a new seed.
#[test]
fn the_histories_that_need_a_rare_check_pass() {
    for (seed, check) in [
        (2191, "slow-clock"),
        (2966, "restored-unknown"),
        (4247, "heartbeat-moves"),
        (4269, "empty-is-proven"),
        (4548, "launch-restarts-grace"),
        (5208, "machine-vm-unknown"),
        (7939, "confirm-after-nodes"),
        (32809, "proof-after-registration"),
        (40534, "drained-volumes"),
        (74723, "second-cluster-pass"),
    ] {
        assert_eq!(history::run(Acting::Reaper, seed, false).breach, None, "{check}");
    }
}

#[test]
fn the_histories_with_a_rare_case_pass() {
    for (acting, seed, case) in [
        (Acting::Reaper, 113_084, "a create fails after its NodeClaim has registered"),
        (Acting::Reaper, 445_589, "the list lacks a VM, and nothing names its Machine's pool"),
        (Acting::Reaper, 841_759, "a disk has the keep tag, and the list of disks has failed"),
        (Acting::Clean, 2614, "an object's age counts in a look that cannot read the object"),
        (Acting::Clean, 3840, "a teardown acts only under its own rules"),
    ] {
        assert_eq!(history::run(acting, seed, false).breach, None, "{case}");
    }
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    for (acting, seed) in (0..20).flat_map(|seed| [(Acting::Reaper, seed), (Acting::Clean, seed)]) {
        let [first, again] = [0, 1].map(|_| history::run(acting, seed, true));
        assert!(first.trace == again.trace, "seed {seed} gave two histories");
        assert_eq!(first.tally, history::run(acting, seed, false).tally, "tracing changed seed {seed}");
        assert!(first.trace != history::run(acting, seed + 1, true).trace);
    }
}
