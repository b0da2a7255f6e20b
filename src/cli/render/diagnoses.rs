//! Diagnoses as text.

use crate::{
    cli::render::page::{BAD, PLAIN, Page},
    diagnosis::{Diagnosis, explain_command},
    model::reason::ReasonCode,
    util::text,
};

/// `status` shows this many causes with their evidence, and the headline of the others.
const IN_FULL: usize = 3;
const MOST_HEADLINES: usize = 10;

/// Several NodePools with the same error, or several objects with the same problem, have one cause.
fn has_same_cause(one: &Diagnosis, other: &Diagnosis) -> bool {
    let predicate = |it: &Diagnosis| it.summary.replace(&it.name, "");
    let words = |it: &Diagnosis| it.failure.as_ref().map(|failure| failure.words.clone());
    one.code == other.code
        && match (one.kind, one.code) {
            ("NodePool", ReasonCode::LaunchFailed | ReasonCode::NodePoolNotReady) => words(one) == words(other),
            ("NodePool", _) => one.failure.is_some() && predicate(one) == predicate(other),
            (_, ReasonCode::KubeletSilent | ReasonCode::VolumeAttachmentStale) => true,
            (_, ReasonCode::NodeNotInitialized | ReasonCode::NodeNotReady) => one.details == other.details,
            _ => false,
        }
}

/// For `status`: each cause once, with its effects and the next step.
pub fn summary(page: &mut Page, all: &[&Diagnosis], in_full: bool) {
    let mut groups = Vec::<Vec<&Diagnosis>>::new();
    for diagnosis in all {
        match groups.iter_mut().find(|group| !in_full && group.first().is_some_and(|it| has_same_cause(it, diagnosis)))
        {
            Some(group) => group.push(diagnosis),
            None => groups.push(vec![diagnosis]),
        }
    }
    let shown = if in_full { usize::MAX } else { MOST_HEADLINES };
    for (rank, group) in groups.iter().enumerate().take(shown) {
        let Some((first, others)) = group.split_first() else { continue };
        page.say(2, BAD, &first.headline());
        if !others.is_empty() {
            let (names, pods) = (others.iter().map(|it| &it.name), others.iter().map(|it| it.pods.len()).sum());
            let pods = if pods > 0 { format!(" ({})", text::count(pods, "pod")) } else { String::new() };
            let more = text::count(others.len(), &format!("more {}", first.kind));
            page.say(6, PLAIN, &format!("The same is true of {more}{pods}: {}.", text::some_of(names, 3)));
        }
        if in_full || rank < IN_FULL {
            first.details.iter().chain([&first.remedy]).for_each(|sentence| page.say(6, PLAIN, sentence));
            let is_explained = ["NodePool", "NodeClaim", "Node", "Pod"].contains(&first.kind);
            let explain = is_explained.then(|| explain_command(first.kind, &first.name));
            explain.as_ref().or(first.commands.first()).into_iter().for_each(|command| page.next(6, command));
        }
    }
    if groups.len() > shown {
        page.say(
            2,
            PLAIN,
            &format!("And {}. To see them: --details.", text::count(groups.len() - shown, "more cause")),
        );
    }
}

/// For `explain`: all about one diagnosis.
pub fn details(page: &mut Page, diagnosis: &Diagnosis) {
    page.blank();
    page.say(0, BAD, &format!("[{}] {}", diagnosis.code, diagnosis.headline()));
    diagnosis.details.iter().for_each(|sentence| page.say(2, PLAIN, sentence));
    if diagnosis.pods.len() > 1 || (diagnosis.pods.len() == 1 && diagnosis.code != ReasonCode::PodFitsNoNodePool) {
        page.say(2, PLAIN, &format!("Pending: {}.", text::some_of(diagnosis.pods.keys(), 3)));
    }
    page.say(2, PLAIN, &diagnosis.remedy);
    page.commands(4, &diagnosis.commands);
}
