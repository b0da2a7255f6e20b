use serde_json::{Value, json};

use super::*;
use crate::{azure::answer::tests::answer, model::error::ErrorKind};

fn body(path: &str, mut rest: Value) -> Vec<u8> {
    rest["id"] = format!("/subscriptions/s/resourcegroups/G/providers/{path}").into();
    rest.to_string().into_bytes()
}

#[test]
fn a_failed_vm_gives_its_reason_whatever_the_order_of_its_statuses() {
    let vm = vm(&body(
        "Microsoft.Compute/virtualMachines/aks-a",
        json!({
            "tags": {"Karpenter.Azure.com_Cluster": "prod", "nodeclaim-guard_keep": ""},
            "resources": [{"id": "/x/extensions/CSE-Agent-Karpenter"}],
            "properties": {
                "vmId": "AB", "provisioningState": "SomethingNew", "timeCreated": "2026-01-05T10:00:00.1234567+00:00",
                "storageProfile": {"dataDisks": [{"deleteOption": "Detach"}]},
                "instanceView": {"statuses": [
                    {"code": "PowerState/Running"}, {},
                    {"code": "ProvisioningState/failed/AllocationFailed", "message": "No\ncapacity"},
                ]},
            },
        }),
    ))
    .unwrap();
    assert_eq!(vm.condition(), "SomethingNew, running");
    assert_eq!(vm.error.as_ref().map(ToString::to_string).as_deref(), Some("AllocationFailed: No capacity"));
    assert_eq!((vm.tags.cluster, vm.tags.keep), (Name::new("PROD"), Some(String::new())));
    assert!(vm.bootstrapped && !vm.has_billing_extension && vm.created.is_some());
    assert_eq!(vm.data_disks, Some(vec![DataDisk { is_deleted_with_vm: false }]));
}

#[test]
fn a_missing_field_or_a_new_value_is_read_as_unknown_and_not_as_none() {
    let read = |json: Value| vm(&body("Microsoft.Compute/virtualMachines/aks-a", json)).unwrap();
    let bare = read(json!({"resources": [{}], "properties": {"vmId": "1"}}));
    assert!(bare.may_be_running() && bare.has_unnamed_extension && bare.data_disks.is_none());
    let novel = read(json!({"properties": {
        "vmId": "1",
        "storageProfile": {"dataDisks": [{"deleteOption": "SomethingNew"}]},
        "instanceView": {"statuses": [{"code": "PowerState/unknown"}]},
    }}));
    assert!(novel.may_be_running());
    assert_eq!(novel.data_disks, Some(vec![DataDisk { is_deleted_with_vm: true }]));

    let group = "/subscriptions/s/resourceGroups/g/providers";
    for (id, expected) in [
        (Value::Null, MachineResource::NotGiven),
        (json!(" "), MachineResource::NotGiven),
        (json!(format!("{group}/Microsoft.Compute/disks/a")), MachineResource::Unrecognised),
        (json!(format!("{group}/Microsoft.AzureFleet/fleets/a")), MachineResource::Unrecognised),
    ] {
        let path = "Microsoft.ContainerService/managedClusters/c/agentPools/p/machines/m";
        assert_eq!(machine(&body(path, json!({"properties": {"resourceId": id}}))).unwrap().resource, expected);
    }
}

#[test]
fn a_nic_is_in_use_if_anything_is_attached_to_it() {
    let in_use = |key: &str, value: Value| {
        let properties = json!({"properties": {"resourceGuid": "1", key: value}});
        nic(&body("Microsoft.Network/networkInterfaces/aks-a", properties)).unwrap().in_use
    };
    for user in ["virtualMachine", "privateEndpoint", "privateLinkService"] {
        assert!(in_use(user, json!({"id": "x"})) && !in_use(user, Value::Null), "{user}");
    }
    assert!(in_use("hostedWorkloads", json!(["x"])) && !in_use("hostedWorkloads", json!([])));
}

