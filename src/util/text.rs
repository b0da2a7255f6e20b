//! Makes untrusted text safe to show on a terminal, in a log and in a printed command.

use std::borrow::Cow;

/// Long enough for Azure's explanations, short enough for an Event and for the ledger.
const EXCERPT_CHARS: usize = 400;

/// Whether a character can move the cursor, or reorder what a terminal shows.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Turns untrusted text into one printable line of limited length.
pub fn excerpt(text: &str) -> String {
    one_line(text, EXCERPT_CHARS)
}

/// Like [`excerpt`], with another limit.
pub fn one_line(text: &str, limit: usize) -> String {
    // One short, printable word needs no change. Most text is like that, such as a resource's UID or its state.
    if text.len() <= limit && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return text.to_owned();
    }
    let words = text.split(|c: char| c.is_whitespace() || is_unprintable(c)).filter(|word| !word.is_empty());
    clip(&words.take(limit).collect::<Vec<_>>().join(" "), limit)
}

/// Shortens `text` to at most `limit` characters. Text that was cut ends in `...`.
pub fn clip(text: &str, limit: usize) -> String {
    if text.chars().nth(limit).is_none() {
        return text.to_owned();
    }
    text.chars().take(limit.saturating_sub(3)).chain("...".chars()).collect()
}

/// Quotes `text` so that a shell reads it as one word, unchanged.
pub fn quote(text: &str) -> Cow<'_, str> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=@,".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return Cow::Borrowed(text);
    }
    Cow::Owned(format!("'{}'", text.replace(is_unprintable, " ").replace('\'', r"'\''")))
}

/// "1 NodeClaim", "2 NodeClaims".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// "a, b, c and 4 more".
pub fn some_of<T: ToString>(items: impl IntoIterator<Item = T>, limit: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(limit).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Formats an error with its causes, because HTTP clients put the useful part in a cause.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    excerpt(&text)
}

/// Picks the option that `input` names, whatever its letter case, separators and surrounding spaces.
pub fn choose<T: Copy>(input: &str, options: &[T], name: impl Fn(T) -> &'static str) -> Result<T, String> {
    let bare = |text: &str| text.trim().to_lowercase().replace(['-', '_'], "");
    options.iter().copied().find(|option| bare(name(*option)) == bare(input)).ok_or_else(|| {
        let names: Vec<_> = options.iter().copied().map(&name).collect();
        format!("{:?} is not one of: {}", input.trim(), names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excerpt_has_no_escape_sequences_or_line_breaks() {
        assert_eq!(excerpt("a\x1b[2Jb\r\n\tc\u{202e}d\u{9b}e"), "a [2Jb c d e");
    }

    #[test]
    fn a_single_word_is_also_cut_and_made_printable() {
        assert_eq!(one_line("abcde", 5), "abcde");
        assert_eq!(one_line("abcdef", 5), "ab...");
        assert_eq!(one_line("a\x7fb", 5), "a b");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(clip("ééééééé", 5), "éé...");
        assert_eq!(clip("ééééé", 5), "ééééé");
    }

    #[test]
    fn a_quoted_word_cannot_end_its_quotes() {
        assert_eq!(quote("aks-default-x7k2p"), "aks-default-x7k2p");
        assert_eq!(quote("mc_(a)"), "'mc_(a)'");
        assert_eq!(quote("a'; rm x"), r"'a'\''; rm x'");
        assert_eq!(quote(""), "''");
    }

    #[test]
    fn a_long_list_says_how_much_it_leaves_out() {
        assert_eq!(some_of(1..=5, 2), "1, 2 and 3 more");
        assert_eq!(some_of(1..=2, 2), "1, 2");
    }
}
