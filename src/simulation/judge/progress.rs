//! What must hold once the faults stop: every incident ends within its bound, or is reported with a way out that works.

use std::{collections::BTreeMap, time::Duration};

use super::Judge;
use crate::{
    model::{
        command::Command,
        finding::{Exemption, Kind, Rule},
        time::{mins, secs},
    },
    reaper::{
        plan::{Hold, Step},
        report::Report,
    },
    simulation::{
        env::{Mark, Time},
        harness::PERIOD,
        world::{
            Chain, KEPT_POOL, World,
            cloud::{LONGEST_DELETE, RESERVATION},
        },
    },
};

/// Each round of commands ends one obstacle, and no chain has so many.
const MOST_ROUNDS: u32 = 10;
/// A heartbeat lives a minute, and the clock that stamped it or the launch may be three ahead.
const LAPSE: Duration = mins(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Incident {
    /// A claim that has not registered.
    Create,
    /// A claim or a Node that is deleting.
    Termination,
    /// A registered claim with no VM, or with one of no use.
    Ghost,
    /// A Node of Karpenter's with neither VM nor claim, which a ghost with no finalizer leaves.
    GhostNode,
    OrphanVm,
    OrphanNic,
    OrphanDisk,
}

/// What the last report says of one chain.
#[derive(Default)]
struct Word {
    is_kept: bool,
    /// Those of findings that nothing but a person will end.
    commands: Vec<Command>,
    /// A drain is blocked, and may rightly be waited for.
    is_draining: bool,
}

#[derive(Default)]
pub struct Progress {
    reported: BTreeMap<usize, Word>,
    /// Since when each has been left to the product.
    open: BTreeMap<(usize, Incident), Time>,
    rounds: BTreeMap<usize, u32>,
}

/// The first thing that is wrong with a chain. What follows from it is a new incident, with a bound of its own.
fn incident(chain: &Chain) -> Option<Incident> {
    let Chain { claims, node, machine, vm, nic, disk, .. } = chain;
    if chain.is_other_provisioners && !claims.is_empty() {
        return None;
    }
    let is_useless = vm.as_ref().is_none_or(|vm| vm.shown.power.as_deref() == Some("deallocated") || node.is_none());
    let orphans = [
        (machine.iter().any(|machine| machine.ours) || vm.iter().any(|vm| vm.ours), Incident::OrphanVm),
        (vm.is_none() && node.iter().any(|node| node.shown.made_by_karpenter), Incident::GhostNode),
        (nic.iter().any(|nic| nic.ours), Incident::OrphanNic),
        (disk.iter().any(|disk| disk.ours), Incident::OrphanDisk),
    ];
    if claims.is_empty() && node.iter().all(|node| node.shown.meta.deleting_since.is_none()) {
        orphans.into_iter().find_map(|(is_so, incident)| is_so.then_some(incident))
    } else if claims.iter().any(|claim| claim.shown.provider_id.is_none() && claim.shown.meta.deleting_since.is_none())
    {
        // Its name may fit what an earlier claim has left, which then rightly waits for it.
        Some(Incident::Create)
    } else if chain.objects().any(|object| object.deleting_since.is_some()) {
        Some(Incident::Termination)
    } else if claims.iter().any(|claim| claim.shown.registered.is_none()) {
        Some(Incident::Create)
    } else {
        is_useless.then_some(Incident::Ghost)
    }
}

impl Judge {
    pub fn read_report(&mut self, world: &mut World, report: &Report) {
        world.env.count(Mark::Sweep);
        self.progress.reported.clear();
        for item in &report.items {
            let (rule, name) = (item.finding.rule, &item.finding.subject.name);
            world.env.note(format_args!("report: {rule} {name}: {:?}", item.step));
            let index = world.index_of(name).expect("a chain's name");
            if world.chains[index].is_other_provisioners && item.finding.subject.kind == Kind::Claim {
                self.convict(world, format!("{rule} reported a claim, but it is another provisioner's"));
            }
            let mark = match &item.step {
                Step::Acted(_) => Mark::Acted(rule),
                Step::Report => Mark::Reported(rule),
                Step::Exempt(Exemption::Kept(_)) => Mark::Held("keep"),
                Step::Exempt(Exemption::Unsafe(_)) => Mark::Held("unsafe"),
                Step::Hold(Hold::Breaker(_)) => Mark::Held("breaker"),
                Step::Hold(Hold::Brake { .. }) => Mark::Held("brake"),
                Step::Hold(Hold::Pause(_)) => Mark::Held("pause"),
                _ => continue,
            };
            world.env.count(mark);
            // An unlaunched claim is `stalled-create`'s to end, though it is reported long before.
            let is_left_to_the_reaper = rule == Rule::ScaleUpFrozen && item.finding.cause.is_none();
            if !matches!(mark, Mark::Acted(_)) && !is_left_to_the_reaper {
                let word = self.progress.reported.entry(index).or_default();
                word.is_draining |= matches!(
                    rule,
                    Rule::BlockedDrain | Rule::UnclaimedNode | Rule::UninitializedNode | Rule::ScaleUpFrozen
                );
                word.is_kept |= matches!(item.finding.exemption, Some(Exemption::Kept(_)));
                word.commands.extend(report.commands(item));
            }
        }
    }

    /// `storm` is how long the faults lasted. A backoff that grew in it is no longer than that.
    fn bound(&self, incident: Incident, storm: Duration) -> Duration {
        let policy = &self.policy;
        // Up to an inventory until it is seen, the grace, and up to a period until the next sweep.
        let rule = |rule: Rule| {
            policy.inventory_every + policy.graces.get(&rule).copied().or(rule.default_grace()).unwrap() + PERIOD
        };
        let delete = storm + policy.backoff + secs(LONGEST_DELETE);
        match incident {
            Incident::Create => policy.create_timeout + LAPSE + rule(Rule::StalledCreate) + rule(Rule::AbandonedCreate),
            Incident::Termination => {
                let vm = rule(Rule::StalledTermination).max(rule(Rule::OrphanVm));
                vm + delete + policy.settle + LAPSE + rule(Rule::StuckFinalizer)
            }
            Incident::Ghost | Incident::GhostNode => LAPSE + rule(Rule::GhostNode),
            Incident::OrphanVm => rule(Rule::OrphanVm) + delete,
            Incident::OrphanNic => rule(Rule::OrphanNic) + RESERVATION + delete,
            Incident::OrphanDisk => rule(Rule::OrphanDisk) + delete,
        }
    }

    /// The faults have stopped, so the report that printed `command` went by the truth.
    fn check_command(&mut self, world: &mut World, index: usize, command: &Command) {
        let (chain, text) = (&world.chains[index], command.to_string());
        if text.starts_with("az vm delete") && chain.vm.as_ref().is_some_and(|vm| !vm.ours) {
            self.convict(world, "a command deletes a VM, but it is not ours".to_owned());
        } else if text.contains("--disable-eviction") && command.warning.is_none() {
            self.convict(world, "a command overrides PodDisruptionBudgets, but is not marked so".to_owned());
        }
    }

    /// From now on, no reaper may act on a chain that is in order.
    pub fn close(&mut self, world: &World) {
        self.closed = (0..world.chains.len()).filter(|index| incident(&world.chains[*index]).is_none()).collect();
    }

    /// Does what the last report says to do. Returns whether every incident has ended, but for those that someone has
    /// asked to keep and that are reported so.
    pub fn attend(&mut self, world: &mut World, storm: Duration) -> bool {
        let (now, was_open) = (world.env.now, std::mem::take(&mut self.progress.open));
        for index in 0..world.chains.len() {
            let chain = &world.chains[index];
            let Some(incident) = incident(chain) else { continue };
            let may_be_kept = chain.kept_since.is_some() || chain.names.pool.as_deref() == Some(KEPT_POOL);
            let word = self.progress.reported.entry(index).or_default();
            let (is_kept, commands) = (word.is_kept && may_be_kept, std::mem::take(&mut word.commands));
            let is_draining = word.is_draining;
            if is_kept {
                continue;
            }
            let is_progress = commands.iter().any(|command| command.is_destructive || !is_draining);
            let since = was_open.get(&(index, incident)).copied().filter(|_| !is_progress).unwrap_or(now);
            self.progress.open.insert((index, incident), since);
            for command in &commands {
                self.check_command(world, index, command);
                world.type_command(index, command);
            }
            let rounds = self.progress.rounds.entry(index).or_default();
            *rounds += u32::from(is_progress);
            // Nothing that overrides a protection is offered before then.
            let patience = if is_draining { self.policy.offer_force_after } else { Duration::ZERO };
            if *rounds > MOST_ROUNDS {
                self.convict(world, format!("the commands that were reported do not end the incident: {incident:?}"));
            } else if now - since > self.bound(incident, storm) + patience {
                world.env.note(format_args!("overdue: {}", world.chains[index].names.claim));
                self.convict(world, format!("an incident has neither ended nor been reported: {incident:?}"));
            }
        }
        self.progress.open.is_empty()
    }
}
