use std::time::Instant;

use lab::azure::{Calls, Fault, Op, Vm};
use lab::guard::LEDGER;
use lab::process::Signal;
use lab::{Kind, Mode, NAMESPACE, scenes, terminal};
use serde_json::Value;

use super::*;
use crate::support::{self, assert_mentions, azure_deletes, has_vanished};

const WITH_DISKS: &str = "--rule=stuck-finalizer,orphan-nic,orphan-vm,orphan-disk";

async fn one_command_cleans(mode: Mode, scene: [usize; 4], reclaimed: Value) -> Result<()> {
    let lab = support::builder().mode(mode).start().await?;
    let healthy = scenes::neglected(&lab, scene).await?;

    let json =
        clean(&lab, &[WITH_DISKS, "--max-deletions=10", "--yes", "-o", "json"]).run().await?.success()?.json()?;

    assert_eq!((reasons(&json["done"]).len(), &json["reclaimed"]), (scene.iter().sum(), &reclaimed));
    let in_azure = lab.azure.state().inventory();
    assert!(in_azure.iter().all(|name| name.contains("works")), "{in_azure:?}");
    assert_eq!(
        Vec::from_iter(lab.kube.list(Kind::Claim).await?.iter().map(|it| it.name().to_owned())),
        [healthy.claim]
    );
    for kind in [Kind::ConfigMap, Kind::Lease] {
        let is_ours = |it: &lab::Object| it.text("/metadata/namespace") == NAMESPACE;
        assert!(!lab.kube.list(kind).await?.iter().any(is_ours), "it leaves only Events");
    }
    assert!(lab.azure.calls(&Calls::guard()).iter().all(|call| call.status != Some(429)));
    // With nothing installed, the history comes from those Events.
    let history = laptop(&lab, &["history", "-o", "json"]).run().await?.success()?.json()?;
    assert_eq!((&history["stored"], &history["reclaimed"]), (&json!(false), &reclaimed));
    let entries = history["entries"].as_array().unwrap();
    assert!(entries.iter().all(|it| it["actor"] == lab::guard::USER && it["via"] == "clean"), "{history}");
    Ok(())
}

#[tokio::test]
async fn one_command_cleans_a_neglected_cluster() -> Result<()> {
    let reclaimed = json!({ "vms": 4, "vcpus": 96, "addresses": 80, "diskGiB": 768 });
    one_command_cleans(Mode::Scriptless, [60, 80, 4, 6], reclaimed).await
}

/// AKS allows few calls for Machines, so the full scene is a benchmark: `cargo measure clean`.
#[tokio::test]
async fn one_command_cleans_a_neglected_cluster_with_machines() -> Result<()> {
    let reclaimed = json!({ "vms": 2, "vcpus": 48, "addresses": 3, "diskGiB": 128 });
    one_command_cleans(Mode::MachineApi, [10, 3, 2, 1], reclaimed).await
}

#[tokio::test]
async fn on_a_terminal_the_question_fits_the_screen_and_a_yes_passes_the_breaker() -> Result<()> {
    let lab = support::start().await?;
    scenes::neglected(&lab, [6, 8, 4, 6]).await?;
    let command = clean(&lab, &[WITH_DISKS]);

    let unasked = command.run().await?;
    assert_eq!(unasked.code, 2);
    assert_mentions(&unasked.stderr, &["[InvalidUsage]", "--yes, --dry-run or --out"]);
    let declined = terminal::run(command.command()?, "\n").await?;
    let (question, _) = declined.stdout.trim_start().split_once("[y/N]").unwrap();
    let question = anstream::adapter::strip_str(question).to_string();
    assert!(question.lines().count() <= 24 && question.lines().all(|line| line.len() <= 80), "{question}");
    assert_output("clean_question", &question);
    assert_eq!((declined.code, azure_deletes(&lab).len()), (1, 0));

    let agreed = terminal::run(command.command()?, "y\n").await?.success()?;
    assert_mentions(&agreed.stdout, &["[================] 24/24", "24 done, 0 skipped, 0 left", "96 vCPUs"]);
    Ok(())
}

#[tokio::test]
async fn a_bare_yes_does_not_pass_the_breaker_and_a_plan_does() -> Result<()> {
    let lab = support::start().await?;
    scenes::neglected(&lab, [0, 1, 6, 0]).await?;

    let bare = clean(&lab, &["--yes", "-o", "json"]).run().await?;
    let json = bare.json()?;
    assert_eq!(
        (bare.code, reasons(&json["done"]), lab.azure.state().vms.len()),
        (1, vec![("aks-web-n0000", "OrphanNic")], 7)
    );
    assert_eq!(Vec::from_iter(reasons(&json["left"]).iter().map(|it| it.1)), ["BreakerOpen"; 6]);

    let plan = lab.dir().join("plan.json");
    clean(&lab, &[]).flag("--out", &plan).run().await?.success()?;
    clean(&lab, &["--yes"]).flag("--plan", &plan).run().await?.success()?;
    assert_eq!(lab.azure.state().vms.names(), ["aks-web-works"]);
    Ok(())
}

