//! Why a NodePool gets no nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{Diagnosis, Inputs, creates, memory, pods::Waiting, remedies};
use crate::{
    facts::Facts,
    model::{
        capacity, cluster::NodeClaim, command::Command, kind::Kind, naming, reason::ReasonCode, rule::Rule,
        scaling::Scaling, symptoms::Condition,
    },
    rules::finding::Finding,
    util::text,
};

/// A NodePool is briefly not ready when someone applies it together with its AKSNodeClass. And a pod waits this long even
/// for a node that comes without trouble.
pub const SETTLES_WITHIN: Duration = Duration::from_mins(2);

/// One NodePool, with everything that refers to it.
#[derive(Default)]
pub struct Pool<'a> {
    pub name: &'a str,
    /// `None` if the NodePool is gone, or the NodePools could not be listed.
    pub scaling: Option<&'a Scaling>,
    pub claims: Vec<&'a NodeClaim>,
    pub findings: Vec<&'a Finding>,
    pub attempts: Vec<creates::Attempt<'a>>,
    /// Since when a pod has been waiting for it.
    pub pods_since: Option<Timestamp>,
    /// The same, of the pods for which Karpenter has no VM size left to try.
    pub no_offering_since: Option<Timestamp>,
}

impl<'a> Pool<'a> {
    /// When Karpenter began the newest create that gave it a node.
    pub fn last_success(&self) -> Option<Timestamp> {
        self.claims.iter().filter_map(|claim| Some(claim.registered?.min(claim.meta.created))).max()
    }

    /// Whether it has static capacity, and fewer nodes than that.
    pub fn lacks_replicas(&self) -> bool {
        let nodes = self.claims.iter().filter(|claim| claim.is_registered() && !claim.meta.is_deleting());
        self.scaling.and_then(|scaling| scaling.replicas).is_some_and(|replicas| nodes.count() < replicas)
    }

    pub fn creating(&self) -> impl Iterator<Item = &'a NodeClaim> {
        self.claims.iter().copied().filter(|claim| claim.is_creating())
    }

    pub fn diagnosis(&self, code: ReasonCode, since: Timestamp, predicate: &str) -> Diagnosis {
        Diagnosis::new(code, ("NodePool", self.name), since, format!("NodePool {} {predicate}", self.name))
    }

    /// Makes the findings on its unfinished creates effects of `cause`.
    pub fn explain_creates(&self, mut cause: Diagnosis) -> Diagnosis {
        let creating: BTreeSet<_> = self.creating().map(|claim| &claim.meta.name).collect();
        let is_effect = |it: &&&Finding| {
            matches!(it.rule, Rule::ScaleUpFrozen | Rule::FailedCreate | Rule::StalledCreate)
                && creating.contains(&it.subject.name)
                && it.protection.is_none()
                && it.problem.blocked_by.is_empty()
        };
        let effects: Vec<_> = self.findings.iter().filter(is_effect).collect();
        let frozen: Vec<_> =
            effects.iter().filter(|it| it.rule == Rule::ScaleUpFrozen).map(|it| &it.subject.name).collect();
        if !frozen.is_empty() {
            let names = text::some_of(frozen, 2);
            cause = cause.detail(format!("Scale-up of all NodePools is frozen until there is a providerID on {names}"));
        }
        cause.effects.extend(effects.iter().map(|finding| finding.key()));
        cause.overrules.extend(effects.iter().map(|finding| finding.key()));
        cause
    }
}

/// The NodePool of a NodeClaim. Once the NodeClaim is gone, only its name shows that.
pub fn pool_of<'a>(claim: &'a str, facts: &Facts<'a>) -> Option<&'a str> {
    let cluster = facts.cluster;
    if let Some(live) = cluster.claim(claim) {
        return live.meta.pool.as_deref();
    }
    let (prefix, _) = claim.rsplit_once('-').filter(|(_, suffix)| suffix.len() == 5).unzip();
    match &cluster.pools {
        _ if cluster.other_provisioners_claim(claim).is_some() => None,
        Ok(pools) if !pools.is_empty() => {
            let has_made = |name: &&str| prefix.map_or(naming::is_claim_name_of_pool(claim, name), |it| it == *name);
            pools.iter().map(|pool| pool.name.as_str()).find(has_made)
        }
        _ => prefix,
    }
}

