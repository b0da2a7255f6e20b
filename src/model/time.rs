//! Durations as people write them, and time arithmetic that cannot overflow.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};

pub const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

pub const fn mins(n: u64) -> Duration {
    Duration::from_mins(n)
}

/// Far beyond any use, and small enough that adding it to any clock is safe.
const LONGEST: Duration = Duration::from_hours(100 * 365 * 24);

pub fn after(start: Timestamp, wait: Duration) -> Timestamp {
    start.checked_add(wait).unwrap_or(Timestamp::MAX)
}

pub fn before(end: Timestamp, wait: Duration) -> Timestamp {
    end.checked_sub(wait).unwrap_or(Timestamp::MIN)
}

/// The time from `start` to `end`, or zero if `end` comes first.
pub fn between(start: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(start).try_into().unwrap_or_default()
}

/// Whether `time` lies further in the future than the usual difference between two clocks explains.
pub fn is_far_ahead(time: Timestamp, now: Timestamp) -> bool {
    between(now, time) > mins(5)
}

/// Kubernetes and HTTP keep whole seconds, and people read no more.
pub fn whole(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// Reads an HTTP date, as in `Date` and `Retry-After`.
pub fn parse_http(text: &str) -> Option<Timestamp> {
    jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()
}

/// The time on a server whose `Date` header said `date`. Our own clock is finer, so it stands where the two agree.
pub fn by_server(date: Option<Timestamp>, ours: Timestamp) -> Timestamp {
    date.filter(|date| ours.duration_since(*date).unsigned_abs() > secs(2)).unwrap_or(ours)
}

/// Reads `90s`, `1h30m`, `5 min`, `2d` and the like.
pub fn parse(input: &str) -> Result<Duration, String> {
    let text = input.trim();
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || c == '.') {
        return Err(format!("{text:?} has no unit: write {text}s for seconds or {text}m for minutes"));
    }
    text.to_lowercase()
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .ok()
        .and_then(|signed| Duration::try_from(signed).ok())
        .filter(|duration| *duration <= LONGEST)
        .ok_or_else(|| format!("{text:?} is not a duration: write it like 90s, 5m, 1h30m or 2d"))
}

/// As [`parse`], for settings where zero would mean "at once, always".
pub fn parse_positive(input: &str) -> Result<Duration, String> {
    match parse(input)? {
        Duration::ZERO => Err(format!("{:?} is too short: it must be more than zero", input.trim())),
        duration => Ok(duration),
    }
}

/// The two largest units, as kubectl shows ages: `45s`, `3m20s`, `2h5m`, `3d`.
pub fn show(duration: Duration) -> String {
    let total = duration.as_secs();
    let (large, large_unit, small, small_unit) = match total {
        0..60 => return format!("{total}s"),
        60..3_600 => (total / 60, 'm', total % 60, 's'),
        3_600..86_400 => (total / 3_600, 'h', total % 3_600 / 60, 'm'),
        _ => (total / 86_400, 'd', total % 86_400 / 3_600, 'h'),
    };
    if small == 0 { format!("{large}{large_unit}") } else { format!("{large}{large_unit}{small}{small_unit}") }
}

/// How long ago `then` was, for a message.
pub fn age(then: Timestamp, now: Timestamp) -> String {
    show(between(then, now))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, seconds) in [
            ("90s", 90),
            ("1h30m", 5400),
            ("5 min", 300),
            (" 5 Minutes\n", 300),
            ("1.5h", 5400),
            ("2d", 172_800),
            ("0", 0),
        ] {
            assert_eq!(parse(text), Ok(secs(seconds)), "{text:?}");
        }
    }

    #[test]
    fn a_bare_number_gets_both_forms_that_it_could_mean() {
        assert_eq!(parse("5").unwrap_err(), "\"5\" has no unit: write 5s for seconds or 5m for minutes");
    }

    #[test]
    fn negative_vague_and_endless_durations_are_refused() {
        for text in ["", "-5m", "5m ago", "1 month", "soon", "999999d"] {
            assert!(parse(text).is_err(), "{text:?}");
        }
        assert!(parse_positive("0s").is_err());
    }

    #[test]
    fn a_server_that_disagrees_with_our_clock_wins() {
        let date = parse_http("Mon, 05 Jan 2026 10:00:00 GMT").unwrap();
        assert_eq!(by_server(Some(date), after(date, mins(5))), date);
        assert_eq!(by_server(Some(date), before(date, mins(5))), date);
        assert_eq!(by_server(Some(date), after(date, secs(1))), after(date, secs(1)));
    }
}
