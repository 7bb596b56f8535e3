//! Streams and events. Work runs when it is waited for, and no sooner.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use stand_in_shared::Seat;

use crate::abi::{DRAM_TO_DRAM, DRAM_TO_HOST, EVENT_COLLECT_TIME, HOST_TO_DRAM, Handle, Status};
use crate::launch::Launch;
use crate::memory::HostRange;
use crate::refusal::{Refusal, Result, require};
use crate::runtime::Runtime;

pub type Stream = VecDeque<Work>;

pub enum Work {
    Upload { from: HostRange, to: u64 },
    Download { from: u64, to: HostRange },
    Copy { from: u64, to: u64, bytes: usize },
    Fill { to: u64, element: Vec<u8>, count: usize },
    Launch(Launch),
    Reach(Arc<Mark>),
    Await(Arc<Mark>),
    Give(Arc<Seat>),
    Take(Arc<Seat>),
}

/// A place in a stream.
pub struct Mark {
    stream: Handle,
    reached: OnceLock<Instant>,
}

pub struct Event {
    is_timed: bool,
    mark: Option<Arc<Mark>>,
}

impl Runtime {
    pub fn enqueue(&mut self, stream: Handle, work: Work) -> Result {
        self.streams.get_mut(stream)?.push_back(work);
        Ok(())
    }

    pub fn copy(&mut self, stream: Handle, from: u64, bytes: usize, to: u64, direction: c_int) -> Result {
        self.streams.get(stream)?;
        require!(from != 0 && to != 0, InvalidArgument, "a copy from {from:#x} to {to:#x}");
        if bytes == 0 {
            return Ok(());
        }
        let on_host = |address: u64| self.host.range(address as usize, bytes);
        let on_device = |address: u64| self.memory.get(address, bytes).map(|_| address);
        let work = match direction {
            HOST_TO_DRAM => Work::Upload { from: on_host(from)?, to: on_device(to)? },
            DRAM_TO_HOST => Work::Download { from: on_device(from)?, to: on_host(to)? },
            DRAM_TO_DRAM => {
                require!(from.abs_diff(to) >= bytes as u64, "a copy's source and destination overlap");
                Work::Copy { from: on_device(from)?, to: on_device(to)?, bytes }
            }
            _ => return Err(Status::InvalidArgument.misuse(format!("{direction} is no direction"))),
        };
        self.enqueue(stream, work)
    }

    pub fn fill(&mut self, stream: Handle, to: u64, element: &[u8], count: usize) -> Result {
        let width = element.len();
        require!(to.is_multiple_of(width as u64), InvalidArgument, "{to:#x} is not aligned to {width} bytes");
        self.memory.get(to, count.saturating_mul(width))?;
        self.enqueue(stream, Work::Fill { to, element: element.into(), count })
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> Result {
        require!(self.streams.remove(stream)?.is_empty(), "a stream was destroyed with work pending");
        Ok(())
    }

    pub fn finish_stream(&mut self, stream: Handle) -> Result {
        self.run_until(stream, || false)
    }

    pub fn finish_all(&mut self) -> Result {
        // The newest goes first, which upsets a caller who relies on an order between streams.
        let streams: Vec<_> = self.streams.objects.keys().rev().copied().collect();
        streams.into_iter().try_for_each(|stream| self.finish_stream(stream))
    }

    /// Work that is polled advances by one step, so that a loop of polls ends.
    pub fn poll_stream(&mut self, stream: Handle) -> Result {
        if matches!(self.streams.get(stream)?.front(), Some(Work::Take(seat)) if seat.is_stuck()) {
            return Err(Status::Busy.mishap("a collective waits for a rank that has left"));
        }
        let Some(work) = self.streams.get_mut(stream)?.pop_front() else { return Ok(()) };
        self.perform(work)?;
        Err(Status::Busy.mishap("work is pending"))
    }

    pub fn create_event(&mut self, flags: u32) -> Result<Handle> {
        require!(flags <= EVENT_COLLECT_TIME, InvalidArgument, "an event's flags are {flags:#x}");
        Ok(self.events.add(Event { is_timed: flags == EVENT_COLLECT_TIME, mark: None }))
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Result {
        self.streams.get(stream)?;
        let mark = Arc::new(Mark { stream, reached: OnceLock::new() });
        self.events.get_mut(event)?.mark = Some(mark.clone());
        self.enqueue(stream, Work::Reach(mark))
    }

    pub fn await_event(&mut self, stream: Handle, event: Handle) -> Result {
        self.enqueue(stream, Work::Await(self.mark(event)?))
    }

    pub fn finish_event(&mut self, event: Handle) -> Result {
        self.reach(&*self.mark(event)?)
    }

    pub fn poll_event(&mut self, event: Handle) -> Result {
        let mark = self.mark(event)?;
        if mark.reached.get().is_some() { Ok(()) } else { self.poll_stream(mark.stream) }
    }

    pub fn nanoseconds_between(&self, start: Handle, end: Handle) -> Result<u64> {
        let time = |event| {
            require!(self.events.get(event)?.is_timed, InvalidArgument, "the event collects no time");
            let reached = self.mark(event)?.reached.get().copied();
            reached.ok_or_else(|| Status::Busy.misuse("the event has not been waited for"))
        };
        Ok(time(end)?.duration_since(time(start)?).as_nanos() as u64)
    }

    fn mark(&self, event: Handle) -> Result<Arc<Mark>> {
        let mark = self.events.get(event)?.mark.clone();
        mark.ok_or_else(|| Status::ObjectNotInitialized.misuse("the event was never recorded"))
    }

    fn reach(&mut self, mark: &Mark) -> Result {
        self.run_until(mark.stream, || mark.reached.get().is_some())
    }

    /// Goes on after a failure, so that it spoils no later wait, and returns the first.
    fn run_until(&mut self, stream: Handle, is_done: impl Fn() -> bool) -> Result {
        let mut outcome = Ok(());
        while !is_done()
            && let Some(work) = self.streams.get_mut(stream)?.pop_front()
        {
            outcome = outcome.and(self.perform(work));
        }
        outcome.map_err(|refusal| Refusal {
            status: Status::Fail,
            reason: format!("queued work failed: {}", refusal.reason),
            ..refusal
        })
    }

    fn perform(&mut self, work: Work) -> Result {
        let Self { memory, host, .. } = self;
        match work {
            Work::Upload { from, to } => memory.get_mut(to, from.bytes)?.copy_from_slice(host.get_mut(from)?),
            Work::Download { from, to } => host.get_mut(to)?.copy_from_slice(memory.get(from, to.bytes)?),
            Work::Copy { from, to, bytes } => {
                let copy = memory.get(from, bytes)?.to_vec();
                memory.get_mut(to, bytes)?.copy_from_slice(&copy);
            }
            Work::Fill { to, element, count } => {
                memory.get_mut(to, count * element.len())?.copy_from_slice(&element.repeat(count));
            }
            Work::Launch(launch) => self.execute(&launch)?,
            Work::Reach(mark) => _ = mark.reached.set(Instant::now()),
            Work::Await(mark) => self.reach(&mark)?,
            Work::Give(seat) => seat.give(memory.get(seat.input().0, seat.input().1)?),
            Work::Take(seat) => {
                seat.streams()
                    .filter(|(_, has_given)| !has_given())
                    .try_for_each(|(stream, has_given)| self.run_until(stream, has_given))?;
                let result = seat.result().map_err(|reason| Status::Fail.misuse(reason))?;
                self.memory.get_mut(seat.output().0, result.len())?.copy_from_slice(&result);
            }
        }
        Ok(())
    }
}