/// The NodeClaim is not deleting, and its node does not take pods yet.
pub fn is_coming(claim: &NodeClaim) -> bool {
    !claim.meta.is_deleting() && claim.initialized.is_none()
}

/// The NodeClaims that have been without a providerID for long enough to be reported.
pub fn frozen(inputs: Inputs<'_>) -> impl Iterator<Item = &NodeClaim> {
    let findings = inputs.findings.iter().filter(|finding| finding.rule == Rule::ScaleUpFrozen);
    findings.filter_map(move |finding| inputs.facts.cluster.claim(&finding.subject.name))
}

/// The cause of each NodePool that has one, by the NodePool's name.
pub fn causes(inputs: Inputs<'_>, waiting: &[Waiting<'_>]) -> BTreeMap<String, Diagnosis> {
    let cause = |pool: &Pool<'_>| {
        let seen = not_ready(pool, inputs)
            .or_else(|| creates::cause(pool, inputs))
            .or_else(|| stalled_launch(pool, inputs))
            .or_else(|| not_registering(pool, inputs));
        let cause = memory::apply(seen, pool, inputs).or_else(|| too_few_replicas(pool, inputs))?;
        Some((pool.name.to_owned(), cause))
    };
    all(inputs, waiting).values().filter_map(cause).collect()
}

pub fn all<'a>(inputs: Inputs<'a>, waiting: &[Waiting<'a>]) -> BTreeMap<&'a str, Pool<'a>> {
    fn named<'a, 'b>(pools: &'b mut BTreeMap<&'a str, Pool<'a>>, name: &'a str) -> &'b mut Pool<'a> {
        pools.entry(name).or_insert_with(|| Pool { name, ..Pool::default() })
    }
    let (cluster, mut pools) = (inputs.facts.cluster, BTreeMap::new());
    cluster.pools.iter().flatten().for_each(|pool| named(&mut pools, &pool.name).scaling = Some(&pool.scaling));
    for claim in cluster.claims() {
        claim.meta.pool.iter().for_each(|pool| named(&mut pools, pool).claims.push(claim));
    }
    for finding in inputs.findings {
        finding.subject.pool.iter().for_each(|pool| named(&mut pools, pool).findings.push(finding));
    }
    creates::attempts(inputs).for_each(|(pool, attempt)| named(&mut pools, pool).attempts.push(attempt));
    for (name, it) in waiting.iter().flat_map(|it| it.pools.iter().map(move |name| (name, it))) {
        let pool = named(&mut pools, name);
        let earlier = |since: Option<Timestamp>| Some(since.map_or(it.pod.since, |since| since.min(it.pod.since)));
        pool.pods_since = earlier(pool.pods_since);
        if it.lacks_offering() {
            pool.no_offering_since = earlier(pool.no_offering_since);
        }
    }
    pools.retain(|_, pool| pool.scaling.is_none_or(|scaling| !scaling.is_ignored));
    pools
}

/// The condition that the others follow from. `Ready` only sums up the rest.
fn root(unmet: &[Condition]) -> Option<&Condition> {
    let decisive = unmet.iter().filter(|it| it.kind != "NodeRegistrationHealthy");
    decisive.min_by_key(|it| (it.kind == "Ready", !it.is_false))
}

