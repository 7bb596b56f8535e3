//! Work that never repeats itself, with memory measured at the end of each stretch of it.

mod gauges;

use kernary::DType::{Bf16, E3m2, F32, I32};
use kernary::backend::DeviceKind;
use kernary::ops::{CrossEntropy, Embedding, Gemm, GradNorm, LinearCrossEntropy, RmsNorm, RmsNormBackward};
use kernary::optim::{Lamb, LambConfig};
use kernary::{Device, Fp6Weight, Layout, Result};

use crate::model::zeros;
use crate::runner::{Fallible, Verdict};
use crate::subject;
pub use gauges::kibibytes_in;

const STRETCHES: usize = 5;
const GAUGES: [&str; 3] = ["heap", "resident", "device"];
const CLASSES: usize = 16;

/// Runs `round` `warm_up` times, and then for some stretches of `stretch` times, and describes the growth.
///
/// A leak grows in every stretch, while a late kernel or a table that doubles does so in few. So it is the median
/// that must stay within `heap_slack`, and within the grain of the other gauges.
fn hold_flat(
    device: &Device,
    [warm_up, stretch]: [usize; 2],
    heap_slack: i64,
    mut round: impl FnMut(usize) -> Result<()>,
) -> Fallible<String> {
    let (mut rounds, mut readings) = (0.., Vec::new());
    for len in [warm_up].into_iter().chain([stretch; STRETCHES]) {
        rounds.by_ref().take(len).try_for_each(&mut round)?;
        device.synchronize()?;
        readings.push([
            Some(gauges::heap_bytes()),
            Some(gauges::resident_bytes()?),
            gauges::device_bytes(device)?,
        ]);
    }
    let slacks = [heap_slack, 1 << 20, if subject::is_emulated(device) { 16 << 10 } else { 2 << 20 }];
    let mut figures = Vec::new();
    for (at, (gauge, slack)) in GAUGES.into_iter().zip(slacks).enumerate() {
        let Some(bytes) = readings.iter().map(|reading| reading[at]).collect::<Option<Vec<_>>>() else {
            continue;
        };
        let mut growths = Vec::from_iter(bytes.windows(2).map(|pair| pair[1] - pair[0]));
        growths.sort();
        assert!(growths[STRETCHES / 2] <= slack, "{gauge} memory grows: {bytes:?} bytes");
        figures.push(format!("{gauge} {} to {} KiB", bytes[0] >> 10, bytes[STRETCHES] >> 10));
    }
    Ok(figures.join(", "))
}

/// Shapes that come in a scattered order, none of them twice.
struct Shapes {
    /// In a narrow band, so that few variants of a kernel are compiled. Each has its weight.
    widths: Vec<(usize, Fp6Weight)>,
    most_rows: usize,
    /// Rows lie this many different distances apart.
    gaps: usize,
    /// lavapipe 22.3 itself compiles their shaders anew at each dispatch, even of one shape, and never frees them.
    has_losses: bool,
}

impl Shapes {
    /// Each count is a power of two.
    fn new(device: &Device, widths: usize, most_rows: usize, gaps: usize) -> Result<Self> {
        let with_weight =
            |width| Ok((width, Fp6Weight::quantize(&zeros(device, F32, &[CLASSES, width])?, E3m2)?));
        let widths =
            (widths + 1..=2 * widths).map(|eights| with_weight(8 * eights)).collect::<Result<_>>()?;
        Ok(Self { widths, most_rows, gaps, has_losses: device.info().kind != DeviceKind::Software })
    }

    fn len(&self) -> usize {
        self.widths.len() * self.most_rows * self.gaps
    }

    fn calls_in_a_round(&self) -> usize {
        if self.has_losses { 8 } else { 6 }
    }

