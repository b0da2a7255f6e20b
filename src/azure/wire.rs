//! Reads ARM's JSON into the model. It names only the fields that we use, so no new field or value can break it.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use crate::model::failure::Failure;
use crate::{
    azure::answer::ArmError,
    model::{
        azure::{AzureError, DataDisk, Disk, Machine, MachineResource, Nic, Provisioning, Tags, Vm},
        id::{MachineId, Name, ResourceId, ResourceType},
        keys,
    },
    util::{macros::optional_fields, shared, text},
};

const BOOTSTRAP_EXTENSIONS: [&str; 2] = ["cse-agent-karpenter", "windows-cse-agent-karpenter"];
const BILLING_EXTENSIONS: [&str; 2] = ["computeAksLinuxBilling", "computeAksWindowsBilling"];

/// One page of a list. Its items are not parsed yet, so that one unreadable item does not fail the whole page.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page<'a> {
    #[serde(borrow)]
    pub value: Vec<&'a RawValue>,
    pub next_link: Option<String>,
}

pub fn page(json: &[u8]) -> Option<Page<'_>> {
    serde_json::from_slice(json).ok()
}

#[derive(Deserialize)]
struct Reference {
    id: Option<String>,
    name: Option<String>,
}

impl Reference {
    fn name(&self) -> Option<&str> {
        self.id.as_deref().or(self.name.as_deref())?.rsplit('/').next()
    }

    fn lower_name(&self) -> Option<Name> {
        Name::new(&self.name()?.to_lowercase())
    }
}

/// The name to report for an item that cannot be parsed.
pub fn name_of(json: &[u8]) -> String {
    let item = serde_json::from_slice::<Reference>(json).ok();
    text::excerpt(item.as_ref().and_then(Reference::name).unwrap_or("an item with no name"))
}

type RawTags = Option<BTreeMap<String, Option<String>>>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Resource<P> {
    id: String,
    tags: RawTags,
    properties: P,
    resources: Option<Vec<Reference>>,
    managed_by: Option<String>,
    location: Option<String>,
}

fn resource<'a, P: Deserialize<'a>>(json: &'a [u8]) -> Option<Resource<P>> {
    let resource: Resource<P> = serde_json::from_slice(json).ok()?;
    // ARM varies the letter case of an ID. We use lower case, so that a search of the logs finds every line about a
    // resource.
    Some(Resource { id: resource.id.to_lowercase(), ..resource })
}

fn tags(raw: &RawTags) -> Tags {
    let tag = |name: &str| {
        let (_, value) = raw.iter().flatten().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.as_deref().unwrap_or_default())
    };
    let given = |name| tag(name).map(text::excerpt).filter(|value| !value.is_empty());
    Tags {
        cluster: tag(keys::CLUSTER_TAG).and_then(Name::shared),
        pool: given(keys::POOL_TAG),
        claim: given(keys::CLAIM_TAG),
        // The tag keeps the resource even if it gives no reason.
        keep: tag(keys::KEEP_TAG).map(text::excerpt),
    }
}

fn state(raw: Option<String>) -> Provisioning {
    Provisioning(text::excerpt(&raw.unwrap_or_default()))
}

fn is(value: &Option<String>, expected: &str) -> bool {
    value.as_deref().is_some_and(|value| value.eq_ignore_ascii_case(expected))
}

fn error(code: &str, message: &str) -> Option<AzureError> {
    (!code.is_empty() || !message.is_empty()).then(|| AzureError { code: code.into(), message: message.into() })
}

