//! Describing a matrix to Hopper's copy engine.
#![allow(unsafe_code, reason = "the driver's C interface")]

use cudarc::driver::sys::CUtensorMapDataType::{
    CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_DATA_TYPE_UINT64,
};
use cudarc::driver::sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
use cudarc::driver::sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
use cudarc::driver::sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
use cudarc::driver::sys::CUtensorMapSwizzle::{CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_SWIZZLE_NONE};
use kernary_core::Result;

use crate::driver::call;

/// What `TensorMap` in `bulk_copy.h` holds.
pub(crate) type TensorMap = [u64; 16];

/// The copy engine takes strides below this.
pub(crate) const STRIDE_LIMIT: u64 = 1 << 40;

/// What the elements are, and how a box of them lies in shared memory.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    /// 16 bits each, in rows of 128 bytes that are swizzled for the tensor cores.
    Operand,
    /// 64 bits each, as they are.
    Words,
}

/// A matrix with dense rows, to be copied in boxes.
#[derive(Clone, Copy)]
pub(crate) struct Boxes {
    pub form: Form,
    /// Columns and rows, as is `box_size`.
    pub size: [usize; 2],
    pub box_size: [usize; 2],
    /// A multiple of 16.
    pub stride_bytes: usize,
}

impl Boxes {
    /// The map of the matrix at `address`. A context must be current.
    pub fn at(&self, address: u64) -> Result<TensorMap> {
        #[repr(C, align(128))]
        struct Aligned(TensorMap);

        let (element, swizzle) = match self.form {
            Form::Operand => (CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_128B),
            Form::Words => (CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE),
        };
        let (size, box_size) = (self.size.map(|len| len as u64), self.box_size.map(|len| len as u32));
        let (strides, steps, mut map) = ([self.stride_bytes as u64], [1; 2], Aligned([0; 16]));
        // SAFETY: the arrays have the lengths of a rank of 2, and the driver writes 128 bytes and reads no matrix.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                element,
                2,
                address as *mut _,
                size.as_ptr(),
                strides.as_ptr(),
                box_size.as_ptr(),
                steps.as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
        }
        Ok(map.0)
    }
}
