//! Casts to FP8, of matrices and of a gate's results.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::formula::lowering::Formula;
use kernary_core::ops::fp8::{LEAST_SCALE_EXPONENT, ROW_MULTIPLE, SAMPLE_STEP, headroom};
use kernary_core::ops::{
    Activation, GatedActivation, GatedActivationBackward, fp8_quantize, gated_activation,
    gated_activation_backward, gated_activation_fp8, gated_activation_fp8_backward,
};
use kernary_core::{Call, DType, Refusal};

use super::matrix::starts_aligned;
use crate::formula::element_function;
use crate::{Arch, Args, Gpu, Launch, Params, Recipe, Source, fields};

const THREADS: usize = 256;
const PATCH: usize = 8;
const TILE: usize = 128;
const MOST_PARTS: usize = 4;
/// Every wave of the cast reads what each of these blocks found.
const MOST_SAMPLE_BLOCKS: usize = 64;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let (plain, gate, backward) =
        (&fp8_quantize::OP, &gated_activation_fp8::OP, &gated_activation_fp8_backward::OP);
    vec![
        gpu.kernel("fp8_quantize/tiles", plain, plain.slots_through(fp8_quantize::TRANSPOSED), quantize),
        gpu.kernel(
            "gated_activation_fp8/tiles",
            gate,
            gate.slots_through(gated_activation_fp8::ACTIVATION),
            of_gate,
        ),
        gpu.kernel(
            "gated_activation_fp8_backward/tiles",
            backward,
            backward.slots_through(gated_activation_fp8_backward::ACTIVATION),
            of_gate_backward,
        ),
    ]
}

/// A matrix at some position in a slot.
#[derive(Clone, Copy)]
struct Tensor {
    slot: Slot,
    index: usize,
    stride: usize,
}

impl Tensor {
    fn find(p: &Problem, slot: Slot, index: usize) -> Result<Option<Self>, Refusal> {
        let Some(operand) = p.operands(slot).get(index) else { return Ok(None) };
        let is_whole = |rows: &kernary_core::Rows| {
            rows.width.is_multiple_of(PATCH) && (rows.count <= 1 || rows.stride.is_multiple_of(PATCH))
        };
        match operand.layout.rows().filter(|rows| is_whole(rows) && starts_aligned(operand, PATCH)) {
            Some(rows) => Ok(Some(Self { slot, index, stride: rows.stride })),
            None => Err(Refusal::new(format!(
                "needs {slot} to be aligned rows of a multiple of {PATCH} elements, got {}",
                operand.layout
            ))),
        }
    }
}

/// Matrices of one shape: the inputs, and each output's codes and transposed codes.
struct Part {
    shape: [usize; 2],
    tensors: [[Option<Tensor>; 3]; 3],
}

impl Part {
    fn new(p: &Problem, index: usize, slots: [&[Option<Slot>]; 3]) -> Result<Self, Refusal> {
        let mut tensors = [[None; 3]; 3];
        for (tensors, slots) in tensors.iter_mut().zip(slots) {
            for (tensor, slot) in tensors.iter_mut().zip(slots) {
                *tensor = slot.map_or(Ok(None), |slot| Tensor::find(p, slot, index))?;
            }
        }
        let first = p.operands(slots[0][0].expect("a part has an input"))[index].layout;
        Ok(Self { shape: [first.shape()[0], first.shape()[1]], tensors })
    }

    fn tiles(&self) -> usize {
        self.shape[0].div_ceil(TILE).saturating_mul(self.shape[1].div_ceil(TILE))
    }
}

fn quantize(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    use fp8_quantize::*;
    let count = p.operands(X).len();
    if count > MOST_PARTS {
        return Err(Refusal::new(format!("needs at most {MOST_PARTS} matrices, got {count}")));
    }
    let parts =
        (0..count).map(|index| Part::new(p, index, [&[Some(X)], &[Some(CODES)], &[Some(TRANSPOSED)]]));
    let format = p.dtype(CODES).or(p.dtype(TRANSPOSED)).expect("core has checked that one is set");
    let source = Source::portable("fp8_quantize.cu").dtype("T", p.operands(X)[0].layout.dtype());
    Ok(recipe(arch, source, [1, 1], parts.collect::<Result<_, _>>()?, &[(SCALE, format)]))
}

fn of_gate(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    use gated_activation as plain;
    use gated_activation_fp8::*;
    let (data, has_up) = (p.layout(GATE), p.has(UP));
    let call = GatedActivation::new(data, data).activation(Activation::of(p, ACTIVATION));
    let call = if has_up { call.up(data) } else { call };
    let inputs = &[plain::GATE, plain::UP][..1 + usize::from(has_up)];
    let part = Part::new(p, 0, [&[Some(GATE), Some(UP)], &[Some(Y)], &[]])?;
    let source = generated(call.into(), inputs, &[plain::Y])?.dtype("T", data.dtype());
    Ok(recipe(arch, source, [inputs.len(), 1], vec![part], &[(Y_SCALE, p.layout(Y).dtype())]))
}

