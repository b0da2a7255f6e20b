//! Creates and deletes. Each starts a long-running operation.

use std::time::Instant;

use serde_json::Value;

use crate::azure::names::{self, LOCATION, SUBSCRIPTION};
use crate::azure::operations::{Create, Delete, Instance, Work};
use crate::azure::render::{Detail, Pen};
use crate::azure::reply::{Outcome, Reply};
use crate::azure::resources::{Boot, Machine, Nic, Provisioning, Tags, Vm};
use crate::azure::route::Op;
use crate::azure::server::Request;
use crate::azure::state::State;

impl State {
    pub(super) fn put_nic(&mut self, request: &Request) -> Outcome {
        let name = &request.route.name;
        if let Some(nic) = self.nics.get(name).filter(|nic| nic.provisioning == Provisioning::Succeeded) {
            return Ok(Reply::json(200, &Pen::new(self, name).nic(nic)));
        }
        self.check_subnet()?;
        let hangs = self.next_creates.pop_front_if(|create| *create == Create::NicHangs).is_some();
        let nic = Nic { provisioning: Provisioning::Updating, ..Nic::new(name, tags(&request.json["tags"])) };
        let reply = Reply::json(201, &Pen::new(self, name).nic(&nic));
        self.nics.insert(nic);
        let time = (!hangs).then_some(self.behaviour.operation_time);
        let operation = self.operations.begin(Work::CreateNic(name.clone()), time, None);
        Ok(self.accepted(reply, operation))
    }

    pub(super) fn put_vm(&mut self, request: &Request) -> Outcome {
        let name = &request.route.name;
        if let Some(vm) = self.vms.get(name) {
            return Ok(Reply::json(200, &Pen::new(self, name).vm(vm, Detail::Whole)));
        }
        let missing = || Reply::error(400, "InvalidResourceReference", format!("The NIC '{name}' was not found."));
        self.nics.get_mut(name).ok_or_else(missing)?.reserved_until =
            Some(Instant::now() + self.behaviour.nic_reservation);

        let scriptless = request.json["properties"]["osProfile"]["customData"].is_string();
        let boot = if scriptless { Boot::ByItself } else { Boot::WithExtension };
        let mut vm = Vm { boot, ..Vm::new(name, tags(&request.json["tags"])) };
        vm.set_creating();
        let reply = Reply::json(201, &Pen::new(self, name).vm(&vm, Detail::Whole));
        self.begin_create(vm, None).map(|operation| self.accepted(reply, operation))
    }

    pub(super) fn put_machine(&mut self, request: &Request) -> Outcome {
        let name = &request.route.name;
        if let Some(machine) = self.machines.get(name) {
            return Ok(Reply::json(200, &Pen::new(self, name).machine(machine, true)));
        }
        let tags = tags(&request.json["properties"]["tags"]);
        let machine = Machine { provisioning: Provisioning::Creating, ..Machine::new(name, tags.clone()) };
        let mut vm = Vm { boot: Boot::ByItself, ..Vm::new(&machine.vm, tags) };
        vm.set_creating();
        let operation = self.begin_create(vm, Some(name.clone()))?;
        let reply = Reply::json(201, &Pen::new(self, name).machine(&machine, true));
        self.machines.insert(machine);
        Ok(self.accepted(reply, operation))
    }

    fn begin_create(&mut self, mut vm: Vm, machine: Option<String>) -> Outcome<usize> {
        self.check_quota()?;
        let soon = Some(self.behaviour.operation_time);
        let (time, failure) = match self.next_creates.pop_front().unwrap_or(Create::Succeeds) {
            Create::Succeeds => (soon, None),
            Create::NeverJoins => {
                vm.boot = Boot::Never;
                (soon, None)
            }
            Create::Hangs | Create::NicHangs => (None, None),
            Create::Fails(failure) => (soon, Some(failure)),
            Create::Refused => {
                return Err(Reply::error(409, "OperationNotAllowed", "The operation would exceed the cores quota."));
            }
        };
        let instance = Instance { vm: vm.name.clone(), machine };
        self.add_vm(vm);
        Ok(self.operations.begin(Work::Create(instance), time, failure))
    }

    pub(super) fn put_extension(&mut self, request: &Request) -> Outcome {
        let missing = || Reply::error(404, "ParentResourceNotFound", "The extension's VM was not found.");
        let vm = self.vms.get_mut(&request.route.name).ok_or_else(missing)?;
        let extension = request.path.rsplit('/').next().unwrap_or_default().to_owned();
        if !vm.extensions.contains(&extension) {
            vm.extensions.push(extension);
        }
        Ok(Reply::json(200, &request.json))
    }

