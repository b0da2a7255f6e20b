//! What one of ARM's answers means. Pure.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;

use crate::model::{
    calls::{Operation, Outcome},
    failure::{Cause, Failure},
    presence::{Presence, Proof},
    text,
    time::secs,
};

const NIC_RESERVATION: Duration = secs(180);

pub struct Answer {
    pub operation: Operation,
    pub status: u16,
    /// By Azure's clock.
    pub at: Timestamp,
    pub retry_after: Option<Duration>,
    /// The status stands even if the body did not arrive.
    pub body: Result<Bytes, Failure>,
}

/// ARM's error, with or without its wrapper.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ArmError {
    pub code: Option<String>,
    pub message: Option<String>,
    error: Option<Box<ArmError>>,
}

impl Answer {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    fn arm_error(&self) -> Option<ArmError> {
        match serde_json::from_slice(self.body.as_ref().ok()?).ok()? {
            ArmError { error: Some(inner), .. } => Some(*inner),
            bare => Some(bare),
        }
    }

    fn error(&self) -> (String, String) {
        self.arm_error().map_or_else(|| (String::new(), self.describe_body()), |error| error.parts())
    }

    /// The api-versions that ARM lists, if it refused ours. Such a call had no effect, and says nothing of the resource.
    ///
    /// 400 `NoRegisteredProviderFound` and 404 `InvalidResourceType` have this wording. `InvalidApiVersionParameter` has
    /// another, and is left out: it lists the versions of ARM's own API, not those of the resource type.
    pub fn supported_versions(&self) -> Option<Vec<String>> {
        let message = matches!(self.status, 400 | 404).then(|| self.arm_error()?.message)??.to_lowercase();
        let (_, rest) = message.split_once("supported api-versions are")?;
        let listed = rest.split('\'').nth(1).unwrap_or_default();
        Some(listed.split(',').map(|version| version.trim().to_owned()).collect())
    }

    fn describe_body(&self) -> String {
        match &self.body {
            Ok(body) if body.is_empty() => "the body is empty".to_owned(),
            Ok(body) => {
                let start = text::excerpt(&String::from_utf8_lossy(body.get(..200).unwrap_or(body)));
                let what = if start.starts_with('<') { "HTML, not JSON (a proxy's?)" } else { "not the JSON expected" };
                format!("the body is {what}: {}", text::clip(&start, 80))
            }
            Err(failure) => failure.to_string(),
        }
    }

    pub fn failure_code_is(&self, status: u16, code: &str) -> bool {
        self.status == status && self.error().0.eq_ignore_ascii_case(code) && self.supported_versions().is_none()
    }

    pub fn proof(&self) -> Option<Proof> {
        (self.status == 404 && self.supported_versions().is_none())
            .then(|| Proof::from_answer(self.status, &self.error().0, self.at))?
    }

    /// Why this is not the answer that we hoped for.
    pub fn failure(&self) -> Failure {
        let (code, message) = self.error();
        let lower = code.to_lowercase();
        let cause = match (self.status, lower.as_str()) {
            (_, "scopelocked") => Cause::Locked,
            (403, _) | (_, "denyassignmentauthorizationfailed" | "requestdisallowedbypolicy") => Cause::Denied,
            // Network says 429 when another operation holds the resource.
            (429, code) if code.starts_with("retryableerror") => Cause::Conflict,
            (429, _) => Cause::Throttled,
            (400, "nicreservedforanothervm") => Cause::Reserved(reservation(&message)),
            (400, "nicinuse") | (409, _) => Cause::Conflict,
            (404, _) if self.supported_versions().is_none() => Cause::Missing,
            _ => Cause::Other,
        };
        let note = match cause {
            Cause::Throttled => " (throttled)".to_owned(),
            _ if lower == "authorizationfailed" => format!(" for {}", self.operation.role_action()),
            _ => String::new(),
        };
        Failure::new(cause, format!("{}{note}", format!("Azure answered {} {code}", self.status).trim_end()), message)
    }

    pub fn outcome(&self) -> Outcome {
        if self.is_success() {
            return Outcome::Ok;
        }
        match self.failure().cause {
            Cause::Missing if self.proof().is_some() => Outcome::NotFound,
            Cause::Throttled => Outcome::Throttled,
            Cause::Denied | Cause::Locked => Outcome::Denied,
            _ => Outcome::Failed,
        }
    }

