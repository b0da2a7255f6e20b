//! Reads vCPU quota and the use of subnets. Only a person's command does, and only to confirm a diagnosis.

use azure_mgmt_compute::models::Usage;
use azure_mgmt_network::models::VirtualNetworkUsage;

use crate::{
    azure::{Arm, sdk},
    model::{
        calls::Operation,
        capacity::{Quota, SubnetId, SubnetUse},
        error::ApiError,
        id::{Name, Scope},
    },
    util::text,
};

impl Arm {
    pub async fn quotas(&self, scope: &Scope, region: &Name) -> Result<Vec<Quota>, ApiError> {
        let url = sdk::quotas_url(&self.transport.endpoint, &scope.subscription, region).await?;
        self.list(Operation::ListQuotas, scope, url, quota).await.items
    }

    /// All subnets of the virtual network that has `subnet`.
    pub async fn subnets(&self, subnet: &SubnetId) -> Result<Vec<SubnetUse>, ApiError> {
        let url = sdk::subnets_url(&self.transport.endpoint, subnet).await?;
        self.list(Operation::ListSubnetUse, &subnet.scope, url, subnet_use).await.items
    }
}

fn quota(json: &[u8]) -> Option<Quota> {
    let Usage { current_value, limit, name, .. } = serde_json::from_slice(json).ok()?;
    let title = text::excerpt(name.localized_value.as_ref().or(name.value.as_ref())?);
    Some(Quota { name: text::excerpt(&name.value?), title, used: current_value.into(), limit })
}

fn subnet_use(json: &[u8]) -> Option<SubnetUse> {
    let VirtualNetworkUsage { current_value, limit, id, .. } = serde_json::from_slice(json).ok()?;
    // Azure gives -1 for a gateway's subnet.
    let [used, limit] = [current_value?, limit.filter(|limit| *limit >= 0.0)?].map(|number| number as i64);
    Some(SubnetUse { id: SubnetId::parse(&id?)?, used, limit })
}
