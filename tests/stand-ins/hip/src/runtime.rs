//! The state behind the C interface.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Instant;

use crate::api::hiprtc::Program;
use crate::api::rccl::Communicator;
use crate::api::rocblas::Blas;
use crate::chip::Chip;
use crate::machine::Function;
use crate::memory::Memory;
use crate::module::Module;
use crate::settings::Settings;
use crate::status::*;
use crate::work::Work;

thread_local! {
    pub(crate) static CURRENT_DEVICE: Cell<usize> = const { Cell::new(0) };
}

/// What the C interface has as a pointer to an opaque type. None is used twice, so a stale one is noticed.
pub(crate) type Handle = usize;

/// The live objects of one kind.
pub(crate) struct Table<T>(HashMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(0x10, Ordering::Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| Self::unknown(handle))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or_else(|| Self::unknown(handle))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    fn unknown(handle: Handle) -> Failure {
        let kind = std::any::type_name::<T>().rsplit(':').next().unwrap_or_default().trim_end_matches('>');
        Failure { status: INVALID_HANDLE, detail: format!("{handle:#x} is not a live {kind}") }
    }
}

pub(crate) struct Device {
    pub chip: Chip,
    null_stream: Handle,
    /// The failure of earlier work, which all later work and every wait then returns.
    lost: Option<Failure>,
}

pub(crate) struct Stream {
    pub device: usize,
    pub capture: Option<Capture>,
    kind: StreamKind,
    queue: VecDeque<Work>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StreamKind {
    Null,
    /// Takes turns with its device's null stream.
    Blocking,
    NonBlocking,
}

impl Stream {
    pub fn new(device: usize, kind: StreamKind) -> Self {
        Self { device, capture: None, kind, queue: VecDeque::new() }
    }
}

pub(crate) struct Capture {
    pub mode: CaptureMode,
    pub thread: ThreadId,
    /// `None` once a forbidden call has spoiled it.
    pub work: Option<Vec<Work>>,
}

/// Which threads may not allocate or wait during a capture.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CaptureMode {
    AllThreads,
    OwnThread,
    NoThread,
}

/// A graph, or one that has been made executable.
#[derive(Clone)]
pub(crate) struct Graph {
    pub device: usize,
    pub work: Vec<Work>,
}

pub(crate) struct Event {
    pub device: usize,
    /// The stream of the last record, and the time at which that got there.
    pub record: Option<(Handle, Arc<OnceLock<Instant>>)>,
}

pub(crate) struct LoadedModule {
    pub device: usize,
    pub module: Arc<Module>,
    /// One for each of its kernels.
    pub functions: Vec<Handle>,
}

pub(crate) struct Runtime {
    pub settings: Settings,
    pub devices: Vec<Device>,
    pub memory: Memory,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub graphs: Table<Graph>,
    pub executables: Table<Graph>,
    pub modules: Table<LoadedModule>,
    pub functions: Table<Arc<Function>>,
    pub programs: Table<Program>,
    pub blas: Table<Blas>,
    pub communicators: Table<Communicator>,
}

impl Runtime {
    pub fn new(settings: Settings) -> Result<Self> {
        require!(is_x86_feature_detected!("f16c"), NOT_SUPPORTED, "the stand-in needs a CPU with F16C");
        let mut streams = Table::default();
        let device = |(ordinal, chip)| Device {
            chip,
            null_stream: streams.add(Stream::new(ordinal, StreamKind::Null)),
            lost: None,
        };
        Ok(Self {
            devices: settings.chips.iter().cloned().enumerate().map(device).collect(),
            settings,
            memory: Memory::default(),
            streams,
            events: Table::default(),
            graphs: Table::default(),
            executables: Table::default(),
            modules: Table::default(),
            functions: Table::default(),
            programs: Table::default(),
            blas: Table::default(),
            communicators: Table::default(),
        })
    }

    pub fn device(&self, ordinal: i32) -> Result<&Device> {
        require!(!self.devices.is_empty(), NO_DEVICE, "no ROCm-capable device is detected");
        let Some(device) = self.devices.get(ordinal as usize) else {
            refuse!(INVALID_DEVICE, "there is no device {ordinal}");
        };
        Ok(device)
    }

    pub fn current_device(&self) -> Result<usize> {
        let ordinal = CURRENT_DEVICE.get();
        self.device(ordinal as i32).map(|_| ordinal)
    }

    /// Fails unless `device`, which `what` belongs to, is the current one.
    pub fn require_current(&self, device: usize, what: &str) -> Result {
        let current = self.current_device()?;
        require!(
            device == current,
            INVALID_HANDLE,
            "the {what} is on device {device}, but {current} is current"
        );
        Ok(())
    }

