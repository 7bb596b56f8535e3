//! The session, the card and errors.

use std::ffi::{c_char, c_int};
use std::ptr;

use super::{LAST_ERROR, List, Out, Text, export};
use crate::abi::{DEVICE_ANY, HABANA_DIM_MAX, LAST_STATUS, STATUS_DESCRIPTION_MAX_SIZE, Status};
use crate::refusal::{Result, require};
use crate::runtime::Runtime;

export! { call_at_any_time, runtime;
    fn synInitialize() {
        runtime.is_initialized = true;
        Ok(())
    }
    fn synDriverGetVersion(text: Out<u8>, room: c_int) {
        text.set_text(&format!("{}.stand-in", runtime.settings.version), room.max(0) as usize)
    }
}

export! { call_at_any_time, _runtime;
    fn synStatusGetBriefDescription(status: c_int, text: Out<u8>, room: usize) {
        require!((0..=LAST_STATUS).contains(&status), InvalidArgument, "{status} is no status");
        require!(room >= STATUS_DESCRIPTION_MAX_SIZE, InvalidArgument, "{room} bytes may be too few");
        text.set_text(&format!("the stand-in's status {status}"), room)
    }
    fn synConfigurationSet(name: Text, value: Text) {
        Err(Status::InvalidArgument.misuse(format!("{} is no public key, for {}", name.get()?, value.get()?)))
    }
}

export! { call, runtime;
    fn synDestroy() {
        runtime.is_initialized = false;
        runtime.release()
    }
    fn synDeviceGetCount(count: Out<u32>) {
        count.set(runtime.settings.cards)
    }
    fn synDeviceGetCountByDeviceType(count: Out<u32>, device_type: c_int) {
        count.set(runtime.cards_of_type(device_type))
    }
    fn synDeviceGetModuleIDs(ids: Out<u32>, size: Out<u32>) {
        let (cards, room) = (runtime.settings.cards, List(size.0).get(1)?[0]);
        require!(cards <= room, InvalidArgument, "{cards} modules do not fit in a list of {room}");
        ids.set_all(0..cards).and(size.set(cards))
    }
    fn synDeviceAcquire(id: Out<u32>, pci_bus: Text) {
        require!(pci_bus.optional().is_none_or(|bus| bus.is_empty()), NoDeviceFound, "no card is on a bus");
        id.set(runtime.acquire(DEVICE_ANY, 0)?)
    }
    fn synDeviceAcquireByDeviceType(id: Out<u32>, device_type: c_int) {
        id.set(runtime.acquire(device_type, 0)?)
    }
    fn synDeviceAcquireByModuleId(id: Out<u32>, module: u32) {
        id.set(runtime.acquire(DEVICE_ANY, module)?)
    }
    fn synDeviceRelease(id: u32) {
        runtime.device(id)?.release()
    }
    fn synDeviceSynchronize(id: u32) {
        runtime.device(id)?.finish_all()
    }
    fn synDeviceGetName(text: Out<u8>, room: c_int, id: u32) {
        text.set_text(runtime.device(id)?.settings.card.name, room.max(0) as usize)
    }
    fn synDeviceGetMemoryInfo(id: u32, free: Out<u64>, total: Out<u64>) {
        free.set(runtime.device(id)?.memory.free_bytes).and(total.set(runtime.settings.memory))
    }
    fn synDeviceGetAttribute(values: Out<u64>, attributes: List<c_int>, count: u32, id: u32) {
        let runtime = runtime.device(id)?;
        let found = attributes.get(count)?.iter().map(|&which| attribute(runtime, which));
        values.set_all(found.collect::<Result<Vec<_>>>()?)
    }
}

/// `which` is a `synDeviceAttribute`.
fn attribute(runtime: &Runtime, which: c_int) -> Result<u64> {
    let card = &runtime.settings.card;
    Ok(match which {
        2 => card.sram_bytes.into(),
        3 => runtime.settings.memory,
        4 => runtime.memory.free_bytes,
        5 => u64::MAX >> (64 - card.vector_cores),
        7 => card.device_type as u64,
        11 => card.alignment,
        12 => HABANA_DIM_MAX as u64,
        _ => return Err(Status::Unsupported.misuse(format!("attribute {which} is not modelled"))),
    })
}

/// The text lasts until this thread's next call.
#[unsafe(no_mangle)]
extern "C" fn synGetLastErrorMessage() -> *const c_char {
    let message = LAST_ERROR.try_with(|last| last.borrow().as_ref().map(|(_, message)| message.as_ptr()));
    message.ok().flatten().unwrap_or(ptr::null())
}

#[unsafe(no_mangle)]
extern "C" fn synGetLastError() -> c_int {
    LAST_ERROR.try_with(|last| last.borrow().as_ref().map_or(0, |(status, _)| *status)).unwrap_or(0)
}
