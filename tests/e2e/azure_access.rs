//! The real Azure client: credentials, clouds, paging, throttling, and keeping secrets out of logs.

use std::time::Duration;

use anyhow::Result;
use lab::azure::{Calls, Fault, Op, REAPER};
use lab::guard::{Credentials, Guard, Registration};
use lab::{Kind, Lab, NAMESPACE};
use serde_json::json;

use crate::support::{self, assert_mentions, denial, leak_nic};

const CREDENTIALS: [Credentials; 3] = [Credentials::WorkloadIdentity, Credentials::ClientSecret, Credentials::AzureCli];

/// Checks that both reads and deletes reach Azure.
async fn collects_a_nic(lab: &Lab, reaper: &Guard<'_>) -> Result<()> {
    let nic = leak_nic(lab, "default-leakd");
    let collected = async |sweep: &lab::guard::Sweep| {
        anyhow::ensure!(sweep.code == 0, "{sweep:#?}");
        Ok(!lab.azure.state().nics.contains(&nic))
    };
    reaper.sweep_until("the NIC is collected", collected).await.map(drop)
}

#[tokio::test]
async fn each_kind_of_credential_signs_in_and_no_secret_reaches_a_log() -> Result<()> {
    let lab = support::start().await?;
    let account = json!({ "kind": "ServiceAccount", "name": "guard", "namespace": NAMESPACE });
    let role = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin" });
    lab.kube.within(NAMESPACE).create(Kind::ServiceAccount, json!({ "metadata": { "name": "guard" } })).await?;
    let binding = json!({ "metadata": { "name": "guard" }, "subjects": [account], "roleRef": role });
    lab.kube.create(Kind::ClusterRoleBinding, binding).await?;
    let kubernetes_token = lab.control_plane().service_account_token(NAMESPACE, "guard").await?;
    let kubeconfig = lab.control_plane().write_kubeconfig(&json!({ "token": kubernetes_token }))?;
    let worker = lab.worker("default-alive").create().await?;

    for credentials in CREDENTIALS {
        let gate = lab.gate()?.credentials(credentials).env("RUST_LOG", "trace,azure_core=trace");
        let _gate = gate.install(Registration::Enforcing).await?;
        assert_mentions(&denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await)?, &["running"]);
        collects_a_nic(&lab, &lab.reaper().credentials(credentials).kubeconfig(&kubeconfig).env("RUST_LOG", "trace"))
            .await?;
    }

    let written: String = lab.logs().iter().flat_map(|log| [log.stdout(), log.stderr()]).collect();
    assert!(written.contains("DEBUG"), "RUST_LOG had no effect");
    let secrets = lab.azure.state().secrets();
    for secret in secrets.iter().chain([&kubernetes_token]) {
        assert_eq!(written.lines().find(|line| line.contains(secret)), None);
    }
    Ok(())
}

#[tokio::test]
async fn a_sign_in_that_fails_is_named_without_its_secret() -> Result<()> {
    let lab = support::start().await?;
    let wrong = lab.reaper().credentials(Credentials::ClientSecret).env("AZURE_CLIENT_SECRET", "not-the-secret");

    let (refused, none) = (wrong.sweep().await?, lab.reaper().credentials(Credentials::None).sweep().await?);

    assert_eq!((refused.code, none.code), (1, 1));
    assert_mentions(&refused.errors.concat(), &["AADSTS7000215"]);
    assert_mentions(&none.errors.concat(), &["az login"]);
    assert!(!format!("{refused:?}").contains("not-the-secret"));
    Ok(())
}

#[tokio::test]
async fn each_cloud_asks_for_its_own_token_audience() -> Result<()> {
    let lab = support::start().await?;
    let signs_in = async |reaper: Guard<'_>| anyhow::Ok(reaper.sweep().await?.complete);
    for (cloud, audience) in [
        ("AzurePublicCloud", "https://management.core.windows.net/"),
        ("azureusgovernmentcloud", "https://management.core.usgovcloudapi.net/"),
        ("AZURECHINACLOUD", "https://management.core.chinacloudapi.cn/"),
    ] {
        lab.azure.state().behaviour.audience = audience.into();
        assert!(signs_in(lab.reaper().env("ARM_CLOUD", cloud)).await?, "{cloud}");
    }
    assert!(!signs_in(lab.reaper()).await?, "China's ARM took a token for the public cloud");
    assert!(signs_in(lab.reaper().credentials(Credentials::AzureCli)).await?, "the CLI's cloud was not used");
    Ok(())
}

#[tokio::test]
async fn the_public_cloud_is_not_assumed_when_the_cli_does_not_name_its_cloud() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;

    let lab = support::start().await?;
    let partial = json!({ "endpoints": { "resourceManager": lab.azure.arm_url(), "activeDirectory": null } });
    for (answer, cause) in [
        ("echo 'ERROR: no such cloud' >&2; exit 1".to_owned(), "no such cloud"),
        (format!("echo '{partial}'"), "no endpoints.activeDirectory"),
    ] {
        let script =
            lab.azure.cli_script(REAPER).replacen("'cloud show'*)", &format!("'cloud show'*) {answer} ;; x)"), 1);
        std::fs::set_permissions(lab.write("broken/az", script)?, std::fs::Permissions::from_mode(0o755))?;
        let reaper = lab.reaper().credentials(Credentials::AzureCli).env("PATH", lab.dir().join("broken"));
        let calls = lab.azure.calls(&Calls::guard()).len();

        let sweep = reaper.sweep().await?;

        assert_eq!((sweep.code, lab.azure.calls(&Calls::guard()).len()), (1, calls));
        assert_mentions(&sweep.errors.concat(), &["az cloud show", "--cloud", cause]);
        assert!(reaper.flag("--cloud", "AzurePublicCloud").sweep().await?.complete);
    }
    Ok(())
}

