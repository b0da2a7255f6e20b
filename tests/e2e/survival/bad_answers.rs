//! Answers from Azure that are broken, hostile or stale.
//! The product must take none of them as proof that something is gone.

use anyhow::Result;
use lab::azure::{Azure, Calls, Fault, GATE, NODE_GROUP, Nic, Op, REAPER, names};
use lab::fleet::{Fleet, Stage};
use lab::line::{self, Dialer};
use lab::{Kind, Lab};
use serde_json::json;

use super::scenario::{LEAKED_NIC, Scenario};
use crate::support;

const NOT_FOUND: &str = r#"{"error":{"code":"ResourceNotFound"}}"#;

fn answer(status: u16, body: String) -> Fault {
    Fault::Answer { status, headers: Vec::new(), body }
}

fn redirect(to: &str) -> Fault {
    Fault::Answer { status: 307, headers: vec![("location".into(), to.into())], body: String::new() }
}

fn vm_list(arm: &Azure) -> String {
    let group = names::group_id(NODE_GROUP);
    format!("{}{group}/providers/Microsoft.Compute/virtualMachines?api-version=2024-07-01", arm.arm_url())
}

/// A second server with a certificate that the product trusts. Nothing may ever reach it.
async fn elsewhere(lab: &Lab) -> Result<Azure> {
    Azure::start(&lab.authority).await
}

/// The gate's verdict on the release of a NodeClaim whose VM is gone. Each number has a VM of its own.
async fn releases(dialer: &Dialer, number: usize) -> Result<Option<bool>> {
    let fleet = Fleet::new("default", 0, Stage::Stuck);
    Ok(dialer.ask(&line::request(fleet.release(&fleet.worker(number)).to_string())).await?.allowed())
}

