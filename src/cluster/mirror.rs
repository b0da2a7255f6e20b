//! Follows claims and Nodes by watch, so that a process that stays need not list them for every sweep.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Resource,
    api::{ApiResource, GroupVersionKind, ObjectMeta},
    core::DynamicResourceScope,
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{Kubernetes, wire};
use crate::model::{
    cluster::{Claim, Meta, Node},
    id::Name,
    text,
    time::secs,
};

/// Past this, the next inventory finds what the cues would have.
const DEPARTURES_KEPT: usize = 1000;
/// Each watch is opened anew after this, which bounds how long a dead connection can pass for a quiet cluster.
const WATCH_SECONDS: u32 = 60;
const PAGE_TIMEOUT: Duration = secs(30);

/// Reasons to sweep before the time that was planned.
#[derive(Default)]
pub struct Cues {
    changed: Notify,
    departed: Mutex<VecDeque<Name>>,
}

impl Cues {
    pub fn change(&self) {
        self.changed.notify_one();
    }

    /// A claim has gone, and may have left the NIC or disk of this VM behind.
    pub fn departure(&self, vm: Name) {
        let mut departed = self.departed.lock();
        if departed.len() < DEPARTURES_KEPT {
            departed.push_back(vm);
        }
        self.change();
    }

    pub async fn wait(&self) {
        self.changed.notified().await;
    }

    pub fn take_departures(&self, most: usize) -> Vec<Name> {
        let mut departed = self.departed.lock();
        let taken = most.min(departed.len());
        if taken < departed.len() {
            self.change();
        }
        departed.drain(..taken).collect()
    }
}

pub trait Mirrored: Clone + PartialEq + std::fmt::Debug + Send + Sync + 'static {
    type Wire: DeserializeOwned;

    fn trim(wire: Self::Wire) -> Self;
    fn meta(&mut self) -> &mut Meta;
    fn leaves_behind(&self) -> Option<Name>;
}

impl Mirrored for Claim {
    type Wire = wire::ClaimObject;

    fn trim(wire: Self::Wire) -> Self {
        wire::claim(wire)
    }

    fn meta(&mut self) -> &mut Meta {
        &mut self.meta
    }

    fn leaves_behind(&self) -> Option<Name> {
        self.vm_name().filter(|_| self.other_provisioner.is_none())
    }
}

impl Mirrored for Node {
    type Wire = wire::NodeObject;

    fn trim(wire: Self::Wire) -> Self {
        wire::node(wire)
    }

    fn meta(&mut self) -> &mut Meta {
        &mut self.meta
    }

    fn leaves_behind(&self) -> Option<Name> {
        None
    }
}

/// A trimmed object, with the little that the watcher itself needs of it.
#[derive(Clone, Debug)]
struct Trimmed<T> {
    metadata: ObjectMeta,
    object: T,
}

impl<'de, T: Mirrored> Deserialize<'de> for Trimmed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = T::trim(T::Wire::deserialize(deserializer)?);
        // Without its version, an object that differs in nothing we read compares equal and wakes nobody.
        // No write needs it: each follows a direct read.
        let (name, version) = (object.meta().name.clone(), std::mem::take(&mut object.meta().version));
        Ok(Self {
            metadata: ObjectMeta { name: Some(name), resource_version: Some(version), ..ObjectMeta::default() },
            object,
        })
    }
}

