//! What a rule concludes about one object.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    cluster::Meta,
    command::Command,
    ownership::Owned,
    reason::ReasonCode,
    time::{mins, secs},
    words,
};

words! {
    Kind {
        Claim = "NodeClaim",
        Node = "Node",
        Machine = "Machine",
        Vm = "VirtualMachine",
        Nic = "NetworkInterface",
        Disk = "Disk",
    }
}

impl Kind {
    pub fn is_in_azure(self) -> bool {
        !matches!(self, Self::Claim | Self::Node)
    }

    /// What a sentence calls it.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Claim => "claim",
            Self::Node => "Node",
            Self::Machine => "Machine",
            Self::Vm => "VM",
            Self::Nic => "NIC",
            Self::Disk => "disk",
        }
    }
}

words! {
    /// Worst first: the order in which a person should hear of them.
    Rule {
        ScaleUpFrozen = "scale-up-frozen",
        StalledCreate = "stalled-create",
        FailedCreate = "failed-create",
        AbandonedCreate = "abandoned-create",
        StuckFinalizer = "stuck-finalizer",
        BlockedDrain = "blocked-drain",
        StalledTermination = "stalled-termination",
        GhostNode = "ghost-node",
        ForeignFinalizer = "foreign-finalizer",
        OrphanVm = "orphan-vm",
        UnclaimedNode = "unclaimed-node",
        UninitializedNode = "uninitialized-node",
        StoppedVm = "stopped-vm",
        MissingNode = "missing-node",
        OrphanNic = "orphan-nic",
        OrphanDisk = "orphan-disk",
        StandingOverride = "standing-override",
        Unrecognised = "unrecognised",
    }
}

impl Rule {
    /// How long a finding must stand before it falls due. A rule that only reports has none.
    pub fn default_grace(self) -> Option<Duration> {
        match self {
            Self::StuckFinalizer | Self::StalledCreate => Some(secs(30)),
            Self::FailedCreate => Some(secs(45)),
            Self::AbandonedCreate => Some(secs(90)),
            Self::GhostNode => Some(mins(2)),
            Self::OrphanNic => Some(mins(3)),
            Self::StalledTermination => Some(mins(5)),
            Self::OrphanVm => Some(mins(10)),
            Self::OrphanDisk => Some(mins(30)),
            Self::ScaleUpFrozen
            | Self::BlockedDrain
            | Self::ForeignFinalizer
            | Self::UnclaimedNode
            | Self::UninitializedNode
            | Self::StoppedVm
            | Self::MissingNode
            | Self::StandingOverride
            | Self::Unrecognised => None,
        }
    }

    pub fn acts(self) -> bool {
        self.default_grace().is_some()
    }

    pub fn acting() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|rule| rule.acts())
    }

    /// Deletes what nobody asked to delete and what may hold data.
    pub fn is_under_breaker(self) -> bool {
        matches!(self, Self::OrphanVm | Self::OrphanDisk)
    }

    /// Replaces a claim ahead of Karpenter's own timeout.
    pub fn is_under_brake(self) -> bool {
        matches!(self, Self::FailedCreate | Self::AbandonedCreate)
    }
}

words! {
    State {
        Waiting = "waiting",
        /// It would be acted on, but for the mode or the rate budget.
        Due = "due",
        Acted = "acted",
        Retrying = "retrying",
        /// By a safety device.
        Held = "held",
        Reported = "reported",
    }
}

/// One incarnation of an object or a resource.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub kind: Kind,
    pub name: String,
    pub incarnation: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
}

impl Subject {
    pub fn address(&self) -> Address {
        (self.kind, self.name.to_lowercase())
    }
}

/// A kind and a name in lower case: whichever incarnation has them.
pub type Address = (Kind, String);

