//! What the product must survive: a long Azure outage, bad requests, bad answers from Azure, and a failing API server.

mod api_server;
mod bad_answers;
#[cfg(target_os = "linux")]
mod bad_requests;
pub mod proxy;
pub mod scenario;
mod signals;
