//! What the operator has chosen: modes, waits and limits.

use std::{collections::BTreeMap, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{
    Mode,
    finding::Rule,
    time::{mins, secs},
};

/// The ledger keeps a copy, so that `status` can say what the installed reaper will do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Policy {
    pub modes: BTreeMap<Rule, Mode>,
    /// Where they differ from the rule's own.
    pub graces: BTreeMap<Rule, Duration>,
    pub settle: Duration,
    pub create_timeout: Duration,
    pub launch_timeout: Duration,
    pub backoff: Duration,
    pub inventory_every: Duration,
    pub sweep_timeout: Duration,
    pub max_deletions: Option<MaxDeletions>,
    /// How long a drain must have lasted before we print a command that overrides what blocks it.
    #[serde(skip)]
    pub offer_force_after: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            modes: BTreeMap::new(),
            graces: BTreeMap::new(),
            settle: mins(2),
            // Each is a minute past Karpenter's own.
            create_timeout: mins(16),
            launch_timeout: mins(6),
            backoff: mins(1),
            inventory_every: mins(1),
            sweep_timeout: mins(3),
            max_deletions: None,
            offer_force_after: mins(60),
        }
    }
}

impl Policy {
    pub fn enforces(&self, rule: Rule) -> bool {
        self.modes.get(&rule) == Some(&Mode::Enforce)
    }

    pub fn grace(&self, rule: Rule) -> Option<Duration> {
        rule.default_grace().map(|default| self.graces.get(&rule).copied().unwrap_or(default))
    }

    /// Applies `--mode`. Deleting disks has to be asked for by name.
    pub fn set_modes(&mut self, given: &[ForRule<Mode>]) {
        let covers = |rule, mode| rule != Rule::OrphanDisk || mode == Mode::Observe;
        self.modes.extend(ForRule::resolve(given, covers));
    }

    pub fn set_graces(&mut self, given: &[ForRule<Duration>]) {
        self.graces.extend(ForRule::resolve(given, |_, _| true));
    }

    /// The wait after so many attempts. It doubles up to 32 times the first.
    pub fn backoff_after(&self, attempts: u32) -> Duration {
        self.backoff.saturating_mul(1 << attempts.saturating_sub(1).min(5))
    }

    pub fn max_deletions(&self, claims: usize) -> usize {
        match self.max_deletions {
            None => (claims / 10).max(5),
            Some(MaxDeletions::Count(count)) => count,
            Some(MaxDeletions::Percent(percent)) => claims.saturating_mul(percent) / 100,
        }
    }

    /// How long each step of a sweep may go on starting calls, so that one slow step leaves time for the rest.
    pub fn time_for_lists(&self) -> Duration {
        self.sweep_timeout / 2
    }

    pub fn time_for_reads(&self) -> Duration {
        (self.sweep_timeout / 6).min(secs(20))
    }

    pub fn time_for_actions(&self) -> Duration {
        (self.sweep_timeout / 5).min(secs(35))
    }
}

/// `[RULE=]VALUE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForRule<T> {
    pub rule: Option<Rule>,
    pub value: T,
}

impl<T: Copy> ForRule<T> {
    pub fn parse(input: &str, value: impl Fn(&str) -> Result<T, String>) -> Result<Self, String> {
        let Some((name, rest)) = input.split_once('=') else { return Ok(Self { rule: None, value: value(input)? }) };
        match name.parse::<Rule>() {
            Ok(rule) if !rule.acts() => Err(format!("{rule} only reports, so it has no mode and no grace")),
            Ok(rule) => Ok(Self { rule: Some(rule), value: value(rest)? }),
            Err(_) => {
                let rules: Vec<_> = Rule::acting().map(Rule::as_str).collect();
                Err(format!("{:?} is not one of: {}", name.trim(), rules.join(", ")))
            }
        }
    }

    /// A value for one rule beats the value for all, in whichever order they were given.
    fn resolve(given: &[Self], covers: impl Fn(Rule, T) -> bool) -> impl Iterator<Item = (Rule, T)> {
        let last = move |rule| given.iter().rfind(|one| one.rule == rule).map(|one| one.value);
        Rule::acting()
            .filter_map(move |rule| Some((rule, last(Some(rule)).or(last(None).filter(|all| covers(rule, *all)))?)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MaxDeletions {
    Count(usize),
    /// Of the claims.
    Percent(usize),
}

impl FromStr for MaxDeletions {
    type Err = String;

    fn from_str(input: &str) -> Result<Self, String> {
        let text = input.trim();
        match text.strip_suffix('%') {
            Some(percent) => percent.trim().parse().map(Self::Percent),
            None => text.parse().map(Self::Count),
        }
        .map_err(|_| format!("{text:?} is neither a whole number nor a share of the claims: write it like 20 or 15%"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enforced(modes: &[&str]) -> Vec<Rule> {
        let mut policy = Policy::default();
        policy.set_modes(&modes.iter().map(|mode| ForRule::parse(mode, str::parse).unwrap()).collect::<Vec<_>>());
        Rule::acting().filter(|rule| policy.enforces(*rule)).collect()
    }

    #[test]
    fn disks_are_deleted_only_when_asked_for_by_name() {
        assert_eq!(enforced(&[]), []);
        assert_eq!(enforced(&["enforce"]), Rule::acting().filter(|rule| *rule != Rule::OrphanDisk).collect::<Vec<_>>());
        assert_eq!(enforced(&[" Orphan_Disk = ENFORCE\n"]), [Rule::OrphanDisk]);
    }

    #[test]
    fn a_mode_for_one_rule_wins_in_any_order() {
        assert_eq!(enforced(&["orphan-nic=enforce", "observe"]), [Rule::OrphanNic]);
        assert!(!enforced(&["orphan-vm=observe", "enforce"]).contains(&Rule::OrphanVm));
    }

    #[test]
    fn the_breaker_allows_the_larger_of_five_and_a_tenth() {
        assert_eq!([0, 59, 60, 5000].map(|claims| Policy::default().max_deletions(claims)), [5, 5, 6, 500]);
    }
}