impl From<&Meta> for Subject {
    fn from(meta: &Meta) -> Self {
        Self { kind: meta.kind, name: meta.name.clone(), incarnation: meta.uid.clone(), pool: meta.pool.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Remove Karpenter's finalizer from each in turn, deleting it first if need be.
    Release(Vec<Meta>),
    DeleteObject(Meta),
    DeleteResource(Owned),
}

pub fn release_command(name: &str) -> Command {
    Command::nodeclaim_guard(&["release", name]).destructive()
}

/// Why a finding of a rule that acts will not be acted on, however long it stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Exemption {
    /// A person asked for that.
    Kept(String),
    /// Acting could destroy what is not ours to destroy.
    Unsafe(String),
}

/// An [`Exemption`], with what a person can do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protection {
    pub code: ReasonCode,
    pub message: String,
    pub commands: Vec<Command>,
}

impl Protection {
    pub fn new(code: ReasonCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), commands: Vec::new() }
    }

    pub fn fixed_by(self, commands: impl IntoIterator<Item = Command>) -> Self {
        Self { commands: commands.into_iter().collect(), ..self }
    }
}

/// What a finding costs while it stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Waste {
    Vm { size: Option<String> },
    Addresses(u32),
    DiskGib(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub rule: Rule,
    pub subject: Subject,
    /// The Azure resource concerned.
    pub id: Option<String>,
    /// What is so, and how we know.
    pub message: String,
    /// What findings of this rule may have in common, such as one budget or one of Azure's errors.
    pub cause: Option<String>,
    /// What a person can type to end it, in order.
    pub commands: Vec<Command>,
    pub action: Option<Action>,
    pub exemption: Option<Exemption>,
    pub exemption_code: Option<ReasonCode>,
    pub waste: Option<Waste>,
}

impl Finding {
    pub fn new(rule: Rule, subject: impl Into<Subject>, message: String) -> Self {
        let subject = subject.into();
        Self {
            rule,
            subject,
            id: None,
            message,
            cause: None,
            commands: vec![],
            action: None,
            exemption: None,
            exemption_code: None,
            waste: None,
        }
    }

    pub fn about(self, id: Option<impl ToString>) -> Self {
        Self { id: id.map(|id| id.to_string()), ..self }
    }

    pub fn because(self, cause: Option<String>) -> Self {
        Self { cause, ..self }
    }

    pub fn ended_by(mut self, commands: impl IntoIterator<Item = Command>) -> Self {
        self.commands.extend(commands);
        self
    }

    pub fn doing(self, action: Action) -> Self {
        let by_hand = match &action {
            Action::Release(_) => release_command(&self.subject.name),
            Action::DeleteObject(object) => object.delete_command(),
            Action::DeleteResource(owned) => owned.target().delete_command(),
        };
        Self { action: Some(action), ..self }.ended_by([by_hand])
    }

    /// The first protection stands. Its commands replace the finding's, which would destroy what it protects.
    pub fn unless(self, protection: Option<Protection>) -> Self {
        let Some(Protection { code, message, commands }) = protection.filter(|_| self.exemption.is_none()) else {
            return self;
        };
        let exemption = if code == ReasonCode::Kept { Exemption::Kept(message) } else { Exemption::Unsafe(message) };
        Self { exemption: Some(exemption), exemption_code: Some(code), commands, ..self }
    }

    pub fn wasting(self, waste: Option<Waste>) -> Self {
        Self { waste, ..self }
    }

    /// The resource that its action deletes.
    pub fn deletes(&self) -> Option<&Owned> {
        match &self.action {
            Some(Action::DeleteResource(owned)) => Some(owned),
            _ => None,
        }
    }

    /// Its place in the ledger. A new incarnation of the subject, or of what would be deleted, starts a new grace.
    pub fn key(&self) -> String {
        match self.deletes().map(Owned::incarnation).filter(|target| *target != self.subject.incarnation) {
            Some(target) => format!("{}/{}/{target}", self.rule, self.subject.incarnation),
            None => format!("{}/{}", self.rule, self.subject.incarnation),
        }
    }
}