    fn round(&self, device: &Device, number: usize) -> Result<()> {
        // An odd factor permutes a power of two.
        let index = number * 6007 % self.len();
        let ((width, quantized), rest) = (&self.widths[index % self.widths.len()], index / self.widths.len());
        let (width, rows, gap) = (*width, 1 + rest % self.most_rows, 8 * (1 + rest / self.most_rows));
        let halves = |shape: &[usize]| zeros(device, Bf16, shape);
        let (padded, labels, head) =
            (halves(&[rows, width + gap])?, zeros(device, I32, &[rows])?, halves(&[CLASSES, width])?);
        let (x, weight, mut dweight) =
            (padded.view().narrow(1, 0, width)?, halves(&[width])?, halves(&[width])?);
        let (mut y, mut dx) = (halves(&[rows, width])?, halves(&[rows, width])?);
        let (mut logits, mut loss) = (halves(&[rows, CLASSES])?, zeros(device, F32, &[])?);

        device.run(RmsNorm::new(x, &mut y).weight(&weight))?;
        device.run(RmsNormBackward::new(x, &y, &mut dx).weight(&weight).dweight(&mut dweight))?;
        device.run(Embedding::new(x, &labels, &mut y))?;
        device.run(Gemm::new(x, head.view().transpose(0, 1)?, &mut logits))?;
        if self.has_losses {
            device.run(CrossEntropy::new(x, &labels, &mut loss).dlogits(&mut dx))?;
            device.run(LinearCrossEntropy::new(x, &head, &labels, &mut loss).dx(&mut dx))?;
        }
        let few = 1 + (rows - 1) % 16;
        device.run(quantized.gemm(x.narrow(0, 0, few)?, logits.view_mut().narrow(0, 0, few)?))?;
        let vector = || zeros(device, F32, &[1 + index % 16384]);
        let (mut params, grads) = ([vector()?], [vector()?]);
        Lamb::new(device, &params, LambConfig::optax())?.step(&mut params, &grads)
    }
}

pub fn changing_shapes() -> Fallible<Verdict> {
    let device = subject::open()?;
    // The warm-up fills the plan cache, of 4096 problems. Where tensors lie among its entries in the host's heap,
    // the holes between them take some 30 turns of the cache to settle, at about its own size.
    let (shapes, warm_up_calls, stretch, why_few) = match subject::is_emulated(&device) {
        true => (Shapes::new(&device, 4, 4, 128)?, 4800, 64, ", not 100000, since the device is emulated"),
        false => (Shapes::new(&device, 16, 128, 16)?, 140_000, 2500, ""),
    };
    let rounds = [warm_up_calls / shapes.calls_in_a_round(), stretch];
    let [warm_up, measured] = [rounds[0], STRETCHES * rounds[1]];
    assert!(warm_up + measured <= shapes.len());
    let figures = hold_flat(&device, rounds, 32 << 10, |number| shapes.round(&device, number))?;
    let [warm_up, measured] = [warm_up, measured].map(|rounds| rounds * shapes.calls_in_a_round());
    let left_out = if shapes.has_losses { "" } else { "; without the losses, for which lavapipe 22.3 leaks" };
    Ok(Verdict::Held(format!("after {warm_up} calls, over {measured} more{why_few}: {figures}{left_out}")))
}

/// As when the parameters that have gradients differ from step to step. Far fewer such problems fit than others.
pub fn changing_lists() -> Fallible<Verdict> {
    const TENSORS: usize = 2000;
    if !subject::is_of("cpu") {
        return Ok(Verdict::Skipped("the bound on lists is core's, and is checked on the CPU".into()));
    }
    let (device, norm) = (subject::open()?, Layout::new(F32, &[])?);
    let figures = hold_flat(&device, [150, 20], 32 << 10, |number| {
        let grads = (0..TENSORS).map(|at| Layout::new(F32, &[1 + usize::from(at == number)]));
        device.target().compile(GradNorm::new(grads.collect::<Result<Vec<_>>>()?, norm))
    })?;
    Ok(Verdict::Held(format!("lists of {TENSORS} tensors: {figures}")))
}

pub fn opening_again() -> Fallible<Verdict> {
    let first = subject::open()?;
    // A card's memory is gauged in megabytes, so it takes many instances to show one small leaked module.
    let stretch = if subject::is_emulated(&first) || subject::is_of("wgpu") { 2 } else { 128 };
    let figures = hold_flat(&first, [2, stretch], 8 << 10, |_| {
        let device = subject::open()?;
        let square = || zeros(&device, F32, &[8, 8]);
        let (x, mut y, mut z) = (square()?, square()?, square()?);
        device.run(RmsNorm::new(&x, &mut y))?;
        device.run(Gemm::new(&x, &y, &mut z))?;
        device.synchronize()
    })?;
    Ok(Verdict::Held(format!("{} instances: {figures}", stretch * STRETCHES)))
}