    pub(super) fn delete_vm(&mut self, name: &str) -> Reply {
        if !self.vms.contains(name) {
            return Reply::empty(204);
        }
        let operation = self.begin_delete(Instance { vm: name.into(), machine: None });
        self.accepted(Reply::empty(202), operation)
    }

    pub(super) fn delete_machines(&mut self, request: &Request) -> Outcome {
        let invalid = |message: String| Reply::error(400, "InvalidParameter", message);
        let names: Vec<String> = serde_json::from_value(request.json["machineNames"].clone()).unwrap_or_default();
        let instance = |name: String| match self.machines.get(&name) {
            Some(machine) => Ok(Instance { vm: machine.vm.clone(), machine: Some(name) }),
            None => Err(invalid(format!("Cannot find any valid machines to delete: '{name}'."))),
        };
        let instances = names.into_iter().map(instance).collect::<Outcome<Vec<_>>>()?;
        let operations: Vec<_> = instances.into_iter().map(|instance| self.begin_delete(instance)).collect();
        let last = operations.last().ok_or_else(|| invalid("machineNames is empty.".into()))?;
        Ok(self.accepted(Reply::empty(202), *last))
    }

    fn begin_delete(&mut self, instance: Instance) -> usize {
        self.operations.preempt(|work| matches!(work, Work::Create(it) if it.vm == instance.vm));
        self.mark(&instance, Provisioning::Deleting, None);
        let soon = Some(self.behaviour.operation_time);
        let (time, failure) = match self.next_deletes.pop_front().unwrap_or(Delete::Succeeds) {
            Delete::Succeeds => (soon, None),
            Delete::Hangs => (None, None),
            Delete::Fails(failure) => (soon, Some(failure)),
        };
        self.operations.begin(Work::Delete(instance), time, failure)
    }

    pub(super) fn delete_nic(&mut self, name: &str) -> Outcome {
        let (id, seconds) = (names::nic_id(name), self.behaviour.nic_reservation.as_secs());
        let Some(nic) = self.nics.get_mut(name) else { return Ok(Reply::empty(204)) };
        if let Some(vm) = &nic.vm {
            let message = format!("Network Interface {id} is used by existing resource {}.", names::vm_id(vm));
            return Err(Reply::error(400, "NicInUse", message));
        }
        if nic.reserved_until.is_some_and(|until| Instant::now() < until) {
            let message = format!(
                "Nic(s) in request is reserved for another Virtual Machine for {seconds} seconds. \
                 Please provide another nic(s) or retry after {seconds} seconds. Reserved VM: {}",
                names::vm_id(name)
            );
            return Err(Reply::error(400, "NicReservedForAnotherVm", message));
        }
        nic.provisioning = Provisioning::Deleting;
        self.operations.preempt(|work| matches!(work, Work::CreateNic(nic) if nic == name));
        Ok(self.accept_delete(Work::DeleteNic(name.into())))
    }

    pub(super) fn delete_disk(&mut self, name: &str) -> Outcome {
        match self.disks.get(name).map(|disk| &disk.vm) {
            None => Ok(Reply::empty(204)),
            Some(Some(vm)) => {
                Err(Reply::error(409, "OperationNotAllowed", format!("Disk {name} is attached to VM {vm}.")))
            }
            Some(None) => Ok(self.accept_delete(Work::DeleteDisk(name.into()))),
        }
    }

    fn accept_delete(&mut self, work: Work) -> Reply {
        let operation = self.operations.begin(work, Some(self.behaviour.operation_time), None);
        self.accepted(Reply::empty(202), operation)
    }

    /// Adds the headers that point at an operation. Azure signs that URL, which makes it about 3 KB long.
    fn accepted(&self, reply: Reply, operation: usize) -> Reply {
        let url = format!(
            "{}/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/locations/{LOCATION}/operations/{operation}\
             ?api-version={}&s={}",
            self.arm_url,
            Op::GetOperation.api_versions()[0],
            "s".repeat(3_000)
        );
        reply.header("azure-asyncoperation", &url).header("location", &url).header("retry-after", 10)
    }
}

fn tags(json: &Value) -> Tags {
    serde_json::from_value(json.clone()).unwrap_or_default()
}
