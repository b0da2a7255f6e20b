//! Why the PodDisruptionBudgets on a draining Node will never allow its drain by themselves.

use std::{collections::BTreeMap, time::Duration};

use super::{Diagnosis, Inputs, explain_command};
use crate::{
    facts::RelatedNames,
    model::{kind::Kind, reason::ReasonCode, rule::Rule, symptoms::PendingPod},
    rules::finding::Finding,
    util::text,
};

/// In an ordinary drain, the pod that replaces an evicted one is pending until its node has joined.
const REPLACED_WITHIN: Duration = Duration::from_mins(5);

/// One for each PodDisruptionBudget, however many drains it blocks.
pub fn causes(inputs: Inputs<'_>) -> Vec<Diagnosis> {
    let mut causes = BTreeMap::<_, Diagnosis>::new();
    let mut awaited = BTreeMap::new();
    for finding in inputs.findings.iter().filter(|finding| finding.rule == Rule::BlockedDrain) {
        if let Some(cause) = cause(finding, &mut awaited, inputs) {
            causes.entry((cause.code, cause.name.clone())).or_insert(cause).effects.insert(finding.key());
        }
    }
    causes.into_values().collect()
}

/// `awaited` remembers the pending pod of each PodDisruptionBudget, so that the pods are searched once for each.
fn cause<'a>(
    finding: &Finding,
    awaited: &mut BTreeMap<String, Option<&'a PendingPod>>,
    Inputs { facts, symptoms, .. }: Inputs<'a>,
) -> Option<Diagnosis> {
    let nodes = match finding.subject.kind {
        Kind::NodeClaim => facts.cluster.nodes_of(&RelatedNames::of_claim(facts.cluster.claim(&finding.subject.name)?)),
        _ => vec![facts.cluster.node(&finding.subject.name)?],
    };
    let (node, workloads) = nodes.into_iter().find_map(|node| Some((&node.meta.name, facts.workloads(node).ok()?)))?;
    let since = finding.problem.since?;
    let cause = if let Some((pod, pdbs)) = workloads.overlap() {
        let summary =
            format!("The PodDisruptionBudgets {} overlap, so Node {node} cannot drain", text::some_of(&pdbs, 4));
        Diagnosis::new(
            ReasonCode::PodDisruptionBudgetsOverlap,
            ("PodDisruptionBudget", &pdbs.first()?.to_string()),
            since,
            summary,
        )
        .detail(format!("Each selects pod {pod}, and the API server never evicts a pod that has more than one"))
        .remedy("Delete one of them, or narrow its selector.", finding.commands())
    } else {
        let mut blocking = workloads.pdbs.iter().filter(|pdb| pdb.disruptions_allowed < 1);
        let (pdb, pod) = blocking.find_map(|pdb| {
            let is_awaited =
                |pod: &&PendingPod| facts.age(pod.since) >= REPLACED_WITHIN && pdb.selects(&pod.namespace, &pod.labels);
            Some((pdb, (*awaited.entry(pdb.to_string()).or_insert_with(|| symptoms.pods.iter().find(is_awaited)))?))
        })?;
        let summary = format!("PodDisruptionBudget {pdb} allows no eviction, because its pod {pod} is Pending");
        Diagnosis::new(
            ReasonCode::PodDisruptionBudgetAwaitsPod,
            ("PodDisruptionBudget", &pdb.to_string()),
            since,
            summary,
        )
        .detail(format!(
            "That pod has waited {} for {}, and Node {node} cannot drain",
            facts.ago(pod.since),
            pod.waits_for.noun()
        ))
        .remedy("Get that pod running. The drain then goes on by itself.", [explain_command("Pod", &pod.to_string())])
    };
    Some(Diagnosis { pool: finding.subject.pool.clone(), ..cause })
}
