//! Requests that no API server sends.
//! The gate refuses each within its limits on time and memory, and keeps answering real reviews.

use anyhow::Result;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use lab::fleet::{Fleet, Stage};
use lab::guard::Webhook;
use lab::line::{self, Dialer};
use lab::{Lab, PATIENCE};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use crate::support;

/// As `docs/performance.md` states them.
const LARGEST_BODY: usize = 7 << 20;
const MOST_CONNECTIONS: usize = 640;
const MEMORY_CAP_MIB: f64 = 96.0;

struct Target {
    gate: Webhook,
    dialer: Dialer,
    /// A release that the gate allows, so that any verdict on a broken copy would be the wrong one.
    review: Value,
    idle_mib: f64,
    lab: Lab,
}

impl Target {
    async fn start() -> Result<Self> {
        let (lab, fleet) = (support::start().await?, Fleet::new("default", 1, Stage::Stuck));
        let gate = lab.gate()?.serve().await?;
        let (dialer, review) = (lab.dialer(&gate.url)?, fleet.release(&fleet.worker(0)));
        let mut target = Self { gate, dialer, review, idle_mib: 0.0, lab };
        target.assert_answers().await?;
        target.idle_mib = target.gate.process.usage()?.resident_mib;
        Ok(target)
    }

    fn with(&self, pointer: &str, value: Value) -> Vec<u8> {
        let mut review = self.review.clone();
        *review.pointer_mut(pointer).expect("the review has this field") = value;
        review.to_string().into_bytes()
    }

    async fn assert_answers(&self) -> Result<()> {
        let reply = self.dialer.ask(&line::request(self.review.to_string())).await?;
        assert_eq!(reply.allowed(), Some(true), "{reply:?}");
        Ok(())
    }

    /// A debug build's code is larger, so this measures the growth and adds the memory that an idle release build may
    /// use.
    fn assert_under_memory_cap(&self) -> Result<()> {
        let grown = self.gate.process.usage()?.peak_mib - self.idle_mib;
        assert!(grown + 20.0 < MEMORY_CAP_MIB, "it grew by {grown:.0} MiB");
        Ok(())
    }

    async fn rejected(&self, reason: &str) -> Result<usize> {
        let metrics = self.gate.metrics().await?;
        Ok(metrics.sum("nodeclaim_guard_gate_rejected_requests_total", &[("reason", reason)]) as usize)
    }
}

#[tokio::test]
async fn nothing_malformed_gets_a_verdict() -> Result<()> {
    let target = Target::start().await?;
    let whole = target.review.to_string();
    let nested = |open: &str, close: &str| open.repeat(100_000) + "0" + &close.repeat(100_000);
    let not_utf8: Vec<_> =
        whole.replace("on-demand", "~").bytes().map(|byte| if byte == b'~' { 0xff } else { byte }).collect();
    let bodies = [
        ("empty", Vec::new()),
        ("not JSON", b"finalizers: []".into()),
        ("not an object", b"null".into()),
        ("not UTF-8 in a field that is not read", not_utf8),
        ("cut off", whole[..whole.len() / 2].into()),
        ("two documents", whole.repeat(2).into()),
        ("nested lists", nested("[", "]").into()),
        ("nested in a field that is not read", whole.replace("\"on-demand\"", &nested("{\"a\":", "}")).into()),
        ("the wrong kind", target.with("/kind", json!("ConversionReview"))),
        ("the wrong version", target.with("/apiVersion", json!("admission.k8s.io/v1beta1"))),
        ("no request", target.with("/request", Value::Null)),
        ("no uid", target.with("/request/uid", json!(""))),
        ("an overlong uid", target.with("/request/uid", json!("x".repeat(1 << 20)))),
        ("an overlong name", whole.replace("default-00000", &"x".repeat(254)).into()),
        ("an unknown operation", target.with("/request/operation", json!("PATCH"))),
        ("no object", target.with("/request/object", Value::Null)),
        ("no old object", target.with("/request/oldObject", Value::Null)),
        ("an empty old object", target.with("/request/oldObject", json!({}))),
        ("finalizers that are no list", target.with("/request/oldObject/metadata/finalizers", json!("none"))),
        ("a providerID that is no text", target.with("/request/oldObject/status/providerID", json!(7))),
    ];

    for (what, body) in &bodies {
        let reply = target.dialer.ask(&line::request(body)).await?;
        assert!(reply.status == 400 && reply.body.contains("AdmissionReview"), "{what}: {reply:?}");
    }
    let long_head = format!("POST /validate HTTP/1.1\r\nx: {}\r\n\r\n", "y".repeat(17 << 10));
    for (request, status) in [
        ("GET /validate HTTP/1.1\r\n\r\n", 405),
        ("POST /mutate HTTP/1.1\r\n\r\n", 404),
        ("\0\0\0\r\n\r\n", 400),
        (&long_head, 431),
    ] {
        assert_eq!(target.dialer.ask(request.as_bytes()).await?.status, status);
    }

    assert_eq!(target.rejected("malformed").await?, bodies.len());
    target.assert_answers().await
}

