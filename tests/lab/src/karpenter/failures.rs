//! Karpenter's messages for a failed create.

use http::StatusCode;

use super::arm::ArmError;
use crate::azure::VM_SIZE;

/// Karpenter cuts a condition's message at this many characters.
const LONGEST_MESSAGE: usize = 1200;

/// Karpenter's own message for an error that it recognises as a lack of capacity. The message omits Azure's error code.
pub fn lack_of_capacity(error: &anyhow::Error) -> Option<String> {
    let error = ArmError::within(error)?;
    let message = error.body.text("/error/message");
    Some(match error.code.as_str() {
        "OperationNotAllowed" if message.contains("Family") => {
            format!("insufficient capacity, subscription level on-demand vCPU quota for {VM_SIZE} has been reached")
        }
        "OperationNotAllowed" if message.contains("quota") => {
            "insufficient capacity, regional on-demand vCPU quota limit for subscription has been reached".into()
        }
        "AllocationFailed" | "ZonalAllocationFailed" => {
            format!("unable to allocate resources with selected VM size ({VM_SIZE})")
        }
        _ => return None,
    })
}

/// Any error as Azure's Go SDK prints it.
pub fn sdk_text(error: &anyhow::Error) -> String {
    let Some(ArmError { status, code, request, body }) = ArmError::within(error) else { return format!("{error:#}") };
    let phrase = StatusCode::from_u16(*status).ok().and_then(|status| status.canonical_reason()).unwrap_or_default();
    let (dashes, body) = ("-".repeat(80), &body.0);
    let text = format!(
        "{request}\n{dashes}\nRESPONSE {status}: {status} {phrase}\nERROR CODE: {code}\n{dashes}\n{body:#}\n{dashes}\n"
    );
    text.chars().take(LONGEST_MESSAGE).collect()
}
