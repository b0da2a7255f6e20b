//! Azure names and IDs. Each is parsed once, compares without letter case, and is safe in a URL.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::util::shared;

/// One segment of a resource ID. It has no character that could end a segment of a URL, or be decoded into another
/// character.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name {
    text: Arc<str>,
    lower: Arc<str>,
}

impl Name {
    pub fn new(text: &str) -> Option<Self> {
        Self::stored_by(text, |text| text.into())
    }

    /// Like [`Self::new`], for a name that thousands of objects repeat, such as a subscription.
    pub fn shared(text: &str) -> Option<Self> {
        Self::stored_by(text, shared::text)
    }

    fn stored_by(text: &str, store: fn(&str) -> Arc<str>) -> Option<Self> {
        let allowed = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '.' | '(' | ')');
        // No Azure name ends in a dot, which also rules out `.` and `..`.
        if text.is_empty() || text.len() > 260 || text.ends_with('.') || !text.chars().all(allowed) {
            return None;
        }
        let (lower, text) = (text.to_lowercase(), store(text));
        Some(Self { lower: if *lower == *text { text.clone() } else { store(&lower) }, text })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn lower(&self) -> &str {
        &self.lower
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.lower == other.lower
    }
}

impl Eq for Name {}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        self.lower.cmp(&other.lower)
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.lower.hash(state);
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(input: &str) -> Result<Self, String> {
        let text = input.trim();
        Self::new(text)
            .ok_or_else(|| format!("{text:?} is not an Azure name: give the name alone, of letters, digits and -_.()"))
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.as_str().to_owned()
    }
}

/// A resource group in a subscription.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub subscription: Name,
    pub group: Name,
}

impl Scope {
    pub fn id(&self, kind: ResourceType, name: &Name) -> ResourceId {
        ResourceId { scope: self.clone(), kind, name: name.clone() }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/subscriptions/{}/resourceGroups/{}", self.subscription, self.group)
    }
}

/// Splits an ID into its scope and the segments after `providers`.
fn split(id: &str) -> Option<(Scope, Vec<&str>)> {
    let mut segments = id.trim_matches('/').split('/');
    let mut value_of = |key: &str| segments.next().filter(|found| found.eq_ignore_ascii_case(key)).and(segments.next());
    let subscription = Name::shared(value_of("subscriptions")?)?;
    let group = Name::shared(value_of("resourceGroups")?)?;
    let provider = value_of("providers")?;
    Some((Scope { subscription, group }, std::iter::once(provider).chain(segments).collect()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ResourceType {
    Vm,
    Nic,
    Disk,
}

impl ResourceType {
    pub fn path(self) -> &'static str {
        match self {
            Self::Vm => "Microsoft.Compute/virtualMachines",
            Self::Nic => "Microsoft.Network/networkInterfaces",
            Self::Disk => "Microsoft.Compute/disks",
        }
    }
}

/// A VM, NIC or disk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceId {
    pub scope: Scope,
    pub kind: ResourceType,
    pub name: Name,
}

impl ResourceId {
    pub fn parse(id: &str) -> Option<Self> {
        let (scope, rest) = split(id)?;
        let [provider, collection, name] = rest[..] else { return None };
        let path = format!("{provider}/{collection}");
        let kinds = [ResourceType::Vm, ResourceType::Nic, ResourceType::Disk];
        let kind = kinds.into_iter().find(|kind| kind.path().eq_ignore_ascii_case(&path))?;
        Some(Self { scope, kind, name: Name::new(name)? })
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/providers/{}/{}", self.scope, self.kind.path(), self.name)
    }
}

/// The AKS agent pool that holds Karpenter's Machines. Its scope is the cluster's resource group, not the node resource
/// group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachinePool {
    pub scope: Scope,
    pub cluster: Name,
    pub name: Name,
}

impl fmt::Display for MachinePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scope, cluster, name } = self;
        write!(f, "{scope}/providers/Microsoft.ContainerService/managedClusters/{cluster}/agentPools/{name}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineId {
    pub pool: MachinePool,
    pub name: Name,
}

impl MachineId {
    pub fn parse(id: &str) -> Option<Self> {
        let (scope, rest) = split(id)?;
        let [provider, clusters, cluster, pools, pool, machines, name] = rest[..] else { return None };
        let expected = ["Microsoft.ContainerService", "managedClusters", "agentPools", "machines"];
        if ![provider, clusters, pools, machines].iter().zip(expected).all(|(a, b)| a.eq_ignore_ascii_case(b)) {
            return None;
        }
        let pool = MachinePool { scope, cluster: Name::shared(cluster)?, name: Name::shared(pool)? };
        Some(Self { pool, name: Name::new(name)? })
    }
}

impl fmt::Display for MachineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/machines/{}", self.pool, self.name)
    }
}

/// The providerID of a NodeClaim or a Node. Any text that is not empty is accepted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProviderId {
    /// The text exactly as stored, because Karpenter's comparison is case-sensitive.
    pub text: String,
    /// The subscription and resource group of the instance. Scale set instances have them too.
    pub scope: Option<Scope>,
    /// The VM's name. `None` for a scale set instance, and for anything that is not an Azure VM.
    pub vm: Option<Name>,
}

impl ProviderId {
    pub fn parse(text: &str) -> Option<Self> {
        if text.is_empty() {
            return None;
        }
        let path = text.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("azure"));
        let (scope, vm) = match path.map(|(_, path)| (path, ResourceId::parse(path))) {
            Some((_, Some(ResourceId { scope, kind: ResourceType::Vm, name }))) => (Some(scope), Some(name)),
            Some((path, _)) => (split(path).map(|(scope, _)| scope), None),
            None => (None, None),
        };
        Some(Self { text: text.to_owned(), scope, vm })
    }

    /// The VM's name, if it is a VM in `scope`.
    pub fn vm_in(&self, scope: &Scope) -> Option<&Name> {
        self.vm.as_ref().filter(|_| self.scope.as_ref() == Some(scope))
    }
}
