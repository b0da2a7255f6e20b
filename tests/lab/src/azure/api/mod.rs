//! ARM's handling of one request: first the checks that apply to every call, then the operation itself.

mod reads;
mod writes;

use super::names::{CLUSTER, CLUSTER_GROUP, MACHINES_POOL, NODE_GROUP, SUBSCRIPTION};
use super::reply::{Outcome, Reply};
use super::route::{Op, Route};
use super::server::Request;
use super::state::State;

impl State {
    pub(super) fn answer(&mut self, request: &Request) -> Outcome {
        let Route { op, name, .. } = &request.route;
        let identity = self.authenticate(request.token.as_deref())?;
        self.check_api_version(request)?;
        if request.route.subscription != SUBSCRIPTION {
            let message = format!("The subscription '{}' could not be found.", request.route.subscription);
            return Err(Reply::error(404, "SubscriptionNotFound", message));
        }
        self.authorize(&identity, request)?;
        let budget = match self.behaviour.throttles {
            true => self.limits.charge(&identity, &request.method, *op, name)?,
            false => Vec::new(),
        };
        let outcome = self.check_scope(&request.route).and_then(|()| self.perform(&identity, request));
        let mut reply = outcome.unwrap_or_else(|refusal| refusal);
        reply.headers.extend(budget);
        Ok(reply)
    }

    /// Accepts calls to the node resource group or the Machines pool, and answers all other calls as Azure would.
    fn check_scope(&self, route: &Route) -> Outcome<()> {
        let in_group = |group: &str| route.group.eq_ignore_ascii_case(group);
        if !(route.group.is_empty() || in_group(NODE_GROUP) || in_group(CLUSTER_GROUP)) {
            let message = format!("Resource group '{}' could not be found.", route.group);
            return Err(Reply::error(404, "ResourceGroupNotFound", message));
        }
        match (&route.pool, route.op) {
            (Some((cluster, _)), _) if cluster != CLUSTER || !in_group(CLUSTER_GROUP) => Err(Reply::error(
                404,
                "ParentResourceNotFound",
                format!("The parent resource '{cluster}' was not found."),
            )),
            (Some((_, pool)), _) if pool != MACHINES_POOL || !self.behaviour.has_machines_pool => {
                Err(Reply::error(404, "NotFound", format!("Could not find the agent pool '{pool}'.")))
            }
            (Some(_), _) | (_, Op::GetOperation | Op::ListPermissions | Op::ListLocks | Op::ListDenyAssignments) => {
                Ok(())
            }
            (_, Op::ListQuotas) => Ok(()),
            _ if in_group(NODE_GROUP) => Ok(()),
            (_, op) if op.is_list() => Err(Reply::json(200, &serde_json::json!({ "value": [] }))),
            (_, op) if op.is_delete() => Err(Reply::empty(204)),
            _ => Err(self.not_found(route)),
        }
    }

    fn perform(&mut self, identity: &str, request: &Request) -> Outcome {
        let name = request.route.name.as_str();
        match request.route.op {
            Op::ListPermissions | Op::ListLocks | Op::ListDenyAssignments => Ok(self.list_rights(identity, request)),
            Op::ListQuotas => Ok(Reply::json(200, &self.quota_use())),
            Op::ListSubnetUse => Ok(Reply::json(200, &self.subnet_use())),
            Op::PutNic => self.put_nic(request),
            Op::PutVm => self.put_vm(request),
            Op::PutExtension => self.put_extension(request),
            Op::PutMachine => self.put_machine(request),
            Op::DeleteVm => Ok(self.delete_vm(name)),
            Op::DeleteNic => self.delete_nic(name),
            Op::DeleteDisk => self.delete_disk(name),
            Op::DeleteMachines => self.delete_machines(request),
            _ => self.read(request).ok_or_else(|| self.not_found(&request.route)),
        }
    }

    fn not_found(&self, route: &Route) -> Reply {
        let code = if route.op.is_aks() { "NotFound" } else { self.behaviour.not_found_code };
        let (kind, _) = route.op.action().unwrap_or_default();
        let message =
            format!("The Resource '{kind}/{}' under resource group '{}' was not found.", route.name, route.group);
        Reply::error(404, code, message)
    }

    fn check_api_version(&self, request: &Request) -> Outcome<()> {
        let (op, version) = (request.route.op, request.query("api-version"));
        if op == Op::Unknown {
            let message = format!("The lab has no {} {}.", request.method, request.path);
            return Err(Reply::error(400, "InvalidResourceType", message));
        }
        if version.is_empty() {
            return Err(Reply::error(
                400,
                "MissingApiVersionParameter",
                "The api-version query parameter is required.",
            ));
        }
        let mut supported = [op.api_versions(), &self.added_api_versions].concat();
        supported.retain(|version| !self.retired_api_versions.contains(version));
        supported.sort_unstable();
        if supported.contains(&version) {
            return Ok(());
        }
        let (namespace, kind) = op.action().and_then(|(resource, _)| resource.split_once('/')).unwrap_or_default();
        // According to users' reports, Azure answers 404 for a list, which has no location, and 400 for a single
        // resource.
        Err(if op.is_list() {
            let message = format!(
                "The resource type '{kind}' could not be found in the namespace '{namespace}' for api version \
                 '{version}'. The supported api-versions are '{}'.",
                supported.join(",")
            );
            Reply::error(404, "InvalidResourceType", message)
        } else {
            let message = format!(
                "No registered resource provider found for location 'eastus' and API version '{version}' for type \
                 '{kind}'. The supported api-versions are '{}'. The supported locations are 'eastus, westeurope'.",
                supported.join(", ")
            );
            Reply::error(400, "NoRegisteredProviderFound", message)
        })
    }
}
