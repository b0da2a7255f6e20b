//! Commands that we print for a person to run.

use std::fmt;

use crate::util::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Kubectl,
    Az,
    NodeClaimGuard,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    pub program: Program,
    pub args: Vec<String>,
    /// It deletes something, evicts pods or removes a protection.
    pub is_destructive: bool,
    /// What a person has to know before running it, as a sentence.
    pub warning: Option<&'static str>,
}

impl Command {
    fn new(program: Program, args: &[&str]) -> Self {
        Self { program, args: args.iter().map(ToString::to_string).collect(), is_destructive: false, warning: None }
    }

    pub fn kubectl(args: &[&str]) -> Self {
        Self::new(Program::Kubectl, args)
    }

    pub fn az(args: &[&str]) -> Self {
        Self::new(Program::Az, args)
    }

    pub fn nodeclaim_guard(args: &[&str]) -> Self {
        Self::new(Program::NodeClaimGuard, args)
    }

    pub fn with(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(ToString::to_string));
        self
    }

    pub fn destructive(self) -> Self {
        Self { is_destructive: true, ..self }
    }

    pub fn last_resort(self, warning: &'static str) -> Self {
        Self { warning: Some(warning), ..self.destructive() }
    }
}

/// Quoted for a POSIX shell.
impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.program {
            Program::Kubectl => "kubectl",
            Program::Az => "az",
            Program::NodeClaimGuard => "nodeclaim-guard",
        })?;
        self.args.iter().try_for_each(|arg| write!(f, " {}", text::quote(arg)))
    }
}
