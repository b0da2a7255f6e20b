//! Decides when to renew the self-managed CA and certificate. This module has no clock: the caller passes in the time.
//!
//! Each is renewed when a third of its lifetime is left. A new CA is first added to `caBundle` beside the old one. It
//! signs a certificate only after the API servers have had time to see it there. So they trust the certificate of every
//! replica, old or new.

use std::time::Duration;

use jiff::Timestamp;

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub certificate: Duration,
    pub ca: Duration,
}

impl Lifetimes {
    /// A CA signs certificates until a third of its lifetime is left. So a certificate that is valid for at most that
    /// third cannot expire after its CA.
    pub fn new(certificate: Duration, ca: Duration) -> Self {
        Self { certificate: certificate.min(ca / 3), ca }
    }

    /// How long API servers get to notice a new CA.
    fn propagation(self) -> Duration {
        (self.certificate / 10).min(Duration::from_secs(60))
    }

    /// How often we read the Secret and `caBundle`. If someone erases `caBundle`, it stays empty for up to this long.
    pub fn check_every(self) -> Duration {
        (self.certificate / 20).min(Duration::from_secs(5))
    }
}

/// What the Secret and the webhook configuration hold.
#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    /// When the CA that signs expires, if there is one with its key.
    pub ca: Option<Timestamp>,
    /// When the certificate expires, if there is one with its key and all our names.
    pub certificate: Option<Timestamp>,
    /// Since when we have seen that CA in `caBundle`.
    pub trusted_since: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Keep,
    /// There is no usable CA, so make both a CA and a certificate.
    Start,
    AddCa,
    Issue,
}

pub fn next_step(held: Holdings, lifetimes: Lifetimes, now: Timestamp) -> Step {
    let left = |expiry: Option<Timestamp>| span(now, expiry?).filter(|left| !left.is_zero());
    let trusted = held.trusted_since.and_then(|since| span(since, now)) >= Some(lifetimes.propagation());
    match (left(held.ca), left(held.certificate)) {
        (None, _) => Step::Start,
        (Some(ca), _) if ca < lifetimes.ca / 3 => Step::AddCa,
        (_, None) => Step::Issue,
        (_, Some(certificate)) if certificate < lifetimes.certificate / 3 && trusted => Step::Issue,
        _ => Step::Keep,
    }
}

fn span(from: Timestamp, to: Timestamp) -> Option<Duration> {
    to.duration_since(from).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400;
    const NOW: i64 = 20_000 * DAY;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn days(count: u64) -> Duration {
        Duration::from_secs(count * DAY as u64)
    }

    /// The step with the default lifetimes, given days left and the seconds for which the CA has been trusted.
    fn step(ca: Option<i64>, certificate: Option<i64>, trusted_for: Option<i64>) -> Step {
        let held = Holdings {
            ca: ca.map(|left| at(NOW + left * DAY)),
            certificate: certificate.map(|left| at(NOW + left * DAY)),
            trusted_since: trusted_for.map(|seconds| at(NOW - seconds)),
        };
        next_step(held, Lifetimes::new(days(90), days(3650)), at(NOW))
    }

    #[test]
    fn without_a_valid_ca_a_new_ca_and_certificate_are_made() {
        assert_eq!(step(None, None, None), Step::Start);
        assert_eq!(step(None, Some(80), None), Step::Start);
        assert_eq!(step(Some(0), Some(80), Some(600)), Step::Start);
    }

    #[test]
    fn each_is_renewed_when_a_third_of_its_life_is_left() {
        assert_eq!(step(Some(1217), Some(31), Some(600)), Step::Keep);
        assert_eq!(step(Some(1217), Some(29), Some(600)), Step::Issue);
        assert_eq!(step(Some(1216), Some(29), Some(600)), Step::AddCa);
    }

    #[test]
    fn a_working_certificate_is_not_replaced_by_one_that_may_not_be_trusted() {
        assert_eq!(step(Some(3650), Some(1), None), Step::Keep);
        assert_eq!(step(Some(3650), Some(1), Some(59)), Step::Keep);
        assert_eq!(step(Some(3650), Some(1), Some(60)), Step::Issue);
    }

    #[test]
    fn a_certificate_that_cannot_work_is_replaced_at_once() {
        assert_eq!(step(Some(3650), None, None), Step::Issue);
        assert_eq!(step(Some(3650), Some(-1), None), Step::Issue);
    }

    #[test]
    fn over_many_renewals_the_certificate_is_always_valid_and_never_expires_after_its_ca() {
        for (certificate, ca) in [(20, 60), (30, 1000), (500, 90)] {
            let lifetimes = Lifetimes::new(Duration::from_secs(certificate), Duration::from_secs(ca));
            let mut now = at(NOW);
            let mut held = Holdings {
                ca: Some(now + lifetimes.ca),
                certificate: Some(now + lifetimes.certificate),
                trusted_since: None,
            };
            let mut added = 0;
            while added < 10 {
                now += lifetimes.check_every();
                assert!(held.certificate > Some(now), "expired with {lifetimes:?}");
                held.trusted_since.get_or_insert(now);
                match next_step(held, lifetimes, now) {
                    Step::Keep => {}
                    Step::Start => panic!("the CA expired with {lifetimes:?}"),
                    Step::AddCa => (held.ca, held.trusted_since, added) = (Some(now + lifetimes.ca), None, added + 1),
                    Step::Issue => held.certificate = Some(now + lifetimes.certificate),
                }
                assert!(held.certificate <= held.ca, "outlives its CA with {lifetimes:?}");
            }
        }
    }
}
