//! Reads the values of flags and variables as people really give them.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use crate::{model::Mode, rules::modes::ForRule, util::time};
use crate::{
    model::{reason::ReasonCode, rule::Rule},
    util::text,
};

/// A variable that is empty or blank counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn text(input: &str) -> Result<String, String> {
    Some(input.trim().to_owned()).filter(|text| !text.is_empty()).ok_or_else(|| "it is empty".to_owned())
}

pub fn path(input: &str) -> Result<PathBuf, String> {
    text(input).map(PathBuf::from)
}

/// The name of a Kubernetes object.
pub fn object_name(input: &str) -> Result<String, String> {
    let name = input.trim().to_lowercase();
    let is_valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if is_valid {
        Ok(name)
    } else {
        Err(format!("{name:?} is not a Kubernetes name: use letters, digits, '-' and '.'"))
    }
}

pub fn switch(input: &str) -> Result<bool, String> {
    match input.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        other => Err(format!("{other:?} is neither true nor false")),
    }
}

pub fn percent(input: &str) -> Result<u32, String> {
    let number =
        input.trim().trim_end_matches('%').trim_end().parse().ok().filter(|percent| (1..=100).contains(percent));
    number.ok_or_else(|| format!("{:?} is not a whole per cent from 1 to 100", input.trim()))
}

/// `:8443` and `8443` mean every interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listen {
    Everywhere(u16),
    At(SocketAddr),
}

pub fn listen(input: &str) -> Result<Listen, String> {
    let text = input.trim();
    let port = text.strip_prefix(':').unwrap_or(text).parse().map(Listen::Everywhere);
    port.or_else(|_| text.replacen("localhost:", "127.0.0.1:", 1).parse().map(Listen::At))
        .map_err(|_| format!("{text:?} is not an address: write it like :8443, 127.0.0.1:8443 or [::1]:8443"))
}

/// Elsewhere a timeout of 0 often means none, and here it would delete every NodeClaim that is being created.
pub fn timeout(input: &str) -> Result<Duration, String> {
    match input.trim() {
        "0" => Err("\"0\" could mean never or at once: write --mode stalled-create=observe, or 0s".to_owned()),
        _ => time::parse(input),
    }
}

pub fn mode(input: &str) -> Result<ForRule<Mode>, String> {
    ForRule::parse(input, str::parse)
}

pub fn grace(input: &str) -> Result<ForRule<Duration>, String> {
    ForRule::parse(input, time::parse)
}

/// A value of `--fail-on`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailOn {
    Any,
    /// A rule stands for its own code.
    Code(ReasonCode),
}

pub fn fail_on(input: &str) -> Result<FailOn, String> {
    if input.trim().eq_ignore_ascii_case("any") {
        return Ok(FailOn::Any);
    }
    let code = input.parse().map(Rule::code).or_else(|_| text::choose(input, ReasonCode::ALL, ReasonCode::as_str));
    code.map(FailOn::Code).map_err(|_| {
        let distance =
            |code: &&ReasonCode| strsim::damerau_levenshtein(&input.to_lowercase(), &code.as_str().to_lowercase());
        let near = ReasonCode::ALL.iter().min_by_key(distance).filter(|code| distance(code) <= 3);
        let hint = near.map(|code| format!(". Did you mean {code}?")).unwrap_or_default();
        format!("it must be any, a rule such as orphan-vm, or a reason code such as QuotaExceeded{hint}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_leave_out_its_host() {
        assert_eq!(listen(" :8443\n"), Ok(Listen::Everywhere(8443)));
        assert_eq!(listen("localhost:1"), listen("127.0.0.1:1"));
        assert!(listen("[::1]:0").is_ok() && listen(":99999").is_err());
    }

    #[test]
    fn a_switch_with_a_stray_newline_is_not_turned_on() {
        assert_eq!(switch("False\n"), Ok(false));
        assert!(switch("maybe").is_err());
    }
}
