//! Ranks that wait for each other.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use crate::seat::Offer;

/// Long enough for another rank to compile a kernel on a busy machine.
const PATIENCE: Duration = Duration::from_secs(180);

/// Far from 0, so that a zeroed or shifted id names no group.
const FIRST_ID: u64 = 0x5741_4954_0000_0000;

static GROUPS: Mutex<Vec<Arc<Group>>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Group {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By rank, the devices of those that have joined.
    devices: Vec<Option<usize>>,
    /// By rank, every call so far.
    calls: Vec<Vec<Arc<Offer>>>,
    /// The ranks that will make no more.
    gone: Vec<usize>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic in a C function aborts")
}

impl Group {
    /// Tells the others of a change, and waits until `is_complete`.
    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        is_complete: impl Fn(&State) -> bool,
    ) -> Result<MutexGuard<'a, State>, String> {
        self.changed.notify_all();
        let waited = self.changed.wait_timeout_while(state, PATIENCE, |state| !is_complete(state));
        let (state, outcome) = waited.expect("a panic in a C function aborts");
        if outcome.timed_out() { Err("another rank never made this call".into()) } else { Ok(state) }
    }
}

/// The id of a group that nobody has joined yet.
pub fn new_group() -> u64 {
    let mut groups = lock(&GROUPS);
    groups.push(Arc::default());
    FIRST_ID + groups.len() as u64 - 1
}

/// One rank of a group.
#[derive(Clone)]
pub struct Member {
    group: Arc<Group>,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
}

impl Member {
    /// Waits for the other ranks, so the caller holds no lock. No two ranks may give the same `device`.
    pub fn join(id: u64, rank: i32, ranks: i32, device: usize) -> Result<Self, String> {
        let group = lock(&GROUPS).get(id.wrapping_sub(FIRST_ID) as usize).cloned();
        let group = group.ok_or("no call in this process made the id")?;
        if !(0..ranks).contains(&rank) {
            return Err(format!("there is no rank {rank} of {ranks}"));
        }
        let (rank, ranks, mut state) = (rank as usize, ranks as usize, lock(&group.state));
        if state.devices.is_empty() {
            *state = State { devices: vec![None; ranks], calls: vec![Vec::new(); ranks], gone: Vec::new() };
        }
        if state.devices.len() != ranks {
            return Err(format!("the group has {} ranks, not {ranks}", state.devices.len()));
        }
        if state.devices[rank].replace(device).is_some() {
            return Err(format!("rank {rank} has joined already"));
        }
        let devices = group.wait(state, |state| !state.devices.contains(&None))?.devices.clone();
        if (1..ranks).any(|later| devices[..later].contains(&devices[later])) {
            return Err("two ranks have the same device".into());
        }
        Ok(Self { group, rank, ranks })
    }

    /// Leaves the group, as a rank does that dies. The others are not told.
    pub fn leave(&self) {
        lock(&self.group.state).gone.push(self.rank);
        self.group.changed.notify_all();
    }

    pub(crate) fn has_left(&self) -> bool {
        self.is_gone(&lock(&self.group.state))
    }

    /// Every rank's offer at this place in its order of calls, or `None` if one has left before it.
    pub(crate) fn meet(&self, offer: Arc<Offer>) -> Result<Option<Vec<Arc<Offer>>>, String> {
        let mut state = lock(&self.group.state);
        let place = state.calls[self.rank].len();
        state.calls[self.rank].push(offer);
        let is_decided = |state: &State| {
            let has_called = |rank: &usize| state.calls[*rank].len() > place;
            (0..self.ranks).all(|rank| has_called(&rank))
                || self.is_gone(state)
                || !state.gone.iter().all(has_called)
        };
        let state = self.group.wait(state, is_decided)?;
        Ok(state.calls.iter().map(|calls| calls.get(place).cloned()).collect())
    }

    fn is_gone(&self, state: &State) -> bool {
        state.gone.contains(&self.rank)
    }
}
