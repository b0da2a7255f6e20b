//! Resources as ARM writes them: empty keys left out, and letter case that varies within one body.

use std::cell::Cell;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::names::{self, LOCATION, NODE_GROUP};
use super::resources::{Disk, Machine, Nic, Provisioning, ScaleSet, Tags, Vm};
use super::state::State;
use crate::cluster::merge;

/// Renders one resource. The letter case depends only on the resource's name, so that test failures are reproducible.
pub(super) struct Pen<'a> {
    state: &'a State,
    turn: Cell<usize>,
}

impl<'a> Pen<'a> {
    pub fn new(state: &'a State, name: &str) -> Self {
        Self { state, turn: Cell::new(name.bytes().map(usize::from).sum()) }
    }

    pub fn vm(&self, vm: &Vm, detail: Detail) -> Value {
        let id = names::vm_id(&vm.name);
        let extension = |name: &String| {
            let id = self.id(&format!("{id}/extensions/{name}"));
            match detail {
                Detail::Listed => json!({ "id": id }),
                _ => json!({
                    "id": id,
                    "name": name,
                    "type": "Microsoft.Compute/virtualMachines/extensions",
                    "location": LOCATION,
                    "properties": { "provisioningState": "Succeeded" },
                }),
            }
        };
        let managed = |disk: &str| json!({ "id": self.id(&names::disk_id(disk)), "storageAccountType": "Premium_LRS" });
        let data_disk = |(lun, name): (usize, &String)| json!({ "lun": lun, "name": name, "createOption": "Attach", "managedDisk": managed(name) });
        let body = json!({
            "resources": (!vm.extensions.is_empty()).then(|| vm.extensions.iter().map(extension).collect::<Vec<_>>()),
            "properties": {
                "vmId": vm.incarnation,
                "timeCreated": time(vm.created),
                "provisioningState": format!("{:?}", vm.provisioning),
                "hardwareProfile": { "vmSize": vm.size },
                "osProfile": { "computerName": vm.name, "adminUsername": "azureuser" },
                "storageProfile": {
                    "osDisk": {
                        "name": vm.name,
                        "osType": "Linux",
                        "createOption": "FromImage",
                        "deleteOption": "Delete",
                        "diskSizeGB": 128,
                        "managedDisk": managed(&vm.name),
                    },
                    "dataDisks": vm.data_disks.iter().enumerate().map(data_disk).collect::<Vec<_>>(),
                },
                "networkProfile": {
                    "networkInterfaces": [
                        { "id": self.id(&names::nic_id(&vm.name)), "properties": { "deleteOption": "Delete" } },
                    ],
                },
                "instanceView": (detail == Detail::InstanceView).then(|| json!({ "statuses": self.statuses(vm) })),
            },
        });
        patched(self.envelope(&id, "Microsoft.Compute/virtualMachines", &vm.name, &vm.tags), [body, vm.patch.clone()])
    }

    fn statuses(&self, vm: &Vm) -> Vec<Value> {
        let provisioning = format!("ProvisioningState/{}", format!("{:?}", vm.provisioning).to_lowercase());
        let mut statuses = vec![match &vm.failure {
            Some(failure) if vm.provisioning == Provisioning::Failed => {
                json!({ "code": format!("{provisioning}/{}", failure.code), "level": "Error", "message": failure.message })
            }
            _ => json!({ "code": provisioning, "level": "Info" }),
        }];
        if let Some(power) = vm.power {
            let code = format!("PowerState/{}", format!("{power:?}").to_lowercase());
            statuses.insert(self.next_turn() % 2, json!({ "code": code, "level": "Info" }));
        }
        statuses
    }

    pub fn nic(&self, nic: &Nic) -> Value {
        let id = names::nic_id(&nic.name);
        let subnet = super::capacity::subnet_id();
        let ip_configuration = |index: usize| {
            json!({
                "id": format!("{id}/ipConfigurations/ipconfig{index}"),
                "name": format!("ipconfig{index}"),
                "type": "Microsoft.Network/networkInterfaces/ipConfigurations",
                "properties": {
                    "provisioningState": "Succeeded",
                    "primary": index == 1,
                    "privateIPAddress": format!("10.224.{}.{}", index / 256, index % 256),
                    "privateIPAddressVersion": "IPv4",
                    "privateIPAllocationMethod": "Dynamic",
                    "subnet": { "id": subnet },
                },
            })
        };
        let body = json!({
            "properties": {
                "resourceGuid": nic.incarnation,
                "provisioningState": format!("{:?}", nic.provisioning),
                "ipConfigurations": (1..=nic.ip_configurations).map(ip_configuration).collect::<Vec<_>>(),
                "hostedWorkloads": [],
                "virtualMachine": nic.vm.as_ref().map(|vm| json!({ "id": self.id(&names::vm_id(vm)) })),
            },
        });
        let envelope = self.envelope(&id, "Microsoft.Network/networkInterfaces", &nic.name, &nic.tags);
        patched(envelope, [body, nic.patch.clone()])
    }

