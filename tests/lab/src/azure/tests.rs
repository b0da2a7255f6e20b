//! Checks that the simulator is as strict as the end-to-end tests assume.

use std::time::Duration;

use http::Method;
use names::{karpenter_tags, nic_id, vm_id};

use super::*;
use crate::karpenter::arm::{Arm, ArmError};

const VM: &str = "aks-default-abcde";

struct World {
    authority: Authority,
    azure: Azure,
}

impl World {
    async fn with_a_vm() -> Result<Self> {
        let authority = Authority::new("test")?;
        let azure = Azure::start(&authority).await?;
        azure.state().add_vm(Vm::new(VM, karpenter_tags(Some("default"))));
        Ok(Self { authority, azure })
    }

    fn client(&self, identity: &str) -> Result<Arm> {
        Ok(Arm::new(&self.azure, self.authority.http_client()?, identity))
    }
}

fn code<T>(result: Result<T>) -> String {
    result.err().and_then(|error| error.downcast::<ArmError>().ok()).map(|error| error.code).unwrap_or_default()
}

#[tokio::test]
async fn a_token_must_be_present_unexpired_and_for_arm() -> Result<()> {
    let world = World::with_a_vm().await?;
    let bare = world.authority.http_client()?.get(format!("{}{}", world.azure.arm_url(), vm_id(VM))).send().await?;
    assert_eq!(bare.status(), 401);

    let arm = world.client(GATE)?;
    arm.get(&vm_id(VM)).await?;
    world.azure.state().behaviour.audience = "https://management.core.chinacloudapi.cn/".into();
    assert_eq!(code(arm.get(&vm_id(VM)).await), "InvalidAuthenticationTokenAudience");

    world.azure.state().behaviour = Behaviour { token_lifetime: Duration::ZERO, ..Behaviour::default() };
    assert_eq!(code(arm.get(&vm_id(VM)).await), "ExpiredAuthenticationToken");
    Ok(())
}

#[tokio::test]
async fn roles_deny_assignments_and_locks_each_refuse_a_delete() -> Result<()> {
    let world = World::with_a_vm().await?;
    let delete = async |identity| anyhow::Ok(code(world.client(identity)?.delete(&vm_id(VM)).await));
    world.azure.state().deny_assignment = true;
    world.azure.state().locks.push(names::group_id(NODE_GROUP));

    assert_eq!(delete(GATE).await?, "AuthorizationFailed");
    assert_eq!(delete(REAPER).await?, "DenyAssignmentAuthorizationFailed");
    assert_eq!(delete(KARPENTER).await?, "ScopeLocked");
    assert!(world.azure.state().vms.contains(VM));
    Ok(())
}

#[tokio::test]
async fn one_vms_read_limit_is_shared_between_identities() -> Result<()> {
    let world = World::with_a_vm().await?;
    let (karpenter, gate, id) = (world.client(KARPENTER)?, world.client(GATE)?, vm_id(VM));
    gate.get(&id).await?;

    while karpenter.get(&id).await.is_ok() {}

    assert_eq!(code(gate.get(&id).await), "OperationNotAllowed");
    assert!(gate.get(&nic_id(VM)).await.is_err() && karpenter.get(&nic_id(VM)).await.is_ok());
    Ok(())
}

#[tokio::test]
async fn lists_come_in_pages_with_ids_in_mixed_case() -> Result<()> {
    let world = World::with_a_vm().await?;
    (0..5_000).for_each(|index| world.azure.state().add_vm(Vm::new(&format!("vm{index}"), Tags::new())));
    world.azure.state().behaviour.empty_first_page = true;

    let vms = world.client(GATE)?.list(vm_id("").trim_end_matches('/')).await?;

    assert_eq!(vms.len(), 5_001);
    assert_eq!(world.azure.calls(&Calls::all().op(Op::ListVms)).len(), 102);
    assert!(vms.iter().all(|vm| vm.text("/id").eq_ignore_ascii_case(&vm_id(vm.text("/name")))));
    assert!(vms.iter().any(|vm| vm.text("/id") != vm_id(vm.text("/name"))));
    Ok(())
}

#[tokio::test]
async fn a_refused_create_leaves_its_nic_reserved() -> Result<()> {
    let world = World::with_a_vm().await?;
    let arm = world.client(KARPENTER)?;
    world.azure.state().next_creates.push_back(Create::Refused);
    world.azure.state().nics.insert(Nic::new("new", Tags::new()));

    assert_eq!(code(arm.begin(Method::PUT, &vm_id("new"), Some(json!({}))).await), "OperationNotAllowed");
    assert_eq!(code(arm.delete(&nic_id("new")).await), "NicReservedForAnotherVm");
    assert_eq!(code(arm.delete(&nic_id(VM)).await), "NicInUse");
    Ok(())
}

#[tokio::test]
async fn a_fault_hits_only_its_calls_and_a_lost_answer_still_takes_effect() -> Result<()> {
    let world = World::with_a_vm().await?;
    let (arm, id) = (world.client(REAPER)?, vm_id(VM));
    world.azure.inject(Calls::guard().op(Op::GetVm).after(1).times(1), Fault::CutOff);
    world.azure.inject(Calls::guard().deletes(), Fault::LoseAnswer);

    let reads = [arm.get(&id).await.is_ok(), arm.get(&id).await.is_ok(), arm.get(&id).await.is_ok()];
    assert_eq!(reads, [true, false, true]);

    assert!(arm.delete(&id).await.is_err());
    crate::wait::until("the VM is gone", async || Ok(world.azure.state().inventory().is_empty())).await
}

#[test]
fn a_role_definition_is_read_with_wildcards_and_exceptions() -> Result<()> {
    let role = Role::from_definition(r#"{"Name": "r", "Actions": ["*/read"], "NotActions": ["Microsoft.Network/*"]}"#)?;
    assert!(role.allows("microsoft.compute/disks/read"));
    assert!(!role.allows("Microsoft.Compute/disks/delete") && !role.allows("Microsoft.Network/networkInterfaces/read"));
    Ok(())
}
