//! The one definition of *gone*, for gate and reaper alike.

use std::time::Duration;

use jiff::Timestamp;

use super::{cluster::Claim, failure::Failure, id::MachineId, time};

/// What a direct GET says of a resource.
#[derive(Clone, Debug)]
pub enum Presence<T> {
    /// The status alone shows this, so it holds even where the body could not be read.
    Exists(Result<T, Failure>),
    Gone(Proof),
    Unknown(Failure),
}

/// Azure's own word that a resource is not there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proof {
    code: &'static str,
    at: Timestamp,
}

impl Proof {
    /// The only way to a proof. Every other 404 is about the group, the subscription or a proxy.
    pub fn from_answer(status: u16, code: &str, at: Timestamp) -> Option<Self> {
        let code = ["ResourceNotFound", "NotFound"].into_iter().find(|known| known.eq_ignore_ascii_case(code))?;
        (status == 404).then_some(Self { code, at })
    }

    /// By Azure's clock.
    pub fn at(&self) -> Timestamp {
        self.at
    }

    /// Why this proof may not be the last word on the VM of `claim`.
    pub fn doubt<'a>(&self, claim: &'a Claim, settle: Duration) -> Option<Doubt<'a>> {
        // The gate keeps an answer for a while, and the NodeClaim may have registered since.
        if claim.is_registered() && claim.registered.is_none_or(|registered| self.at >= registered) {
            return None;
        }
        let launched = claim.launched.filter(|launched| !time::is_far_ahead(*launched, self.at));
        let until = time::after(launched.unwrap_or(claim.meta.created), settle);
        if self.at < until && !self.follows_delete_of(claim) {
            return Some(Doubt::Settling { until });
        }
        claim.machine_annotation.as_ref().map(|_| Doubt::WhileCreating(claim.machine.as_ref()))
    }

    /// Whether Karpenter had already found and deleted the VM or Machine of `claim` when Azure gave this answer.
    pub fn follows_delete_of(&self, claim: &Claim) -> bool {
        claim.terminating.is_some_and(|terminating| self.at >= terminating)
    }
}

impl std::fmt::Display for Proof {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "404 {} at {}", self.code, time::whole(self.at))
    }
}

/// The VM of a claim that never registered may be yet to appear.
#[derive(Debug, PartialEq, Eq)]
pub enum Doubt<'a> {
    /// Azure can deny a new VM for a minute or more.
    Settling { until: Timestamp },
    /// The proof stands unless this Machine is still being created. `None` if the annotation cannot be read.
    WhileCreating(Option<&'a MachineId>),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_codes_on_a_404_prove_anything() {
        let proves = |status, code| Proof::from_answer(status, code, Timestamp::UNIX_EPOCH).is_some();
        assert!(proves(404, "ResourceNotFound") && proves(404, "NotFound"));
        for code in ["ResourceGroupNotFound", "SubscriptionNotFound", "ParentResourceNotFound", ""] {
            assert!(!proves(404, code), "{code}");
        }
        assert!(!proves(400, "NotFound") && !proves(500, "ResourceNotFound"));
    }
}
