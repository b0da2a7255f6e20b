//! Helpers for text and time. They know nothing of Kubernetes or Azure.

pub mod macros;
pub mod text;
pub mod time;