#[tokio::test]
async fn no_broken_answer_about_a_vm_opens_the_gate_or_releases_a_claim() -> Result<()> {
    let lab = support::start().await?;
    let (gate, elsewhere) = (lab.gate()?.serve().await?, elsewhere(&lab).await?);
    let (dialer, stuck) = (lab.dialer(&gate.url)?, support::stuck(&lab, "default-stuck").await?);
    assert!(lab.reaper().sweep().await?.has("stuck-finalizer", &stuck.claim, "waiting"));
    let faults = [
        ("a 404 that is cut off", Fault::CutOff),
        ("no answer at all", Fault::LoseAnswer),
        ("a gateway's 404", Fault::html(404)),
        ("a gateway's 200", Fault::html(200)),
        ("an empty 404", answer(404, String::new())),
        ("a huge 404", answer(404, NOT_FOUND.to_owned() + &" ".repeat(5 << 20))),
        ("a deeply nested 404", answer(404, r#"{"error":"#.repeat(50_000))),
        ("a redirect", redirect(&vm_list(&elsewhere))),
    ];

    for (number, (what, fault)) in faults.iter().cloned().enumerate() {
        let injection = lab.azure.inject(Calls::guard().op(Op::GetVm), fault);
        assert_eq!(releases(&dialer, number).await?, Some(false), "{what}");
        assert_eq!(lab.reaper().sweep().await?.code, 1, "{what}");
        assert!(lab.kube.exists(Kind::Claim, &stuck.claim).await?, "{what}");
        injection.lift();
    }

    assert!(elsewhere.calls(&Calls::all()).is_empty());
    assert_eq!(releases(&dialer, faults.len()).await?, Some(true));
    lab.reaper()
        .sweep_until("the NodeClaim is released", async |_| lab.kube.is_gone(Kind::Claim, &stuck.claim).await)
        .await?;
    Ok(())
}

#[tokio::test]
async fn a_broken_list_of_vms_makes_no_orphans_and_the_other_rules_go_on() -> Result<()> {
    let lab = support::start().await?;
    let (scenario, elsewhere) = (Scenario::set(&lab).await?, elsewhere(&lab).await?);
    let linked = |link: &str| Fault::json(200, &json!({ "value": [], "nextLink": link }));
    lab.reaper().sweep().await?;

    for (fault, code) in [
        (Fault::CutOff, "UnreadableResponse"),
        (Fault::html(200), "UnreadableResponse"),
        (Fault::json(200, &json!({})), "UnreadableResponse"),
        (answer(200, r#"{"value":[]}"#.to_owned() + &" ".repeat(33 << 20)), "UnreadableResponse"),
        (linked(&vm_list(&lab.azure)), "UnreadableResponse"),
        (linked(&vm_list(&elsewhere)), "UnreadableResponse"),
        (linked(&vm_list(&lab.azure).replace("https", "http")), "UnreadableResponse"),
        (linked("page-2"), "UnreadableResponse"),
        (redirect(&vm_list(&elsewhere)), "RequestFailed"),
    ] {
        let injection = lab.azure.inject(Calls::guard().op(Op::ListVms), fault);
        let sweep = lab.reaper().sweep().await?;
        injection.lift();

        assert!(sweep.code == 1 && !sweep.complete, "{sweep:#?}");
        sweep.ensure_code(code)?;
        assert!(lab.azure.calls(&Calls::guard().deletes()).is_empty(), "{sweep:#?}");
    }

    assert!(elsewhere.calls(&Calls::all()).is_empty());
    assert!(lab.kube.is_gone(Kind::Claim, &scenario.stuck.claim).await?);
    scenario.assert_work_resumes().await
}

#[tokio::test]
async fn one_item_that_does_not_parse_does_not_affect_the_others() -> Result<()> {
    let lab = support::start().await?;
    let tags = || names::karpenter_tags(Some("default"));
    let odd = lab.worker("default-odd00").without_claim().without_node();
    let odd = odd.vm(|vm| vm.patch = json!({ "properties": { "vmId": 7 } })).create().await?;
    for nic in [LEAKED_NIC, &odd.vm] {
        lab.azure.state().nics.insert(Nic::new(nic, tags()));
    }

    let collected = async |_: &_| Ok(!lab.azure.state().nics.contains(LEAKED_NIC));
    let sweep = lab.reaper().sweep_until("the leaked NIC is collected", collected).await?;

    assert!([sweep.errors, sweep.warnings].concat().concat().to_lowercase().contains(&odd.vm));
    assert!(lab.azure.calls(&Calls::guard().deletes().named(&odd.vm)).is_empty());
    Ok(())
}

#[tokio::test]
async fn an_expired_token_is_replaced_with_the_rotated_token_file() -> Result<()> {
    let lab = support::start().await?;
    let (gate, reaper) = (lab.gate()?.serve().await?, lab.reaper().watch().await?);
    let dialer = lab.dialer(&gate.url)?;
    assert_eq!(releases(&dialer, 0).await?, Some(true));
    lab.until("the reaper has swept", async || Ok(reaper.has_swept())).await?;

    for identity in [GATE, REAPER] {
        lab.azure.state().identity(identity).federated_token = format!("rotated-{identity}");
        lab.write(&format!("{identity}.token"), format!("rotated-{identity}"))?;
    }
    lab.azure.state().expire_tokens();

    assert_eq!(releases(&dialer, 1).await?, Some(true));
    let stuck = support::stuck(&lab, "default-stuck").await?;
    lab.until_gone(Kind::Claim, &stuck.claim).await?;
    for identity in [GATE, REAPER] {
        assert_eq!(lab.azure.calls(&Calls::by(identity).op(Op::Token)).len(), 2, "{identity}");
    }
    Ok(())
}

#[tokio::test]
async fn a_renewal_that_hangs_holds_up_no_call_while_the_old_token_works() -> Result<()> {
    let lab = support::start().await?;
    // It is renewed when half of this is left.
    lab.azure.state().behaviour.token_lifetime = std::time::Duration::from_secs(40);
    let gate = lab.gate()?.serve().await?;
    let (dialer, mut vm) = (lab.dialer(&gate.url)?, 0);
    assert_eq!(releases(&dialer, vm).await?, Some(true));

    let renewal = lab.azure.inject(Calls::by(GATE).op(Op::Token), Fault::Hang);
    while renewal.hits() == 0 {
        vm += 1;
        assert_eq!(releases(&dialer, vm).await?, Some(true));
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }

    assert_eq!(releases(&dialer, vm + 1).await?, Some(true));
    assert_eq!(renewal.hits(), 1);
    Ok(())
}

#[tokio::test]
async fn a_retry_after_of_twenty_minutes_is_honoured_by_the_gate_and_by_the_next_run() -> Result<()> {
    let lab = support::start().await?;
    let gate = lab.gate()?.serve().await?;
    let (dialer, stuck) = (lab.dialer(&gate.url)?, support::stuck(&lab, "default-stuck").await?);
    let throttled = [Calls::by(GATE).op(Op::GetVm), Calls::by(REAPER).op(Op::GetVm), Calls::by(REAPER).op(Op::ListVms)];
    for calls in &throttled {
        lab.azure.inject(calls.clone().times(1), Fault::throttled(1200));
    }

    for run in 0..3 {
        assert_eq!(releases(&dialer, run).await?, Some(false));
        let sweep = lab.reaper().sweep().await?;
        assert!(sweep.code == 1 && sweep.errors.concat().contains("429"), "run {run}: {sweep:#?}");
    }

    assert_eq!(throttled.map(|calls| lab.azure.calls(&calls).len()), [1, 1, 1]);
    assert_eq!(lab.azure.calls(&Calls::by(REAPER).op(Op::ListNics)).len(), 3, "other operations go on");
    assert!(lab.kube.exists(Kind::Claim, &stuck.claim).await?);
    Ok(())
}