    pub fn disk(&self, disk: &Disk) -> Value {
        let body = json!({
            "managedBy": disk.vm.as_ref().map(|vm| self.id(&names::vm_id(vm))),
            "sku": { "name": "Premium_LRS", "tier": "Premium" },
            "properties": {
                "uniqueId": disk.incarnation,
                "timeCreated": time(disk.created),
                "provisioningState": "Succeeded",
                "osType": disk.is_os_disk.then_some("Linux"),
                "creationData": { "createOption": if disk.is_os_disk { "FromImage" } else { "Empty" } },
                "diskSizeGB": disk.size_gib,
                "diskState": if disk.vm.is_some() { "Attached" } else { "Unattached" },
            },
        });
        let envelope = self.envelope(&names::disk_id(&disk.name), "Microsoft.Compute/disks", &disk.name, &disk.tags);
        patched(envelope, [body, disk.patch.clone()])
    }

    pub fn scale_set(&self, set: &ScaleSet) -> Value {
        self.envelope(
            &names::scale_set_id(&set.name),
            "Microsoft.Compute/virtualMachineScaleSets",
            &set.name,
            &set.tags,
        )
    }

    /// Only a `preview` api-version shows a Machine's state and tags.
    pub fn machine(&self, machine: &Machine, preview: bool) -> Value {
        let stable = json!({
            "id": self.id(&names::machine_id(&machine.name)),
            "name": machine.name,
            "type": "Microsoft.ContainerService/managedClusters/agentPools/machines",
            "properties": { "resourceId": self.id(&names::vm_id(&machine.vm)) },
        });
        if !preview {
            return stable;
        }
        let evicted = machine.provisioning == Provisioning::Succeeded && !self.state.vms.contains(&machine.vm);
        let body = json!({
            "properties": {
                "provisioningState": format!("{:?}", machine.provisioning),
                "hardware": { "vmSize": names::VM_SIZE },
                "tags": self.tags(&machine.tags),
                "status": {
                    "creationTimestamp": format!("{:.7}", machine.created),
                    "vmState": if evicted { "Deleted" } else { "Running" },
                    "provisioningError": machine.failure.as_ref().map(|it| json!({ "code": it.code, "message": it.message })),
                },
            },
        });
        patched(stable, [body, machine.patch.clone()])
    }

    fn envelope(&self, id: &str, kind: &str, name: &str, tags: &Tags) -> Value {
        let envelope = json!({ "id": self.id(id), "name": name, "type": kind, "location": LOCATION });
        patched(envelope, [json!({ "tags": self.tags(tags) })])
    }

    fn tags(&self, tags: &Tags) -> Option<Tags> {
        let shout = self.state.behaviour.mixes_tag_case && self.next_turn().is_multiple_of(3);
        let spell = |key: &String| if shout { key.to_uppercase() } else { key.clone() };
        (!tags.is_empty()).then(|| tags.iter().map(|(key, value)| (spell(key), value.clone())).collect())
    }

    fn id(&self, id: &str) -> String {
        match self.state.behaviour.mixes_id_case.then(|| self.next_turn() % 4) {
            Some(1) => id.replace(NODE_GROUP, &NODE_GROUP.to_uppercase()),
            Some(2) => id.to_lowercase(),
            Some(3) => id.to_uppercase(),
            _ => id.into(),
        }
    }

    fn next_turn(&self) -> usize {
        self.turn.replace(self.turn.get() + 1)
    }
}

/// How much of a VM an answer shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    Listed,
    Whole,
    InstanceView,
}

/// A `null` in a patch leaves that key out.
fn patched(mut body: Value, patches: impl IntoIterator<Item = Value>) -> Value {
    patches.into_iter().for_each(|patch| merge(&mut body, patch));
    body
}

fn time(time: Timestamp) -> String {
    format!("{time:.7}").replace('Z', "+00:00")
}
