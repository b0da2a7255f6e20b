//! Authorization: roles, locks and the deny assignment.

use anyhow::Result;
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::entra::KARPENTER;
use super::names::{NODE_GROUP, group_id};
use super::reply::{Outcome, Reply};
use super::route::Op;
use super::server::Request;
use super::state::State;

pub(super) const INSTANCE_VIEW: &str = "Microsoft.Compute/virtualMachines/instanceView/read";

/// The actions that an identity may take anywhere in the subscription. `*` is a wildcard.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Role {
    pub actions: Vec<String>,
    #[serde(default)]
    pub not_actions: Vec<String>,
}

impl Role {
    pub fn new(actions: &[&str]) -> Self {
        Self::default().with(actions)
    }

    /// Reads a role definition in the form that `az role definition create` takes.
    pub fn from_definition(json: &str) -> Result<Self> {
        Ok(serde_json::from_str(json)?)
    }

    /// May read VMs and Machines.
    pub fn gate() -> Self {
        Self::new(&[
            "Microsoft.Compute/virtualMachines/read",
            INSTANCE_VIEW,
            "Microsoft.ContainerService/managedClusters/agentPools/read",
            "Microsoft.ContainerService/managedClusters/agentPools/machines/read",
        ])
    }

    /// May read everything that a sweep reads.
    pub fn reader() -> Self {
        Self::gate().with(&["Microsoft.Compute/disks/read", "Microsoft.Network/networkInterfaces/read"])
    }

    /// May read and delete everything that a sweep reads.
    pub fn reaper() -> Self {
        Self::reader().with(&[
            "Microsoft.Compute/virtualMachines/delete",
            "Microsoft.Compute/disks/delete",
            "Microsoft.Network/networkInterfaces/delete",
            "Microsoft.ContainerService/managedClusters/agentPools/deleteMachines/action",
        ])
    }

    pub fn with(mut self, actions: &[&str]) -> Self {
        self.actions.extend(actions.iter().map(ToString::to_string));
        self
    }

    pub fn without(mut self, action: &str) -> Self {
        self.not_actions.push(action.into());
        self
    }

    pub fn allows(&self, action: &str) -> bool {
        let covers = |pattern: &String| glob(&pattern.to_lowercase(), &action.to_lowercase());
        self.actions.iter().any(covers) && !self.not_actions.iter().any(covers)
    }
}

fn glob(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(head).is_some_and(|rest| (0..=rest.len()).any(|skip| glob(tail, &rest[skip..])))
}

/// Whether the resource ID `id` is `scope` or is inside `scope`.
fn within(id: &str, scope: &str) -> bool {
    format!("{id}/").to_lowercase().starts_with(&format!("{scope}/").to_lowercase())
}

impl State {
    pub(super) fn authorize(&mut self, name: &str, request: &Request) -> Outcome<()> {
        let (op, scope) = (request.route.op, &request.path);
        let Some((resource, verb)) = op.action() else { return Ok(()) };
        let action = format!("{resource}/{verb}");
        let identity = self.identity(name);
        let client = format!("The client '{}' with object id '{}'", identity.client_id, identity.object_id);

        let mut needed = [action.as_str()].into_iter().chain(request.expands_instance_view().then_some(INSTANCE_VIEW));
        if let Some(action) = needed.find(|action| !identity.role.allows(action)) {
            if op.is_list() && self.behaviour.unauthorized_lists_are_empty {
                return Err(Reply::json(200, &json!({ "value": [] })));
            }
            let message =
                format!("{client} does not have authorization to perform action '{action}' over scope '{scope}'.");
            return Err(Reply::error(403, "AuthorizationFailed", message));
        }
        let is_denied = name != KARPENTER && self.denied_scopes().any(|denied| within(scope, &denied));
        if is_denied && request.method != Method::GET {
            let message =
                format!("{client} may perform action '{action}', but a deny assignment denies it on '{scope}'.");
            return Err(Reply::error(403, "DenyAssignmentAuthorizationFailed", message));
        }
        match self.locks.iter().find(|lock| request.method == Method::DELETE && within(scope, lock)) {
            Some(lock) => {
                let message = format!("The scope '{scope}' cannot be deleted because this scope is locked: '{lock}'.");
                Err(Reply::error(409, "ScopeLocked", message))
            }
            None => Ok(()),
        }
    }

    fn denied_scopes(&self) -> impl Iterator<Item = String> {
        self.denied_resources.iter().cloned().chain(self.deny_assignment.then(|| group_id(NODE_GROUP)))
    }

    /// Answers the three list calls of `Microsoft.Authorization` with the entries above, at or below the requested
    /// scope. `$filter=atScope()` leaves out the entries below.
    pub(super) fn list_rights(&mut self, identity: &str, request: &Request) -> Reply {
        let path = request.path.to_lowercase();
        let scope = path.split("/providers/microsoft.authorization").next().unwrap_or_default();
        let related =
            |other: &str| within(scope, other) || (within(other, scope) && request.query("$filter") != "atScope()");
        let entry = |at: &str, kind: &str, name: &str, properties: Value| {
            let id = format!("{at}/providers/Microsoft.Authorization/{kind}/{name}");
            json!({ "id": id, "name": name, "type": format!("Microsoft.Authorization/{kind}"), "properties": properties })
        };
        let value = match request.route.op {
            Op::ListPermissions => {
                let role = &self.identity(identity).role;
                vec![
                    json!({ "actions": role.actions, "notActions": role.not_actions, "dataActions": [], "notDataActions": [] }),
                ]
            }
            Op::ListLocks => (self.locks.iter().filter(|lock| related(lock)))
                .map(|lock| entry(lock, "locks", "do-not-delete", json!({ "level": "CanNotDelete" })))
                .collect(),
            _ => {
                let karpenter = self.identity(KARPENTER).object_id.clone();
                let assignment = |at: String| {
                    let is_lockdown = at == group_id(NODE_GROUP);
                    let properties = json!({
                        "denyAssignmentName": if is_lockdown { "node resource group lockdown" } else { "one resource" },
                        "scope": at,
                        "permissions": [{ "actions": ["*"], "notActions": ["*/read"] }],
                        "principals": [{ "id": "00000000-0000-0000-0000-000000000000", "type": "SystemDefined" }],
                        "excludePrincipals": [{ "id": karpenter, "type": "ServicePrincipal" }],
                        "isSystemProtected": true,
                    });
                    entry(&at, "denyAssignments", "lockdown", properties)
                };
                self.denied_scopes().filter(|at| related(at)).map(assignment).collect()
            }
        };
        Reply::json(200, &json!({ "value": value }))
    }
}
