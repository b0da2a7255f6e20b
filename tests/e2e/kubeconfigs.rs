//! Kubeconfigs and their files, as kubectl, editors and shells leave them.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use lab::control_plane::ADMINS;
use lab::guard::Guard;
use lab::{Kind, Lab, NAMESPACE};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{self, assert_mentions};

/// What kubectl writes when it has nothing to keep.
const BLANK: &str = "apiVersion: v1\nclusters: null\ncontexts: null\ncurrent-context: \"\"\nkind: Config\npreferences: {}\nusers: null\n";

fn good(lab: &Lab) -> Result<PathBuf> {
    lab.control_plane().kubeconfig("person", Some(ADMINS))
}

fn edited(lab: &Lab, edit: impl FnOnce(&mut Value) -> Result<()>) -> Result<PathBuf> {
    let mut kubeconfig = serde_json::from_slice(&std::fs::read(good(lab)?)?)?;
    edit(&mut kubeconfig)?;
    lab.write("edited.kubeconfig", kubeconfig.to_string())
}

fn list(paths: &[&Path]) -> Result<OsString> {
    Ok(std::env::join_paths(paths)?)
}

async fn connects(reaper: Guard<'_>) -> Result<()> {
    reaper.run().await?.success().map(drop)
}

/// The output of a command that must exit with code 2, which means a wrong setting.
async fn refusal(reaper: Guard<'_>) -> Result<String> {
    let output = reaper.run().await?;
    ensure!(output.code == 2, "{output}");
    Ok(output.stdout + &output.stderr)
}

#[tokio::test]
async fn missing_and_blank_files_in_the_list_are_skipped() -> Result<()> {
    let lab = support::start().await?;
    let (good, missing, blank) = (good(&lab)?, lab.dir().join("missing"), lab.write("blank", BLANK)?);

    connects(lab.reaper().kubeconfig(list(&[&good, &missing])?)).await?;
    connects(lab.reaper().kubeconfig(list(&[&blank, &good])?)).await?;
    let missing_first = lab.reaper().kubeconfig(list(&[&missing, &good])?).run().await?.success()?;
    assert_mentions(&missing_first.stderr, &["KUBECONFIG", &missing.to_string_lossy()]);
    Ok(())
}

#[tokio::test]
async fn a_broken_kubeconfig_is_named_without_its_token_and_leads_to_no_other_cluster() -> Result<()> {
    let lab = support::start().await?;
    let (good, missing) = (good(&lab)?, lab.dir().join("missing"));
    lab.write(".kube/config", std::fs::read(&good)?)?;
    let misindented = lab.write("misindented", "users:\n- name: a\n  user:\n    token: hunter2\n   as: b\n")?;
    let odd_utf16 = lab.write("odd-utf16", b"\xff\xfe#\0\n")?;

    connects(lab.reaper().without_env("KUBECONFIG")).await?;
    assert_mentions(&refusal(lab.reaper().kubeconfig(list(&[&missing, &missing])?)).await?, &["missing"]);
    assert_mentions(&refusal(lab.reaper().kubeconfig(lab.write("blank", BLANK)?)).await?, &["current context"]);
    assert_mentions(&refusal(lab.reaper().kubeconfig(list(&[&odd_utf16, &good])?)).await?, &["odd-utf16", "UTF-16"]);
    let said = refusal(lab.reaper().kubeconfig(list(&[&misindented, &good])?)).await?;
    assert_mentions(&said, &["misindented", "line 5"]);
    assert!(!said.contains("hunter2"), "{said}");
    Ok(())
}

#[tokio::test]
async fn a_token_may_end_in_a_newline() -> Result<()> {
    let lab = support::start().await?;
    let account = json!({ "kind": "ServiceAccount", "name": "guard", "namespace": NAMESPACE });
    let role = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin" });
    lab.kube.within(NAMESPACE).create(Kind::ServiceAccount, json!({ "metadata": { "name": "guard" } })).await?;
    let binding = json!({ "metadata": { "name": "guard" }, "subjects": [account], "roleRef": role });
    lab.kube.create(Kind::ClusterRoleBinding, binding).await?;
    let token = lab.control_plane().service_account_token(NAMESPACE, "guard").await?;
    let with = |login: Value| anyhow::Ok(lab.reaper().kubeconfig(lab.control_plane().write_kubeconfig(&login)?));

    for written in [token.clone(), format!("{token}\n"), format!("\u{feff}{token}\r\n")] {
        connects(with(json!({ "tokenFile": lab.write("token", &written)? }))?).await?;
        connects(with(json!({ "token": written }))?).await?;
    }
    assert_mentions(&refusal(with(json!({ "token": "two\nlines" }))?).await?, &["token"]);
    Ok(())
}