impl<T> Resource for Trimmed<T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(api: &ApiResource) -> Cow<'_, str> {
        Cow::from(&api.kind)
    }

    fn group(api: &ApiResource) -> Cow<'_, str> {
        Cow::from(&api.group)
    }

    fn version(api: &ApiResource) -> Cow<'_, str> {
        Cow::from(&api.version)
    }

    fn plural(api: &ApiResource) -> Cow<'_, str> {
        Cow::from(&api.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// `None` unless a watch is keeping it current.
pub struct Objects<T>(Mutex<Option<BTreeMap<String, Arc<T>>>>);

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Mirrored> Objects<T> {
    pub fn all(&self) -> Option<Vec<Arc<T>>> {
        self.0.lock().as_ref().map(|objects| objects.values().cloned().collect())
    }

    /// Returns at the first error. Sweeps list for themselves until a new watch has caught up.
    async fn follow(&self, client: kube::Client, api: GroupVersionKind, cues: &Cues) {
        let api = kube::Api::<Trimmed<T>>::all_with(client, &ApiResource::from_gvk(&api));
        let config = watcher::Config::default().page_size(250).timeout(WATCH_SECONDS);
        let (mut events, mut listed) = (watcher::watcher(api, config).boxed(), BTreeMap::new());
        let error = loop {
            let is_listing = self.0.lock().is_none();
            let next = if is_listing { timeout(PAGE_TIMEOUT, events.next()).await } else { Ok(events.next().await) };
            match next {
                Ok(Some(Ok(event))) => self.take(event, &mut listed, cues),
                Ok(Some(Err(error))) => break text::with_causes(&error),
                Ok(None) | Err(_) => break "the API server did not answer in time".to_owned(),
            }
        };
        tracing::warn!(error, "a watch broke, and starts again");
        *self.0.lock() = None;
    }

    /// `listed` gathers the objects until their list is whole.
    fn take(&self, event: Event<Trimmed<T>>, listed: &mut BTreeMap<String, Arc<T>>, cues: &Cues) {
        let named = |Trimmed { metadata, object }: Trimmed<T>| (metadata.name.unwrap_or_default(), Arc::new(object));
        let mut objects = self.0.lock();
        match event {
            Event::Init => (*objects, *listed) = (None, BTreeMap::new()),
            Event::InitApply(object) => listed.extend([named(object)]),
            Event::InitDone => {
                *objects = Some(std::mem::take(listed));
                cues.change();
            }
            Event::Apply(object) => {
                let (name, object) = named(object);
                if objects.as_mut().and_then(|all| all.insert(name, object.clone())) != Some(object) {
                    cues.change();
                }
            }
            Event::Delete(object) => {
                let (name, object) = named(object);
                objects.as_mut().map(|all| all.remove(&name));
                object.leaves_behind().map_or_else(|| cues.change(), |vm| cues.departure(vm));
            }
        }
    }
}

#[derive(Default)]
pub struct Mirror {
    pub claims: Objects<Claim>,
    pub nodes: Objects<Node>,
}

impl Kubernetes {
    /// While this runs, the lists of claims and Nodes come from memory.
    pub async fn follow(&self, cues: &Cues) -> Infallible {
        let client = || self.api.client.clone();
        let claims = async {
            loop {
                if let Ok(served) = self.discover().await {
                    self.mirror
                        .claims
                        .follow(client(), GroupVersionKind::gvk("karpenter.sh", served.version, "NodeClaim"), cues)
                        .await;
                }
                sleep(secs(5)).await;
            }
        };
        let nodes = async {
            loop {
                self.mirror.nodes.follow(client(), GroupVersionKind::gvk("", "v1", "Node"), cues).await;
                sleep(secs(5)).await;
            }
        };
        tokio::select! {
            never = claims => never,
            never = nodes => never,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_wakes_the_reaper_only_if_a_rule_could_see_it() {
        let (nodes, cues) = (Objects::<Node>::default(), Cues::default());
        let wakes = |event| {
            nodes.take(event, &mut BTreeMap::new(), &cues);
            cues.wait().now_or_never().is_some()
        };
        let node = |version: &str, cordoned: bool| {
            let metadata = json!({"name": "a", "resourceVersion": version});
            serde_json::from_value(json!({"metadata": metadata, "spec": {"unschedulable": cordoned}})).unwrap()
        };
        assert!(wakes(Event::InitDone) && wakes(Event::Apply(node("1", false))));
        assert!(!wakes(Event::Apply(node("2", false))));
        assert!(wakes(Event::Apply(node("3", true))) && wakes(Event::Delete(node("4", true))));
        assert_eq!(nodes.all(), Some(vec![]));
    }
}