fn not_ready(pool: &Pool<'_>, Inputs { facts, symptoms, .. }: Inputs<'_>) -> Option<Diagnosis> {
    let scaling = pool.scaling?;
    let class = symptoms.node_classes.iter().find(|class| Some(&class.name) == scaling.node_class.as_ref());
    // A NodePool of `v1beta1` has no conditions.
    let of_class = class.filter(|it| it.unmet.iter().any(|it| it.kind == "Ready")).and_then(|it| root(&it.unmet));
    let own = scaling.condition("Ready").or(scaling.condition("NodeClassReady")).and(root(&scaling.unmet));
    let condition = of_class.or(own)?;
    let has_lasted = |since| facts.age(since) >= SETTLES_WITHIN;
    let blocks_pods = condition.is_false && pool.pods_since.is_some_and(has_lasted);
    if !has_lasted(condition.since) && !blocks_pods {
        return None;
    }
    let failure = Some(condition.message.clone());
    let describe = |kind, name| Command::kubectl(&["describe", kind, name]);
    if of_class.is_none() && condition.kind != "NodeClassReady" {
        let cause = pool.diagnosis(ReasonCode::NodePoolNotReady, condition.since, "is not ready");
        let cause = Diagnosis { failure, ..cause.detail(format!("It has {condition}")) };
        return Some(
            cause.remedy("Correct the NodePool. Karpenter skips it until then.", [describe("nodepool", pool.name)]),
        );
    }
    let name = scaling.node_class.as_deref().unwrap_or("(unnamed)");
    let is_missing = class.is_none() && condition.reason == "NodeClassNotFound";
    let (state, remedy) = match remedies::for_failure(&condition.message) {
        _ if is_missing => {
            ("does not exist", "Create that AKSNodeClass, or correct the NodePool's nodeClassRef.".into())
        }
        _ if class.is_some_and(|class| class.is_deleting) => (
            "is being deleted",
            "Point the NodePool at another AKSNodeClass, or create it again once it is gone.".into(),
        ),
        (remedy, _) if condition.message.code != ReasonCode::LaunchFailed => ("is not ready", remedy),
        _ => ("is not ready", "Correct the AKSNodeClass. Karpenter skips the NodePool until then.".to_owned()),
    };
    let predicate = format!("gets no nodes: its AKSNodeClass {name} {state}");
    let holder = if of_class.is_some() { "AKSNodeClass" } else { "NodePool" };
    let cause = pool.diagnosis(ReasonCode::NodeClassNotReady, condition.since, &predicate);
    let cause = Diagnosis { failure, ..cause.detail(format!("The {holder} has {condition}")) };
    let command =
        if is_missing { Command::kubectl(&["get", "aksnodeclasses"]) } else { describe("aksnodeclass", name) };
    Some(pool.explain_creates(cause.remedy(remedy, [command])))
}

/// Karpenter has begun a launch, and has neither finished it nor reported an error.
fn stalled_launch(pool: &Pool<'_>, inputs: Inputs<'_>) -> Option<Diagnosis> {
    let is_frozen = |it: &&&Finding| it.rule == Rule::ScaleUpFrozen && it.problem.blocked_by.is_empty();
    let claims = pool.findings.iter().filter(is_frozen).filter_map(|it| inputs.facts.cluster.claim(&it.subject.name));
    let meta = &claims.min_by_key(|claim| claim.meta.created)?.meta;
    let cause = pool.diagnosis(ReasonCode::LaunchStalled, meta.created, "gets no nodes: a launch does not end");
    let age = inputs.facts.ago(meta.created);
    Some(
        cause
            .detail(format!("NodeClaim {} has had no providerID for {age}, so all scale-up is frozen", meta.name))
            .remedy(
                "Remove that NodeClaim. If the next one hangs too, look for a slow call to Azure in Karpenter's logs.",
                [super::explain_command("NodeClaim", &meta.name)],
            ),
    )
}