#[tokio::test]
async fn a_review_is_judged_as_what_it_is_whatever_it_looks_like() -> Result<()> {
    let target = Target::start().await?;
    let mut review = target.review.clone();
    review["request"]["object"]["status"]["providerID"] = "".into();
    review["request"]["options"]["resource"] = "nodes".into();

    for body in [review.to_string(), serde_json::to_string_pretty(&review)?] {
        let reply = target.dialer.ask(&line::request(body)).await?;
        assert!(reply.allowed() == Some(false) && reply.body.contains("providerID"), "{reply:?}");
    }
    Ok(())
}

#[tokio::test]
async fn the_largest_review_of_an_api_server_is_answered_and_a_larger_one_is_refused_unread() -> Result<()> {
    let target = Target::start().await?;
    let largest = target.review.to_string().replace("on-demand", &"x".repeat(3 << 20));
    let chunk = format!("100000\r\n{}\r\n", " ".repeat(1 << 20));
    let unannounced =
        format!("POST /validate HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{}1\r\n \r\n", chunk.repeat(7));

    assert_eq!(target.dialer.ask(&line::request(largest)).await?.allowed(), Some(true));
    for request in [line::head(LARGEST_BODY + 1, 10), unannounced.into()] {
        let reply = target.dialer.ask(&request).await?;
        assert!(reply.status == 413 && reply.body.contains("7 MiB"), "{reply:?}");
    }
    target.assert_answers().await
}

#[tokio::test]
async fn a_million_tiny_items_are_refused_before_they_take_memory() -> Result<()> {
    let target = Target::start().await?;
    let conditions = format!("\"conditions\":[{}", "{},".repeat(1_000_000));

    let body = target.review.to_string().replace("\"conditions\":[", &conditions);
    let reply = target.dialer.ask(&line::request(body)).await?;

    target.assert_under_memory_cap()?;
    assert!(reply.status == 400 && reply.body.contains("items"), "{reply:?}");
    target.assert_answers().await
}

#[tokio::test]
async fn large_bodies_share_one_memory_limit_and_cannot_block_a_normal_review() -> Result<()> {
    const SENDERS: usize = 24;
    let target = Target::start().await?;
    let all_but_the_end = [line::head(LARGEST_BODY, 10), vec![b' '; LARGEST_BODY - 1]].concat();
    let send = async || target.dialer.ask(&all_but_the_end).await;

    let meanwhile = async {
        target.lab.until("the shared memory is used up", async || Ok(target.rejected("overloaded").await? > 0)).await?;
        target.assert_answers().await
    };
    let (replies, answered) = tokio::join!(join_all((0..SENDERS).map(|_| send())), meanwhile);

    answered?;
    // A sender that is refused in mid-stream may see only that its connection is reset.
    assert!(replies.iter().flatten().all(|reply| [408, 503].contains(&reply.status)), "{replies:?}");
    assert_eq!(target.rejected("overloaded").await? + target.rejected("too_slow").await?, SENDERS);
    target.assert_under_memory_cap()
}

#[tokio::test]
async fn slow_senders_and_idle_connections_are_closed_while_an_api_servers_stays() -> Result<()> {
    let target = Target::start().await?;
    let (dialer, review) = (&target.dialer, line::request(target.review.to_string()));
    let mut api_server = dialer.line().await?;
    api_server.ask(&review).await?;

    let (mut mute, mut idle) = (dialer.tcp().await?, dialer.line().await?);
    let (mut slow_head, mut slow_body) = (dialer.line().await?, dialer.line().await?);
    slow_head.send(&review[..20]).await?;
    slow_body.send(&review[..review.len() - 1]).await?;
    target.assert_answers().await?;

    assert_eq!(timeout(PATIENCE, slow_body.reply()).await??.status, 408);
    assert!(timeout(PATIENCE, slow_head.reply()).await?.is_err());
    assert!(timeout(PATIENCE, idle.reply()).await?.is_err());
    assert!(timeout(PATIENCE, mute.read_u8()).await?.is_err());
    assert_eq!(api_server.ask(&review).await?.allowed(), Some(true));
    Ok(())
}

#[tokio::test]
async fn two_thousand_connections_at_once_keep_no_review_waiting() -> Result<()> {
    let target = Target::start().await?;
    let (dialer, review) = (&target.dialer, line::request(target.review.to_string()));
    let mut api_server = dialer.line().await?;
    api_server.ask(&review).await?;
    let sockets = || anyhow::Ok(target.gate.process.usage()?.sockets);
    let before = sockets()?;

    // Each connection sends as much as a request may hold without reserving memory, and then stalls.
    let stalled = [line::head(1 << 20, 10), vec![b' '; 32 << 10]].concat();
    let stall = async |_| {
        let mut line = dialer.line().await?;
        line.send(&stalled).await.map(|()| line)
    };
    let stalled_connections: Vec<_> = stream::iter(0..2000).map(stall).buffer_unordered(50).try_collect().await?;

    target.assert_answers().await?;
    assert_eq!(api_server.ask(&review).await?.allowed(), Some(true));
    assert!(sockets()? <= before + MOST_CONNECTIONS + 8);
    target.assert_under_memory_cap()?;
    target.lab.until("the stalled connections are closed", async || Ok(sockets()? <= before)).await?;
    drop(stalled_connections);
    Ok(())
}