#[test]
fn any_one_mark_of_a_users_volume_excludes_a_disk() {
    let is_os_disk = |name: &str, tag: &str, os: Option<&str>, made: &str| {
        let properties = json!({"uniqueId": "1", "osType": os, "creationData": {"createOption": made}});
        let json = json!({"tags": {tag: "x"}, "properties": properties});
        disk(&body(&format!("Microsoft.Compute/disks/{name}"), json)).unwrap().is_os_disk
    };
    assert!(is_os_disk("aks-a", "team", Some("Linux"), "FromImage"));
    assert!(!is_os_disk("PVC-a", "team", Some("Linux"), "FromImage"));
    assert!(!is_os_disk("aks-a", "kubernetes.io-created-for-pv-name", Some("Linux"), "FromImage"));
    assert!(!is_os_disk("aks-a", "K8s-Azure-Created-By", Some("Linux"), "FromImage"));
    assert!(!is_os_disk("aks-a", "team", None, "FromImage"));
    assert!(!is_os_disk("aks-a", "team", Some("Linux"), "Copy"));
}

#[test]
fn an_unreadable_item_does_not_fail_its_page() {
    let page = page(br#"{"value": [{"name": "odd", "properties": 7}, 3]}"#).unwrap();
    let names: Vec<_> = page.value.iter().map(|item| name_of(item.get().as_bytes())).collect();
    assert_eq!(names, ["odd", "an item with no name"]);
    assert!(super::page(b"{}").is_none(), "an object with no value is not an empty list");
}

/// The recorded response bodies are third-party files, so CI supplies them in `LAB_ARM_SAMPLES`. Without that variable,
/// the test uses a few bodies of our own.
#[test]
fn recorded_bodies_mean_what_their_names_say() {
    let samples: Vec<(String, Vec<u8>)> = match std::env::var_os("LAB_ARM_SAMPLES") {
        Some(folder) => std::fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .map(|path| (path.file_stem().unwrap().to_string_lossy().into_owned(), std::fs::read(&path).unwrap()))
            .collect(),
        None => vec![
            ("error-404-notfound".into(), br#"{"error": {"code": "NotFound"}}"#.into()),
            ("error-429-bare".into(), br#"{"code": "OperationNotAllowed"}"#.into()),
            ("vm-get".into(), body("Microsoft.Compute/virtualMachines/a", json!({"properties": {"vmId": "1"}}))),
        ],
    };
    let checked = samples.iter().filter(|(name, json)| check_sample(name, json)).count();
    assert!(checked >= 3, "only {checked} samples of a known kind");
}

fn check_sample(name: &str, json: &[u8]) -> bool {
    let each = |reads: fn(&[u8]) -> bool| {
        let items = page(json).map_or(vec![json], |page| page.value.iter().map(|item| item.get().as_bytes()).collect());
        !items.is_empty() && items.into_iter().all(reads)
    };
    let refusal = |status: &str| answer(status.parse().unwrap(), json.to_vec());
    let holds = match name.split('-').collect::<Vec<_>>()[..] {
        ["error", "404", code, ..] => refusal("404").proof().is_some() == (code != "resourcegroupnotfound"),
        ["error", "403", ..] => refusal("403").failure().kind == ErrorKind::Denied,
        ["error", "429", ..] => {
            refusal("429").failure().headline == "Azure answered 429 OperationNotAllowed (throttled)"
        }
        ["error", status, ..] => refusal(status).proof().is_none(),
        ["vm", "get", "expand", ..] => {
            vm(json).is_some_and(|vm| vm.may_be_running() && vm.data_disks.is_some_and(|all| !all.is_empty()))
        }
        ["vm", "creating"] => vm(json).is_some_and(|vm| vm.state.is("Creating") && vm.created.is_some()),
        ["vm", "get" | "list", ..] => each(|item| vm(item).is_some()),
        ["nic", "get", state] => nic(json).is_some_and(|nic| nic.in_use == (state == "attached") && nic.addresses > 0),
        ["nic", ..] => each(|item| nic(item).is_some()),
        ["disk", "get", "os", "attached"] => disk(json).is_some_and(|disk| disk.is_os_disk && !disk.unattached),
        ["disk", ..] => each(|item| disk(item).is_some()),
        ["machine", "get", "stable"] => machine(json).is_some_and(|machine| machine.is_being_created()),
        ["machine", ..] => each(|item| machine(item).is_some_and(|machine| machine.state.is("Succeeded"))),
        _ => return false,
    };
    assert!(holds, "{name}");
    true
}
