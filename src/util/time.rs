//! Durations as people write them, and time arithmetic that cannot overflow.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};

/// The longest duration that we accept. No setting needs more, and adding it to any clock cannot overflow.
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

/// Whether `time` is too far in the future to be explained by the usual difference between two clocks.
pub fn is_far_ahead(time: Timestamp, now: Timestamp) -> bool {
    between(now, time) > Duration::from_mins(5)
}

/// Rounds down to whole seconds. Kubernetes and HTTP store no fractions, and people do not need them.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// Reads an HTTP date, as in `Date` and `Retry-After`.
pub fn parse_http(text: &str) -> Option<Timestamp> {
    jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()
}

/// The time on a server that sent `date` in its `Date` header. If our clock agrees with it, we use our clock, because
/// that is more precise.
pub fn by_server(date: Option<Timestamp>, ours: Timestamp) -> Timestamp {
    date.filter(|date| ours.duration_since(*date).unsigned_abs() > Duration::from_secs(2)).unwrap_or(ours)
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

/// Like [`parse`], but refuses zero. It is for settings where zero would mean "immediately, every time".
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
            assert_eq!(parse(text), Ok(Duration::from_secs(seconds)), "{text:?}");
        }
    }

    #[test]
    fn the_error_for_a_number_without_a_unit_suggests_seconds_and_minutes() {
        assert_eq!(parse("5").unwrap_err(), "\"5\" has no unit: write 5s for seconds or 5m for minutes");
    }

    #[test]
    fn negative_vague_and_huge_durations_are_refused() {
        for text in ["", "-5m", "5m ago", "1 month", "soon", "999999d"] {
            assert!(parse(text).is_err(), "{text:?}");
        }
        assert!(parse_positive("0s").is_err());
    }

    #[test]
    fn the_servers_time_is_used_if_it_differs_from_our_clock() {
        let date = parse_http("Mon, 05 Jan 2026 10:00:00 GMT").unwrap();
        assert_eq!(by_server(Some(date), after(date, Duration::from_mins(5))), date);
        assert_eq!(by_server(Some(date), before(date, Duration::from_mins(5))), date);
        assert_eq!(by_server(Some(date), after(date, Duration::from_secs(1))), after(date, Duration::from_secs(1)));
    }
}
