use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use lab::azure::{Calls, Disk, Fault, Op, Power, names};
use lab::guard::LEDGER;
use lab::process::Process;
use lab::programs::Program;
use lab::{Kind, Lab, Mode, NAMESPACE};
use serde_json::{Value, json};

use super::*;
use crate::support::{self, annotated, assert_mentions, orphan};

/// The timeline has the times of the lab's own steps, which fall within one second or across two.
fn without_timeline(text: &str) -> String {
    text.lines().filter(|line| !line.contains(" ago  ")).map(|line| format!("{line}\n")).collect()
}

#[tokio::test]
async fn it_shows_the_related_objects_and_what_blocks_them_and_how_to_fix_it() -> Result<()> {
    let lab = support::start().await?;
    create_pdb(&lab).await?;
    let worker = blocked(&lab, "default-x7k2p").await?;
    let explain = laptop(&lab, &["explain", &worker.claim]);

    let text = explain.clone().env("COLUMNS", "160").run().await?.success()?.stdout;
    assert_output("explain_blocked", &without_timeline(&text));
    let json = explain.args(["-o", "json"]).run().await?.json()?;
    let timeline = json["timeline"].as_array().context("no timeline")?;
    assert!(timeline.is_sorted_by_key(|moment| moment["at"].as_str()));
    assert!(timeline.len() > 3 && timeline.iter().all(|moment| text.contains(moment["what"].as_str().unwrap())));
    let finding = &json["findings"][0];
    let pdb = json!({ "reasonCode": "PodDisruptionBudgetBlocks", "kind": "PodDisruptionBudget", "name": "default/db" });
    assert_eq!((&finding["reasonCode"], &finding["blockedBy"][0]), (&pdb["reasonCode"], &pdb));
    let claim = lab.kube.get(Kind::Claim, &worker.claim).await?;
    assert_eq!(finding["since"], claim["metadata"]["deletionTimestamp"]);
    assert_eq!(finding["destructiveCommands"], json!([finding["commands"][1]]));
    Ok(())
}

#[tokio::test]
async fn a_failed_machine_comes_with_azures_own_error() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    healthy(&lab, "default-works").await?;
    let failure = || lab::azure::Failure::allocation();
    let worker = lab
        .worker("default-x7k2p")
        .unregistered()
        .launched_ago(DAYS_AGO)
        .vm(move |vm| vm.set_failed(failure()))
        .create()
        .await?;

    let text = laptop(&lab, &["explain", &worker.vm]).env("COLUMNS", "80").run().await?.success()?.stdout;

    assert_output("explain_failed_machine", &without_timeline(&text));
    Ok(())
}

