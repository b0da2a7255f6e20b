//! Finds the NodePools that each pending pod waits for, and then the cause that holds it up.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use super::{Diagnosis, Inputs, Symptoms, pools};
use crate::{
    facts::Facts,
    model::{
        cluster::NodeClaim,
        command::Command,
        reason::ReasonCode,
        scaling::POOL_LABEL,
        symptoms::{KarpenterEvent, PendingPod, Said, WaitsFor},
    },
    rules::create_timeout,
};

/// Karpenter collects pods for up to 10 seconds, and then makes a NodeClaim or says why not.
pub const REACTS_WITHIN: Duration = Duration::from_mins(1);
/// Without a cause or a NodeClaim on its way, a pod that has waited this long is reported all the same.
const UNEXPLAINED_AFTER: Duration = Duration::from_mins(3);
/// The margin on top of `--create-timeout` for a pod whose node is on its way.
const TIME_TO_START: Duration = Duration::from_mins(4);
/// Pods whose reasons differ in every detail share one diagnosis after this many.
const MOST_REASONS: usize = 20;

/// A pod that waits for a node.
pub struct Waiting<'a> {
    pub pod: &'a PendingPod,
    /// What Karpenter last said about it.
    pub said: Option<&'a Said>,
    /// The NodePool that Karpenter chose for it, else all whose labels and taints suit it.
    pub pools: Vec<&'a str>,
}

impl Waiting<'_> {
    pub fn lacks_offering(&self) -> bool {
        matches!(self.said, Some(Said::Refused { lacks_offering: true, .. }))
    }
}

pub fn waiting<'a>(inputs: Inputs<'a>) -> Vec<Waiting<'a>> {
    let Inputs { facts, symptoms, .. } = inputs;
    let mut latest = HashMap::<&str, &KarpenterEvent>::new();
    for event in symptoms.events.iter().filter(|it| matches!(it.said, Said::Nominated(_) | Said::Refused { .. })) {
        let known = latest.entry(&event.name).or_insert(event);
        *known = if event.last > known.last { event } else { known };
    }
    let pods = symptoms.pods.iter().filter(|pod| pod.waits_for == WaitsFor::Node);
    let wait = |pod: &'a PendingPod| {
        let PendingPod { uid, since, requirements, .. } = pod;
        // A StatefulSet's new pod has the name of the old one, whose Events remain.
        let event = latest.get(pod.to_string().as_str()).filter(|it| it.uid == *uid || it.last >= *since);
        let said = event.map(|event| &event.said);
        let pools = match (said, &facts.cluster.pools) {
            (Some(Said::Nominated(claim)), _) if let Some(pool) = pools::pool_of(claim, facts) => vec![pool],
            (_, Ok(pools)) => {
                let suited = pools.iter().filter(|pool| !pool.scaling.is_ignored && pool.scaling.suits(pod));
                suited.map(|pool| pool.name.as_str()).collect()
            }
            (_, Err(_)) => {
                let named = requirements.iter().filter(|it| it.key == POOL_LABEL).flat_map(|it| &it.values);
                named.map(String::as_str).collect()
            }
        };
        Waiting { pod, said, pools }
    };
    pods.map(wait).collect()
}

/// The NodePools that may make a node for the pod.
pub fn pools_of_pod(pod: &PendingPod, facts: &Facts<'_>, symptoms: &Symptoms) -> Vec<String> {
    let all = waiting(Inputs { facts, symptoms, findings: &[], remembered: &[] });
    all.iter().filter(|it| it.pod == pod).flat_map(|it| &it.pools).map(ToString::to_string).collect()
}

