//! One module for each command.

pub mod doctor;
pub mod explain;
pub mod history;
pub mod reap;
pub mod release;
pub mod status;
pub mod webhook;