#[tokio::test]
async fn every_name_of_one_node_shows_the_same_objects_and_a_typo_gets_the_nearest_name() -> Result<()> {
    let lab = support::start().await?;
    let worker = healthy(&lab, "default-x7k2p").await?;
    let chain = async |name: &str| {
        anyhow::Ok(laptop(&lab, &["explain", name, "-o", "json"]).run().await?.success()?.json()?["chain"].take())
    };

    let expected = chain(&worker.claim).await?;
    let kinds: Vec<_> = expected.as_array().unwrap().iter().map(|link| link["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["NodePool", "NodeClaim", "Node", "VirtualMachine", "NetworkInterface", "Disk"]);
    let nic_id = names::nic_id(&worker.vm).to_uppercase();
    for name in
        [" AKS-default-x7k2p\n", "nodeclaim/default-x7k2p", "nic/aks-default-x7k2p", &worker.provider_id, &nic_id]
    {
        assert_eq!(chain(name).await?, expected, "{name}");
    }
    for typo in ["default-x7kp2", "x7k2p"] {
        let output = laptop(&lab, &["explain", typo]).run().await?;
        assert_eq!(output.code, 2);
        assert_mentions(&output.stderr, &["[NotFound]", "nodeclaim/default-x7k2p"]);
    }
    Ok(())
}

#[tokio::test]
async fn a_read_that_fails_is_reported_and_marks_the_output_incomplete() -> Result<()> {
    let lab = support::start().await?;
    let worker = healthy(&lab, "default-x7k2p").await?;
    let _broken = lab.azure.inject(Calls::guard().op(Op::GetNic), Fault::error(500, "InternalServerError"));

    let explained = laptop(&lab, &["explain", &worker.claim, "-o", "json"]).sweep().await?;

    assert_eq!((explained.code, explained.complete), (1, false));
    explained.ensure_code("InternalServerError")
}

/// Runs a printed command through a shell, with the real kubectl and the shipped binary.
/// `az` is a fake that prints its arguments, and the test then makes that change in the simulated Azure.
async fn run_in_shell(lab: &Lab, line: &str) -> Result<()> {
    let bin = lab.write("shell/az", "#!/bin/sh\nprintf '%s\\n' \"$@\"\n")?.parent().unwrap().to_owned();
    std::fs::set_permissions(bin.join("az"), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    let guard = lab.guard(&[]).env("NODECLAIM_GUARD_YES", "true").env("NODECLAIM_GUARD_GRACE", "0s");
    if !bin.join("kubectl").exists() {
        symlink(Program::Kubectl.find().await?, bin.join("kubectl"))?;
        symlink(guard.command()?.get_program(), bin.join("nodeclaim-guard"))?;
    }
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", line]).env_clear().envs(guard.environment()?).env("PATH", bin);
    let output = Process::spawn(shell)?.wait().await?.success().with_context(|| line.to_owned())?;
    if line.starts_with("az ") { az(lab, &output.stdout.lines().collect::<Vec<_>>()) } else { Ok(()) }
}

fn az(lab: &Lab, args: &[&str]) -> Result<()> {
    let mut azure = lab.azure.state();
    let named = |id: &str, id_of: fn(&str) -> String| {
        Some(names::last_segment(id)).filter(|name| id_of(name).eq_ignore_ascii_case(id)).context("a wrong ID")
    };
    match args {
        ["vm", "delete", "--yes", "--ids", id] => {
            ensure!(!azure.locks.iter().any(|lock| lock.eq_ignore_ascii_case(id)), "ScopeLocked");
            azure.remove_vm(&named(id, names::vm_id)?);
        }
        ["network", "nic", "delete", "--ids", id] => drop(azure.nics.remove(&named(id, names::nic_id)?)),
        ["disk", "delete", "--yes", "--ids", id] => drop(azure.disks.remove(&named(id, names::disk_id)?)),
        ["lock", "delete", "--ids", id] => azure.locks.retain(|lock| !id.starts_with(lock.as_str())),
        [
            "aks",
            "nodepool",
            "delete-machines",
            "--subscription",
            subscription,
            "--resource-group",
            group,
            "--cluster-name",
            cluster,
            "--nodepool-name",
            pool,
            "--machine-names",
            name,
        ] => {
            let id = format!(
                "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.ContainerService/managedClusters/{cluster}/agentPools/{pool}/machines/{name}"
            );
            azure.machines.remove(&named(&id, names::machine_id)?);
            azure.remove_vm(&names::machine_vm_name(name));
        }
        other => bail!("the Azure CLI has no such command: {other:?}"),
    }
    Ok(())
}

/// Asserts that `name` has a finding of `rule`, runs the commands that `explain` prints,
/// and asserts that the finding is gone.
async fn follow_the_advice(lab: &Lab, rule: &str, name: &str) -> Result<()> {
    let has_finding =
        async || anyhow::Ok(lab.guard(&["status", "-o", "json"]).sweep().await?.finding(rule, name).is_ok());
    ensure!(has_finding().await?, "{rule} finds nothing about {name}");
    let text = lab.guard(&["explain", name]).run().await?.success()?.stdout;
    let section = text.split("\n\n").find(|section| section.starts_with(rule)).with_context(|| text.clone())?;
    let is_command =
        |line: &&str| ["    kubectl ", "    az ", "    nodeclaim-guard "].iter().any(|it| line.starts_with(it));
    let commands: Vec<_> = section.lines().filter(is_command).collect();
    ensure!(!commands.is_empty(), "no command in: {section}");
    for command in commands {
        run_in_shell(lab, command.trim()).await?;
    }
    // The simulated kubelet of a deleted VM needs a moment to stop its heartbeat.
    lab.until(&format!("{rule} on {name} has ended after: {section}"), async || Ok(!has_finding().await?)).await
}

#[tokio::test]
async fn the_printed_commands_fix_every_state_of_a_deleting_node_claim() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let draining = |claim| lab.worker(claim).launched_ago(DAYS_AGO).draining();
    stuck(&lab, "default-stuck").await?;
    locked(&lab, "default-lockd").await?;
    let dead = draining("default-deadn").heartbeat(Heartbeat::Dead).create().await?;
    lab.pod("stranded", &dead.node).do_not_disrupt().create().await?;
    let under_pdb = draining("default-budgt").create().await?;
    lab.pod("db", &under_pdb.node)
        .under_budget()
        .with(json!({ "spec": { "terminationGracePeriodSeconds": 0 } }))
        .create()
        .await?;
    let daemon = draining("default-daemn").create().await?;
    lab.pod("agent", &daemon.node).of_daemon_set().do_not_disrupt().create().await?;
    lab.kube.attach_volume("data", &draining("default-volum").create().await?.node).await?;
    lab.worker("default-unbeg").deleting().create().await?;
    let finalizers =
        json!({ "metadata": { "finalizers": ["example.com/a", "karpenter.sh/termination", "example.com/b"] } });
    draining("default-forgn").claim(finalizers).create().await?;

    let neighbours = draining("default-neigh").without_node().create().await?.vm;
    lab.azure
        .state()
        .vms
        .get_mut(&neighbours)
        .unwrap()
        .tags
        .insert("karpenter.azure.com_cluster".into(), "staging".into());

    follow_the_advice(&lab, "stalled-termination", "default-neigh").await?;
    assert!(lab.azure.state().vms.contains(&neighbours), "the advice deleted another cluster's VM");
    follow_the_advice(&lab, "stuck-finalizer", "default-stuck").await?;
    follow_the_advice(&lab, "stalled-termination", "default-lockd").await?;
    for claim in ["default-deadn", "default-budgt", "default-daemn", "default-volum", "default-unbeg"] {
        follow_the_advice(&lab, "blocked-drain", claim).await?;
    }
    follow_the_advice(&lab, "foreign-finalizer", "default-forgn").await?;
    assert_eq!(lab.kube.get(Kind::Claim, "default-forgn").await?.finalizers(), ["karpenter.sh/termination"]);
    Ok(())
}

#[tokio::test]
async fn the_printed_commands_fix_every_state_of_a_node_claim_that_is_not_deleting() -> Result<()> {
    let lab = support::start().await?;
    let old = |claim| lab.worker(claim).launched_ago(DAYS_AGO);
    old("default-frozn").unlaunched().create().await?;
    old("default-stall").unregistered().create().await?;
    support::failed_create(&lab, "default-faild").await?;
    old("default-ghost").without_vm().heartbeat(Heartbeat::Dead).create().await?;
    old("default-stopd").vm(|vm| vm.power = Some(Power::Deallocated)).heartbeat(Heartbeat::Dead).create().await?;
    old("default-missn").without_node().create().await?;
    old("default-unini").uninitialized().create().await?;
    old("default-overr").without_node().claim(annotated("nodeclaim-guard/override", "it's mine")).create().await?;

    for (rule, claim) in [
        ("scale-up-frozen", "default-frozn"),
        ("stalled-create", "default-stall"),
        ("failed-create", "default-faild"),
        ("ghost-node", "default-ghost"),
        ("stopped-vm", "default-stopd"),
        ("missing-node", "default-missn"),
        ("uninitialized-node", "default-unini"),
        ("standing-override", "default-overr"),
    ] {
        follow_the_advice(&lab, rule, claim).await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_printed_commands_fix_every_leak_and_end_the_pause_and_close_the_circuit_breaker() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let direct = |claim| lab.worker(claim).mode(Mode::Scriptless).without_claim();
    let machine = orphan(&lab, "default-machn").await?.machine.unwrap();
    let vm = direct("default-orphn").without_node().create().await?.vm;
    let unclaimed = direct("default-uncla").create().await?.vm;
    let nic = support::leak_nic(&lab, "default-leakd");
    let untagged = lab.worker("default-untag").without_claim().without_node().machine(|machine| machine.tags.clear());
    follow_the_advice(&lab, "unrecognised", &untagged.create().await?.vm).await?;
    lab.azure.state().disks.insert(Disk::os("aks-default-disk1", names::karpenter_tags(Some("default"))));
    for (rule, name) in [
        ("orphan-vm", &*machine),
        ("orphan-vm", &vm),
        ("unclaimed-node", &unclaimed),
        ("orphan-nic", &nic),
        ("orphan-disk", "aks-default-disk1"),
    ] {
        follow_the_advice(&lab, rule, name).await?;
    }

    let held = direct("default-heldv").without_node().create().await?;
    let reaper = lab.reaper().flag("--max-deletions", "0");
    reaper.sweep_until("the circuit breaker opens", async |sweep| Ok(sweep.code == 3)).await?;
    lab.kube.within(NAMESPACE).annotate(Kind::ConfigMap, LEDGER, "nodeclaim-guard/paused", "a moment").await?;
    for hold in ["Paused", "BreakerOpen"] {
        let finding: Value = lab.guard(&["explain", &held.vm, "-o", "json"]).run().await?.json()?["findings"][0].take();
        assert_eq!(finding["reasonCode"], hold);
        run_in_shell(&lab, finding["commands"][0].as_str().unwrap()).await?;
    }
    support::sweep_away(&lab, &reaper, &[&held]).await?;
    Ok(())
}
