//! Allocations, copies and fills.

use std::ffi::c_int;

use super::{Out, export, no_flags};
use crate::abi::Handle;
use crate::refusal::require;

export! { call, runtime;
    fn synDeviceMalloc(id: u32, bytes: u64, wanted_address: u64, flags: u32, address: Out<u64>) {
        no_flags(flags)?;
        require!(wanted_address == 0, Unsupported, "a chosen address is not modelled");
        address.set(runtime.device(id)?.memory.allocate(bytes)?)
    }
    fn synDeviceFree(id: u32, address: u64, flags: u32) {
        no_flags(flags)?;
        runtime.device(id)?.memory.free(address)
    }
    fn synHostMalloc(id: u32, bytes: u64, flags: u32, address: Out<usize>) {
        no_flags(flags)?;
        address.set(runtime.device(id)?.host.allocate(bytes as usize)?)
    }
    fn synHostFree(id: u32, address: usize, flags: u32) {
        no_flags(flags)?;
        runtime.device(id)?.host.free(address)
    }
    fn synHostMap(id: u32, bytes: u64, address: usize) {
        // SAFETY: Synapse asks the same of its caller.
        unsafe { runtime.device(id)?.host.map(address, bytes as usize) }
    }
    fn synHostUnmap(id: u32, address: usize) {
        runtime.device(id)?.host.unmap(address)
    }
    fn synMemCopyAsync(stream: Handle, from: u64, bytes: u64, to: u64, direction: c_int) {
        runtime.copy(stream, from, bytes as usize, to, direction)
    }
    fn synMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) {
        runtime.fill(stream, to, &[value], count)
    }
    fn synMemsetD16Async(to: u64, value: u16, count: usize, stream: Handle) {
        runtime.fill(stream, to, &value.to_le_bytes(), count)
    }
    fn synMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) {
        runtime.fill(stream, to, &value.to_le_bytes(), count)
    }
}
