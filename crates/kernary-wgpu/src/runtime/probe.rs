//! Trying, when a device opens, what WGSL leaves to the adapter.

use kernary_core::backend::Mem;
use kernary_core::{Error, Result, f16};

use super::{Job, Runtime};
use crate::shader::records::Probe;
use crate::wgsl;

/// Two operands to add and multiply, and the bits of an f16 to widen.
const CASES: [(f32, f32, u16); 5] = [
    (f32::MAX, f32::MAX, 0x0001),
    (f32::MIN, f32::MIN, 0x83ff),
    (f32::INFINITY, f32::NEG_INFINITY, 0x7c00),
    (f32::INFINITY, 0.0, 0xfc00),
    (f32::NAN, 1.0, 0x7e00),
];

fn are_alike(a: f32, b: f32) -> bool {
    a == b || a.is_nan() && b.is_nan()
}

impl Runtime {
    /// Whether the adapter widens every f16 exactly. One that loses infinities or NaNs in arithmetic is refused, since
    /// an overflow would pass for a result there.
    pub fn probe(&self) -> Result<bool> {
        let times_one = |half: u16| u32::from(half) | u32::from(f16::ONE.to_bits()) << 16;
        let mut words = CASES.map(|(a, b, half)| [a.to_bits(), b.to_bits(), half.into(), times_one(half)]);
        let handle = self.alloc(size_of_val(&words))?;
        let outcome = self.run_probe(Mem::new(handle), bytemuck::cast_slice_mut(&mut words));
        self.free(handle, size_of_val(&words));
        outcome?;

        let mut widens_exactly = true;
        for ((a, b, half), words) in CASES.into_iter().zip(words) {
            let [sum, product, widened @ ..] = words.map(f32::from_bits);
            if !are_alike(sum, a + b) || !are_alike(product, a * b) {
                let reason = format!(
                    "it gives {sum:e} and {product:e} as the sum and product of {a:e} and {b:e}, but must give {:e} \
                     and {:e}; use another adapter, or the CPU",
                    a + b,
                    a * b
                );
                return Err(Error::unavailable(&self.context.name, reason));
            }
            widens_exactly &= widened.iter().all(|&found| are_alike(found, f16::from_bits(half).to_f32()));
        }
        Ok(widens_exactly)
    }

    fn run_probe(&self, mem: Mem, bytes: &mut [u8]) -> Result<()> {
        let pipeline = self.pipelines.standalone::<Probe>(&self.context, &wgsl::PROBE)?;
        self.write(mem, bytes)?;
        self.enqueue(|windows| {
            let (window, offset) = windows.around(mem, bytes.len())?;
            let params = bytemuck::bytes_of(&Probe { first_word: offset as u32 / 4 }).into();
            let storage = windows.bind(&pipeline, &[window])?;
            Ok(vec![Job { pipeline, storage, params, grid: [CASES.len() as u32, 1], may_fault: false }])
        })?;
        self.read(mem, bytes)
    }
}