    /// The body of a 200, as `read` understands it.
    pub fn read<'a, T>(&'a self, read: impl FnOnce(&'a [u8]) -> Option<T>) -> Result<T, Failure> {
        if self.status != 200 {
            return Err(self.failure());
        }
        let unreadable = || Failure::new(Cause::Other, "Azure's answer cannot be read", self.describe_body());
        self.body.as_ref().ok().and_then(|body| read(body)).ok_or_else(unreadable)
    }

    pub fn presence<T>(&self, read: impl FnOnce(&[u8]) -> Option<T>) -> Presence<T> {
        match self.proof() {
            Some(proof) => Presence::Gone(proof),
            None if self.status == 200 => Presence::Exists(self.read(read)),
            None => Presence::Unknown(self.failure()),
        }
    }
}

impl ArmError {
    pub fn parts(&self) -> (String, String) {
        let clean = |part: &Option<String>| text::excerpt(part.as_deref().unwrap_or_default());
        (text::clip(&clean(&self.code), 80), clean(&self.message))
    }
}

/// No field shows how long a NIC is reserved, but the refusal says "for 180 seconds".
fn reservation(message: &str) -> Duration {
    let stated = message.split_once(" seconds").and_then(|(start, _)| start.rsplit(' ').next()?.parse().ok());
    stated.filter(|seconds| (1..=3600).contains(seconds)).map_or(NIC_RESERVATION, secs)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn answer(status: u16, body: impl Into<Bytes>) -> Answer {
        Answer {
            operation: Operation::GetVm,
            status,
            at: Timestamp::UNIX_EPOCH,
            retry_after: None,
            body: Ok(body.into()),
        }
    }

    fn refusal(status: u16, code: &str, message: &str) -> Answer {
        answer(status, serde_json::json!({"error": {"code": code, "message": message}}).to_string())
    }

    #[test]
    fn each_refusal_has_its_cause() {
        for (status, code, message, cause) in [
            (403, "AuthorizationFailed", "", Cause::Denied),
            (409, "DenyAssignmentAuthorizationFailed", "", Cause::Denied),
            (409, "ScopeLocked", "", Cause::Locked),
            (429, "OperationNotAllowed", "", Cause::Throttled),
            (429, "RetryableErrorDueToAnotherOperation", "", Cause::Conflict),
            (400, "NicReservedForAnotherVm", "is reserved for 20 seconds.", Cause::Reserved(secs(20))),
            (400, "NicReservedForAnotherVm", "is reserved", Cause::Reserved(secs(180))),
            (400, "NicInUse", "", Cause::Conflict),
            (500, "InternalServerError", "", Cause::Other),
        ] {
            assert_eq!(refusal(status, code, message).failure().cause, cause, "{code}");
        }
    }

    #[test]
    fn a_404_from_a_proxy_or_about_the_group_is_not_gone() {
        for answer in [answer(404, "<html>NotFound</html>"), answer(404, ""), refusal(404, "ResourceGroupNotFound", "")]
        {
            assert!(matches!(answer.presence(|_| Some(())), Presence::Unknown(_)));
        }
        assert!(matches!(refusal(404, "NotFound", "").presence(|_| Some(())), Presence::Gone(_)));
    }

    #[test]
    fn a_refused_version_is_neither_gone_nor_missing_and_its_whole_list_is_read() {
        let old = "2019-01-01, ".repeat(100);
        let message =
            format!("The supported api-versions are '{old}2027-01-01,2027-01-02-preview'. The locations are 'x'.");
        for (status, code) in [(400, "NoRegisteredProviderFound"), (404, "InvalidResourceType"), (404, "NotFound")] {
            let answer = refusal(status, code, &message);
            assert_eq!(answer.supported_versions().unwrap()[100..], ["2027-01-01", "2027-01-02-preview"]);
            assert!(answer.proof().is_none() && !answer.failure_code_is(404, "NotFound"), "{code}");
            assert_eq!(answer.failure().cause, Cause::Other);
        }
        let of_arm_itself =
            "The api-version 'x' is invalid. The supported versions are '2025-04-01,2024-10-01-preview'.";
        assert_eq!(refusal(400, "InvalidApiVersionParameter", of_arm_itself).supported_versions(), None);
    }

    #[test]
    fn a_200_shows_existence_whatever_its_body() {
        assert!(matches!(answer(200, "{").presence::<()>(|_| None), Presence::Exists(Err(_))));
    }
}
