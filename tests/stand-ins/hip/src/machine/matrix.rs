//! The matrix instructions: D = A·B + C, with every matrix spread over the lanes of a wave.
//!
//! The layouts are those that AMD's matrix instruction calculator prints for CDNA 2 and 3 and RDNA 3 and 4.
//! CDNA 4's instructions of twice the depth follow the same rule as their forerunners.

use super::scaled;
use crate::float::{Element, flushed};

/// `__Layout` in builtins.h.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "kernels make these")]
enum Layout {
    Mfma,
    Wmma11,
    Wmma12,
    /// Its operands lie as their formats have it, and its sums as those of `Mfma`.
    Scaled,
}

/// One lane's part in an instruction: `__Product` in builtins.h.
#[repr(C)]
pub(super) struct Product {
    layout: Layout,
    element: Element,
    /// D has this many rows and columns. Lane l holds parts of row l % side of A, and of that column of B,
    /// C and D; l / side is its group.
    side: u32,
    /// The elements of A in a lane, and of B.
    inputs: u32,
    pub a: usize,
    pub b: usize,
    /// C, which D replaces.
    pub sums: usize,
    /// With `Layout::Scaled`, the numbers of the formats of A and B, and the lane's byte of scale for each.
    pub formats: [u32; 2],
    pub scales: [u32; 2],
}

impl Product {
    /// Where along K a lane's input lies.
    fn k(&self, group: usize, input: usize) -> usize {
        match self.layout {
            Layout::Mfma => self.inputs as usize * group + input,
            Layout::Scaled => unreachable!("it depends on the format"),
            Layout::Wmma11 => input,
            Layout::Wmma12 => 8 * (input / 4) + 4 * group + input % 4,
        }
    }

    /// The row of one of a lane's sums.
    fn row(&self, group: usize, sum: usize) -> usize {
        match self.layout {
            Layout::Mfma | Layout::Scaled => 8 * (sum / 4) + 4 * group + sum % 4,
            Layout::Wmma11 => 2 * sum + group,
            Layout::Wmma12 => 8 * group + sum,
        }
    }
}

/// Does nothing and returns false if lanes that must hold the same input do not.
///
/// # Safety
/// `lanes` must be a whole wave at one instruction, with operands of that instruction's sizes.
pub(super) unsafe fn multiply(lanes: &[&Product], chip_flushes: bool) -> bool {
    let shape @ &Product { layout, element, .. } = lanes[0];
    if layout == Layout::Scaled {
        // SAFETY: the caller vouches for the same.
        unsafe { scaled::multiply(lanes) };
        return true;
    }
    let (side, inputs) = (shape.side as usize, shape.inputs as usize);
    let (groups, flushes) = (lanes.len() / side, chip_flushes && element != Element::F32);
    let depth = shape.k(groups - 1, inputs - 1) + 1;
    let flush = |value| if flushes { flushed(value) } else { value };

    // Aᵀ and B.
    let mut operands = [[[0f32; 32]; 32]; 2];
    for (lane, product) in lanes.iter().enumerate() {
        let (group, column) = (lane / side, lane % side);
        for (operand, address) in operands.iter_mut().zip([product.a, product.b]) {
            for input in 0..inputs {
                let held = &mut operand[shape.k(group, input)][column];
                // SAFETY: the caller vouches for the operand.
                let value = unsafe { element.read(address, input, flushes) };
                if layout == Layout::Wmma11 && group > 0 && held.to_bits() != value.to_bits() {
                    return false;
                }
                *held = value;
            }
        }
    }
    let [a, b] = &operands;
    for (group, products) in lanes.chunks(side).enumerate() {
        for sum in 0..side / groups {
            let (row, mut dots) = (shape.row(group, sum), [0f64; 32]);
            for (a, b) in a.iter().zip(b).take(depth) {
                dots[..side].iter_mut().zip(b).for_each(|(dot, &b)| *dot += f64::from(a[row]) * f64::from(b));
            }
            for (product, dot) in products.iter().zip(dots) {
                // SAFETY: as above.
                unsafe {
                    let c = Element::F32.read(product.sums, sum, flushes);
                    Element::F32.write(product.sums, sum, flush((f64::from(c) + dot) as f32));
                }
            }
        }
    }
    true
}
