//! The kinds of object and resource that a rule can be about.

use crate::util::macros::words;

words! {
    Kind {
        NodeClaim = "NodeClaim",
        Node = "Node",
        Machine = "Machine",
        Vm = "VirtualMachine",
        Nic = "NetworkInterface",
        Disk = "Disk",
    }
}

impl Kind {
    pub fn is_in_azure(self) -> bool {
        !matches!(self, Self::NodeClaim | Self::Node)
    }

    /// What messages call this kind.
    pub fn noun(self) -> &'static str {
        match self {
            Self::NodeClaim => "NodeClaim",
            Self::Node => "Node",
            Self::Machine => "Machine",
            Self::Vm => "VM",
            Self::Nic => "NIC",
            Self::Disk => "disk",
        }
    }
}

/// A kind and a name in lower case. An object that is deleted and created again has the same address.
pub type Address = (Kind, String);
