//! Raw connections to a webhook, to send requests that no HTTP client would send, and to generate load with little CPU.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Lab;

#[derive(Clone)]
pub struct Dialer {
    address: SocketAddr,
    tls: TlsConnector,
}

impl Lab {
    /// For the server at `url`, which is on loopback and has a certificate from [`Lab::authority`].
    pub fn dialer(&self, url: &str) -> Result<Dialer> {
        let address: SocketAddr = url::Url::parse(url)?.authority().parse()?;
        ensure!(address.ip().is_loopback(), "{url} is not in the lab");
        // Many shells set a soft limit of only 1,024 open files.
        let files = getrlimit(Resource::Nofile);
        let wanted = files.maximum.unwrap_or(u64::MAX).min(10_000);
        setrlimit(Resource::Nofile, Rlimit { current: files.current.map(|now| now.max(wanted)), ..files })?;

        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.authority.pem().as_bytes())?)?;
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        Ok(Dialer { address, tls: Arc::new(config).into() })
    }
}

impl Dialer {
    /// A connection that has not begun its handshake.
    pub async fn tcp(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub async fn line(&self) -> Result<Line> {
        Ok(Line(BufReader::new(self.tls.connect(ServerName::from(self.address.ip()), self.tcp().await?).await?)))
    }

    /// Sends `request` on a connection of its own.
    pub async fn ask(&self, request: &[u8]) -> Result<Reply> {
        self.line().await?.ask(request).await
    }
}

/// The HTTP head of a review whose body has `length` bytes, from an API server with a timeout of `seconds`.
pub fn head(length: usize, seconds: u32) -> Vec<u8> {
    let fields = format!("host: 127.0.0.1\r\ncontent-type: application/json\r\ncontent-length: {length}");
    format!("POST /validate?timeout={seconds}s HTTP/1.1\r\n{fields}\r\n\r\n").into_bytes()
}

/// A whole request, with the chart's timeout.
pub fn request(body: impl AsRef<[u8]>) -> Vec<u8> {
    [&head(body.as_ref().len(), 10), body.as_ref()].concat()
}

/// One TLS connection.
pub struct Line(BufReader<TlsStream<TcpStream>>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: String,
}

impl Reply {
    /// Whether the webhook allowed the request. `None` if the reply is not an AdmissionReview.
    pub fn allowed(&self) -> Option<bool> {
        serde_json::from_str::<Value>(&self.body).ok()?["response"]["allowed"].as_bool()
    }
}

impl Line {
    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).await?;
        Ok(self.0.flush().await?)
    }

    pub async fn ask(&mut self, request: &[u8]) -> Result<Reply> {
        // A server may refuse the request and close the connection before it has read the whole request.
        let sent = self.send(request).await;
        self.reply().await.or_else(|unanswered| sent.and(Err(unanswered)))
    }

    /// Reads the next reply. Fails if the server closes the connection without replying.
    pub async fn reply(&mut self) -> Result<Reply> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(self.0.read_line(&mut head).await? > 0, "the connection was closed");
        }
        let status = head.split(' ').nth(1).context("the answer has no status")?.parse()?;
        let length = head.lines().find_map(|field| field.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap_or("0").parse()?];
        self.0.read_exact(&mut body).await?;
        Ok(Reply { status, body: String::from_utf8(body)? })
    }
}
