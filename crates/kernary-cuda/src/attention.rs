//! Attention on tensor cores: the host side of `attention_wgmma.cu` and `attention_mma.cu`.

use std::sync::Arc;

use kernary_core::backend::KernelDef;
use kernary_core::{DType, Grade, Refusal};
use kernary_simt::attention::{Attention, Pass, both};
use kernary_simt::{Arch, Gpu, Heads, Launch, Recipe, Source, fields};

use crate::architecture::{AMPERE, HOPPER};
use crate::runtime::Context;
use crate::tensor_core::{KERNELS, Strided, TensorMap, fit_pipeline, shared_room};

const ELEMENT_BYTES: usize = 2;
/// A query's `Statistic`.
const STATISTIC_BYTES: usize = 8;
/// Up to this width, the gradients of keys and of values fit a thread's registers together.
const WIDEST_JOINED: usize = 128;

pub(crate) fn kernels(gpu: &Gpu, capability: u32, context: Option<Arc<Context>>) -> Vec<KernelDef> {
    let mut kernels =
        both(gpu, ["attention/wgmma", "attention_backward/wgmma"], move |arch, call| match capability {
            HOPPER => wgmma(arch, call, width(call)?, context.as_ref()),
            _ => Err(Refusal::new(format!("needs sm_{HOPPER}"))),
        });
    kernels.extend(both(gpu, ["attention/mma", "attention_backward/mma"], move |arch, call| {
        match call.dtype {
            DType::Bf16 if capability < AMPERE => {
                Err(Refusal::new(format!("needs sm_{AMPERE} or later for bf16")))
            }
            _ => mma(arch, call, width(call)?),
        }
    }));
    kernels
}

/// What heads are padded to, if tensor cores can take them.
fn width(call: Attention) -> Result<usize, Refusal> {
    if ![DType::F16, DType::Bf16].contains(&call.dtype) {
        return Err(Refusal::new("needs f16 or bf16"));
    }
    match call.unaligned() {
        Some(slot) => Err(Refusal::new(format!("needs the rows of {slot} to be made of aligned 16 bytes"))),
        None => Ok(call.sizes.dim.next_multiple_of(64)),
    }
}

/// A pass as `attention_warp.h` sees it.
#[derive(Clone, Copy)]
struct Tiling {
    pass: Pass,
    width: usize,
    warps: usize,
    step: usize,
}

impl Tiling {
    fn own_bytes(self) -> usize {
        let tiles = if [Pass::Forward, Pass::ValueGradient].contains(&self.pass) { 1 } else { 2 };
        tiles * 16 * self.warps * self.width * ELEMENT_BYTES
    }

    fn streamed_bytes(self) -> usize {
        2 * self.step * self.width * ELEMENT_BYTES
    }

    fn source(self, file: &'static str, call: Attention, (stages, shared_bytes): (usize, usize)) -> Source {
        (KERNELS.source(file).flag("HAS_SOFTCAP", call.has_softcap))
            .number("HEAD_WIDTH", self.width)
            .number("WARPS", self.warps)
            .number("STEP", self.step)
            .number("STAGES", stages)
            .number("SHARED_BYTES", shared_bytes)
    }
}

fn mma(arch: &Arch, call: Attention, width: usize) -> Result<Recipe, Refusal> {
    let rows = call.sizes.group() * call.sizes.queries;
    let recipe = call.recipe(width <= WIDEST_JOINED, |pass| {
        let (warps, step, stages) = match pass {
            Pass::Forward if rows <= 32 => (1, 32, 3),
            Pass::Forward if rows <= 64 => (4, 32, 3),
            Pass::Forward if width <= 128 => (8, 64, 2),
            _ if width == 64 && !call.has_softcap => (8, 64, 2),
            _ => (8, 32, 2),
        };
        let bytes = |it: &Tiling| {
            (it.own_bytes() + stages * (it.streamed_bytes() + it.step * STATISTIC_BYTES))
                .next_multiple_of(1024)
        };
        // The last fits the 99 KiB of the smallest cards from sm_80 on at any width.
        let tilings = [(warps, step), (warps.min(4), step), (warps.min(4), 16)];
        let mut tilings = tilings.into_iter().map(|(warps, step)| Tiling { pass, width, warps, step });
        let tiling = (tilings.find(|tiling| bytes(tiling) <= shared_room(arch, 1)))
            .ok_or_else(|| Refusal::new("needs more shared memory"))?;
        let (shared_bytes, residents) =
            (bytes(&tiling), (1..=8).rfind(|&it| bytes(&tiling) <= shared_room(arch, it)));
        let grid = call.grid(pass, 16 * tiling.warps, true)?;
        let grid =
            call.split(grid, tiling.step * tiling.warps, arch.multiprocessors * residents.unwrap_or(1));
        let launch = Launch { shared_bytes, ..Launch::new("attention", grid.blocks, 32 * tiling.warps) };
        Ok((grid, tiling.source("attention_mma.cu", call, (stages, shared_bytes)), launch, call.params(grid)))
    })?;
    Ok(if rows <= 32 { recipe } else { recipe.graded(Grade::Portable, None) })
}

