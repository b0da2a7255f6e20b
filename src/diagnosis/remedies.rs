//! The words for each cause of a failed create, and what a person can do about it.

use crate::{
    facts::Facts,
    model::{
        cluster::NodeClaim,
        command::Command,
        failure::{Detail, Failure, QuotaKind},
        id::ResourceType,
        reason::ReasonCode,
    },
};

/// The exit codes of AKS's Linux bootstrap script that are seen most, from `cse_helpers.sh` in Azure/AgentBaker.
const EXIT_CODES: &[(&[u32], &str)] = &[
    (&[31, 207], "the node could not download the Kubernetes binaries"),
    (&[34], "the kubelet did not start"),
    (&[41], "the node could not download the CNI plugins"),
    (&[50], "the node could not make an outbound connection"),
    (&[51], "the node could not connect to the API server"),
    (&[52, 53], "the node could not resolve the API server's name"),
    (&[83, 84, 85, 86], "the GPU driver or its device plugin could not be installed or started"),
    (&[99], "the node could not reach the package repositories"),
    (&[210], "the Instance Metadata Service did not answer"),
    (&[211], "the node could not reach the container registry that has its artifacts"),
    (&[212], "the container registry that has the node's artifacts refused its identity"),
];

/// Completes the sentence "NodePool gpu ...".
pub fn predicate(failure: &Failure) -> String {
    let cause = match (failure.code, &failure.detail) {
        (_, Detail::ExitCode(code)) => return format!("gets VMs, but their bootstrap fails with exit code {code}"),
        (ReasonCode::BootstrapFailed, _) => return "gets VMs, but their bootstrap fails".to_owned(),
        (_, Detail::Quota(QuotaKind::Regional)) => "out of regional vCPU quota".to_owned(),
        (_, Detail::Quota(QuotaKind::Spot)) => "out of spot vCPU quota".to_owned(),
        (_, Detail::Quota(QuotaKind::Family(name))) => format!("out of quota for {name}"),
        (ReasonCode::QuotaExceeded, _) => "out of quota".to_owned(),
        (ReasonCode::NoCapacity, _) => "Azure has no capacity".to_owned(),
        (ReasonCode::SizeUnavailable, _) => "the VM size is not available".to_owned(),
        (_, Detail::Subnet(subnet)) => format!("the subnet {} is full", subnet.name),
        (ReasonCode::SubnetFull, _) => "the subnet is full".to_owned(),
        (_, Detail::Policy(name)) => format!("the Azure Policy assignment \"{name}\" forbids them"),
        (ReasonCode::PolicyDenied, _) => "Azure Policy forbids them".to_owned(),
        (_, Detail::Right { action, .. }) => format!("Karpenter lacks the right {action}"),
        (ReasonCode::KarpenterAccessDenied, _) => "Karpenter lacks a right in Azure".to_owned(),
        _ => {
            failure.azure_code.as_ref().map_or("their create fails".to_owned(), |code| format!("Azure answers {code}"))
        }
    };
    format!("cannot get VMs: {cause}")
}

pub fn exit_code_meaning(failure: &Failure) -> Option<String> {
    let Detail::ExitCode(code) = failure.detail else { return None };
    let (_, meaning) = EXIT_CODES.iter().find(|(codes, _)| codes.contains(&code))?;
    Some(format!("On Linux, exit code {code} means that {meaning}"))
}

pub fn for_failure(failure: &Failure) -> (String, Vec<Command>) {
    let remedy = match (failure.code, &failure.detail) {
        (_, Detail::Quota(QuotaKind::Family(_))) => {
            "Ask Azure for more quota, or let the NodePool use another VM family."
        }
        (_, Detail::Quota(QuotaKind::Spot)) => "Ask Azure for more spot quota, or let the NodePool use on-demand VMs.",
        (ReasonCode::QuotaExceeded, _) => "Ask Azure for more quota, or delete VMs that you do not need.",
        (ReasonCode::NoCapacity | ReasonCode::SizeUnavailable, _) => {
            "Let the NodePool use more VM sizes, zones or capacity types."
        }
        (ReasonCode::SubnetFull, detail) => {
            let remedy = "Free addresses in the subnet, or set vnetSubnetID in the AKSNodeClass to a larger one.";
            let show = |id: String| Command::az(&["network", "vnet", "subnet", "show", "--ids", &id]);
            let subnet = if let Detail::Subnet(subnet) = detail { Some(show(subnet.to_string())) } else { None };
            return (remedy.to_owned(), subnet.into_iter().collect());
        }
        (ReasonCode::PolicyDenied, _) => {
            "Change the NodePool or the AKSNodeClass to meet the policy, or exempt the node resource group from it."
        }
        (_, Detail::Right { action, scope }) => {
            let place = scope.as_deref().unwrap_or("the resource");
            let list = scope.iter().filter(|scope| scope.starts_with("/subscriptions/"));
            let list =
                list.map(|scope| Command::az(&["role", "assignment", "list", "--include-inherited", "--scope", scope]));
            return (format!("Give Karpenter's identity a role that allows {action} on {place}."), list.collect());
        }
        (ReasonCode::KarpenterAccessDenied, _) => "Give Karpenter's identity the right that the error names.",
        (ReasonCode::BootstrapFailed, _) => {
            "Fix what the script needs, which is usually DNS or an outbound firewall rule. Its log on the VM is \
             /var/log/azure/cluster-provision.log."
        }
        _ => "Fix what the error names. A new NodeClaim is likely to fail in the same way.",
    };
    (remedy.to_owned(), Vec::new())
}

pub fn vm_id(claim: &NodeClaim, facts: &Facts<'_>) -> Option<String> {
    Some(facts.settings.scope.id(ResourceType::Vm, facts.settings.vm_of(claim)?).to_string())
}

pub fn boot_log(claim: &NodeClaim, facts: &Facts<'_>) -> Option<Command> {
    Some(Command::az(&["vm", "boot-diagnostics", "get-boot-log", "--ids", &vm_id(claim, facts)?]))
}
