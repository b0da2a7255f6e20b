//! Calls on single VMs, NICs and disks. The Azure management crates build the requests, and our transport sends them.
//!
//! The crates know the URLs and API versions. They do not get the token, because they would log it. They do not get the
//! response, because they would drop its headers and fail on the first unknown value.

use std::sync::Arc;

use async_trait::async_trait;
use azure_core_legacy as core;
use parking_lot::Mutex;

use crate::{
    azure::{
        answer::Answer,
        transport::{Call, Transport},
    },
    model::{
        calls::Operation,
        error::{ApiError, ErrorKind},
        id::{ResourceId, ResourceType},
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
    let bridge = Arc::new(Bridge { transport: transport.clone(), call, answer: Mutex::default() });

    let options =
        || core::ClientOptions::new(core::TransportOptions::new(bridge.clone())).retry(core::RetryOptions::none());
    let endpoint = || transport.endpoint.clone();
    let compute = || azure_mgmt_compute::Client::new(endpoint(), bridge.clone(), vec![], options());
    let nics =
        || azure_mgmt_network::Client::new(endpoint(), bridge.clone(), vec![], options()).network_interfaces_client();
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
    let answer = bridge.answer.lock().take();
    answer.unwrap_or_else(|| {
        let why = sent.map(|error| error.to_string()).unwrap_or_default();
        Err(ApiError::new(ErrorKind::Other, "cannot make the request to Azure", why))
    })
}

/// Passes one request from the crates to the transport, and stores the response for [`call`] to return.
struct Bridge {
    transport: Arc<Transport>,
    call: Call,
    answer: Mutex<Option<Result<Answer, ApiError>>>,
}

impl std::fmt::Debug for Bridge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.call.fmt(f)
    }
}

#[async_trait]
impl core::HttpClient for Bridge {
    async fn execute_request(&self, request: &core::Request) -> core::Result<core::Response> {
        let method = if *request.method() == core::Method::Delete { http::Method::DELETE } else { http::Method::GET };
        let answer = self.transport.send(&self.call, method, request.url().clone(), None).await;
        *self.answer.lock() = Some(answer);
        let nothing = Box::pin(futures::stream::empty());
        Ok(core::Response::new(core::StatusCode::NoContent, core::headers::Headers::new(), nothing))
    }
}

#[async_trait]
impl core::auth::TokenCredential for Bridge {
    async fn get_token(&self, _scopes: &[&str]) -> core::Result<core::auth::AccessToken> {
        Ok(core::auth::AccessToken::new("added-by-the-transport", time::OffsetDateTime::UNIX_EPOCH))
    }

    async fn clear_cache(&self) -> core::Result<()> {
        Ok(())
    }
}
