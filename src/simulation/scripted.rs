//! Histories that are written by hand, because no seed gives them.

use std::time::Duration;

use crate::simulation::{
    env::{Env, NEVER},
    harness::{Harness, Job, in_virtual_time},
    world::{CreatePlan, Installation, Mishap, Names, Stale, World, name},
};

/// Whether the reaper deletes an overdue NodeClaim that has no providerID, when its watch has not seen the `mishaps`.
/// The VM's name cannot be derived from the NodeClaim's, so only the providerID leads to the Node.
async fn deletes_the_node_claim_after(mishaps: &[Mishap]) -> bool {
    let mut world = World::new(Env::new(0, false));
    world.add_healthy(Names::direct(0, Some("web")));
    let names = Names::direct(1, Some("web"));
    let node = format!("aks-web-renamed-{}", names.token);
    let plan = CreatePlan { launch: World::START * 2, joins: NEVER, ..CreatePlan::USUAL };
    world.add_past(Names { vm: name(&node), node, ..names }, plan);
    world.karpenter.down_until = NEVER;
    world.stale_watch = Some(Stale { copy: world.objects(), until: NEVER });
    assert!(mishaps.iter().all(|mishap| world.apply_mishap(1, *mishap)));

    let installation = Installation::default_for(true).with_all_flags(&world);
    let mut harness = Harness::new(world, &installation);
    harness.install(Job::Watch, installation, Duration::ZERO);
    harness.run_for(Duration::from_mins(3)).await;
    let state = harness.shared.lock();
    assert_eq!(state.judge.breach, None);
    state.world.chains[1].claims.iter().all(|claim| claim.shown.meta.deleting_since.is_some())
}

#[test]
fn the_confirmation_finds_the_node_of_a_node_claim_that_has_just_launched() {
    assert!(in_virtual_time(deletes_the_node_claim_after(&[])));
    assert!(!in_virtual_time(deletes_the_node_claim_after(&[Mishap::Launch, Mishap::Join])));
}
