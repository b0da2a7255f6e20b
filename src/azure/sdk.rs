//! Calls on single VMs, NICs and disks, made by the Azure management crates over our transport.
//!
//! The crates know the URLs and API versions. They get neither the token, which they would log, nor the answer,
//! of which they would drop the headers and fail on the first unknown value.

use std::sync::Arc;

use async_trait::async_trait;
use azure_core_legacy as core;
use parking_lot::Mutex;

use super::{
    answer::Answer,
    transport::{Call, Transport},
};
use crate::model::{
    calls::Operation,
    failure::{Cause, Failure},
    id::{ResourceId, ResourceType},
};

/// The versions that the crates use, for the lists that we page ourselves.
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

pub async fn call(transport: &Arc<Transport>, id: &ResourceId, verb: Verb) -> Result<Answer, Failure> {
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
    // `send` returns at the first answer. Awaiting a builder itself would poll the operation to its end.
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
        // The disks client alone takes the subscription first.
        (ResourceType::Disk, Verb::Get) => compute().disks_client().get(subscription, group, name).send().await.err(),
        (ResourceType::Disk, Verb::Delete { .. }) => {
            compute().disks_client().delete(subscription, group, name).send().await.err()
        }
    };
    let answer = bridge.answer.lock().take();
    answer.unwrap_or_else(|| {
        let why = sent.map(|error| error.to_string()).unwrap_or_default();
        Err(Failure::new(Cause::Other, "cannot make the request to Azure", why))
    })
}

/// Carries one request from the crates to the transport, and keeps the answer for us.
struct Bridge {
    transport: Arc<Transport>,
    call: Call,
    answer: Mutex<Option<Result<Answer, Failure>>>,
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