fn of_gate_backward(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    use gated_activation_backward as plain;
    use gated_activation_fp8_backward::*;
    let (data, has_up) = (p.layout(GATE), p.has(UP));
    let call =
        GatedActivationBackward::new(data, data, data).y(data).activation(Activation::of(p, ACTIVATION));
    let call = if has_up { call.up(data).dup(data) } else { call };
    let inputs = &[plain::GATE, plain::DY, plain::UP][..2 + usize::from(has_up)];
    let outputs = [
        (true, plain::DGATE, Some(DGATE), DGATE_TRANSPOSED),
        (has_up, plain::DUP, Some(DUP), DUP_TRANSPOSED),
        (p.has(Y_SCALE), plain::Y, None, Y_TRANSPOSED),
    ];
    let wanted = outputs.into_iter().filter(|output| output.0);
    let (made, codes, transposed): (Vec<_>, Vec<_>, Vec<_>) =
        wanted.map(|(_, made, codes, transposed)| (made, codes, Some(transposed))).collect();
    let part = Part::new(p, 0, [&[Some(GATE), Some(DY), Some(UP)], &codes, &transposed])?;
    let scales = [(GRADIENT_SCALE, DGATE), (Y_SCALE, Y_TRANSPOSED)].into_iter();
    let scales = Vec::from_iter(scales.filter_map(|(scale, codes)| Some((scale, p.dtype(codes)?))));
    let source = generated(call.into(), inputs, &made)?.dtype("T", data.dtype());
    Ok(recipe(arch, source, [inputs.len(), made.len()], vec![part], &scales))
}

/// The kernel around the formula of an elementwise `call`.
fn generated(call: Call<'_>, inputs: &[Slot], outputs: &[Slot]) -> Result<Source, Refusal> {
    let produce = element_function("produce", &Formula::of(call.problem())?, inputs, outputs);
    Ok(Source::generated("fp8_gate.cu", format!("#include \"fp8_tiles.h\"\n\n{produce}")))
}

/// Each of `scales` is where one goes, and the format of its codes.
fn recipe(
    arch: &Arch,
    source: Source,
    [inputs, outputs]: [usize; 2],
    parts: Vec<Part>,
    scales: &[(Slot, DType)],
) -> Recipe {
    let (first, last) = (scales[0], scales[scales.len() - 1]);
    let mantissa_bits = |format| if format == DType::E4m3 { 3 } else { 2 };
    let capacity = if inputs == 1 { MOST_PARTS } else { 1 };
    let source = (source.number("INPUTS", inputs).number("OUTPUTS", outputs).number("PARTS", capacity))
        .number("SCALES", scales.len())
        .number("FIRST_MANTISSA", mantissa_bits(first.1))
        .number("LAST_MANTISSA", mantissa_bits(last.1))
        .number("FIRST_HEADROOM", headroom(first.1) as usize)
        .number("LAST_HEADROOM", headroom(last.1) as usize)
        .number("LEAST_FIELD", (LEAST_SCALE_EXPONENT + f32::MAX_EXP - 1) as usize)
        .number("SAMPLE_STEP", SAMPLE_STEP)
        .number("BLOCKS", if outputs == 1 { 3 } else { 2 });

    let sampled_vectors = parts.iter().map(|part| part.shape[0] / SAMPLE_STEP * (part.shape[1] / PATCH));
    let samples = sampled_vectors.max().unwrap_or(0).div_ceil(THREADS).min(MOST_SAMPLE_BLOCKS);
    let (count, mut tiles) = (parts.len() as u32, 0usize);
    let placed = Vec::from_iter(parts.into_iter().map(|part| {
        let first_tile = tiles;
        tiles = tiles.saturating_add(part.tiles());
        (part, first_tile as u32)
    }));
    let launches = [
        Launch::new("fp8_sample", samples, THREADS),
        Launch::new("fp8_cast", tiles, THREADS),
        Launch::new("fp8_recast", tiles.clamp(1, 2 * arch.multiprocessors), THREADS),
    ];
    let bytes_of_block = scales.len() * size_of::<f32>();
    let params = Params::of(move |args| {
        fields! {
            sampled: args.scratch(0),
            measured: args.scratch(samples * bytes_of_block),
            scales: [first.0, last.0].map(|slot| args.address(slot)),
            samples: samples as u32,
            tiles: tiles as u32,
            count,
        }
    });
    let params = params.array("parts", capacity, placed, |args: &Args<'_>, (part, first_tile)| {
        let rows_of = |tensor: Option<Tensor>| {
            let (data, stride) = tensor.map_or((0, 0), |it| (args.address_in(it.slot, it.index), it.stride));
            fields! { data, stride }
        };
        let ([inputs, codes, transposed], [rows, width]) =
            (part.tensors.map(|each| each.map(rows_of)), part.shape);
        fields! {
            inputs,
            codes,
            transposed,
            rows,
            width,
            padded_rows: rows.next_multiple_of(ROW_MULTIPLE),
            first_tile: *first_tile,
            tiles_across: width.div_ceil(TILE) as u32,
        }
    });
    Recipe::default()
        .then(source, &launches, params)
        .scratch(tiles.saturating_add(samples).saturating_mul(bytes_of_block))
}