#[tokio::test]
async fn a_plan_applies_only_to_the_objects_that_were_reviewed() -> Result<()> {
    let lab = support::start().await?;
    healthy(&lab, "default-works").await?;
    let [goes, joins, reused, struck] = ["goesg", "joins", "reuse", "struk"].map(|name| format!("default-{name}"));
    for claim in [&goes, &joins, &reused, &struck] {
        old_orphan(&lab, claim).await?;
    }
    stuck(&lab, "default-again").await?;
    let path = lab.dir().join("plan.json");
    clean(&lab, &[]).flag("--out", &path).run().await?.success()?;
    assert!(azure_deletes(&lab).is_empty() && lab.kube.list(Kind::Event).await?.is_empty());

    let mut plan: Value = serde_json::from_slice(&std::fs::read(&path)?)?;
    plan["entries"].as_array_mut().unwrap().retain(|entry| entry["name"] != "aks-default-struk");
    lab.write("plan.json", format!("\u{feff}{plan:#}\n").replace('\n', "\r\n"))?;
    let later = leak_nic(&lab, "default-later");
    lab.worker(&joins).without_claim().without_vm().heartbeat(Heartbeat::NoLease).create().await?;
    lab.pod("web", "aks-default-joins").create().await?;
    lab.azure.state().remove_vm("aks-default-reuse");
    let created = jiff::Timestamp::now() - DAYS_AGO;
    lab.azure.state().add_vm(Vm { created, ..Vm::new("aks-default-reuse", names::karpenter_tags(Some("default"))) });
    lab.kube.strip_finalizers(Kind::Claim, "default-again").await?;
    stuck(&lab, "default-again").await?;

    let json = clean(&lab, &["--yes", "-o", "json"]).flag("--plan", &path).run().await?.success()?.json()?;

    assert_eq!(reasons(&json["done"]), [("aks-default-goesg", "OrphanVm")]);
    let skipped =
        [("aks-default-joins", "Changed"), ("aks-default-reuse", "NameReused"), ("default-again", "NameReused")];
    assert_eq!(reasons(&json["skipped"]), skipped);
    assert_eq!(Vec::from_iter(azure_deletes(&lab).into_iter().map(|call| call.name)), ["aks-default-goesg"]);
    assert!(lab.azure.state().nics.contains(&later) && lab.kube.exists(Kind::Claim, "default-again").await?);
    Ok(())
}

