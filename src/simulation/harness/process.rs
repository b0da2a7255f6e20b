//! One process of the product, and the network between it and the world. Both adapters send every call through here.

use std::{
    fmt,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use super::{Shared, State};
use crate::{
    azure::{Allowance, Role, budget::Budget},
    model::{
        failure::{Cause, Failure},
        time::secs,
    },
    simulation::{
        env::{Env, Fault},
        judge::Told,
        world::Mishap,
    },
};

pub const SHARE: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Gate,
    Cron,
    Resident,
    /// A reaper with our Azure settings and another cluster's kubeconfig.
    Stray,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Server {
    Azure,
    Cluster,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Read,
    Write,
}

pub struct Process {
    pub shared: Arc<Shared>,
    pub job: Job,
    pub name: String,
    pub budget: Mutex<Budget>,
    pub told: Mutex<Told>,
    /// Its task is dropped when this fires.
    pub death: Notify,
    is_dead: AtomicBool,
}

/// How one call is going to go.
#[derive(Default)]
struct Trip {
    there: Duration,
    back: Duration,
    is_dropped: bool,
    failure: Option<Failure>,
}

impl Trip {
    /// A write takes effect within 150 ms or never, and the API server answers as quickly or fails.
    fn draw(env: &mut Env, server: Server, verb: Verb, is_raced: bool) -> Self {
        let failed = |cause, what: &str, back| Self {
            back,
            is_dropped: true,
            failure: Some(Failure::new(cause, what, "")),
            ..Self::default()
        };
        let (rate, timeout) = if server == Server::Azure { (4, secs(10)) } else { (1, secs(15)) };
        let moment = Duration::from_millis(env.dice.u64(1..=150));
        if env.strikes(Fault::Throttle, rate) {
            failed(Cause::Throttled, "429", moment)
        } else if env.strikes(Fault::ServerError, rate) {
            failed(Cause::Other, "500", moment)
        } else if env.strikes(Fault::Timeout, rate / 2) {
            failed(Cause::Timeout, "no answer", timeout)
        } else if verb == Verb::Write && env.strikes(Fault::LostAnswer, 5 * rate) {
            Self { is_dropped: false, ..failed(Cause::Timeout, "no answer", timeout) }
        } else if !is_raced && !env.strikes(Fault::Slow, 3 * rate) {
            Self::default()
        } else if (server, verb) == (Server::Azure, Verb::Read) {
            Self { there: moment, back: env.seconds(2..=6), ..Self::default() }
        } else {
            Self { there: moment, ..Self::default() }
        }
    }
}

impl Process {
    pub fn new(shared: &Arc<Shared>, job: Job) -> Arc<Self> {
        let role = if job == Job::Gate { Role::Gate } else { Role::Reaper };
        Arc::new(Self {
            name: format!("{job:?}-{}", shared.lock().world.env.unique()),
            shared: shared.clone(),
            job,
            budget: Mutex::new(Budget::new(Allowance { role, share: SHARE })),
            told: Mutex::default(),
            death: Notify::new(),
            is_dead: AtomicBool::new(false),
        })
    }

    /// `about` names the object or resource concerned. The world may change it just as the call sets out.
    pub async fn call<T>(
        &self,
        (server, verb): (Server, Verb),
        (what, about): (&(dyn fmt::Display + Sync), &str),
        effect: impl FnOnce(&mut State) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let trip = self.set_out(server, verb, about);
        pass(trip.there).await;
        if self.is_dead.load(Relaxed) {
            return pending().await;
        }
        let result = {
            let mut state = self.shared.lock();
            let name = &self.name;
            state.world.env.note(format_args!("{name}: {what} {about}{}", if trip.is_dropped { " fails" } else { "" }));
            let effect = (!trip.is_dropped).then(|| effect(&mut state));
            let percent = if verb == Verb::Write && !about.is_empty() { 20 } else { 1 };
            self.is_dead.store(self.job != Job::Gate && state.world.env.strikes(Fault::Crash, percent), Relaxed);
            trip.failure.map(Err).or(effect).expect("a call that is dropped fails")
        };
        if self.is_dead.load(Relaxed) {
            self.death.notify_one();
            return pending().await;
        }
        pass(trip.back).await;
        result
    }

    fn set_out(&self, server: Server, verb: Verb, about: &str) -> Trip {
        let state = &mut *self.shared.lock();
        if state.world.env.faults.is_empty() {
            return Trip { back: (state.latency)(server), ..Trip::default() };
        }
        let chain = state.world.index_of(about).filter(|_| self.job != Job::Gate);
        let percent = state.world.jinx.max(if verb == Verb::Write { 30 } else { 12 });
        let is_raced = chain.is_some()
            && state.world.env.strikes(Fault::LastMoment, percent)
            && state.world.befall_any(Mishap::REVERSALS, chain);
        Trip::draw(&mut state.world.env, server, verb, is_raced)
    }
}

/// Most calls take no time, which spares the timer.
pub async fn pass(time: Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}