optional_fields! {
    VmProperties {
        vm_id: String, provisioning_state: String, time_created: String, hardware_profile: Hardware,
        storage_profile: Storage, network_profile: Network, instance_view: InstanceView,
    }
    Hardware { vm_size: String }
    Storage { os_disk: Reference, data_disks: Vec<DataDiskEntry> }
    DataDiskEntry { delete_option: String }
    Network { network_interfaces: Vec<Reference> }
    InstanceView { statuses: Vec<ArmError>, extensions: Vec<ExtensionView> }
    ExtensionView { name: String, statuses: Vec<ExtensionStatus> }
    ExtensionStatus { level: String, message: String }
    IpConfiguration { properties: IpProperties }
    IpProperties { subnet: Reference }
    NicProperties {
        resource_guid: String, provisioning_state: String, ip_configurations: Vec<IpConfiguration>,
        virtual_machine: IgnoredAny, private_endpoint: IgnoredAny, private_link_service: IgnoredAny,
        hosted_workloads: Vec<IgnoredAny>,
    }
    DiskProperties {
        unique_id: String, os_type: String, disk_state: String, creation_data: CreationData, time_created: String,
        #[serde(rename = "diskSizeGB")] disk_size: u32,
    }
    CreationData { create_option: String }
    MachineProperties {
        provisioning_state: String, resource_id: String, tags: BTreeMap<String, Option<String>>, status: MachineStatus,
        kubernetes: MachineKubernetes,
    }
    MachineKubernetes { node_name: String }
    MachineStatus { creation_timestamp: String, provisioning_error: ArmError }
}

pub fn vm(json: &[u8]) -> Option<Vm> {
    let Resource::<VmProperties> { id, tags: raw_tags, properties, resources, location, .. } = resource(json)?;
    let view = properties.instance_view.unwrap_or_default();
    let statuses: Vec<_> = view.statuses.iter().flatten().map(ArmError::parts).collect();
    // AKS gives the extension of a Machine's VM another name, which also has "cse" in it.
    let is_bootstrap = |it: &ExtensionView| it.name.as_ref().is_some_and(|name| name.to_lowercase().contains("cse"));
    let is_karpenters = |it: &ExtensionView| BOOTSTRAP_EXTENSIONS.iter().any(|name| is(&it.name, name));
    let error_of = |fits: &dyn Fn(&ExtensionView) -> bool| {
        let mut statuses = view.extensions.iter().flatten().filter(|it| fits(it)).flat_map(|it| &it.statuses).flatten();
        let failed = statuses.find(|status| is(&status.level, "Error"))?;
        Some(Box::new(Failure::of_bootstrap(failed.message.as_deref().unwrap_or_default())))
    };
    let status = |prefix: &str| {
        statuses.iter().find_map(|(code, message)| {
            let (start, rest) = code.split_at_checked(prefix.len())?;
            start.eq_ignore_ascii_case(prefix).then_some((rest.trim_start_matches('/'), message))
        })
    };
    // An unknown `deleteOption` may delete the disk, so we assume that it does.
    let data_disk = |disk: &DataDiskEntry| DataDisk {
        is_deleted_with_vm: disk.delete_option.is_some() && !is(&disk.delete_option, "Detach"),
    };
    let storage = properties.storage_profile;
    let nics = properties.network_profile.and_then(|network| network.network_interfaces).unwrap_or_default();
    let has_extension = |known: [&str; 2]| {
        let is_known = |name: &str| known.iter().any(|known| known.eq_ignore_ascii_case(name));
        resources.iter().flatten().any(|extension| extension.name().is_some_and(is_known))
    };
    Some(Vm {
        id: ResourceId::parse(&id)?,
        uid: uid(properties.vm_id)?,
        tags: tags(&raw_tags),
        state: state(properties.provisioning_state),
        created: properties.time_created.and_then(|time| time.parse().ok()),
        size: properties.hardware_profile.and_then(|hardware| hardware.vm_size).map(|size| text::excerpt(&size)),
        power: status("PowerState/").map(|(power, _)| power.to_lowercase()),
        error: status("ProvisioningState/failed").and_then(|(reason, message)| error(reason, message)),
        has_statuses: !statuses.is_empty(),
        bootstrapped: has_extension(BOOTSTRAP_EXTENSIONS),
        bootstrap_error: error_of(&is_karpenters).or_else(|| error_of(&is_bootstrap)),
        has_failed_bootstrap: error_of(&is_karpenters).is_some(),
        region: location.as_deref().and_then(Name::shared),
        has_billing_extension: has_extension(BILLING_EXTENSIONS),
        has_unnamed_extension: resources.iter().flatten().any(|extension| extension.name().is_none()),
        data_disks: storage.as_ref().map(|storage| storage.data_disks.iter().flatten().map(data_disk).collect()),
        nics: nics.iter().filter_map(Reference::lower_name).collect(),
        os_disk: storage.and_then(|storage| storage.os_disk?.lower_name()),
    })
}

