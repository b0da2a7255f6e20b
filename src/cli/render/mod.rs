//! Turns reports into text for people and JSON for programs.

pub mod causes;
pub mod diagnoses;
pub mod json;
pub mod page;
pub mod table;
