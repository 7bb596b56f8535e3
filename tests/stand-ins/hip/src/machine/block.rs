//! The scheduler of one block.
//!
//! A lane runs alone until it has to meet others, and a wave runs alone up to the block's next barrier. That
//! is as far apart as threads may drift, so a missing barrier gives a wrong answer rather than a lucky one.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::builtins::{LANE, THREAD_INDEX};
use super::fiber::{Fiber, Stacks, Stop};
use super::matrix::{self, Product};
use super::{Launch, in_turn, trap};
use crate::module::Image;
use crate::status::{LAUNCH_FAILURE, Result, refuse, require};

/// Where a thread waits, and for what.
#[derive(Clone, Copy)]
pub(super) struct Meeting {
    pub site: Site,
    pub purpose: Purpose,
}

/// One instruction, as it would be with every call inlined.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Site {
    /// The file and line, in the running image.
    pub place: *const c_char,
    /// A hash of the calls that led there.
    pub callers: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Barrier,
    WaveBarrier,
    ReadLane { own: u32, lane: u32 },
    ReadFirstLane { own: u32 },
    Multiply(*const Product),
}

#[derive(Clone, Copy)]
enum State {
    /// With the reply to its last meeting.
    Ready(u32),
    Waiting(Meeting),
    Finished,
}

pub(super) struct Block<'a> {
    launch: &'a Launch,
    image: &'a Image,
    stacks: &'a mut Stacks,
    backwards: bool,
    wave: usize,
    states: Vec<State>,
    /// Those of the threads that have started and not finished.
    fibers: Vec<Option<Fiber>>,
}

impl<'a> Block<'a> {
    pub fn new(launch: &'a Launch, image: &'a Image, stacks: &'a mut Stacks, backwards: bool) -> Self {
        let (threads, wave) = (launch.block.count(), launch.function.module.chip.wave());
        let (states, fibers) = (vec![State::Ready(0); threads], (0..threads).map(|_| None).collect());
        Self { launch, image, stacks, backwards, wave, states, fibers }
    }

    pub fn run(mut self) -> Result {
        let threads = self.states.len();
        loop {
            for wave in in_turn(threads.div_ceil(self.wave), self.backwards) {
                self.run_wave(wave * self.wave..threads.min((wave + 1) * self.wave))?;
            }
            // HIP asks that all threads of a block reach the same barrier, though a card may forgive less.
            let first = self.states[0];
            if let Some(other) = self.states.iter().position(|state| state.site() != first.site()) {
                let state = self.states[other];
                refuse!(LAUNCH_FAILURE, "a barrier diverges: thread 0 {first}, but thread {other} {state}");
            }
            if let State::Finished = first {
                return Ok(());
            }
            self.states.fill(State::Ready(0));
        }
    }

    /// Returns when each lane has finished or waits at a barrier.
    fn run_wave(&mut self, threads: Range<usize>) -> Result {
        loop {
            for lane in in_turn(threads.len(), self.backwards) {
                if let State::Ready(reply) = self.states[threads.start + lane] {
                    self.run_thread(threads.start + lane, lane, reply)?;
                }
            }
            let lanes = &mut self.states[threads.clone()];
            let Some(first) = lanes.iter().position(|lane| lane.wave_meeting().is_some()) else {
                return Ok(());
            };
            // Lanes on different branches meet in separate groups. Any group that is complete can go on.
            let mut meetings = (first..lanes.len()).filter(|&lane| is_complete(lanes, lane, self.wave));
            let Some(meeting) = meetings.next().and_then(|lane| lanes[lane].wave_meeting()) else {
                let (thread, state) = (threads.start + first, lanes[first]);
                let absent = match lanes.iter().position(|lane| lane.site() != state.site()) {
                    Some(lane) => format!("thread {} {}", threads.start + lane, lanes[lane]),
                    None => format!("its wave has only {} threads", lanes.len()),
                };
                refuse!(LAUNCH_FAILURE, "a wave diverges: thread {thread} {state}, but {absent}");
            };
            hold(meeting, lanes, self.launch.function.module.chip.flushes_matrix_subnormals())?;
        }
    }