pub fn nic(json: &[u8]) -> Option<Nic> {
    let Resource::<NicProperties> { id, tags: raw_tags, properties, .. } = resource(json)?;
    let users = [properties.virtual_machine, properties.private_endpoint, properties.private_link_service];
    Some(Nic {
        id: ResourceId::parse(&id)?,
        uid: uid(properties.resource_guid)?,
        tags: tags(&raw_tags),
        state: state(properties.provisioning_state),
        in_use: users.iter().any(Option::is_some) || properties.hosted_workloads.is_some_and(|all| !all.is_empty()),
        addresses: properties.ip_configurations.as_ref().map_or(0, |all| all.len().try_into().unwrap_or(u32::MAX)),
        subnet: properties
            .ip_configurations
            .into_iter()
            .flatten()
            .find_map(|it| Some(shared::text(&it.properties?.subnet?.id?))),
    })
}

pub fn disk(json: &[u8]) -> Option<Disk> {
    let Resource::<DiskProperties> { id, tags: raw_tags, properties, managed_by, .. } = resource(json)?;
    let id = ResourceId::parse(&id)?;
    let mut tag_names = raw_tags.iter().flatten().map(|(name, _)| name.to_lowercase());
    let is_volume = id.name.lower().starts_with("pvc-")
        || tag_names.any(|name| name.starts_with("kubernetes.io-created-for-") || name == "k8s-azure-created-by");
    let from_image = is(&properties.creation_data.unwrap_or_default().create_option, "FromImage");
    Some(Disk {
        id,
        uid: uid(properties.unique_id)?,
        tags: tags(&raw_tags),
        unattached: managed_by.is_none_or(|vm| vm.is_empty()) && is(&properties.disk_state, "Unattached"),
        is_os_disk: properties.os_type.is_some_and(|os| !os.is_empty()) && from_image && !is_volume,
        created: properties.time_created.and_then(|time| time.parse().ok()),
        gib: properties.disk_size.unwrap_or_default(),
    })
}

pub fn machine(json: &[u8]) -> Option<Machine> {
    let Resource::<Option<MachineProperties>> { id, properties, .. } = resource(json)?;
    let properties = properties.unwrap_or_default();
    let status = properties.status.unwrap_or_default();
    Some(Machine {
        id: MachineId::parse(&id)?,
        tags: tags(&properties.tags),
        state: state(properties.provisioning_state),
        created: status.creation_timestamp.and_then(|time| time.parse().ok()),
        resource: match properties.resource_id.as_deref().map(str::trim) {
            None | Some("") => MachineResource::NotGiven,
            Some(id) => ResourceId::parse(&id.to_lowercase())
                .filter(|id| id.kind == ResourceType::Vm)
                .map_or(MachineResource::Unrecognised, MachineResource::Vm),
        },
        node_name: properties
            .kubernetes
            .and_then(|kubernetes| Some(Name::new(kubernetes.node_name?.trim())?.lower().to_owned())),
        error: status.provisioning_error.map(|error| error.parts()).and_then(|(code, message)| error(&code, &message)),
    })
}

fn uid(id: Option<String>) -> Option<String> {
    id.map(|id| text::excerpt(&id).to_lowercase()).filter(|id| !id.is_empty())
}

#[cfg(test)]
mod tests;
