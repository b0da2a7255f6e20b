//! The rules. Each has a file with its [`RuleSpec`], its checks and their tests, and a row in `docs/rules.md`.
//!
//! A check is a pure function of one object and the [`Facts`](crate::facts::Facts). It says only what is wrong.
//! [`evaluate`] runs the checks, and `actions` adds the action and whatever forbids it.

mod actions;
mod evaluate;
pub mod finding;
pub mod modes;
mod shared;
pub mod spec;

pub use evaluate::{Evaluation, evaluate};
pub use shared::create::{timeout as create_timeout, unusable_timeouts};

use self::spec::RuleSpec;
use crate::model::rule::{Rule, with_all_rules};

macro_rules! declare_modules {
    ($($variant:ident = $name:literal in $module:ident,)+) => {
        $(mod $module;)+

        impl Rule {
            pub fn spec(self) -> &'static RuleSpec {
                match self {
                    $(Self::$variant => &$module::SPEC),+
                }
            }
        }
    };
}
with_all_rules!(declare_modules);
