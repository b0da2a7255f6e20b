//! The Azure management crates build the requests, and our transport sends them.
//!
//! The crates know the URLs and API versions. They do not get the token, because they would log it. They do not get the
//! response, because they would drop its headers and fail on the first unknown value.

use std::sync::Arc;

use async_trait::async_trait;
use azure_core_legacy as core;
use futures::StreamExt;
use parking_lot::Mutex;
use url::Url;

use crate::{
    azure::{
        answer::Answer,
        transport::{Call, Transport},
    },
    model::{
        calls::Operation,
        capacity::SubnetId,
        error::{ApiError, ErrorKind},
        id::{Name, ResourceId, ResourceType},
    },
};

/// The API versions that the crates use. We need them for lists, which we request without the crates.
pub fn api_version(kind: ResourceType) -> &'static str {
    match kind {
        ResourceType::Vm => "2024-07-01",
        ResourceType::Nic => "2024-03-01",
        ResourceType::Disk => "2024-03-02",
    }
}

#[derive(Clone, Copy)]
pub enum Verb {
    Get,
    Delete { force: bool },
}

pub async fn call(transport: &Arc<Transport>, id: &ResourceId, verb: Verb) -> Result<Answer, ApiError> {
    let operation = match (id.kind, verb) {
        (ResourceType::Vm, Verb::Get) => Operation::GetVm,
        (ResourceType::Nic, Verb::Get) => Operation::GetNic,
        (ResourceType::Disk, Verb::Get) => Operation::GetDisk,
        (ResourceType::Vm, Verb::Delete { .. }) => Operation::DeleteVm,
        (ResourceType::Nic, Verb::Delete { .. }) => Operation::DeleteNic,
        (ResourceType::Disk, Verb::Delete { .. }) => Operation::DeleteDisk,
    };
    let vm = (operation == Operation::GetVm).then(|| id.name.clone());
    let call = Call { operation, subscription: id.scope.subscription.clone(), vm };
    let recorder = Recorder::new(&transport.endpoint);
    let (compute, nics) = (|| recorder.compute(), || recorder.network().network_interfaces_client());
    let (subscription, group, name) = (id.scope.subscription.as_str(), id.scope.group.as_str(), id.name.as_str());
    // `send` returns after the first response. Awaiting the builder itself would poll until the operation ends.
    let sent = match (id.kind, verb) {
        (ResourceType::Vm, Verb::Get) => {
            compute().virtual_machines_client().get(group, name, subscription).expand("instanceView").send().await.err()
        }
        (ResourceType::Vm, Verb::Delete { force }) => {
            let delete = compute().virtual_machines_client().delete(group, name, subscription);
            delete.force_deletion(force).send().await.err()
        }
        (ResourceType::Nic, Verb::Get) => nics().get(group, name, subscription).send().await.err(),
        (ResourceType::Nic, Verb::Delete { .. }) => nics().delete(group, name, subscription).send().await.err(),
        // Only the disks client takes the subscription as its first argument.
        (ResourceType::Disk, Verb::Get) => compute().disks_client().get(subscription, group, name).send().await.err(),
        (ResourceType::Disk, Verb::Delete { .. }) => {
            compute().disks_client().delete(subscription, group, name).send().await.err()
        }
    };
    let method = if operation.is_delete() { http::Method::DELETE } else { http::Method::GET };
    transport.send(&call, method, recorder.url(sent)?, None).await
}

/// The first page of a region's quotas.
pub async fn quotas_url(endpoint: &Url, subscription: &Name, region: &Name) -> Result<Url, ApiError> {
    let recorder = Recorder::new(endpoint);
    let mut pages = recorder.compute().usage_client().list(region.as_str(), subscription.as_str()).into_stream();
    recorder.url(pages.next().await.and_then(Result::err))
}

/// The first page of the use of the subnets in `subnet`'s virtual network.
pub async fn subnets_url(endpoint: &Url, SubnetId { scope, network, .. }: &SubnetId) -> Result<Url, ApiError> {
    let recorder = Recorder::new(endpoint);
    let networks = recorder.network().virtual_networks_client();
    let mut pages =
        networks.list_usage(scope.group.as_str(), network.as_str(), scope.subscription.as_str()).into_stream();
    recorder.url(pages.next().await.and_then(Result::err))
}

/// Stands in for the crates' HTTP client. It notes the URL of their request, and sends nothing.
#[derive(Debug)]
struct Recorder {
    endpoint: Url,
    url: Mutex<Option<Url>>,
}

impl Recorder {
    fn new(endpoint: &Url) -> Arc<Self> {
        Arc::new(Self { endpoint: endpoint.clone(), url: Mutex::default() })
    }

    fn options(self: &Arc<Self>) -> core::ClientOptions {
        core::ClientOptions::new(core::TransportOptions::new(self.clone())).retry(core::RetryOptions::none())
    }

    fn compute(self: &Arc<Self>) -> azure_mgmt_compute::Client {
        azure_mgmt_compute::Client::new(self.endpoint.clone(), self.clone(), vec![], self.options())
    }

    fn network(self: &Arc<Self>) -> azure_mgmt_network::Client {
        azure_mgmt_network::Client::new(self.endpoint.clone(), self.clone(), vec![], self.options())
    }

    /// `error` is what the crate returned. It matters only if the crate made no request.
    fn url(&self, error: Option<core::Error>) -> Result<Url, ApiError> {
        let why = || error.map(|error| error.to_string()).unwrap_or_default();
        self.url.lock().take().ok_or_else(|| ApiError::new(ErrorKind::Other, "cannot make the request to Azure", why()))
    }
}

#[async_trait]
impl core::HttpClient for Recorder {
    async fn execute_request(&self, request: &core::Request) -> core::Result<core::Response> {
        *self.url.lock() = Some(request.url().clone());
        let nothing = Box::pin(futures::stream::empty());
        Ok(core::Response::new(core::StatusCode::NoContent, core::headers::Headers::new(), nothing))
    }
}

#[async_trait]
impl core::auth::TokenCredential for Recorder {
    async fn get_token(&self, _scopes: &[&str]) -> core::Result<core::auth::AccessToken> {
        Ok(core::auth::AccessToken::new("added-by-the-transport", time::OffsetDateTime::UNIX_EPOCH))
    }

    async fn clear_cache(&self) -> core::Result<()> {
        Ok(())
    }
}
