//! Our share of the rate limits that Karpenter also needs. Pure: the time is passed in.

use std::{num::NonZeroUsize, time::Duration};

use jiff::Timestamp;
use lru::LruCache;

use crate::model::{
    calls::{Limit, Operation, Spent},
    failure::{Cause, Failure},
    id::Name,
    time::{self, mins, secs},
};

/// The per cent of a shared limit that the rates below add up to.
const PROMISED_SHARE: u32 = 20;
const VMS_TRACKED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// Sent, and not yet counted in an answer.
const READS_IN_FLIGHT: u32 = 40;
const ONE_VM: Rate = Rate { per_minute: 4, burst: 4 };
/// A `Retry-After` beyond this is more likely a fault than a wish.
const LONGEST_THROTTLE: Duration = mins(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Gate,
    Reaper,
}

/// What one process may spend.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub role: Role,
    /// Per cent of each shared limit, for two gates and a reaper together.
    pub share: u32,
}

#[derive(Clone, Copy)]
struct Rate {
    per_minute: u32,
    burst: u32,
}

impl Rate {
    fn interval(self) -> Duration {
        mins(1) / self.per_minute.max(1)
    }

    /// When the bucket would be full again after one more call, and how long that call must wait.
    fn draw(self, refilled_at: Option<Timestamp>, now: Timestamp) -> (Timestamp, Duration) {
        let next = time::after(refilled_at.unwrap_or(now).max(now), self.interval());
        (next, time::between(now, next).saturating_sub(self.interval() * self.burst.max(1)))
    }
}

impl Allowance {
    /// A fifth of Azure's figure, less what the lists use (see [`Self::rest_after`]), split among the processes.
    fn rate(self, limit: Limit) -> Rate {
        let (per_minute, burst) = match (limit, self.role) {
            // Our identity's own limit. It is not shared, but ARM would throttle us past it.
            (Limit::IdentityReads, Role::Gate) => return Rate { per_minute: 600, burst: 100 },
            (Limit::IdentityReads, Role::Reaper) => return Rate { per_minute: 1200, burst: 200 },
            (Limit::VmReads, Role::Gate) => (500, 500),
            (Limit::VmReads, Role::Reaper) => (600, 600),
            (Limit::ComputeDeletes, _) => (100, 100),
            (Limit::NetworkReads, _) => (200, 200),
            (Limit::NetworkDeletes, _) => (40, 40),
            (Limit::Machines, Role::Gate) => (2, 6),
            (Limit::Machines, Role::Reaper) => (5, 10),
        };
        Rate {
            per_minute: per_minute * self.share / PROMISED_SHARE,
            burst: (burst * self.share / PROMISED_SHARE).max(2),
        }
    }

    pub fn vm_reads_a_minute(self) -> u32 {
        self.rate(Limit::VmReads).per_minute
    }

    /// How long to leave a list alone after reading so many pages of it. A list is of use only when whole, so it
    /// is paid for afterwards and not page by page.
    pub fn rest_after(self, list: Operation, pages: u32) -> Duration {
        let pages_per_minute = match list {
            Operation::ListNics => 200,
            Operation::ListMachines => 3,
            _ => 60,
        };
        mins(1).saturating_mul(pages).saturating_mul(PROMISED_SHARE) / (pages_per_minute * self.share.max(1))
    }
}

fn limits(operation: Operation) -> &'static [Limit] {
    use Operation::*;
    match operation {
        GetVm | GetDisk => &[Limit::IdentityReads, Limit::VmReads],
        GetNic => &[Limit::IdentityReads, Limit::NetworkReads],
        GetMachine => &[Limit::IdentityReads, Limit::Machines],
        ListVms | ListNics | ListDisks | ListMachines | ListAccess => &[Limit::IdentityReads],
        DeleteVm | DeleteDisk => &[Limit::ComputeDeletes],
        DeleteNic => &[Limit::NetworkDeletes],
        DeleteMachine => &[Limit::Machines],
    }
}

pub struct Budget {
    allowance: Allowance,
    spent: Spent,
    vms: LruCache<Name, Timestamp>,
    /// Until when Azure has throttled the reads of single VMs.
    throttled_vms: LruCache<Name, Timestamp>,
}

impl Budget {
    pub fn new(allowance: Allowance) -> Self {
        let [vms, throttled_vms] = [(); 2].map(|()| LruCache::sparse(VMS_TRACKED));
        Self { allowance, spent: Spent::default(), vms, throttled_vms }
    }

