//! Reads request bodies. It limits the size of each, the time to read it, and the memory that all of them use together.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::util::macros::words;

/// The API server takes objects of at most 3 MiB, and a review has two.
const LARGEST: usize = 7 << 20;
/// Each request may use this much memory without a reservation, so that large requests cannot block a normal review.
const UNRESERVED: usize = 32 << 10;
/// The memory that all requests together may reserve beyond `UNRESERVED`.
const SHARED: usize = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);

words! {
    /// Why a request got no verdict.
    Rejection { Malformed = "malformed", TooLarge = "too_large", TooSlow = "too_slow", Overloaded = "overloaded" }
}

impl Rejection {
    pub fn explain(self) -> (StatusCode, String) {
        match self {
            Self::Malformed => {
                (StatusCode::BAD_REQUEST, "the body is not an admission.k8s.io/v1 AdmissionReview".to_owned())
            }
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", LARGEST >> 20)),
            Self::TooSlow => (StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {TIMEOUT:?}")),
            Self::Overloaded => {
                (StatusCode::SERVICE_UNAVAILABLE, "too many large requests at once: try again".to_owned())
            }
        }
    }
}

pub struct Bodies(Semaphore);

/// A body, and the part of `SHARED` that it has reserved.
pub struct BufferedBody<'a> {
    pub bytes: Vec<u8>,
    share: Option<SemaphorePermit<'a>>,
}

impl Bodies {
    pub fn new() -> Self {
        Self(Semaphore::new(SHARED))
    }

    pub async fn read(&self, mut body: Body) -> Result<BufferedBody<'_>, Rejection> {
        let stated = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        if stated > LARGEST {
            return Err(Rejection::TooLarge);
        }
        let mut held = BufferedBody { bytes: Vec::with_capacity(stated.min(UNRESERVED)), share: None };
        let reading = async {
            while let Some(frame) = body.frame().await {
                if let Ok(chunk) = frame.map_err(|_| Rejection::Malformed)?.into_data() {
                    self.make_room(&mut held, chunk.len(), stated)?;
                    held.bytes.extend_from_slice(&chunk);
                }
            }
            Ok(())
        };
        tokio::time::timeout(TIMEOUT, reading).await.map_err(|_| Rejection::TooSlow)??;
        Ok(held)
    }

    /// A large `Content-Length` alone reserves nothing. Once a body exceeds `UNRESERVED`, its whole stated size is
    /// reserved at once, because buffers that grow in steps fragment the heap by several times their size.
    fn make_room<'a>(&'a self, held: &mut BufferedBody<'a>, more: usize, stated: usize) -> Result<(), Rejection> {
        let (needed, room) = (held.bytes.len() + more, held.bytes.capacity());
        if needed <= room {
            return Ok(());
        }
        if needed > LARGEST {
            return Err(Rejection::TooLarge);
        }
        let wanted = if needed <= stated { stated } else { needed.next_power_of_two().min(LARGEST) };
        let extra_bytes = u32::try_from(wanted.saturating_sub(room.max(UNRESERVED))).ok();
        let permit = extra_bytes
            .and_then(|extra_bytes| self.0.try_acquire_many(extra_bytes).ok())
            .ok_or(Rejection::Overloaded)?;
        match &mut held.share {
            Some(share) => share.merge(permit),
            None => held.share = Some(permit),
        }
        held.bytes.reserve_exact(wanted - held.bytes.len());
        Ok(())
    }
}
