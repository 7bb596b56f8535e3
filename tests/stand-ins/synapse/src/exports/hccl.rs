//! HCCL's communicators and collectives, after `hccl.h`. The ranks are threads that share the one card.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::Arc;

use stand_in_shared::{Call, Collective, Element, Member, Reduction, Seat, new_group};

use super::{LAST_ERROR, Out, c_string, call, library};
use crate::abi::{Handle, Status};
use crate::queue::Work;
use crate::refusal::{Result, require};
use crate::runtime::Runtime;

const INVALID_ARGUMENT: c_int = 7;
const INVALID_USAGE: c_int = 8;

/// The group's number, over and over, so that an id that was cut short or moved shows.
#[repr(C)]
struct UniqueId {
    internal: [[u8; 8]; 128],
    length: usize,
}

/// HCCL checks that the length is the one that it wrote.
const ID_LENGTH: usize = 144;

/// Runs the part of `function` that needs the runtime, and then, without the lock, the part that waits for other
/// threads. Both give HCCL's status.
fn in_two_parts<T>(
    function: &'static str,
    begin: impl Fn(&mut Runtime) -> Result<T>,
    finish: impl FnOnce(T) -> std::result::Result<(), String>,
) -> c_int {
    let begun = Cell::new(Ok(None));
    let status = call(function, &|runtime| {
        begun.set(Err(INVALID_ARGUMENT));
        begin(runtime).map(|value| begun.set(Ok(Some(value))))
    });
    match begun.into_inner().map(|value| value.map(finish)) {
        Err(refused) => refused,
        // The failure was injected, or Synapse is not initialized.
        Ok(None) => status,
        Ok(Some(Ok(()))) => 0,
        Ok(Some(Err(reason))) => {
            LAST_ERROR.set(Some((INVALID_USAGE, c_string(reason))));
            INVALID_USAGE
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn hcclGetErrorString(status: c_int) -> *const c_char {
    match status {
        0 => c"success",
        INVALID_ARGUMENT => c"an invalid argument",
        INVALID_USAGE => c"invalid usage",
        _ => c"another failure",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hcclGetLastErrorMessage() -> *const c_char {
    LAST_ERROR.with_borrow(|last| last.as_ref().map_or(std::ptr::null(), |(_, reason)| reason.as_ptr()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hcclGetVersion(version: Out<c_int>) -> c_int {
    in_two_parts("hcclGetVersion", |_| version.set(2604), Ok)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hcclGetUniqueId(id: Out<UniqueId>) -> c_int {
    let new = || UniqueId { internal: [new_group().to_le_bytes(); 128], length: ID_LENGTH };
    in_two_parts("hcclGetUniqueId", |_| id.set(new()), Ok)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hcclCommInitRank(comm: Out<Handle>, ranks: c_int, id: UniqueId, rank: c_int) -> c_int {
    let check = |runtime: &mut Runtime| {
        runtime.device(0)?;
        require!(id.length == ID_LENGTH && id.internal == [id.internal[0]; 128], "the id is damaged");
        Ok(u64::from_le_bytes(id.internal[0]))
    };
    in_two_parts("hcclCommInitRank", check, |group| {
        // Each rank passes for a process with a card of its own.
        let member = Member::join(group, rank, ranks, rank as usize)?;
        comm.set(library().runtime.communicators.add(member)).map_err(|refusal| refusal.reason)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hcclCommDestroy(comm: Handle) -> c_int {
    let leave =
        |runtime: &mut Runtime| runtime.device(0)?.communicators.remove(comm).map(|member| member.leave());
    in_two_parts("hcclCommDestroy", leave, Ok)
}

/// A rank that has left is silent, so the only errors are those that are injected.
#[unsafe(no_mangle)]
extern "C" fn hcclCommGetAsyncError(comm: Handle, error: &mut c_int) -> c_int {
    *error = in_two_parts("hcclCommGetAsyncError", |runtime| runtime.communicators.get(comm).map(drop), Ok);
    0
}

/// The header also lists 8-bit and 64-bit types, which the library rejects, as it does i32 before 1.20.
fn element(runtime: &Runtime, datatype: c_int) -> Result<Element> {
    match datatype {
        2 if runtime.settings.is_at_least([1, 20]) => Ok(Element::I32),
        6 => Ok(Element::F16),
        7 => Ok(Element::F32),
        9 => Ok(Element::Bf16),
        _ => Err(Status::InvalidArgument.misuse(format!("datatype {datatype} is rejected"))),
    }
}

/// The header also lists a product and a mean, which the library rejects.
fn reduction(op: c_int) -> Result<Reduction> {
    match op {
        0 => Ok(Reduction::Sum),
        2 => Ok(Reduction::Min),
        3 => Ok(Reduction::Max),
        _ => Err(Status::InvalidArgument.misuse(format!("reduction {op} is rejected"))),
    }
}

/// Exports collectives. They differ in one argument, which lies between the datatype and the communicator.
macro_rules! collectives {
    ($(fn $name:ident($($option:ident)?) => $collective:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            from: u64, to: u64, count: usize, datatype: c_int, $($option: c_int,)? comm: Handle, stream: Handle,
        ) -> c_int {
            let begin = |runtime: &mut Runtime| {
                let element = element(runtime, datatype)?;
                enqueue(runtime, comm, Call { collective: $collective, element, count, from, to, stream })
            };
            in_two_parts(stringify!($name), begin, |seat| seat.meet())
        }
    )*};
}

collectives! {
    fn hcclAllReduce(op) => Collective::AllReduce(reduction(op)?);
    fn hcclReduceScatter(op) => Collective::ReduceScatter(reduction(op)?);
    fn hcclAllGather() => Collective::AllGather;
    fn hcclBroadcast(root) => Collective::Broadcast { root: root as usize };
}

fn enqueue(runtime: &mut Runtime, comm: Handle, call: Call) -> Result<Arc<Seat>> {
    let seat = Seat::new(runtime.communicators.get(comm)?, call);
    let seat = seat.map_err(|reason| Status::InvalidArgument.misuse(reason))?;
    for (address, bytes) in [seat.input(), seat.output()] {
        runtime.memory.get(address, bytes)?;
    }
    for step in [Work::Give, Work::Take] {
        runtime.enqueue(call.stream, step(Arc::clone(&seat)))?;
    }
    Ok(seat)
}