/// For tiles of so many `rows`.
fn tensor_map(Heads { slot, shape, strides, .. }: Heads, rows: usize) -> Result<TensorMap<4>, Refusal> {
    if (0..3).any(|axis| shape[axis] > 1 && strides[axis] == 0) {
        return Err(Refusal::new(format!("needs {slot} not to broadcast")));
    }
    let [batch, head, position] = strides.map(|stride| stride.max(8));
    TensorMap::of_tiles(
        Strided { slot, element_bytes: ELEMENT_BYTES, shape, strides: [batch, head, position, 1] },
        rows,
    )
}

fn wgmma(
    arch: &Arch,
    call: Attention,
    width: usize,
    context: Option<&Arc<Context>>,
) -> Result<Recipe, Refusal> {
    let [q, k, v, dy, ..] = call.tensors;
    call.recipe(width <= WIDEST_JOINED, |pass| {
        // The longest step whose scores fit the registers beside the sums.
        let (warps, step) = match (pass, width) {
            (Pass::Forward, 64) if !call.has_softcap => (12, 128),
            (Pass::Forward, ..=128) => (8, 128),
            (Pass::Forward, _) => (8, 64),
            (Pass::QueryGradient, ..=128) if !call.has_softcap => (8, 128),
            (_, 64) if !call.has_softcap => (8, 128),
            (_, 64) => (8, 64),
            (_, ..=192) if !call.has_softcap => (8, 64),
            _ => (8, 32),
        };
        let (tiling, grid) = (Tiling { pass, width, warps, step }, call.grid(pass, 16 * warps, false)?);
        let (queries, keys) = (call.sizes.queries, call.sizes.keys);
        if pass == Pass::Forward
            && (queries < 64 || (2 * grid.blocks < arch.multiprocessors && keys > 8 * queries))
        {
            return Err(Refusal::new("is for many queries; with few, splitting the keys is faster"));
        }
        let [of_queries, of_keys] =
            [[q, dy.or(q)], [k, v]].map(|pair| pair.map(|it| it.expect("the op requires it")));
        let [own, streamed] = if pass.owns_keys() { [of_keys, of_queries] } else { [of_queries, of_keys] };
        let maps = [
            tensor_map(own[0], 16 * warps)?,
            tensor_map(own[1], 16 * warps)?,
            tensor_map(streamed[0], step)?,
            tensor_map(streamed[1], step)?,
        ];
        // Each of the three pipelines has a page for its barriers.
        let stage_bytes = tiling.streamed_bytes() + usize::from(pass.owns_keys()) * step * STATISTIC_BYTES;
        let pipeline @ (_, shared_bytes) = fit_pipeline(arch, 1, stage_bytes, tiling.own_bytes() + 2048);
        let context = context.cloned();
        let params = call.params(grid).try_and(move |args| {
            let _entered = context.as_ref().map(|context| context.enter()).transpose()?;
            let [own_first, own_second, first, second] = maps.map(|map| map.encode(args));
            Ok(fields! { own_first: own_first?, own_second: own_second?, first: first?, second: second? })
        });
        let launch = Launch::new("attention", grid.blocks.min(arch.multiprocessors), 32 * warps + 128);
        Ok((
            grid,
            tiling.source("attention_wgmma.cu", call, pipeline),
            Launch { shared_bytes, ..launch },
            params,
        ))
    })
}
