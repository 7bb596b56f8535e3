//! The tensors of a case in one device buffer, with guard bytes in every gap.

use std::iter::once;
use std::ops::Range;

use kernary_core::backend::Slot;
use kernary_core::ops::fp6_pack::{block_scales_layout, has_block_scales};
use kernary_core::ops::{CopyInto, Fp6Pack, Fp6Unpack};
use kernary_core::{Call, DType, Device, Layout, Result, Tensor, View, ViewMut};

use crate::array::{Array, byte_layout};
use crate::case::{Case, is_written, tensor_name};
use crate::format::Format;
use crate::oracle::Args;
use crate::spec::Spec;

/// Bytes on each side of a tensor, and the alignment from which its offset counts.
pub(crate) const GUARD: usize = 256;

/// The host keeps an *image* of the buffer: all of it, but for the blocks of a tiled tensor that are not sampled.
/// Packing hides where blocks lie, so of a tensor that is tiled and packed the image has only the guards.
pub(crate) struct Arena<'a> {
    case: &'a Case,
    buffer: Tensor,
    regions: Vec<Region>,
    /// The image before the call.
    initial: Vec<u8>,
    /// The parts of the buffer that the image joins.
    windows: Vec<Range<usize>>,
}

/// One tensor with its guards.
struct Region {
    slot: Slot,
    index: usize,
    bytes: usize,
    /// Bytes before the first element.
    lead: usize,
    layout: Layout,
    image: Range<usize>,
    /// Where the elements lie in the image, after the lead.
    image_layout: Layout,
    /// The blocks that are checked, if the tensor is tiled.
    samples: Vec<usize>,
    repeats: usize,
    /// What a tiled tensor is filled from, unless it is packed.
    block: Option<Tensor>,
}

/// What a tensor holds after the call.
pub(crate) struct Written {
    pub(crate) slot: Slot,
    pub(crate) index: usize,
    /// Each sampled block with its number. A tensor that is not tiled is block 0.
    pub(crate) blocks: Vec<(usize, Array)>,
}

impl<'a> Arena<'a> {
    pub(crate) fn new(device: &Device, args: &Args<'a>) -> Result<Self> {
        let (mut regions, mut initial, mut windows) = (Vec::new(), Vec::new(), Vec::<Range<usize>>::new());
        let mut start = 0;
        for ((slot, index, spec), data) in args.case.specs().zip(args.data.iter().flatten()) {
            let layout = spec.operand(device.target())?.layout;
            let lead = GUARD + spec.offset * layout.dtype().size();
            let end = lead + layout.span_bytes();
            let bytes = end.next_multiple_of(GUARD) + GUARD;
            let samples = sample_blocks(spec);
            let (held, image_layout) = held(device, slot, spec, data, layout, samples.len())?;

            let image = initial.len()..initial.len() + lead + image_layout.span_bytes() + (bytes - end);
            let guard = guard_element(slot, layout.dtype());
            initial.extend(guard.repeat(image.len() / guard.len()));
            held.scatter(&mut initial[image.start + lead..], image_layout);

            let block_bytes = layout.span_bytes() / spec.repeats;
            let sampled = (samples.iter().filter(|_| !spec.packed || spec.repeats == 1))
                .map(|block| lead + block * block_bytes..lead + (block + 1) * block_bytes);
            for part in once(0..lead).chain(sampled).chain(once(end..bytes)) {
                match windows.last_mut() {
                    Some(last) if last.end == start + part.start => last.end = start + part.end,
                    _ => windows.push(start + part.start..start + part.end),
                }
            }
            let repeats = spec.repeats;
            let block = (repeats > 1 && !spec.packed).then(|| data.upload(device)).transpose()?;
            regions.push(Region {
                slot,
                index,
                bytes,
                lead,
                layout,
                image,
                image_layout,
                samples,
                repeats,
                block,
            });
            start += bytes;
        }
        let mut buffer = device.zeros(byte_layout(start)?)?;
        for ((region, view), data) in
            regions.iter().zip(views(&mut buffer, &regions)?).zip(args.data.iter().flatten())
        {
            if region.layout.packing().is_some() && region.repeats > 1 && !is_written(region.slot) {
                pack(device, data, region.repeats, view)?;
            }
        }
        Ok(Self { case: args.case, buffer, regions, initial, windows })
    }

    /// Puts back what everything held before the call.
    pub(crate) fn reset(&mut self) -> Result<()> {
        let device = self.buffer.device().clone();
        let mut rest = self.initial.as_slice();
        for window in &self.windows {
            let bytes;
            (bytes, rest) = rest.split_at(window.len());
            device.write(self.buffer.view_mut().narrow(0, window.start, window.len())?, bytes)?;
        }
        for (region, view) in self.regions.iter().zip(views(&mut self.buffer, &self.regions)?) {
            if let Some(block) = &region.block {
                repeat(&device, block, view)?;
            }
        }
        Ok(())
    }