    /// `handle`, or for null that of the current device's own stream.
    pub fn resolve(&self, handle: Handle) -> Result<Handle> {
        if handle == 0 { Ok(self.devices[self.current_device()?].null_stream) } else { Ok(handle) }
    }

    pub fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        let handle = self.resolve(handle)?;
        self.streams.get(handle)
    }

    pub fn enqueue(&mut self, handle: Handle, work: Work) -> Result {
        let device = self.stream(handle)?.device;
        work.check(&self.memory, device)?;
        self.finish_blockers(handle)?;
        if !matches!(work, Work::Free(_)) {
            self.require_usable(device)?;
        }
        match self.stream(handle)? {
            Stream { capture: None, queue, .. } => queue.push_back(work),
            Stream { capture: Some(Capture { work: Some(captured), .. }), .. } => captured.push(work),
            _ => refuse!(CAPTURE_INVALIDATED, "an earlier call has spoiled the capture"),
        }
        Ok(())
    }

    /// Runs a stream's work until `is_enough` or the end. This is the only place where work runs.
    pub fn advance(&mut self, handle: Handle, is_enough: impl Fn() -> bool) -> Result {
        let (handle, timeout) = (self.resolve(handle)?, self.settings.timeout);
        let (device, mut has_launched) = (self.streams.get(handle)?.device, false);
        while !is_enough()
            && let Some(work) = self.streams.get(handle)?.queue.pop_front()
        {
            if let Work::Take(seat) = &work {
                for (stream, has_given) in seat.streams().filter(|(_, has_given)| !has_given()) {
                    self.advance(stream, has_given)?;
                }
            }
            let lost = &mut self.devices[device].lost;
            if lost.is_none() || matches!(work, Work::Free(_)) {
                has_launched |= matches!(work, Work::Launch(_));
                let failure = work.run(&mut self.memory, device, timeout).err();
                *lost = lost.take().or(failure);
            }
        }
        let lost = &mut self.devices[device].lost;
        if has_launched && lost.is_none() {
            *lost = self.memory.check_slacks().err();
        }
        Ok(())
    }

    /// Whether the stream holds a collective that waits for a rank that has left ahead of the stamp of `time`.
    pub fn is_stuck(&mut self, handle: Handle, time: &Arc<OnceLock<Instant>>) -> Result<bool> {
        let is_the_stamp = |work: &Work| matches!(work, Work::Stamp(stamp) if Arc::ptr_eq(stamp, time));
        let mut ahead = self.stream(handle)?.queue.iter().take_while(|work| !is_the_stamp(work));
        Ok(ahead.any(|work| matches!(work, Work::Take(seat) if seat.is_stuck())))
    }

    pub fn synchronize(&mut self, handle: Handle) -> Result {
        self.forbid_in_capture(Some(handle))?;
        self.finish_blockers(handle)?;
        self.advance(handle, || false)?;
        let device = self.stream(handle)?.device;
        self.require_usable(device)
    }

    /// Finishes the streams that `is_meant` picks, newest first.
    pub fn finish(&mut self, is_meant: impl Fn(&Stream) -> bool) -> Result {
        let meant = self.streams.0.iter().filter(|(_, stream)| is_meant(stream));
        let mut handles: Vec<_> = meant.map(|(&handle, _)| handle).collect();
        handles.sort_unstable();
        handles.into_iter().rev().try_for_each(|handle| self.advance(handle, || false))
    }

    /// Finishes the streams that this one's next work has to follow.
    fn finish_blockers(&mut self, handle: Handle) -> Result {
        let Stream { device, kind, .. } = *self.stream(handle)?;
        let blocker = match kind {
            StreamKind::Null => StreamKind::Blocking,
            StreamKind::Blocking => StreamKind::Null,
            StreamKind::NonBlocking => return Ok(()),
        };
        self.finish(|other| (other.device, other.kind) == (device, blocker))
    }

    pub fn require_usable(&self, device: usize) -> Result {
        self.devices[device].lost.clone().map_or(Ok(()), Err)
    }

    /// For a call that allocates or waits, on `stream` if it has one: fails, and spoils them, if captures
    /// forbid that.
    pub fn forbid_in_capture(&mut self, stream: Option<Handle>) -> Result {
        let mut is_allowed = true;
        for (&handle, Stream { capture, .. }) in &mut self.streams.0 {
            let Some(capture) = capture else { continue };
            let is_own = capture.mode == CaptureMode::OwnThread && capture.thread == thread::current().id();
            if is_own || capture.mode == CaptureMode::AllThreads || stream == Some(handle) {
                (capture.work, is_allowed) = (None, false);
            }
        }
        require!(is_allowed, CAPTURE_UNSUPPORTED, "nothing may allocate or wait during a capture");
        Ok(())
    }
}