    /// How long the call would have to wait, if that is no longer than `patience`.
    pub fn check(
        &self,
        operation: Operation,
        vm: Option<&Name>,
        patience: Duration,
        now: Timestamp,
    ) -> Result<Duration, Failure> {
        let of_vm = vm.and_then(|vm| self.throttled_vms.peek(vm));
        let throttled =
            self.spent.throttled_until.get(&operation).max(of_vm).map(|until| (until, time::between(now, *until)));
        if let Some((until, _)) = throttled.filter(|(_, wait)| *wait > patience) {
            let detail = format!("its Retry-After for {operation} ends at {}", time::whole(*until));
            return Err(Failure::new(Cause::Throttled, "Azure throttled us (429)", detail));
        }
        let shared = limits(operation).iter().map(|limit| self.draw(*limit, now).1);
        let own = vm.map(|vm| ONE_VM.draw(self.vms.peek(vm).copied(), now).1);
        match shared.chain(own).chain(throttled.map(|(_, wait)| wait)).max().unwrap_or_default() {
            wait if wait <= patience => Ok(wait),
            _ => Err(paced()),
        }
    }

    /// Whether a delete could go at once, after its last look. Only a Machine's look draws on the delete's own limit,
    /// and would otherwise take each token as it comes, for ever.
    pub fn affords(&self, delete: Operation, vm: Option<&Name>, now: Timestamp) -> Result<(), Failure> {
        self.check(delete, vm, Duration::ZERO, now)?;
        let after_look = self.draw(Limit::Machines, now).0;
        let wait = self.allowance.rate(Limit::Machines).draw(Some(after_look), now).1;
        if delete != Operation::DeleteMachine || wait.is_zero() { Ok(()) } else { Err(paced()) }
    }

    /// As [`Self::check`], and pays for the call.
    pub fn take(
        &mut self,
        operation: Operation,
        vm: Option<&Name>,
        patience: Duration,
        now: Timestamp,
    ) -> Result<Duration, Failure> {
        let wait = self.check(operation, vm, patience, now)?;
        for limit in limits(operation) {
            self.spent.refilled_at.insert(*limit, self.draw(*limit, now).0);
        }
        if let Some(vm) = vm {
            self.vms.put(vm.clone(), ONE_VM.draw(self.vms.peek(vm).copied(), now).0);
        }
        Ok(wait)
    }

    fn draw(&self, limit: Limit, now: Timestamp) -> (Timestamp, Duration) {
        self.allowance.rate(limit).draw(self.spent.refilled_at.get(&limit).copied(), now)
    }

    /// Azure has said how many reads our identity has left. Another process may have used them, as when a person runs
    /// one command after another.
    pub fn heed(&mut self, reads_left: u32, now: Timestamp) {
        let rate = self.allowance.rate(Limit::IdentityReads);
        let used = rate.burst.saturating_sub(reads_left.saturating_sub(READS_IN_FLIGHT));
        raise(
            self.spent.refilled_at.entry(Limit::IdentityReads).or_default(),
            time::after(now, rate.interval() * used),
        );
    }

    /// Honours a `Retry-After`: for one VM where only its own limit was hit, else for the whole operation.
    pub fn throttle(&mut self, operation: Operation, vm: Option<&Name>, wait: Duration, now: Timestamp) {
        let until = time::after(now, wait.min(LONGEST_THROTTLE));
        match vm {
            // Only the operation's throttle outlives the process, so a long one goes there.
            Some(vm) if wait <= mins(1) => {
                self.throttled_vms.put(vm.clone(), until);
                self.vms.put(vm.clone(), time::after(until, secs(45)));
            }
            _ => raise(self.spent.throttled_until.entry(operation).or_default(), until),
        }
    }

    pub fn spent(&self, now: Timestamp) -> Spent {
        let mut spent = self.spent.clone();
        spent.refilled_at.retain(|_, at| *at > now);
        spent.throttled_until.retain(|_, until| *until > now);
        spent
    }

    /// The earlier process may have had another clock, so nothing is taken further ahead than it could rightly be.
    pub fn resume(&mut self, earlier: &Spent, now: Timestamp) {
        for (limit, at) in &earlier.refilled_at {
            let rate = self.allowance.rate(*limit);
            let empty = time::after(now, rate.interval() * rate.burst);
            raise(self.spent.refilled_at.entry(*limit).or_default(), empty.min(*at));
        }
        for (operation, until) in &earlier.throttled_until {
            self.throttle(*operation, None, time::between(now, *until), now);
        }
    }
}

fn paced() -> Failure {
    Failure::new(Cause::Paced, "our share of Azure's rate limit is spent for now", "")
}