#[tokio::test]
async fn a_damaged_plan_or_that_of_another_cluster_is_refused() -> Result<()> {
    let lab = support::start().await?;
    scenes::neglected(&lab, [0, 1, 0, 0]).await?;
    let plan = clean(&lab, &["--out", "-"]).run().await?.success()?.json()?;
    let with = |field: &str, value: &str| {
        let mut plan = plan.clone();
        plan["cluster"][field] = json!(value);
        plan.to_string()
    };
    for (text, code) in [
        (with("name", "staging"), "[WrongCluster]"),
        (with("uid", "rebuilt"), "[WrongCluster]"),
        (plan.to_string()[..200].to_owned(), "[InvalidFile]"),
        (" ".repeat(33 << 20), "32 MiB"),
    ] {
        let refused = clean(&lab, &["--yes"]).flag("--plan", lab.write("plan.json", text)?).run().await?;
        assert!(refused.code == 2 && refused.stderr.contains(code), "{refused}");
    }
    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn it_waits_out_a_reservation_and_a_429_and_follows_a_failed_create_to_its_release() -> Result<()> {
    let lab = support::start().await?;
    healthy(&lab, "default-works").await?;
    let failed = lab.worker("default-faild").unregistered().launched_ago(DAYS_AGO);
    let failed = failed.vm(|vm| vm.set_failed(lab::azure::Failure::allocation())).create().await?;
    let nic = leak_nic(&lab, "default-resvd");
    lab.azure.state().nics.get_mut(&nic).unwrap().reserved_until = Some(Instant::now() + Duration::from_secs(5));
    lab.azure.state().behaviour.nic_reservation = Duration::from_secs(5);
    let throttled = lab.azure.inject(Calls::guard().op(Op::DeleteVm).times(1), Fault::throttled(2));

    // Karpenter is not running, so `clean` has to delete the VM too.
    let json =
        to_the_end(clean(&lab, &["--yes", "--grace=stalled-termination=0s", "-o", "json"])).await?.success()?.json()?;

    assert_eq!(reasons(&json["done"]), [("aks-default-resvd", "OrphanNic"), ("default-faild", "FailedCreate")]);
    assert!(throttled.hits() == 1 && has_vanished(&lab, &failed).await? && !lab.azure.state().nics.contains(&nic));
    Ok(())
}

#[tokio::test]
async fn it_obeys_names_filters_keep_and_the_pause() -> Result<()> {
    let lab = support::start().await?;
    scenes::neglected(&lab, [2, 1, 1, 1]).await?;
    lab.kube.annotate(Kind::Claim, "web-s0001", "nodeclaim-guard/keep", "forensics").await?;
    let chosen = async |args: &[&str]| {
        let output = clean(&lab, &["--dry-run", "-o", "json"]).args(args).run().await?;
        let names =
            output.json()?["selected"].as_array().unwrap().iter().map(|it| it["name"].to_string()).collect::<String>();
        anyhow::Ok((output.code, names.replace("\"\"", " ").replace('"', "")))
    };
    assert_eq!(chosen(&[]).await?, (0, "web-s0000 aks-gpu-v0000 aks-web-n0000".into()));
    assert_eq!(chosen(&["--pool", "GPU"]).await?, (0, "aks-gpu-v0000".into()));
    assert_eq!(chosen(&["--older-than", "8d"]).await?, (0, "web-s0000 aks-gpu-v0000".into()));
    assert_eq!(chosen(&["--older-than", "10d"]).await?, (0, String::new()));
    assert_eq!(chosen(&["--rule", "orphan-disk"]).await?, (0, "aks-web-d0000".into()));
    assert_eq!(chosen(&["nic/AKS-WEB-N0000", "web-works", "web-s0001"]).await?, (1, "aks-web-n0000".into()));
    let released = laptop(&lab, &["release", "--pool=gpu", "--yes", "--grace=0s", "-o", "json"]).run().await?;
    let released = released.success()?.json()?;
    assert_eq!(released["released"], json!([]));
    assert!(!released["warnings"].to_string().contains("leaves out"), "{released}");
    let left_out = laptop(&lab, &["release", "web-s0000", "--pool=gpu", "--dry-run"]).run().await?;
    assert_mentions(&left_out.success()?.stdout, &["--pool or --older-than leaves out NodeClaim web-s0000"]);

    let metadata = json!({ "name": LEDGER, "annotations": { "nodeclaim-guard/paused": "an upgrade" } });
    lab.kube.within(NAMESPACE).create(Kind::ConfigMap, json!({ "metadata": metadata })).await?;
    let paused = clean(&lab, &["--yes"]).run().await?;
    assert!(paused.code == 1 && paused.stderr.contains("[Paused]"), "{paused}");
    assert!(azure_deletes(&lab).is_empty() && lab.kube.list(Kind::Claim).await?.len() == 3);
    Ok(())
}

#[tokio::test]
async fn after_ctrl_c_or_a_refusal_it_says_what_is_left_and_the_next_run_goes_on() -> Result<()> {
    let lab = support::start().await?;
    scenes::neglected(&lab, [1, 2, 0, 0]).await?;
    let command = clean(&lab, &["--yes", "-o", "json"]);
    let hanging = lab.azure.inject(Calls::guard().op(Op::DeleteNic), Fault::Hang);

    let mut running = command.spawn()?;
    hanging.reached().await?;
    lab.until_gone(Kind::Claim, "web-s0000").await?;
    running.signal(Signal::INT)?;
    let stopped = running.wait().await?;
    let json = stopped.json()?;
    assert_eq!((stopped.code, reasons(&json["done"])), (1, vec![("web-s0000", "StuckFinalizer")]));
    assert_eq!(reasons(&json["left"]), [("aks-web-n0000", "Cancelled"), ("aks-web-n0001", "Cancelled")]);

    let locked = leak_nic(&lab, "web-lockd");
    lab.azure.state().locks.push(names::nic_id(&locked));
    hanging.lift();
    let again = command.run().await?;
    let json = again.json()?;
    assert_eq!((again.code, reasons(&json["left"])), (1, vec![(locked.as_str(), "ResourceLocked")]));
    let refused = lab.azure.calls(&Calls::guard().deletes().named(&locked)).remove(0);
    assert_eq!(json["left"][0]["requestId"], refused.request_id);
    assert_eq!(lab.azure.state().nics.names(), [&locked, "aks-web-works"]);
    Ok(())
}
