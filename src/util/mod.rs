//! Helpers for text and time. They know nothing of Kubernetes or Azure.

pub mod file_format;
pub mod macros;
pub mod shared;
pub mod text;
pub mod time;