fn raise(time: &mut Timestamp, to: Timestamp) {
    *time = to.max(*time);
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

    fn budget(role: Role) -> Budget {
        Budget::new(Allowance { role, share: PROMISED_SHARE })
    }

    /// Calls a minute over an hour in which a new process starts each minute and takes all that it can.
    fn sustained(role: Role, operation: Operation) -> u32 {
        let (mut calls, mut spent) = (0, Spent::default());
        for minute in 0..60 {
            let mut budget = budget(role);
            let start = time::after(START, mins(minute));
            budget.resume(&spent, start);
            for now in (0..60).map(|second| time::after(start, secs(second))) {
                while budget.take(operation, None, Duration::ZERO, now).is_ok() {
                    calls += u32::from(minute >= 10);
                }
                spent = budget.spent(now);
            }
        }
        calls / 50
    }

    #[test]
    fn two_gates_and_a_reaper_use_a_fifth_of_each_shared_limit() {
        let all = |operation| 2 * sustained(Role::Gate, operation) + sustained(Role::Reaper, operation);
        assert_eq!(all(Operation::GetVm), 8000 / 5);
        assert_eq!(sustained(Role::Reaper, Operation::DeleteVm), 500 / 5);
        assert_eq!(sustained(Role::Reaper, Operation::DeleteNic), 1000 / 5 / 5);

        let allowance = budget(Role::Reaper).allowance;
        assert_eq!(allowance.rest_after(Operation::ListVms, 300 / 5), mins(1));
        assert_eq!(allowance.rest_after(Operation::ListMachines, 60 / 5 - all(Operation::GetMachine)), mins(1));
        let nic_pages = 10_000 / 5 / 5 - sustained(Role::Reaper, Operation::GetNic);
        assert_eq!(allowance.rest_after(Operation::ListNics, nic_pages), mins(1));
    }

    #[test]
    fn one_vm_is_read_four_times_a_minute() {
        let (mut budget, vm) = (budget(Role::Gate), Name::new("a"));
        let mut read =
            |vm: &Option<Name>, at| budget.take(Operation::GetVm, vm.as_ref(), Duration::ZERO, time::after(START, at));
        assert_eq!((0..9).filter(|_| read(&vm, secs(0)).is_ok()).count(), 4);
        assert!(read(&Name::new("b"), secs(0)).is_ok());
        assert_eq!((1..=60).filter(|second| read(&vm, secs(*second)).is_ok()).count(), 4);
    }

    #[test]
    fn a_retry_after_outlives_the_process_and_spares_other_operations() {
        let mut first = budget(Role::Reaper);
        first.throttle(Operation::ListVms, None, mins(20), START);
        let mut next = budget(Role::Reaper);
        next.resume(&first.spent(START), START);
        let check = |operation, at| next.check(operation, None, secs(2), time::after(START, at)).map_err(|no| no.cause);
        assert_eq!(check(Operation::ListVms, mins(19)), Err(Cause::Throttled));
        assert_eq!(check(Operation::ListVms, mins(20) - secs(1)), Ok(secs(1)), "a short wait is waited out");
        assert!(check(Operation::ListVms, mins(20)).is_ok() && check(Operation::GetVm, secs(0)).is_ok());
    }

    #[test]
    fn reads_that_another_process_has_used_are_not_spent_again() {
        let mut budget = budget(Role::Reaper);
        budget.heed(READS_IN_FLIGHT + 7, START);
        assert_eq!((0..200).filter(|_| budget.take(Operation::GetVm, None, Duration::ZERO, START).is_ok()).count(), 7);
    }

    #[test]
    fn machines_are_deleted_however_often_we_sweep_and_however_small_our_share() {
        for share in [1, PROMISED_SHARE] {
            let (mut budget, mut deleted) = (Budget::new(Allowance { role: Role::Reaper, share }), 0);
            for now in (0..3600).step_by(2).map(|second| time::after(START, secs(second))) {
                if budget.affords(Operation::DeleteMachine, None, now).is_ok() {
                    budget.take(Operation::GetMachine, None, Duration::ZERO, now).unwrap();
                    budget.take(Operation::DeleteMachine, None, Duration::ZERO, now).unwrap();
                    deleted += 1;
                }
            }
            assert!(deleted >= 30, "{deleted} at {share}%");
        }
    }

    #[test]
    fn one_throttled_vm_does_not_blind_us_to_the_others() {
        let (mut budget, vm) = (budget(Role::Gate), Name::new("a"));
        budget.throttle(Operation::GetVm, vm.as_ref(), secs(30), START);
        let may = |vm: &Option<Name>, at| {
            budget.check(Operation::GetVm, vm.as_ref(), Duration::ZERO, time::after(START, at)).is_ok()
        };
        assert!(!may(&vm, secs(29)) && may(&vm, secs(30)) && may(&Name::new("b"), secs(0)));
        let refusal = budget.check(Operation::GetVm, vm.as_ref(), Duration::ZERO, START).unwrap_err();
        assert_eq!(refusal.cause, Cause::Throttled, "Azure's refusal is not our own pacing");
    }
}