#[tokio::test]
async fn a_vm_delete_always_says_whether_it_is_forced() -> Result<()> {
    let lab = support::start().await?;
    let orphan = |claim| lab.worker(claim).without_claim().without_node();
    let plain = orphan("default-plain").create().await?;
    let with_disk = orphan("default-disks").vm(|vm| vm.data_disks.push("pvc-1".into())).create().await?;

    support::sweep_away(&lab, &lab.reaper(), &[&plain, &with_disk]).await?;

    for (worker, parameter) in [(plain, "forceDeletion=true"), (with_disk, "forceDeletion=false")] {
        assert_mentions(&lab.azure.calls(&Calls::guard().op(Op::DeleteVm).named(&worker.vm))[0].path, &[parameter]);
    }
    Ok(())
}

#[tokio::test]
async fn the_gates_pem_files_and_ssl_cert_file_may_begin_with_a_byte_order_mark() -> Result<()> {
    let lab = support::start().await?;
    let marked = |name: &str, pem: &str| lab.write(name, format!("\u{feff}{pem}"));
    let (pair, worker) = (lab.authority.server(&["127.0.0.1"])?, lab.worker("default-alive").create().await?);
    let gate = (lab.gate()?.env("SSL_CERT_FILE", marked("roots.crt", &lab.authority.pem())?))
        .flag("--tls-cert-file", marked("tls.crt", &pair.certificate)?)
        .flag("--tls-key-file", marked("tls.key", &pair.key)?);

    let _gate = gate.install(Registration::Enforcing).await?;

    assert_mentions(&denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await)?, &["running"]);
    Ok(())
}

#[tokio::test]
async fn an_environment_file_describes_a_cloud_of_its_own() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().behaviour.audience = "https://management.lab.invalid/".into();
    let file = lab.write("environment.json", lab.azure.environment().to_string())?;
    let reaper = lab.reaper().env("AZURE_ENVIRONMENT_FILEPATH", file);
    // First check that the file is read. In the next step only the file keeps the product from calling the real Azure.
    assert!(reaper.sweep().await?.complete);

    collects_a_nic(&lab, &reaper.without_env("NODECLAIM_GUARD_ARM_ENDPOINT").without_env("AZURE_AUTHORITY_HOST")).await
}

#[tokio::test]
async fn every_page_is_read_and_an_empty_one_is_not_the_end() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().behaviour.page_size = 2;
    lab.azure.state().behaviour.empty_first_page = true;
    let mut leaked = Vec::new();
    for index in 0..5 {
        lab.worker(&format!("default-live{index}")).create().await?;
        leaked.push(leak_nic(&lab, &format!("default-leak{index}")));
    }

    let sweep = lab.reaper().sweep().await?;

    let mut found = sweep.found_by("orphan-nic");
    found.sort_unstable();
    assert_eq!(found, leaked);
    assert_eq!(sweep.findings.len(), 5, "{sweep:#?}");
    Ok(())
}

#[tokio::test]
async fn a_retry_after_is_honoured_by_the_sweeps_that_follow() -> Result<()> {
    let lab = support::start().await?;
    let lists = Calls::by(REAPER).op(Op::ListVms);
    lab.azure.inject(lists.clone().times(1), Fault::throttled(5));

    lab.reaper().sweep_until("a sweep is complete again", async |sweep| Ok(sweep.complete)).await?;

    // The product's clock is the `Date` header, which drops up to a second.
    let calls = lab.azure.calls(&lists);
    assert!(calls[1].at - calls[0].at >= Duration::from_secs(4), "{calls:#?}");
    Ok(())
}

#[tokio::test]
async fn https_proxy_is_used_for_azure_and_the_cluster_unless_no_proxy_exempts_them() -> Result<()> {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    let lab = support::start().await?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let reaper = lab.reaper().env("HTTPS_PROXY", format!("http://{}", listener.local_addr()?));
    let (tunnelled, mut targets) = tokio::sync::mpsc::unbounded_channel();
    let tunnel = async |client: tokio::net::TcpStream, tunnelled: tokio::sync::mpsc::UnboundedSender<String>| {
        let (mut client, mut head) = (BufReader::new(client), String::new());
        while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
        let target: std::net::SocketAddr = head.split(' ').nth(1).unwrap_or_default().parse()?;
        anyhow::ensure!(target.ip().is_loopback(), "{target} is not the lab's");
        tunnelled.send(format!("https://{target}"))?;
        let mut server = tokio::net::TcpStream::connect(target).await?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        Ok(tokio::io::copy_bidirectional(&mut client, &mut server).await?)
    };
    let _proxy = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(tunnel(client, tunnelled.clone()));
        }
    }));

    reaper.clone().env("NO_PROXY", "127.0.0.1").run().await?.success()?;
    assert!(targets.is_empty());

    reaper.run().await?.success()?;
    let targets: std::collections::BTreeSet<_> = std::iter::from_fn(|| targets.try_recv().ok()).collect();
    assert_eq!(targets, [lab.azure.arm_url().into(), lab.azure.entra_url().into(), lab.control_plane().url()].into());
    Ok(())
}
