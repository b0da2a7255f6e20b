//! Long-running operations. They complete the next time the state is read, so no background timer is needed.

use std::time::{Duration, Instant};

use super::resources::{Failure, Power, Provisioning};
use super::state::State;

/// The outcome of creating a VM or Machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Create {
    Succeeds,
    /// It succeeds, but no Node ever joins.
    NeverJoins,
    /// It stays `Creating` until [`State::end_create`], or a delete.
    Hangs,
    /// The PUT of the NIC, which comes first, never ends.
    NicHangs,
    Fails(Failure),
    /// The PUT is refused for quota, which leaves the NIC reserved.
    Refused,
}

/// The outcome of deleting a VM or Machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delete {
    Succeeds,
    /// It stays `Deleting` until another delete succeeds.
    Hangs,
    Fails(Failure),
}

#[derive(Clone, Debug)]
pub(super) enum Status {
    InProgress,
    Succeeded,
    Failed(Failure),
    Canceled(Failure),
}

/// A VM, and the Machine through which it is reached, if any.
#[derive(Clone, Debug)]
pub(super) struct Instance {
    pub vm: String,
    pub machine: Option<String>,
}

#[derive(Debug)]
pub(super) enum Work {
    Create(Instance),
    Delete(Instance),
    CreateNic(String),
    DeleteNic(String),
    DeleteDisk(String),
}

struct Running {
    id: usize,
    work: Work,
    due: Option<Instant>,
    failure: Option<Failure>,
}

#[derive(Default)]
pub(super) struct Operations {
    running: Vec<Running>,
    statuses: Vec<Status>,
}

impl Operations {
    pub fn status(&self, id: usize) -> Option<&Status> {
        self.statuses.get(id)
    }

    /// Starts `work`. If `time` is `None`, the operation never ends.
    pub fn begin(&mut self, work: Work, time: Option<Duration>, failure: Option<Failure>) -> usize {
        let id = self.statuses.len();
        self.statuses.push(Status::InProgress);
        self.running.push(Running { id, work, due: time.map(|time| Instant::now() + time), failure });
        id
    }

    /// Ends the matching operations without doing their work.
    fn cut_short(&mut self, status: &Status, matching: impl Fn(&Work) -> bool) {
        for operation in self.running.extract_if(.., |operation| matching(&operation.work)) {
            self.statuses[operation.id] = status.clone();
        }
    }

    /// Cancels the matching operations, as Azure does when a delete arrives during the create of the same VM or NIC.
    pub fn preempt(&mut self, matching: impl Fn(&Work) -> bool) {
        let reason = Failure::new("OperationPreempted", "A more recent operation has preempted this one.");
        self.cut_short(&Status::Canceled(reason), matching);
    }
}

impl State {
    /// Ends a VM's hanging create at once. The create succeeds unless `failure` is given.
    pub fn end_create(&mut self, vm: &str, failure: Option<Failure>) {
        for operation in &mut self.operations.running {
            if matches!(&operation.work, Work::Create(instance) if instance.vm.eq_ignore_ascii_case(vm)) {
                (operation.due, operation.failure) = (Some(Instant::now()), failure.clone());
            }
        }
        self.advance();
    }

    pub(super) fn advance(&mut self) {
        let now = Instant::now();
        let is_due = |operation: &mut Running| operation.due.is_some_and(|due| due <= now);
        for operation in self.operations.running.extract_if(.., is_due).collect::<Vec<_>>() {
            self.operations.statuses[operation.id] =
                operation.failure.clone().map_or(Status::Succeeded, Status::Failed);
            self.complete(operation.work, operation.failure);
        }
    }

    fn complete(&mut self, work: Work, failure: Option<Failure>) {
        match (work, failure) {
            (Work::Create(instance), failure) => {
                let outcome = if failure.is_some() { Provisioning::Failed } else { Provisioning::Succeeded };
                if let Some(vm) = self.vms.get_mut(&instance.vm) {
                    vm.power = failure.is_none().then_some(Power::Running);
                }
                self.mark(&instance, outcome, failure);
            }
            (Work::Delete(instance), Some(failure)) => self.mark(&instance, Provisioning::Failed, Some(failure)),
            (Work::Delete(Instance { vm, machine }), None) => {
                self.remove_vm(&vm);
                if let Some(machine) = machine {
                    self.machines.remove(&machine);
                }
                self.operations.cut_short(&Status::Succeeded, |work| matches!(work, Work::Delete(it) if it.vm == vm));
            }
            (Work::CreateNic(name), _) => {
                if let Some(nic) = self.nics.get_mut(&name) {
                    nic.provisioning = Provisioning::Succeeded;
                }
            }
            (Work::DeleteNic(name), _) => drop(self.nics.remove(&name)),
            (Work::DeleteDisk(name), _) => drop(self.disks.remove(&name)),
        }
    }

    pub(super) fn mark(&mut self, instance: &Instance, provisioning: Provisioning, failure: Option<Failure>) {
        if let Some(machine) = instance.machine.as_ref().and_then(|name| self.machines.get_mut(name)) {
            (machine.provisioning, machine.failure) = (provisioning, failure.clone());
        }
        if let Some(vm) = self.vms.get_mut(&instance.vm) {
            (vm.provisioning, vm.failure) = (provisioning, failure);
        }
    }
}
