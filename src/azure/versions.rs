//! Which api-version to use once ARM has refused the one that we sent.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;

use crate::{
    azure::sdk,
    model::{calls::Operation, id::ResourceType},
};

/// A stable version, because AKS retires each preview after about a year.
pub const DELETE_MACHINES: &str = "2025-10-01";
/// The oldest version that is known to show a Machine's state and tags.
const FIRST_WITH_MACHINE_STATE: &str = "2025-10-02-preview";
const FIRST_WITH_DELETE_MACHINES: &str = "2024-07-01";
/// A process stops choosing after ARM has refused this many versions of one API.
const MOST_REFUSED: usize = 16;
const PARAMETER: &str = "api-version=";

/// The operations that share an api-version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Api {
    Vms,
    Nics,
    Disks,
    MachineReads,
    MachineDeletes,
}

impl Api {
    fn of(operation: Operation) -> Option<Self> {
        use Operation::*;
        match operation {
            GetVm | ListVms | DeleteVm => Some(Self::Vms),
            GetNic | ListNics | DeleteNic => Some(Self::Nics),
            GetDisk | ListDisks | DeleteDisk => Some(Self::Disks),
            GetMachine | ListMachines => Some(Self::MachineReads),
            DeleteMachine => Some(Self::MachineDeletes),
            ListAccess | ListQuotas | ListSubnetUse => None,
        }
    }

    /// An older version could leave out a field that shows who owns a resource, or that it is in use.
    fn accepts(self, version: &str) -> bool {
        let (suffix, oldest) = match self {
            Self::Vms => ("", sdk::api_version(ResourceType::Vm)),
            Self::Nics => ("", sdk::api_version(ResourceType::Nic)),
            Self::Disks => ("", sdk::api_version(ResourceType::Disk)),
            Self::MachineReads => ("-preview", FIRST_WITH_MACHINE_STATE),
            Self::MachineDeletes => ("", FIRST_WITH_DELETE_MACHINES),
        };
        let is_date = |text: &str| text.parse::<jiff::civil::Date>().is_ok_and(|date| date.to_string() == text);
        version.strip_suffix(suffix).is_some_and(is_date) && version >= oldest
    }
}

#[derive(Default)]
struct Choice {
    current: Option<String>,
    /// The versions that ARM has refused. We remember them because ARM also lists versions that a region does not have
    /// yet.
    refused: BTreeSet<String>,
}

/// The result of choosing another version after a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replacement {
    Chosen,
    /// Another call was refused first, and has already chosen a version.
    AlreadyChosen,
}

/// The versions that this process uses in place of those that ARM refused.
#[derive(Default)]
pub struct Versions(BTreeMap<Api, Choice>);

impl Versions {
    /// Puts the chosen version into `url`. The rest of its query stays as it is, because a `nextLink` is opaque.
    pub fn apply(&self, operation: Operation, url: &mut Url) {
        let Some(version) = Api::of(operation).and_then(|api| self.0.get(&api)?.current.as_ref()) else { return };
        let replace =
            |pair: &str| if pair.starts_with(PARAMETER) { format!("{PARAMETER}{version}") } else { pair.into() };
        let query = url.query().map(|query| query.split('&').map(replace).collect::<Vec<_>>().join("&"));
        url.set_query(query.as_deref());
    }

    /// Records that ARM refused the version in `url`, and chooses the newest version in `supported` that the operation
    /// can use.
    pub fn replace(&mut self, operation: Operation, url: &Url, supported: &[String]) -> Option<Replacement> {
        let api = Api::of(operation)?;
        let refused = url.query()?.split('&').find_map(|pair| pair.strip_prefix(PARAMETER))?;
        let choice = self.0.entry(api).or_default();
        if choice.current.as_ref().is_some_and(|current| current != refused) {
            return Some(Replacement::AlreadyChosen);
        }
        if choice.refused.len() >= MOST_REFUSED {
            return None;
        }
        choice.refused.insert(refused.to_owned());
        let chosen =
            supported.iter().filter(|version| api.accepts(version) && !choice.refused.contains(*version)).max()?;
        tracing::warn!(
            %operation,
            refused,
            chosen,
            "Azure refused an api-version, so this process uses another that Azure lists"
        );
        choice.current = Some(chosen.clone());
        Some(Replacement::Chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(version: &str) -> Url {
        Url::parse(&format!("https://arm.example/x?%24skiptoken=a%2Bb+c&api-version={version}")).unwrap()
    }

    /// The result of the refusal, and the URL of the next call.
    fn refuse(versions: &mut Versions, operation: Operation, sent: &str, listed: &str) -> (Option<Replacement>, Url) {
        let (mut url, listed) = (url(sent), listed.split(' ').map(String::from).collect::<Vec<_>>());
        let replacement = versions.replace(operation, &url, &listed);
        versions.apply(operation, &mut url);
        (replacement, url)
    }

    #[test]
    fn machines_are_read_with_the_newest_preview_and_all_else_uses_the_newest_stable_version() {
        let listed = "2027-03-01 2027-02-02-preview 2027-01-01 2027-01-02-preview 2028-01-01-privatepreview 9999&x=y";
        for (operation, chosen) in [
            (Operation::ListMachines, "2027-02-02-preview"),
            (Operation::DeleteMachine, "2027-03-01"),
            (Operation::GetVm, "2027-03-01"),
        ] {
            let outcome = refuse(&mut Versions::default(), operation, "2026-01-01", listed);
            assert_eq!(outcome, (Some(Replacement::Chosen), url(chosen)));
        }
    }

    #[test]
    fn a_version_that_may_lack_fields_is_never_chosen() {
        for (operation, listed) in
            [(Operation::GetMachine, "2027-01-01 2023-10-02-preview"), (Operation::ListNics, "2018-11-01")]
        {
            assert_eq!(refuse(&mut Versions::default(), operation, "2026-01-01", listed), (None, url("2026-01-01")));
        }
    }

    #[test]
    fn a_version_that_is_listed_and_refused_is_not_chosen_again() {
        let mut versions = Versions::default();
        let mut refuse = |sent| refuse(&mut versions, Operation::GetVm, sent, "2026-01-01 2027-01-01 2028-01-01");
        assert_eq!(refuse("2026-01-01"), (Some(Replacement::Chosen), url("2028-01-01")));
        assert_eq!(refuse("2026-01-01"), (Some(Replacement::AlreadyChosen), url("2028-01-01")));
        assert_eq!(refuse("2028-01-01"), (Some(Replacement::Chosen), url("2027-01-01")));
        assert_eq!(refuse("2027-01-01"), (None, url("2027-01-01")));
    }
}
