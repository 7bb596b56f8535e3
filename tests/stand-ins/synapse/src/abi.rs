//! The types and constants of `synapse_api_types.h` and `synapse_common_types.h`.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;

/// Any of the API's opaque pointers.
pub type Handle = usize;

pub const HABANA_DIM_MAX: usize = 25;
pub const MAX_DIMENSIONS_NUM: usize = 5;
pub const MAX_NAME_BYTES: usize = 1024;
pub const STATUS_DESCRIPTION_MAX_SIZE: usize = 56;

pub const DEVICE_GAUDI2: c_int = 4;
pub const DEVICE_GAUDI3: c_int = 5;
pub const DEVICE_ANY: c_int = 7;

pub const HOST_TO_DRAM: c_int = 0;
pub const DRAM_TO_HOST: c_int = 1;
pub const DRAM_TO_DRAM: c_int = 2;

pub const DATA_TENSOR: c_int = 0;
pub const GEOMETRY_SIZES: c_int = 1;
pub const EVENT_COLLECT_TIME: u32 = 1;
pub const FLAGS_TENSOR_NAME: u32 = 1;
pub const INVALID_TENSOR_ID: u64 = u64::MAX;

/// The values of `synStatus` that the stand-in returns of its own accord.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    InvalidArgument = 1,
    OutOfHostMemory = 3,
    OutOfDeviceMemory = 4,
    ObjectAlreadyInitialized = 5,
    ObjectNotInitialized = 6,
    NoDeviceFound = 8,
    DeviceTypeMismatch = 9,
    Unsupported = 18,
    DeviceAlreadyAcquired = 20,
    NameIsAlreadyUsed = 21,
    Busy = 22,
    InvalidTensorDimensions = 25,
    Fail = 26,
    Uninitialized = 28,
    FailedSectionValidation = 30,
    InvalidEventHandle = 33,
    MappingNotFound = 34,
}

pub const LAST_STATUS: c_int = 47;

#[repr(C)]
pub struct TensorGeometry {
    pub sizes: [u64; HABANA_DIM_MAX],
    pub dims: u32,
}

#[repr(C)]
pub struct LaunchTensorInfo {
    pub name: *const c_char,
    pub address: u64,
    pub tensor_type: c_int,
    pub sizes: [u64; HABANA_DIM_MAX],
    pub id: u64,
}

// As a C++ compiler lays out the headers' structs.
const _: () = {
    assert!(size_of::<TensorGeometry>() == 208 && offset_of!(TensorGeometry, dims) == 200);
    assert!(size_of::<LaunchTensorInfo>() == 232 && offset_of!(LaunchTensorInfo, id) == 224);
    assert!(offset_of!(LaunchTensorInfo, tensor_type) == 16 && offset_of!(LaunchTensorInfo, sizes) == 24);
};
