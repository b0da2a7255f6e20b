//! `orphan-disk`: an OS disk of ours has outlived its VM.

use std::time::Duration;

use super::shared::leftover;
use crate::{
    facts::Facts,
    model::{azure::Disk, ownership::Owned},
    rules::{
        finding::{Cost, Problem},
        spec::{Backoff, Breaker, Check, Effect, EnforcedBy, Found, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "leaked",
    effect: Effect::Act {
        checks: &[Check::DeleteDisk(disk)],
        grace: Duration::from_mins(30),
        breaker: Breaker::Counted,
        pool_backoff: Backoff::DoesNotApply,
        enforced_by: EnforcedBy::Name,
    },
};

fn disk(disk: &Disk, facts: &Facts<'_>) -> Found<(Problem, Owned)> {
    let Some(Ok(owned)) = leftover::disk(disk, facts)? else { return Ok(None) };
    let problem = Problem::new("This OS disk is not attached, and no VM, Machine or NodeClaim refers to it.");
    Ok(Some((Problem { cost: Some(Cost::DiskGib(disk.gib)), ..problem }, owned)))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let leaked = || Scenario::healthy().only_nic_and_disk();
        check(
            Rule::OrphanDisk,
            [
                ("nothing refers to it", leaked(), Acts),
                ("it is attached", leaked().disk(|disk| disk.unattached = false), Nothing),
                ("it is a data disk", leaked().disk(|disk| disk.is_os_disk = false), Nothing),
                ("a PersistentVolume refers to it", leaked().disk_is_persistent_volume(), Nothing),
                ("it is another cluster's", leaked().disk(|disk| disk.tags.cluster = Name::new("prod-2")), Nothing),
                ("it is kept", leaked().disk(|disk| disk.tags.keep = reason()), Protected(Kept)),
                ("VMs cannot be listed", leaked().lists_fail(&[Kind::Vm]), CannotTell),
            ],
        );
    }
}
