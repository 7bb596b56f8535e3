//! Describing a tensor to TMA, for `tma.h`.
#![allow(unsafe_code, reason = "the driver's C interface")]

use cudarc::driver::sys::CUtensorMapDataType::{self, *};
use cudarc::driver::sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
use cudarc::driver::sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
use cudarc::driver::sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
use cudarc::driver::sys::CUtensorMapSwizzle::{self, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_SWIZZLE_NONE};
use kernary_core::backend::Slot;
use kernary_core::{Refusal, Result};
use kernary_simt::{Aligned, Args, Param, fields};

use crate::driver::call;

/// The width of a `SharedTile`'s panels.
pub(crate) const PANEL_BYTES: usize = 128;
/// TMA's strides are multiples of the first and below the second, in bytes.
const STRIDE_UNIT: u64 = 16;
const STRIDE_LIMIT: u64 = 1 << 40;
/// Coordinates are signed 32-bit numbers.
const MOST_LEN: usize = i32::MAX as usize;
/// By the logarithm of their size. TMA only moves bits.
const ELEMENTS: [CUtensorMapDataType; 4] = [
    CU_TENSOR_MAP_DATA_TYPE_UINT8,
    CU_TENSOR_MAP_DATA_TYPE_UINT16,
    CU_TENSOR_MAP_DATA_TYPE_UINT32,
    CU_TENSOR_MAP_DATA_TYPE_UINT64,
];

/// A way to see the memory in `slot`, which starts at a multiple of 16 bytes. As in a `Layout`, dimensions come
/// outermost first, and strides count elements.
#[derive(Clone, Copy)]
pub(crate) struct Strided<const RANK: usize> {
    pub slot: Slot,
    /// 1, 2, 4 or 8.
    pub element_bytes: usize,
    pub shape: [usize; RANK],
    pub strides: [usize; RANK],
}

/// A tensor and the shape of the boxes that TMA copies, as the driver takes them: innermost dimension first.
#[derive(Clone, Copy)]
pub(crate) struct TensorMap<const RANK: usize> {
    slot: Slot,
    element: CUtensorMapDataType,
    swizzle: CUtensorMapSwizzle,
    shape: [u64; RANK],
    stride_bytes: [u64; RANK],
    box_shape: [u32; RANK],
}

impl<const RANK: usize> TensorMap<RANK> {
    /// For `load_box` and `store_box`. A box has up to 256 elements each way, and rows of a multiple of 16 bytes.
    pub fn of_boxes(tensor: Strided<RANK>, box_shape: [usize; RANK]) -> Result<Self, Refusal> {
        const { assert!(RANK >= 1 && RANK <= 5, "TMA takes up to five dimensions") };
        let Strided { slot, element_bytes, shape, strides } = tensor;
        if !shape.iter().all(|len| (1..=MOST_LEN).contains(len)) {
            return Err(Refusal::new(format!("needs sizes of {slot} from 1 to {MOST_LEN}, got {shape:?}")));
        }
        let stride_bytes =
            reversed(strides).map(|stride| (stride as u64).saturating_mul(element_bytes as u64));
        let is_allowed = |&bytes: &u64| bytes.is_multiple_of(STRIDE_UNIT) && bytes < STRIDE_LIMIT;
        if strides[RANK - 1] != 1 || !stride_bytes[1..].iter().all(is_allowed) {
            return Err(Refusal::new(format!(
                "needs dense rows of {slot}, at multiples of {STRIDE_UNIT} bytes below {STRIDE_LIMIT}, got strides \
                 {strides:?} of {element_bytes} bytes"
            )));
        }
        Ok(Self {
            slot,
            element: ELEMENTS[element_bytes.ilog2() as usize],
            swizzle: CU_TENSOR_MAP_SWIZZLE_NONE,
            shape: reversed(shape).map(|len| len as u64),
            stride_bytes,
            box_shape: reversed(box_shape).map(|len| len as u32),
        })
    }

    /// For `load` and `store` of a `SharedTile` with this many rows, which lies in the last two dimensions.
    pub fn of_tiles(tensor: Strided<RANK>, rows: usize) -> Result<Self, Refusal> {
        let mut panel = [1; RANK];
        panel[RANK - 2..].copy_from_slice(&[rows, PANEL_BYTES / tensor.element_bytes]);
        Ok(Self { swizzle: CU_TENSOR_MAP_SWIZZLE_128B, ..Self::of_boxes(tensor, panel)? })
    }

    /// The kernel's `TensorMap` for a launch. A context must be current.
    pub fn encode(&self, args: &Args<'_>) -> Result<impl Param + use<RANK>> {
        self.encode_at(args.address(self.slot))
    }

    /// The same for what a kernel has made of the slot at `address`.
    pub fn encode_at(&self, address: u64) -> Result<impl Param + use<RANK>> {
        #[repr(C, align(128))]
        struct Encoded([u64; 16]);

        let (mut map, steps) = (Encoded([0; 16]), [1; RANK]);
        // SAFETY: the arrays have the lengths of this rank, and the driver writes 128 bytes and reads no tensor.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                self.element,
                RANK as u32,
                address as *mut _,
                self.shape.as_ptr(),
                self.stride_bytes[1..].as_ptr(),
                self.box_shape.as_ptr(),
                steps.as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                self.swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
        }
        Ok(Aligned::<64, _>(fields! { opaque: map.0 }))
    }
}

fn reversed<const RANK: usize>(mut dimensions: [usize; RANK]) -> [usize; RANK] {
    dimensions.reverse();
    dimensions
}