/// Adds each pod to the cause that holds it up. `causes` are those of the NodePools, and `of_nodes` those of
/// single nodes. A pod that none of them explains gets a
/// diagnosis of its own, unless its node is on its way.
pub fn assign(
    inputs: Inputs<'_>,
    waiting: &[Waiting<'_>],
    mut causes: BTreeMap<String, Diagnosis>,
    of_nodes: &mut [Diagnosis],
) -> Vec<Diagnosis> {
    let facts = inputs.facts;
    // Karpenter makes no NodeClaim for any NodePool while one NodeClaim has no providerID.
    let frozen_by =
        pools::frozen(inputs).filter_map(|claim| claim.meta.pool.as_deref()).find(|it| causes.contains_key(*it));
    let is_frozen = pools::frozen(inputs).next().is_some();
    let coming = facts.cluster.claims().filter(|claim| pools::is_coming(claim));
    let coming: HashMap<_, _> = coming.map(|claim| (claim.meta.pool.as_deref(), claim)).collect();
    let mut others = BTreeMap::<(ReasonCode, String), Diagnosis>::new();

    let of_claims = of_nodes.iter_mut().filter(|cause| cause.kind == "NodeClaim");
    let mut of_claims: HashMap<_, _> = of_claims.map(|cause| (cause.name.clone(), cause)).collect();

    for it @ Waiting { pod, said, pools } in waiting {
        let waited = facts.age(pod.since);
        let nominee = if let Some(Said::Nominated(claim)) = said { Some(claim) } else { None };
        if waited < REACTS_WITHIN && nominee.is_none() {
            continue;
        }
        let claim = nominee.and_then(|name| facts.cluster.claim(name)).filter(|claim| pools::is_coming(claim));
        let (at_limit, refusal) = match said {
            Some(Said::Refused { pools_at_limit, words, .. }) => (&pools_at_limit[..], Some(words)),
            _ => (&[][..], None),
        };
        // Karpenter names a NodePool that is at its limit to every pod, even to one that could never run there.
        let at_limit = at_limit.iter().find(|pool| pools.contains(&pool.as_str()) || facts.cluster.pools.is_err());
        let lacks_offering = refusal.is_none() || it.lacks_offering();
        let explains = |cause: &Diagnosis| {
            lacks_offering || matches!(cause.code, ReasonCode::NodeClassNotReady | ReasonCode::NodePoolNotReady)
        };
        let own = pools.iter().copied().find(|pool| causes.get(*pool).is_some_and(explains));
        // Karpenter falls back to another NodePool, as from spot to on-demand.
        let falls_back = pools.iter().any(|pool| !causes.contains_key(*pool) && coming.contains_key(&Some(*pool)));
        let own = own.filter(|_| !falls_back || refusal.is_some());
        let blocking = own.or(frozen_by.filter(|_| claim.is_none() && refusal.is_none()));

        let mut add = |code, key: &str, new: &dyn Fn() -> Diagnosis| {
            let is_known = others.contains_key(&(code, key.to_owned()));
            let is_shared = !is_known && others.len() >= MOST_REASONS && code != ReasonCode::NodePoolAtLimit;
            others.entry((code, if is_shared { "" } else { key }.to_owned())).or_insert_with(new).add_pod(it);
        };
        if let Some(pool) = at_limit {
            add(ReasonCode::NodePoolAtLimit, pool, &|| pools::at_limit(pool, pod.since, facts));
        } else if let Some(cause) = blocking.and_then(|pool| causes.get_mut(pool)) {
            if let Some(words) = refusal.filter(|_| !lacks_offering && pools.len() > 1 && cause.pods.is_empty()) {
                cause.details.push(format!("Of the other NodePools, Karpenter says: {words}."));
            }
            cause.add_pod(it);
        } else if let Some(words) = refusal {
            add(ReasonCode::PodFitsNoNodePool, words, &|| fits_none(pod, &format!("Karpenter says: {words}")));
        } else if waited < UNEXPLAINED_AFTER {
            continue;
        } else if pools.is_empty() && nominee.is_none() && facts.cluster.pools.is_ok() {
            let why = "No NodePool of Karpenter's has the labels that it selects and only taints that it tolerates";
            add(ReasonCode::PodFitsNoNodePool, why, &|| fits_none(pod, why));
        } else {
            let claim = claim.or_else(|| pools.iter().find_map(|pool| coming.get(&Some(*pool)).copied()));
            let own_timeout = claim.and_then(|claim| create_timeout(claim, facts).ok());
            if let Some(cause) = claim.and_then(|claim| of_claims.get_mut(&claim.meta.name)) {
                cause.add_pod(it);
            } else if own_timeout.is_none_or(|timeout| waited > timeout.saturating_add(TIME_TO_START)) {
                let pool = if let [pool] = pools[..] { Some(pool) } else { None };
                add(ReasonCode::CauseUnknown, pool.unwrap_or_default(), &|| {
                    unknown(pod, pool, claim, is_frozen, inputs)
                });
            }
        }
    }
    let dated =
        others.into_values().map(|it| Diagnosis { since: it.pods.values().copied().fold(it.since, Ord::min), ..it });
    causes.into_values().chain(dated).collect()
}

fn describe(pod: &PendingPod) -> Command {
    Command::kubectl(&["describe", "pod", "-n", &pod.namespace, &pod.name])
}

fn fits_none(pod: &PendingPod, why: &str) -> Diagnosis {
    let summary = format!("Pod {pod} fits no NodePool");
    Diagnosis::new(ReasonCode::PodFitsNoNodePool, ("Pod", &pod.to_string()), pod.since, summary).detail(why).remedy(
        "Change the pod's requests, node selector or tolerations, or let a NodePool offer what it needs.",
        [describe(pod), Command::kubectl(&["get", "nodepools", "-o", "yaml"])],
    )
}

fn unknown(
    pod: &PendingPod,
    pool: Option<&str>,
    claim: Option<&NodeClaim>,
    is_frozen: bool,
    inputs: Inputs<'_>,
) -> Diagnosis {
    let name = pod.to_string();
    let (subject, summary) = match pool {
        Some(pool) => (("NodePool", pool), format!("NodePool {pool} has made no node for pod {name}")),
        None => (("Pod", name.as_str()), format!("Karpenter has made no node for pod {name}")),
    };
    let (evidence, remedy) = match claim {
        Some(NodeClaim { meta, .. }) => (
            format!("NodeClaim {} is {} old, and its node is not ready", meta.name, inputs.facts.ago(meta.created)),
            "The cause is not known. Check that NodeClaim, and the pod's Events.",
        ),
        None if is_frozen => (
            "Scale-up is frozen while a NodeClaim has no providerID".to_owned(),
            "Fix the finding of the rule scale-up-frozen.",
        ),
        None => (
            "No NodeClaim is being created for it".to_owned(),
            "The cause is not known. Check that Karpenter is running, and the pod's Events.",
        ),
    };
    let mut diagnosis = Diagnosis::new(ReasonCode::CauseUnknown, subject, pod.since, summary).detail(evidence);
    if !pod.message.is_empty() {
        diagnosis = diagnosis.detail(format!("The scheduler says: {}", pod.message));
    }
    let explain = claim.map(|claim| super::explain_command("NodeClaim", &claim.meta.name));
    diagnosis.remedy(remedy, explain.into_iter().chain([describe(pod)]))
}
