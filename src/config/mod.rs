//! The operator's choices, and where the cluster is in Azure.

pub mod policy;
pub mod settings;
