//! Identities, and the tokens that Entra ID issues to them.

use std::collections::{BTreeMap, HashMap};

use base64::prelude::*;
use jiff::Timestamp;
use serde_json::json;

use super::names::{TENANT, guid};
use super::reply::{Outcome, Reply};
use super::rights::Role;
use super::state::State;

/// The stand-in provisioner's identity, which may do anything.
pub const KARPENTER: &str = "karpenter";
/// The webhook's identity, with [`Role::gate`].
pub const GATE: &str = "gate";
/// The identity of every command other than `webhook`, with [`Role::reaper`].
pub const REAPER: &str = "reaper";

#[derive(Clone, Debug)]
pub struct Identity {
    pub client_id: String,
    /// Derived from the identity's name, so that output is stable and can be compared with a snapshot.
    pub object_id: String,
    pub client_secret: String,
    /// The only service account token that this identity's federated credential accepts.
    pub federated_token: String,
    pub role: Role,
}

impl Identity {
    fn new(name: &str, role: Role) -> Self {
        let number = name.bytes().fold(0_u64, |number, byte| (number << 8 | u64::from(byte)) & 0xffff_ffff_ffff);
        let object_id = format!("0b1ec71d-0000-4000-8000-{number:012x}");
        Self {
            client_id: guid(),
            object_id,
            client_secret: secret("secret"),
            federated_token: secret("federated"),
            role,
        }
    }
}

fn secret(kind: &str) -> String {
    format!("{kind}-{:032x}", fastrand::u128(..))
}

struct Token {
    identity: String,
    audience: String,
    expires: Timestamp,
}

pub(super) struct Directory {
    identities: BTreeMap<String, Identity>,
    tokens: HashMap<String, Token>,
}

impl Default for Directory {
    fn default() -> Self {
        let roles = [(KARPENTER, Role::new(&["*"])), (GATE, Role::gate()), (REAPER, Role::reaper())];
        Self {
            identities: roles.map(|(name, role)| (name.into(), Identity::new(name, role))).into(),
            tokens: HashMap::new(),
        }
    }
}

impl Directory {
    pub fn holder_of(&self, token: &str) -> Option<String> {
        self.tokens.get(token).map(|token| token.identity.clone())
    }

    pub fn with_client_id(&self, client_id: &str) -> Option<String> {
        self.identities.iter().find(|(_, identity)| identity.client_id == client_id).map(|(name, _)| name.clone())
    }
}

impl State {
    /// Returns the identity with this name. A missing identity is created, with no permissions.
    pub fn identity(&mut self, name: &str) -> &mut Identity {
        self.directory.identities.entry(name.into()).or_insert_with(|| Identity::new(name, Role::default()))
    }

    /// Expires every token issued so far.
    pub fn expire_tokens(&mut self) {
        self.directory.tokens.values_mut().for_each(|token| token.expires = Timestamp::UNIX_EPOCH);
    }

    /// Every access token, client secret and federated token. None of them may appear in a log.
    pub fn secrets(&self) -> Vec<String> {
        let credentials = self.directory.identities.values().flat_map(|it| [&it.client_secret, &it.federated_token]);
        credentials.chain(self.directory.tokens.keys()).cloned().collect()
    }

    pub(super) fn issue_token(&mut self, identity: &str, audience: &str) -> (String, Timestamp) {
        let payload = json!({ "aud": audience, "oid": self.identity(identity).object_id });
        let [header, payload] =
            [json!({ "typ": "JWT" }), payload].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
        let token = format!("{header}.{payload}.{}", secret("access"));
        let expires = Timestamp::now() + self.behaviour.token_lifetime;
        let issued = Token { identity: identity.into(), audience: audience.trim_end_matches('/').into(), expires };
        self.directory.tokens.insert(token.clone(), issued);
        (token, expires)
    }

    /// The client credentials grant, by secret or by federated token.
    pub(super) fn grant(&mut self, path: &str, form: &HashMap<String, String>) -> Outcome {
        let field = |name: &str| form.get(name).map_or("", String::as_str);
        let refuse = |status, error, why| Reply::json(status, &json!({ "error": error, "error_description": why }));
        if path != format!("/{TENANT}/oauth2/v2.0/token") {
            return Err(refuse(400, "invalid_request", "AADSTS90002: Tenant not found."));
        }
        if field("grant_type") != "client_credentials" {
            return Err(refuse(400, "unsupported_grant_type", "AADSTS70003: The grant type is not supported."));
        }
        let audience = field("scope").strip_suffix("/.default");
        let audience =
            audience.ok_or_else(|| refuse(400, "invalid_scope", "AADSTS1002012: The scope is not valid."))?;
        let name = self.directory.with_client_id(field("client_id"));
        let name = name.ok_or_else(|| refuse(400, "unauthorized_client", "AADSTS700016: Application not found."))?;

        let identity = self.identity(&name);
        if field("client_assertion_type") == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer" {
            if field("client_assertion") != identity.federated_token {
                return Err(refuse(401, "invalid_client", "AADSTS700024: The client assertion is not valid."));
            }
        } else if field("client_secret") != identity.client_secret {
            return Err(refuse(401, "invalid_client", "AADSTS7000215: Invalid client secret provided."));
        }

        let (token, _) = self.issue_token(&name, audience);
        let seconds = self.behaviour.token_lifetime.as_secs();
        let body =
            json!({ "token_type": "Bearer", "access_token": token, "expires_in": seconds, "ext_expires_in": seconds });
        Ok(Reply::json(200, &body))
    }

    /// The name of the identity that `token` authenticates to ARM.
    pub(super) fn authenticate(&self, token: Option<&str>) -> Outcome<String> {
        let refuse = |code, message| Err(Reply::error(401, code, message));
        match token.map(|token| self.directory.tokens.get(token)) {
            None => refuse("AuthenticationFailed", "The 'Authorization' header is missing."),
            Some(None) => refuse("InvalidAuthenticationToken", "The access token is invalid."),
            Some(Some(token)) if token.expires <= Timestamp::now() => {
                refuse("ExpiredAuthenticationToken", "The access token has expired.")
            }
            Some(Some(token)) if token.audience != self.behaviour.audience.trim_end_matches('/') => {
                refuse("InvalidAuthenticationTokenAudience", "The access token is for another audience.")
            }
            Some(Some(token)) => Ok(token.identity.clone()),
        }
    }
}
