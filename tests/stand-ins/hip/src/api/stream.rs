//! Streams, events and graphs.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::thread;

use super::{Out, call, give};
use crate::runtime::{Capture, CaptureMode, Event, Graph, Handle, Runtime, Stream, StreamKind};
use crate::status::*;
use crate::work::Work;

fn create(runtime: &mut Runtime, stream: Out<Handle>, flags: c_uint) -> Result {
    const KINDS: [StreamKind; 2] = [StreamKind::Blocking, StreamKind::NonBlocking];

    let Some(&kind) = KINDS.get(flags as usize) else { refuse!(INVALID_VALUE, "there are no flags {flags}") };
    let device = runtime.current_device()?;
    give(stream, || Ok(runtime.streams.add(Stream::new(device, kind))))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipStreamCreate(stream: Out<Handle>) -> Status {
    call("hipStreamCreate", |runtime| create(runtime, stream, 0))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipStreamCreateWithFlags(stream: Out<Handle>, flags: c_uint) -> Status {
    call("hipStreamCreateWithFlags", |runtime| create(runtime, stream, flags))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipStreamDestroy(stream: Handle) -> Status {
    call("hipStreamDestroy", |runtime| {
        runtime.streams.get(stream)?;
        runtime.advance(stream, || false)?;
        runtime.streams.remove(stream).map(drop)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipStreamSynchronize(stream: Handle) -> Status {
    call("hipStreamSynchronize", |runtime| runtime.synchronize(stream))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipStreamBeginCapture(stream: Handle, mode: c_int) -> Status {
    const MODES: [CaptureMode; 3] = [CaptureMode::AllThreads, CaptureMode::OwnThread, CaptureMode::NoThread];

    call("hipStreamBeginCapture", |runtime| {
        let Some(&mode) = MODES.get(mode as usize) else { refuse!(INVALID_VALUE, "there is no mode {mode}") };
        require!(stream != 0, CAPTURE_UNSUPPORTED, "the null stream cannot be captured");
        let capture = &mut runtime.streams.get(stream)?.capture;
        require!(capture.is_none(), ILLEGAL_STATE, "the stream is being captured already");
        *capture = Some(Capture { mode, thread: thread::current().id(), work: Some(Vec::new()) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    call("hipStreamEndCapture", |runtime| {
        let Stream { device, capture, .. } = runtime.streams.get(stream)?;
        let Some(Capture { mode, thread, .. }) = *capture else {
            refuse!(ILLEGAL_STATE, "the stream is not being captured");
        };
        let may_end = mode == CaptureMode::NoThread || thread == thread::current().id();
        require!(may_end, CAPTURE_WRONG_THREAD, "another thread began the capture");
        give(graph, || match capture.take().and_then(|capture| capture.work) {
            Some(work) => Ok(runtime.graphs.add(Graph { device: *device, work })),
            None => refuse!(CAPTURE_INVALIDATED, "an earlier call has spoiled the capture"),
        })
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGraphInstantiate(
    executable: Out<Handle>,
    graph: Handle,
    _failed_node: usize,
    _log: usize,
    _log_bytes: usize,
) -> Status {
    call("hipGraphInstantiate", |runtime| {
        give(executable, || Ok(runtime.executables.add(runtime.graphs.get(graph)?.clone())))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGraphLaunch(executable: Handle, stream: Handle) -> Status {
    call("hipGraphLaunch", |runtime| {
        let Graph { device, work } = runtime.executables.get(executable)?.clone();
        runtime.require_current(device, "graph")?;
        let device = runtime.stream(stream)?.device;
        runtime.require_current(device, "stream")?;
        work.into_iter().try_for_each(|work| runtime.enqueue(stream, work))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGraphDestroy(graph: Handle) -> Status {
    call("hipGraphDestroy", |runtime| runtime.graphs.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGraphExecDestroy(executable: Handle) -> Status {
    call("hipGraphExecDestroy", |runtime| runtime.executables.remove(executable).map(drop))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipEventCreate(event: Out<Handle>) -> Status {
    call("hipEventCreate", |runtime| {
        let device = runtime.current_device()?;
        give(event, || Ok(runtime.events.add(Event { device, record: None })))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipEventRecord(event: Handle, stream: Handle) -> Status {
    call("hipEventRecord", |runtime| {
        let (device, stream) = (runtime.events.get(event)?.device, runtime.resolve(stream)?);
        let found = runtime.stream(stream)?;
        require!(found.device == device, INVALID_HANDLE, "the event and the stream are on different devices");
        require!(found.capture.is_none(), NOT_SUPPORTED, "the stand-in's graphs hold no events");
        let time = Arc::default();
        runtime.enqueue(stream, Work::Stamp(Arc::clone(&time)))?;
        runtime.events.get(event)?.record = Some((stream, time));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipEventSynchronize(event: Handle) -> Status {
    call("hipEventSynchronize", |runtime| {
        let Event { device, ref record } = *runtime.events.get(event)?;
        if let Some((stream, time)) = record.clone().filter(|(_, time)| time.get().is_none()) {
            runtime.forbid_in_capture(None)?;
            runtime.advance(stream, || time.get().is_some())?;
        }
        runtime.require_usable(device)
    })
}

/// A query runs the work before the event, so that a loop of them ends.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipEventQuery(event: Handle) -> Status {
    let mut is_stuck = false;
    let status = call("hipEventQuery", |runtime| {
        let Event { device, ref record } = *runtime.events.get(event)?;
        if let Some((stream, time)) = record.clone().filter(|(_, time)| time.get().is_none()) {
            is_stuck = runtime.is_stuck(stream, &time)?;
            runtime.advance(stream, || is_stuck || time.get().is_some())?;
        }
        runtime.require_usable(device)
    });
    if is_stuck { NOT_READY } else { status }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    call("hipEventElapsedTime", |runtime| {
        let mut time = |event| match runtime.events.get(event)?.record.as_ref().map(|(_, time)| time.get()) {
            Some(Some(&time)) => Ok(time),
            Some(None) => refuse!(NOT_READY, "nothing has waited for an event"),
            None => refuse!(INVALID_HANDLE, "an event has not been recorded"),
        };
        give(milliseconds, || Ok((time(end)? - time(start)?).as_secs_f32() * 1e3))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipEventDestroy(event: Handle) -> Status {
    call("hipEventDestroy", |runtime| runtime.events.remove(event).map(drop))
}
