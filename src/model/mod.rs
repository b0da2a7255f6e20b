//! Plain data and the definitions that gate and reaper share. No I/O, no clock, no SDK types.

pub mod azure;
pub mod calls;
pub mod cluster;
pub mod command;
pub mod failure;
pub mod finding;
pub mod id;
pub mod keys;
pub mod naming;
pub mod ownership;
pub mod presence;
pub mod reason;
pub mod text;
pub mod time;
pub mod wire;
pub mod workload;

#[cfg(test)]
pub mod properties;

/// Declares a closed set of words: an enum that prints, parses and serialises as the given text.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$note])* #[serde(rename = $word)] $variant),+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(input: &str) -> Result<Self, String> {
                $crate::model::text::choose(input, Self::ALL, |word| word.as_str())
            }
        }
    };
}
pub(crate) use words;

words! {
    /// Whether a decision is carried out, or only reported.
    Mode { Observe = "observe", Enforce = "enforce" }
}