#[tokio::test]
async fn its_pem_files_may_begin_with_a_byte_order_mark() -> Result<()> {
    let lab = support::start().await?;
    let move_to_file = |entry: &mut Value, key: &str| {
        let data = entry.as_object_mut().and_then(|entry| entry.remove(&format!("{key}-data")));
        let pem = BASE64_STANDARD.decode(data.as_ref().and_then(Value::as_str).context("no data")?)?;
        entry[key] = json!(lab.write(key, ["\u{feff}".as_bytes(), &pem].concat())?);
        anyhow::Ok(())
    };
    let kubeconfig = edited(&lab, |file| {
        move_to_file(&mut file["clusters"][0]["cluster"], "certificate-authority")?;
        move_to_file(&mut file["users"][0]["user"], "client-certificate")?;
        move_to_file(&mut file["users"][0]["user"], "client-key")
    })?;
    connects(lab.reaper().kubeconfig(&kubeconfig)).await?;

    lab.write("certificate-authority", "no PEM")?;
    assert_mentions(&refusal(lab.reaper().kubeconfig(&kubeconfig)).await?, &["certificate-authority", "BEGIN"]);
    Ok(())
}

#[tokio::test]
async fn a_missing_exec_plugin_and_a_stray_comma_in_no_proxy_are_named() -> Result<()> {
    let lab = support::start().await?;
    let plugin = json!({ "exec": { "apiVersion": "client.authentication.k8s.io/v1beta1", "command": "kubelogin" } });
    let without_plugin = lab.reaper().kubeconfig(lab.control_plane().write_kubeconfig(&plugin)?);
    assert_mentions(&refusal(without_plugin).await?, &["kubelogin", "az aks install-cli"]);

    let stray_comma = lab.reaper().env("NO_PROXY", "127.0.0.1,");
    connects(stray_comma.clone()).await?;
    let proxy = TcpListener::bind("127.0.0.1:0").await?;
    let proxied = stray_comma.env("HTTPS_PROXY", format!("http://{}", proxy.local_addr()?));
    assert_mentions(&refusal(proxied).await?, &["NO_PROXY", "comma"]);
    Ok(())
}

/// Serves one SOCKS5 connection without authentication, to a loopback IPv4 address.
async fn socks(mut client: TcpStream, targets: UnboundedSender<String>) -> Result<()> {
    let (_version, methods) = (client.read_u8().await?, client.read_u8().await?);
    client.read_exact(&mut vec![0; methods.into()]).await?;
    client.write_all(&[5, 0]).await?;
    ensure!(client.read_u32().await?.to_be_bytes() == [5, 1, 0, 1], "not a CONNECT to an IPv4 address");
    let target = SocketAddr::from((Ipv4Addr::from(client.read_u32().await?), client.read_u16().await?));
    ensure!(target.ip().is_loopback(), "{target} is not the lab's");
    targets.send(format!("https://{target}"))?;
    let mut server = TcpStream::connect(target).await?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}

#[tokio::test]
async fn a_socks_proxy_works_as_proxy_url_and_as_https_proxy() -> Result<()> {
    let lab = support::start().await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (url, (sender, mut targets)) = (format!("socks5://{}", listener.local_addr()?), unbounded_channel());
    let _proxy = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(socks(client, sender.clone()));
        }
    }));
    let mut reached = || std::iter::from_fn(|| targets.try_recv().ok()).collect::<std::collections::BTreeSet<_>>();
    let kubeconfig = edited(&lab, |file| {
        file["clusters"][0]["cluster"]["proxy-url"] = json!(url);
        Ok(())
    })?;

    connects(lab.reaper().kubeconfig(kubeconfig)).await?;
    assert_eq!(reached(), [lab.control_plane().url()].into());

    connects(lab.reaper().env("HTTPS_PROXY", &url)).await?;
    assert_eq!(reached(), [lab.azure.arm_url().into(), lab.azure.entra_url().into(), lab.control_plane().url()].into());
    Ok(())
}