    /// Changes what packed outputs start as. They have no NaN, so only this shows a byte left unwritten.
    pub(crate) fn invert_packed_outputs(&mut self) {
        for region in self.regions.iter().filter(|r| r.layout.packing().is_some() && is_written(r.slot)) {
            let bytes =
                &mut self.initial[region.image.start + region.lead..][..region.image_layout.span_bytes()];
            bytes.iter_mut().for_each(|byte| *byte = !*byte);
        }
    }

    pub(crate) fn with_call<T>(&mut self, work: impl FnOnce(Call<'_>) -> Result<T>) -> Result<T> {
        let mut views = views(&mut self.buffer, &self.regions)?;
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for (region, view) in self.regions.iter().zip(&mut views) {
            match is_written(region.slot) {
                true => outputs.push(view.view_mut().into()),
                false => inputs.push(view.view().into()),
            }
        }
        work(self.case.call(inputs, outputs))
    }

    pub(crate) fn image(&self) -> Result<Vec<u8>> {
        let read = |window: &Range<usize>| {
            self.buffer.device().download::<u8>(self.buffer.view().narrow(0, window.start, window.len())?)
        };
        Ok(self.windows.iter().map(read).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The tensors that the op writes, given the buffer's present `image`. Packed ones are unpacked.
    pub(crate) fn written(&self, image: &[u8]) -> Result<Vec<Written>> {
        let read = |(position, region): (usize, &Region)| {
            if region.layout.packing().is_some() {
                let start: usize = self.regions[..position].iter().map(|earlier| earlier.bytes).sum();
                let packed = self.buffer.view().reinterpret(start + region.lead, region.layout)?;
                let blocks = unpack(self.buffer.device(), packed, region)?;
                return Ok(Written { slot: region.slot, index: region.index, blocks });
            }
            let held = region.gather(image);
            let block_bytes = held.bytes.len() / region.samples.len();
            let shape = region.block.as_ref().map_or(held.shape.as_slice(), Tensor::shape);
            let block = |(position, &number): (usize, &usize)| {
                let bytes = held.bytes[position * block_bytes..][..block_bytes].to_vec();
                (number, Array { dtype: held.dtype, shape: shape.into(), bytes })
            };
            let blocks = region.samples.iter().enumerate().map(block).collect();
            Ok(Written { slot: region.slot, index: region.index, blocks })
        };
        self.regions.iter().enumerate().filter(|(_, region)| is_written(region.slot)).map(read).collect()
    }

    /// Where `image` has changed although no output lies there.
    pub(crate) fn stray_write(&self, image: &[u8]) -> Option<String> {
        let mut allowed = self.initial.clone();
        for region in self.regions.iter().filter(|region| is_written(region.slot)) {
            region
                .gather(image)
                .scatter(&mut allowed[region.image.start + region.lead..], region.image_layout);
        }
        self.difference(&allowed, image)
    }

    /// Where two images first differ.
    pub(crate) fn difference(&self, a: &[u8], b: &[u8]) -> Option<String> {
        let region = self.regions.iter().find(|region| a[region.image.clone()] != b[region.image.clone()])?;
        let byte = region.image.clone().position(|at| a[at] != b[at])?;
        let (name, span) = (tensor_name(region.slot, region.index), region.image_layout.span_bytes());
        Some(match byte.checked_sub(region.lead) {
            None => format!("{} bytes before the start of `{name}`", region.lead - byte),
            Some(byte) if byte >= span => format!("{} bytes past the end of `{name}`", byte - span),
            Some(_) if region.block.is_some() => format!("in `{name}`"),
            Some(byte) => {
                format!("{} elements into the memory of `{name}`", byte / region.layout.dtype().size())
            }
        })
    }
}

impl Region {
    fn gather(&self, image: &[u8]) -> Array {
        Array::gather(&image[self.image.start + self.lead..], self.image_layout)
    }
}

fn views<'b>(buffer: &'b mut Tensor, regions: &[Region]) -> Result<Vec<ViewMut<'b>>> {
    let (mut rest, mut views) = (buffer.view_mut(), Vec::new());
    for region in regions {
        let own;
        (own, rest) = rest.split_at(0, region.bytes)?;
        views.push(own.reinterpret(region.lead, region.layout)?);
    }
    Ok(views)
}

/// What the image holds of a tensor before the call, and how.
fn held(
    device: &Device,
    slot: Slot,
    spec: &Spec,
    data: &Array,
    layout: Layout,
    samples: usize,
) -> Result<(Array, Layout)> {
    let held = match (spec.packed, spec.repeats) {
        (true, 2..) => Array::filled(DType::U8, &[0], 0),
        (true, _) if is_written(slot) => Array::filled(DType::U8, &[layout.span_bytes()], 0xff),
        (true, _) => {
            let mut bytes = device.zeros(byte_layout(layout.span_bytes())?)?;
            pack(device, data, 1, bytes.view_mut().reinterpret(0, layout)?)?;
            Array::download(&bytes)?
        }
        (false, 1) => return Ok((data.clone(), layout)),
        (false, _) => {
            Array { dtype: data.dtype, shape: vec![samples * data.len()], bytes: data.bytes.repeat(samples) }
        }
    };
    let layout = held.layout()?;
    Ok((held, layout))
}

/// Fills the dense tensor `whole` with copies of `block`.
fn repeat(device: &Device, block: &Tensor, whole: ViewMut<'_>) -> Result<()> {
    let shape = [whole.layout().len() / block.layout().len(), block.layout().len()];
    let broadcast = block.view().reinterpret(0, Layout::strided(block.dtype(), &shape, &[0, 1])?)?;
    device.run(CopyInto::new(broadcast, whole.reshape(&shape)?))
}

/// Packs so many copies of `block`, in which each row's scales follow its codes.
fn pack(device: &Device, block: &Array, repeats: usize, packed: ViewMut<'_>) -> Result<()> {
    let tiled = |part: Array| {
        if repeats == 1 || part.bytes.is_empty() {
            return part.upload(device);
        }
        let mut whole = device.zeros(Layout::new(part.dtype, &[part.shape[0] * repeats, part.shape[1]])?)?;
        repeat(device, &part.upload(device)?, whole.view_mut()).map(|()| whole)
    };
    let layout = packed.layout();
    let [codes, scales] = block.split_at(layout.shape()[1]);
    let (codes, scales) = (tiled(codes)?, tiled(scales)?);
    let pack = Fp6Pack::new(&codes, packed);
    device.run(if has_block_scales(layout) { pack.block_scales(&scales) } else { pack })
}

/// The sampled blocks of a packed tensor, in the form that [`pack`] takes.
fn unpack(device: &Device, packed: View<'_>, region: &Region) -> Result<Vec<(usize, Array)>> {
    let layout = region.layout;
    let mut codes = device.zeros(Layout::new(layout.dtype(), layout.shape())?)?;
    let mut scales =
        has_block_scales(layout).then(|| device.zeros(block_scales_layout(layout)?)).transpose()?;
    let unpack = Fp6Unpack::new(packed, &mut codes);
    device.run(scales.iter_mut().fold(unpack, |unpack, scales| unpack.block_scales(scales)))?;

    let rows = layout.shape()[0] / region.repeats;
    let sample = |number: usize| {
        let part = |whole: &Tensor| -> Result<Array> {
            let bytes = device.download(whole.view().narrow(0, number * rows, rows)?)?;
            Ok(Array { dtype: whole.dtype(), shape: vec![rows, whole.shape()[1]], bytes })
        };
        let block =
            scales.iter().try_fold(part(&codes)?, |codes, scales| part(scales).map(|s| codes.beside(&s)));
        Ok((number, block?))
    };
    region.samples.iter().copied().map(sample).collect()
}

/// The first and last block, some between, and those where a 32-bit count of bytes or elements wraps.
fn sample_blocks(spec: &Spec) -> Vec<usize> {
    let elements = (spec.layout.len() / spec.repeats).max(1) as u64;
    let bytes = elements * spec.layout.dtype().size() as u64;
    let wraps = [1u64 << 31, 1 << 32].into_iter().flat_map(|wrap| [wrap / bytes, wrap / elements]);
    let mut blocks: Vec<_> = wraps.flat_map(|block| [block as usize, block as usize + 1]).collect();
    blocks.extend((0..=7).map(|seventh| (spec.repeats - 1) * seventh / 7));
    blocks.retain(|block| *block < spec.repeats);
    blocks.sort_unstable();
    blocks.dedup();
    blocks
}

/// Guards are NaN, so that reading one spoils the result. Those of an output are signalling, which
/// no arithmetic gives back, so that even writing what was computed from a guard shows.
fn guard_element(slot: Slot, dtype: DType) -> Vec<u8> {
    match Format::of(dtype) {
        _ if !is_written(slot) => vec![0xff],
        Format::F32 => 0x7fa5_a5a5_u32.to_ne_bytes().into(),
        Format::F16 => 0x7da5_u16.to_ne_bytes().into(),
        Format::Bf16 => 0x7fa5_u16.to_ne_bytes().into(),
        Format::Fp8(_) | Format::I32 | Format::I64 | Format::Byte => vec![0xa5],
    }
}
