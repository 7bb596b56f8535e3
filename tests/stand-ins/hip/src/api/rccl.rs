//! RCCL's communicators and collectives, between threads that each have a device.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use stand_in_shared::{Call, Collective, Element, Member, Reduction, Seat, new_group};

use super::{Library, Out, conclude, describe, give};
use crate::runtime::{Handle, Runtime};
use crate::status::{Failure, Result, Status, refuse, require};
use crate::work::Work;

const UNHANDLED_HIP_ERROR: Status = 1;
const INVALID_ARGUMENT: Status = 4;
const INVALID_USAGE: Status = 5;

/// The group's number, over and over, so that an id that was cut short or moved shows.
#[repr(C)]
pub(crate) struct UniqueId([[u8; 8]; 16]);

#[derive(Clone)]
pub(crate) struct Communicator {
    member: Member,
    device: usize,
}

/// The part of `function` that needs the runtime. What follows it waits for other threads, which need that too.
fn begin<T>(function: &'static str, body: impl FnOnce(&mut Runtime) -> Result<T>) -> Result<T> {
    Library::lock().call(function, body)
}

fn misuse(detail: String) -> Failure {
    Failure { status: INVALID_USAGE, detail }
}

fn bad_argument(failure: Failure) -> Failure {
    failure.renumbered(INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    describe(status)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclGetVersion(version: Out<c_int>) -> Status {
    conclude(begin("ncclGetVersion", |_| give(version, || Ok(22606))))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    conclude(begin("ncclGetUniqueId", |_| give(id, || Ok(UniqueId([new_group().to_le_bytes(); 16])))))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommInitRank(
    comm: Out<Handle>,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
) -> Status {
    let device = begin("ncclCommInitRank", |runtime| {
        require!(id.0 == [id.0[0]; 16], INVALID_ARGUMENT, "the id is damaged");
        runtime.current_device().map_err(|failure| failure.renumbered(UNHANDLED_HIP_ERROR))
    });
    conclude(device.and_then(|device| {
        let member = Member::join(u64::from_le_bytes(id.0[0]), rank, ranks, device).map_err(misuse)?;
        let runtime = &mut Library::lock().runtime;
        let runtime = runtime.as_mut().map_err(|failure| failure.clone())?;
        give(comm, || Ok(runtime.communicators.add(Communicator { member, device })))
    }))
}

fn leave(runtime: &mut Runtime, comm: Handle) -> Result {
    runtime.communicators.remove(comm).map(|communicator| communicator.member.leave()).map_err(bad_argument)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommDestroy(comm: Handle) -> Status {
    conclude(begin("ncclCommDestroy", |runtime| leave(runtime, comm)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommAbort(comm: Handle) -> Status {
    conclude(begin("ncclCommAbort", |runtime| leave(runtime, comm)))
}

/// A rank that has left is silent, as between the cards of one machine. The only errors are those that are injected.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommGetAsyncError(comm: Handle, error: Out<Status>) -> Status {
    let status = conclude(begin("ncclCommGetAsyncError", |runtime| {
        runtime.communicators.get(comm).map(drop).map_err(bad_argument)
    }));
    conclude(give(error, || Ok(status)))
}

fn element(datatype: c_int) -> Result<Element> {
    Ok(match datatype {
        1 => Element::U8,
        2 => Element::I32,
        6 => Element::F16,
        7 => Element::F32,
        9 => Element::Bf16,
        _ => refuse!(INVALID_ARGUMENT, "the stand-in lacks datatype {datatype}"),
    })
}

fn reduction(op: c_int) -> Result<Reduction> {
    Ok(match op {
        0 => Reduction::Sum,
        2 => Reduction::Max,
        3 => Reduction::Min,
        _ => refuse!(INVALID_ARGUMENT, "the stand-in lacks reduction {op}"),
    })
}

/// Exports collectives. They differ in one argument, which lies between the datatype and the communicator.
macro_rules! collectives {
    ($(fn $name:ident($($option:ident)?) => $collective:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $name(
            from: u64, to: u64, count: usize, datatype: c_int, $($option: c_int,)? comm: Handle, stream: Handle,
        ) -> Status {
            let seat = begin(stringify!($name), |runtime| {
                let (element, stream) = (element(datatype)?, runtime.resolve(stream)?);
                enqueue(runtime, comm, Call { collective: $collective, element, count, from, to, stream })
            });
            conclude(seat.and_then(|seat| seat.meet().map_err(misuse)))
        }
    )*};
}

collectives! {
    fn ncclAllReduce(op) => Collective::AllReduce(reduction(op)?);
    fn ncclReduceScatter(op) => Collective::ReduceScatter(reduction(op)?);
    fn ncclAllGather() => Collective::AllGather;
    fn ncclBroadcast(root) => Collective::Broadcast { root: root as usize };
}

fn enqueue(runtime: &mut Runtime, comm: Handle, call: Call) -> Result<Arc<Seat>> {
    let Communicator { member, device } = runtime.communicators.get(comm).map_err(bad_argument)?.clone();
    runtime.require_current(device, "communicator").map_err(bad_argument)?;
    let stream = runtime.stream(call.stream).map_err(bad_argument)?;
    require!(stream.device == device, INVALID_ARGUMENT, "the stream is not on the communicator's device");
    require!(stream.capture.is_none(), INVALID_USAGE, "the stand-in's graphs hold no collectives");
    let seat = Seat::new(&member, call).map_err(misuse).map_err(bad_argument)?;
    for step in [Work::Give, Work::Take] {
        runtime.enqueue(call.stream, step(seat.clone())).map_err(bad_argument)?;
    }
    Ok(seat)
}
