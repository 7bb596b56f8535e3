//! Streams and events.

use super::{Out, export, no_flags};
use crate::abi::Handle;
use crate::queue::Stream;

export! { call, runtime;
    fn synStreamCreateGeneric(stream: Out<Handle>, id: u32, flags: u32) {
        no_flags(flags)?;
        stream.set(runtime.device(id)?.streams.add(Stream::new()))
    }
    fn synStreamDestroy(stream: Handle) {
        runtime.destroy_stream(stream)
    }
    fn synStreamSynchronize(stream: Handle) {
        runtime.finish_stream(stream)
    }
    fn synStreamQuery(stream: Handle) {
        runtime.poll_stream(stream)
    }
    fn synStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        no_flags(flags)?;
        runtime.await_event(stream, event)
    }
    fn synEventCreate(event: Out<Handle>, id: u32, flags: u32) {
        event.set(runtime.device(id)?.create_event(flags)?)
    }
    fn synEventDestroy(event: Handle) {
        runtime.events.remove(event).map(drop)
    }
    fn synEventRecord(event: Handle, stream: Handle) {
        runtime.record(event, stream)
    }
    fn synEventQuery(event: Handle) {
        runtime.poll_event(event)
    }
    fn synEventSynchronize(event: Handle) {
        runtime.finish_event(event)
    }
    fn synEventElapsedTime(nanoseconds: Out<u64>, start: Handle, end: Handle) {
        nanoseconds.set(runtime.nanoseconds_between(start, end)?)
    }
}