    fn run_thread(&mut self, thread: usize, lane: usize, reply: u32) -> Result {
        THREAD_INDEX.set(self.launch.block.position(thread));
        LANE.store(lane as u32, Relaxed);
        let arguments = [self.image.entry, self.launch.params.as_ptr() as usize];
        let slot = &mut self.fibers[thread];
        let fiber = slot.get_or_insert_with(|| self.stacks.spawn(self.image.enter, arguments));
        // SAFETY: the stacks stand for the machine, and a ready thread is new or waiting.
        self.states[thread] = match unsafe { fiber.resume(reply) } {
            Stop::Waits(meeting) => State::Waiting(meeting),
            Stop::Finished | Stop::Abandoned => {
                slot.take().into_iter().for_each(|fiber| self.stacks.reclaim(fiber));
                State::Finished
            }
        };
        trap::caught(thread).map_or(Ok(()), Err)
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        self.fibers.drain(..).flatten().for_each(|fiber| self.stacks.reclaim(fiber));
    }
}

/// Whether `lane` waits for its wave, and every lane that its meeting needs has come.
fn is_complete(lanes: &[State], lane: usize, wave: usize) -> bool {
    let Some(Meeting { site, purpose }) = lanes[lane].wave_meeting() else { return false };
    let has_come = |lane: &State| lane.site() == Some(site);
    match purpose {
        Purpose::Multiply(_) => lanes.len() == wave && lanes.iter().all(has_come),
        Purpose::ReadLane { .. } => lanes.iter().all(|lane| match lane.purpose_at(site) {
            Some(Purpose::ReadLane { lane, .. }) => lanes.get(lane as usize).is_some_and(has_come),
            _ => true,
        }),
        _ => lanes.iter().all(|lane| has_come(lane) || lane.wave_meeting().is_none()),
    }
}

/// Makes the lanes of a complete meeting ready.
fn hold(Meeting { site, purpose }: Meeting, lanes: &mut [State], flushes: bool) -> Result {
    let (mut values, mut products) = ([0; 64], Vec::new());
    for (value, lane) in values.iter_mut().zip(&*lanes) {
        match lane.purpose_at(site) {
            Some(Purpose::ReadLane { own, .. }) => *value = own,
            // SAFETY: a product is on the stack of a lane that waits.
            Some(Purpose::Multiply(product)) => products.push(unsafe { &*product }),
            _ => {}
        }
    }
    if let Purpose::Multiply(_) = purpose {
        // SAFETY: so are its operands, whose sizes builtins.h has checked.
        let is_valid = unsafe { matrix::multiply(&products, flushes) };
        require!(
            is_valid,
            LAUNCH_FAILURE,
            "the halves of a wave give different operands to the WMMA at {site}"
        );
    }
    for lane in lanes {
        *lane = State::Ready(match (lane.purpose_at(site), purpose) {
            (None, _) => continue,
            (Some(Purpose::ReadLane { lane, .. }), _) => values[lane as usize],
            // The meeting is given as its first lane has it.
            (_, Purpose::ReadFirstLane { own }) => own,
            _ => 0,
        });
    }
    Ok(())
}

impl State {
    fn site(&self) -> Option<Site> {
        if let Self::Waiting(meeting) = self { Some(meeting.site) } else { None }
    }

    fn purpose_at(&self, site: Site) -> Option<Purpose> {
        match self {
            Self::Waiting(meeting) if meeting.site == site => Some(meeting.purpose),
            _ => None,
        }
    }

    fn wave_meeting(&self) -> Option<Meeting> {
        match *self {
            Self::Waiting(meeting) if !matches!(meeting.purpose, Purpose::Barrier) => Some(meeting),
            _ => None,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.site() {
            Some(site) => write!(f, "waits at {site} (by path {:04x})", site.callers >> 48),
            None => f.write_str("has returned"),
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: sites do not outlive their block, which borrows the image that has the text.
        f.write_str(&unsafe { CStr::from_ptr(self.place) }.to_string_lossy())
    }
}
