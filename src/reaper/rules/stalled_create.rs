//! `stalled-create`: the bound on every create, and what the three create rules share.

use std::time::Duration;

use super::{Verdict, billed, describe, keep, unlaunched, vm_id};
use crate::{
    model::{
        cluster::Claim,
        finding::{Action, Finding, Rule},
        keys, text, time,
    },
    reaper::evidence::{Gap, Kin, Snapshot, World},
};

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    if claim.is_creating() && claim.provider_id.is_none() {
        return without_provider_id(claim, world);
    }
    if !awaits_node(claim, world) {
        return Ok(None);
    }
    let timeout = create_timeout(claim, world)?;
    if world.age(claim.meta.created) < timeout {
        return Ok(None);
    }
    let (age, timeout) = (world.ago(claim.meta.created), time::show(timeout));
    let message = format!("Has no Node after {age}, past the timeout of {timeout}; {}.", describe(world.vm_of(claim)?));
    replace(Rule::StalledCreate, claim, message, world).map(Some)
}

fn without_provider_id<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    let age = world.age(claim.meta.created);
    // Karpenter gives a standalone claim its providerID only when the whole create is done.
    let mut timeout =
        if claim.meta.pool.is_some() { world.policy.launch_timeout } else { create_timeout(claim, world)? };
    if age < timeout {
        return Ok(None);
    }
    let instance = unlaunched::instance(claim, world)?;
    // Before v1.4 the Azure provider did the same for every claim.
    if instance.vm.is_some_and(|vm| vm.state.is("Creating") || vm.state.is("Updating")) {
        timeout = timeout.max(create_timeout(claim, world)?);
    }
    if age < timeout || instance.busy_node.is_some() {
        return Ok(None);
    }
    let message = format!("Has no providerID after {}, past the timeout of {}.", time::show(age), time::show(timeout));
    let finding = Finding::new(Rule::StalledCreate, &claim.meta, message).wasting(billed(instance.vm));
    Ok(Some(finding.doing(Action::DeleteObject(claim.meta.clone())).unless(instance.protection)))
}

/// Launched into our scope, not deleting, never registered, and with no Node.
pub fn awaits_node(claim: &Claim, world: &World<'_>) -> bool {
    claim.is_creating()
        && world.settings.vm_of(claim).is_some()
        && world.cluster.nodes_of(&world.kin_of_claim_and_machine(claim)).is_empty()
}

/// Only Karpenter has the secret that would resume a create, so we delete the claim and it makes another.
pub fn replace<'a>(rule: Rule, claim: &'a Claim, message: String, world: &World<'a>) -> Result<Finding, Gap> {
    let vm = world.vm_of(claim)?.existing();
    let machine = world.machine_of(claim)?;
    Ok(Finding::new(rule, &claim.meta, message)
        .about(vm_id(world, world.settings.vm_of(claim)))
        .doing(Action::DeleteObject(claim.meta.clone()))
        .wasting(billed(vm))
        .unless(keep::whole_node(&Kin::of_claim(claim), vm, machine, world)?))
}

/// The claim's annotation, else its NodePool's, else the flag.
pub fn create_timeout(claim: &Claim, world: &World<'_>) -> Result<Duration, Gap> {
    let usable = |value: &Option<String>| time::parse_positive(value.as_ref()?).ok();
    if let Some(own) = usable(&claim.create_timeout) {
        return Ok(own);
    }
    let pool = world.pool(claim.meta.pool.as_deref())?;
    Ok(pool.and_then(|pool| usable(&pool.create_timeout)).unwrap_or(world.policy.create_timeout))
}

/// A warning for each annotation that [`create_timeout`] ignores.
pub fn unusable_timeouts(cluster: &Snapshot) -> impl Iterator<Item = String> {
    let pools = cluster.pools.iter().flatten().map(|pool| ("NodePool", &pool.name, &pool.create_timeout));
    let claims = cluster.claims().filter(|claim| claim.is_creating());
    pools.chain(claims.map(|claim| ("NodeClaim", &claim.meta.name, &claim.create_timeout))).filter_map(
        |(kind, name, value)| {
            let why = time::parse_positive(value.as_ref()?).err()?;
            Some(text::excerpt(&format!("{} on {kind} {name} is ignored: {why}", keys::CREATE_TIMEOUT)))
        },
    )
}