fn not_registering(pool: &Pool<'_>, Inputs { facts, .. }: Inputs<'_>) -> Option<Diagnosis> {
    let has_lasted = |since| facts.age(since) >= SETTLES_WITHIN;
    let is_needed = pool.pods_since.is_some_and(has_lasted) || pool.lacks_replicas();
    let launched = pool.creating().filter(|claim| claim.provider_id.is_some()).min_by_key(|claim| claim.meta.created);
    // Karpenter needs several nodes to register before it changes the condition back.
    let has_recovered = |since| pool.last_success().is_some_and(|success| success > since);
    let condition = pool.scaling.and_then(|it| it.condition("NodeRegistrationHealthy")).filter(|it| it.is_false);
    let timed_out = || {
        let is_stalled = |it: &&&Finding| it.rule == Rule::StalledCreate && it.subject.kind == Kind::NodeClaim;
        let stalled = pool.findings.iter().find(is_stalled).and_then(|it| facts.cluster.claim(&it.subject.name));
        stalled.filter(|claim| is_needed && claim.provider_id.is_some() && !has_recovered(claim.meta.created))
    };
    let (since, evidence) = match condition.filter(|it| !has_recovered(it.since)) {
        Some(it) if is_needed || launched.is_some_and(|claim| has_lasted(claim.meta.created)) => {
            (it.since, Some(format!("For {} it has had {it}", facts.ago(it.since))))
        }
        _ => (timed_out()?.meta.created, None),
    };
    let latest = launched.map(|claim| {
        let vm = facts.vm_of(claim).ok().and_then(|status| status.existing());
        let state = vm.map(|vm| format!(", and its VM is {}", vm.condition())).unwrap_or_default();
        format!("NodeClaim {} has had no Node for {}{state}", claim.meta.name, facts.ago(claim.meta.created))
    });
    let cause = pool.diagnosis(ReasonCode::NodesNotRegistering, since, "gets VMs, but its nodes do not register");
    let cause = evidence.into_iter().chain(latest).fold(cause, Diagnosis::detail).remedy(
        "Check that the subnet can resolve and reach the API server and AKS's endpoints: its DNS servers, route table, network \
         security group and firewall. The VM's boot log shows where a node stops.",
        launched.and_then(|claim| remedies::boot_log(claim, facts)),
    );
    Some(pool.explain_creates(cause))
}

/// Karpenter makes the NodeClaims of a static NodePool at once, so it should never have too few.
fn too_few_replicas(pool: &Pool<'_>, Inputs { facts, .. }: Inputs<'_>) -> Option<Diagnosis> {
    let scaling = pool.scaling.filter(|it| facts.age(it.created) >= SETTLES_WITHIN)?;
    let (replicas, now) = (scaling.replicas.filter(|replicas| pool.claims.len() < *replicas)?, facts.cluster.at);
    if !pool.attempts.iter().all(|attempt| facts.age(attempt.last) >= SETTLES_WITHIN) {
        return None;
    }
    if scaling.limits.get("nodes").and_then(|nodes| nodes.parse().ok()).is_some_and(|nodes: usize| nodes < replicas) {
        return Some(at_limit(pool.name, now, facts));
    }
    let predicate = format!("should have {replicas} nodes, and has {}", text::count(pool.claims.len(), "NodeClaim"));
    Some(pool.diagnosis(ReasonCode::CauseUnknown, now, &predicate).remedy(
        "The cause is not known. Check that Karpenter is running, and that its feature gate StaticCapacity is on.",
        [Command::kubectl(&["describe", "nodepool", pool.name])],
    ))
}

pub fn at_limit(name: &str, since: Timestamp, facts: &Facts<'_>) -> Diagnosis {
    let scaling = facts.pool(Some(name)).ok().flatten().map(|pool| &pool.scaling);
    let limits = scaling.map(Scaling::limits_by_use).unwrap_or_default();
    let resource =
        limits.first().map(|(resource, ..)| format!("{} ", resource.replace("cpu", "CPU"))).unwrap_or_default();
    let mut cause = Pool { name, ..Pool::default() }.diagnosis(
        ReasonCode::NodePoolAtLimit,
        since,
        &format!("is at its {resource}limit"),
    );
    if !limits.is_empty() {
        let used = text::some_of(scaling.into_iter().flat_map(Scaling::limits_in_words), 4);
        let sizes = scaling.map(Scaling::sizes).unwrap_or_default();
        let vcpus: Option<Vec<_>> = sizes.iter().map(|size| capacity::vcpus(size)).collect();
        let next = match vcpus.and_then(|all| all.into_iter().min()).filter(|_| resource == "CPU ") {
            Some(vcpus) => {
                format!("its {} VM size has {vcpus} vCPUs", if sizes.len() == 1 { "only" } else { "smallest" })
            }
            None => "one more node would exceed a limit".to_owned(),
        };
        cause = cause.detail(format!("It uses {used}, and {next}"));
    }
    cause.remedy(
        "Raise the NodePool's spec.limits, or let it use smaller VM sizes.",
        [Command::kubectl(&["edit", "nodepool", name])],
    )
}
