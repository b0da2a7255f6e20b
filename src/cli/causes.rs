//! Groups findings by cause, in the words that `status` and `release` lead with. Pure.

use super::inquiry::lock_on;
use crate::{
    azure::access::Lock,
    model::{
        finding::{Exemption, Kind, Rule},
        reason::ReasonCode,
        text,
    },
    reaper::plan::{Hold, Item, Step},
};

pub struct Group<'a> {
    pub kind: Kind,
    /// Completes "3 claims are ...".
    pub phrase: String,
    /// Never empty.
    pub items: Vec<&'a Item>,
}

/// "1 claim is", "3 claims are".
pub fn so_many(count: usize, kind: Kind) -> String {
    format!("{} {}", text::count(count, kind.noun()), if count == 1 { "is" } else { "are" })
}

pub fn is_safe_to_release(item: &Item) -> bool {
    item.finding.rule == Rule::StuckFinalizer && item.finding.action.is_some() && item.finding.exemption.is_none()
}

fn condition(item: &Item, has_obstacle: bool) -> String {
    let cause = item.finding.cause.as_deref();
    let plain = match item.finding.rule {
        Rule::ScaleUpFrozen => "without a providerID, which freezes scale-up",
        Rule::StalledCreate => "past the timeout for a create",
        Rule::FailedCreate => {
            return format!(
                "waiting for a create that failed{}",
                cause.map(|code| format!(" ({code})")).unwrap_or_default()
            );
        }
        Rule::AbandonedCreate => "waiting for a create that Karpenter dropped",
        Rule::StuckFinalizer if is_safe_to_release(item) => "safe to release",
        Rule::StuckFinalizer => "stuck deleting",
        Rule::BlockedDrain => return format!("blocked by {}", cause.unwrap_or("a drain")),
        Rule::StalledTermination if has_obstacle => "drained",
        Rule::StalledTermination => "drained, with the VM still there",
        Rule::GhostNode => "left over from a VM that is gone",
        Rule::ForeignFinalizer => return format!("held by the finalizer {}", cause.unwrap_or("of someone else")),
        Rule::OrphanVm => "orphaned",
        Rule::UnclaimedNode => "running a Node with no claim",
        Rule::UninitializedNode => "billed for a Node that never became usable",
        Rule::StoppedVm => "backed by a stopped VM",
        Rule::MissingNode => "billed for a VM that has no Node",
        Rule::OrphanNic | Rule::OrphanDisk => "leaked",
        Rule::StandingOverride => "exempt from the gate",
        Rule::Unrecognised => "of a kind that we don't know",
    };
    plain.to_owned()
}

/// What stands between a finding and its action.
fn obstacle(item: &Item, locks: &[Lock]) -> Option<String> {
    let headline = |error: &str| error.split(':').next().unwrap_or_default().to_owned();
    Some(match (&item.step, lock_on(item, locks)) {
        (Step::Exempt(Exemption::Kept(_)), _) => "kept on purpose".to_owned(),
        (Step::Exempt(Exemption::Unsafe(_)), _) => match item.finding.exemption_code {
            Some(ReasonCode::DataDiskWouldBeDeleted) => "not deleted: Azure would delete a data disk too",
            Some(ReasonCode::MachineVmUnknown) => "not deleted: the Machine does not name its VM",
            Some(ReasonCode::NotOwned) => "not ours to delete",
            _ => "not safe to delete",
        }
        .to_owned(),
        (_, Some(lock)) => format!("blocked by the lock {}", lock.name()),
        (Step::Retry { error: Some(error), .. }, _) if error.contains("ScopeLocked") => "blocked by a lock".to_owned(),
        (Step::Retry { error: Some(error), .. } | Step::Hold(Hold::Refusal { error, .. }), _) => {
            format!("refused: {}", headline(error))
        }
        (Step::Hold(Hold::Evidence(_)), _) => "not checked this time".to_owned(),
        (Step::Hold(Hold::Pause(_)), _) => "held by the pause".to_owned(),
        (Step::Hold(Hold::Brake { .. }), _) => "held by the brake".to_owned(),
        (Step::Hold(Hold::Breaker(_)), _) => "held by the breaker".to_owned(),
        (Step::Hold(Hold::Doubt(_)), _) => "perhaps another cluster's".to_owned(),
        _ => return None,
    })
}

pub fn phrase(item: &Item, locks: &[Lock]) -> String {
    obstacle(item, locks)
        .map_or_else(|| condition(item, false), |obstacle| format!("{}, but {obstacle}", condition(item, true)))
}

/// Worst rule first, and within a rule the largest group first.
pub fn group<'a>(items: &'a [Item], locks: &[Lock]) -> Vec<Group<'a>> {
    let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
    for item in items {
        groups.entry((item.finding.rule, item.finding.subject.kind, phrase(item, locks))).or_default().push(item);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|((rule, ..), items)| (*rule, std::cmp::Reverse(items.len())));
    groups.into_iter().map(|((_, kind, phrase), items)| Group { kind, phrase, items }).collect()
}
