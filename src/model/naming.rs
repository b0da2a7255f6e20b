//! The names that Karpenter, and AKS on its behalf, give to VMs, NICs, disks and Nodes.

use crate::model::{azure::Tags, id::Name};

/// Kubernetes cuts a `generateName` to this length before it adds five random characters.
const LONGEST_GENERATE_NAME: usize = 58;
/// A Windows VM's name is also its NetBIOS name.
const LONGEST_WINDOWS_NAME: usize = 15;

/// The parts of a name that AKS gives a Machine's VM: `aks-<pool>-<machine>-<8 digits>-vm`.
#[derive(Debug, PartialEq, Eq)]
pub struct MachineShape {
    pub pool: Name,
    pub machine: Name,
    /// The VM's name, without the suffix that its NIC or disk may add.
    pub vm: Name,
}

impl MachineShape {
    pub fn parse(name: &Name) -> Option<Self> {
        let name = name.lower();
        name.rmatch_indices("-vm").find_map(|(at, marker)| {
            let (head, tail) = name.split_at_checked(at)?;
            let suffix = tail.strip_prefix(marker)?.trim_start_matches(|c: char| c.is_ascii_digit());
            let (head, digits) = head.rsplit_once('-')?;
            let (pool, machine) = head.strip_prefix("aks-")?.split_once('-')?;
            let numbered = digits.len() == 8 && digits.bytes().all(|byte| byte.is_ascii_digit());
            if !numbered || !(suffix.is_empty() || suffix.starts_with(['-', '_'])) {
                return None;
            }
            Some(Self {
                pool: Name::new(pool)?,
                machine: Name::new(machine)?,
                vm: Name::new(name.strip_suffix(suffix)?)?,
            })
        })
    }
}

fn is_dns_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

/// The name of the NodeClaim in `aks-<NodeClaim>`. Karpenter uses that name for every resource that it creates without
/// a Machine.
pub fn claim_name_in(resource: &Name) -> Option<&str> {
    resource.lower().strip_prefix("aks-").filter(|claim| is_dns_name(claim))
}

/// Whether Kubernetes could have generated this name for a NodeClaim of this NodePool.
pub fn is_claim_name_of_pool(claim: &str, pool: &str) -> bool {
    let prefix: String = pool.to_lowercase().chars().chain(['-']).take(LONGEST_GENERATE_NAME).collect();
    claim.strip_prefix(&prefix).is_some_and(|suffix| suffix.len() == 5 && !suffix.contains('-'))
}

/// Whether the name follows the convention of another tool. Names in AKS's own agent pools have eight digits. The
/// portal, the Azure CLI and Terraform add a word such as `nic` or `osdisk` to the name of the VM.
pub fn follows_another_convention(resource: &Name) -> bool {
    let name = resource.lower();
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-');
    name.split('-').any(|part| part.len() == 8 && part.bytes().all(|byte| byte.is_ascii_digit()))
        || ["-nic", "vmnic", "-disk", "osdisk"].iter().any(|word| stem.ends_with(word))
}

/// The name of a Windows Machine's VM, if `resource` is that VM, its NIC or its disk. Such a name is too short to
/// recognise by itself, so the resource must also have the tag that names the NodeClaim.
pub fn windows_vm(resource: &Name, tags: &Tags) -> Option<Name> {
    let name = resource.lower();
    let vm = name.split(['_', '.']).next()?;
    let vm = vm.split_once("-nic").map_or(vm, |(vm, _)| vm);
    let fits = vm.len() <= LONGEST_WINDOWS_NAME && vm.strip_prefix("aks").is_some_and(is_dns_name);
    Name::new(vm).filter(|_| fits && tags.claim.is_some())
}

/// The name of a Windows VM's Machine. It is the VM's name without `aks`, and without the agent pool's name if that
/// comes next.
pub fn windows_machine(vm: &Name, agent_pool: &Name) -> Option<Name> {
    let rest = vm.lower().strip_prefix("aks")?.trim_start_matches('-');
    Name::new(rest.strip_prefix(agent_pool.lower()).unwrap_or(rest).trim_start_matches('-'))
}

/// The name of the VM of a Node that has no providerID, if the Node's name is one that Karpenter would give. Any other
/// Node may be a scale set instance, which has no VM with the Node's name. Azure's 404 would then prove nothing.
pub fn vm_of_node_name(node: &str, pool: Option<&str>, owner: Option<&str>) -> Option<Name> {
    let name = Name::new(node)?;
    let is_direct = |claim| owner == Some(claim) || pool.is_some_and(|pool| is_claim_name_of_pool(claim, pool));
    let is_of_machine = pool.or(owner).is_some() && MachineShape::parse(&name).is_some_and(|shape| shape.vm == name);
    (is_of_machine || claim_name_in(&name).is_some_and(is_direct)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Name {
        text.parse().unwrap()
    }

    #[test]
    fn the_name_of_a_machines_vm_holds_its_agent_pool_and_machine() {
        let shape = MachineShape::parse(&name("aks-aksmanagedap-my-vm-x7k2p-39451505-vm1_OsDisk_1_ff76")).unwrap();
        assert_eq!(
            [shape.pool.as_str(), shape.machine.as_str(), shape.vm.as_str()],
            ["aksmanagedap", "my-vm-x7k2p", "aks-aksmanagedap-my-vm-x7k2p-39451505-vm1"]
        );
        assert_eq!(MachineShape::parse(&name("aks-system-a-25481572-vmss000000")), None);
    }

    #[test]
    fn a_long_node_pool_name_is_cut_before_the_random_suffix() {
        for (length, kept) in [(57, "p".repeat(57) + "-"), (58, "p".repeat(58)), (63, "p".repeat(58))] {
            assert!(is_claim_name_of_pool(&format!("{kept}x7k2p"), &"p".repeat(length)), "{length}");
        }
        assert!(!is_claim_name_of_pool("webx7k2p", "web") && !is_claim_name_of_pool("web-a-b-c", "web"));
    }

    #[test]
    fn a_windows_vm_is_known_by_its_short_name_together_with_its_tag() {
        let tags = Tags { claim: Some("win-x7k2p".into()), ..Tags::default() };
        for resource in ["aksw1a2b3cx7k2p", "aksw1a2b3cx7k2p-nic", "aksw1a2b3cx7k2p_OsDisk_1_ff76"] {
            assert_eq!(windows_vm(&name(resource), &tags), Some(name("aksw1a2b3cx7k2p")), "{resource}");
            assert_eq!(windows_vm(&name(resource), &Tags::default()), None);
        }
        assert_eq!(windows_vm(&name("aksw1a2b3cx7k2p-copy"), &tags), None);
        assert_eq!(windows_machine(&name("aksw1a2b3cx7k2p"), &name("aksmanagedap")), Some(name("w1a2b3cx7k2p")));
        assert_eq!(windows_machine(&name("aksmpoolx7k2p"), &name("mpool")), Some(name("x7k2p")));
    }

    #[test]
    fn a_nodes_name_identifies_its_vm_only_if_karpenter_would_give_that_name() {
        for (node, pool, owner, is_known) in [
            ("aks-web-x7k2p", Some("web"), None, true),
            ("aks-by-hand", None, Some("by-hand"), true),
            ("aks-ap-web-x7k2p-39451505-vm", Some("web"), None, true),
            ("aks-web-x7k2p", None, None, false),
            ("aks-ws4f1c9a27e-25481572-vmss000000", Some("kaito"), Some("ws4f1c9a27e"), false),
        ] {
            assert_eq!(vm_of_node_name(node, pool, owner).is_some(), is_known, "{node}");
        }
    }
}
