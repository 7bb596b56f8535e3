//! The plain kernels of attention, and the host side of `attention.h`, which vendors' kernels share.

use kernary_core::backend::{KernelDef, OpDef, Problem, Slot};
use kernary_core::ops::attention::Sizes;
use kernary_core::ops::{attention, attention_backward, families};
use kernary_core::{DType, Refusal};

use super::heads::Heads;
use crate::{Arch, Gpu, Launch, Params, Recipe, Source, fields};

/// Of the passes before and after the main ones.
const THREADS: usize = 256;
/// The most splits of the keys, each of which has a thread when they are joined.
const MOST_SPLITS: usize = 128;
/// Statistics are padded to this many queries, which every kernel's step divides.
const QUERY_PADDING: usize = 384;
/// What a section's streamed rows may take of L2.
const SECTION_BYTES: usize = 16 << 20;
/// With fewer tiles in a section, their unequal work would not even out over the card.
const SECTION_TILES: usize = 2048;
/// Tiles are numbered in 32 bits, with room to step past the end.
const MOST_TILES: usize = 1 << 30;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    both(gpu, ["attention/tiled", "attention_backward/tiled"], |arch, call| {
        Ok(call.tiled(arch, Source::portable("attention.cu"))?.without_matrix_units())
    })
}

/// The kernels with these names of the forward and backward pass.
pub fn both(
    gpu: &Gpu,
    [forward, backward]: [&'static str; 2],
    choose: impl Fn(&Arch, Attention) -> Result<Recipe, Refusal> + Clone + Send + Sync + 'static,
) -> Vec<KernelDef> {
    let kernel = |name, op: &'static OpDef| {
        let (choose, slots) = (choose.clone(), op.slots_through(families::Attention::of(op).window));
        gpu.kernel(name, op, slots, move |arch, p| choose(arch, Attention::of(p)?))
    };
    vec![kernel(forward, &attention::OP), kernel(backward, &attention_backward::OP)]
}

/// What a kernel makes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Pass {
    Forward,
    QueryGradient,
    KeyGradient,
    ValueGradient,
    KeyAndValueGradients,
}

impl Pass {
    /// Whether a block owns keys, and streams queries.
    pub fn owns_keys(self) -> bool {
        !matches!(self, Self::Forward | Self::QueryGradient)
    }

    fn symbol(self) -> &'static str {
        match self {
            Self::Forward => "FORWARD",
            Self::QueryGradient => "QUERY_GRADIENT",
            Self::KeyGradient => "KEY_GRADIENT",
            Self::ValueGradient => "VALUE_GRADIENT",
            Self::KeyAndValueGradients => "KEY_AND_VALUE_GRADIENTS",
        }
    }
}

/// How a pass is dealt out to blocks.
#[derive(Clone, Copy)]
pub struct Grid {
    pass: Pass,
    units: usize,
    tiles: usize,
    tile_rows: usize,
    splits: usize,
    /// The tiles of all units, times the splits.
    pub blocks: usize,
}

/// A call of either op.
#[derive(Clone, Copy)]
pub struct Attention {
    /// Its dimensions.
    pub sizes: Sizes,
    /// That of the data.
    pub dtype: DType,
    /// Whether it has a cap.
    pub has_softcap: bool,
    /// `q`, `k`, `v`, `dy`, `y`, `dq`, `dk` and `dv`, as far as the op has them.
    pub tensors: [Option<Heads>; 8],
    slots: &'static families::Attention,
    has_key_ranges: bool,
    has_dsinks: bool,
    sinks_are_f32: bool,
}

impl Attention {
    fn of(p: &Problem) -> Result<Self, Refusal> {
        let slots @ &families::Attention { q, k, v, dy, y, dq, dk, dv, .. } = families::Attention::of(p.op());
        p.require_contiguous(&[slots.lse, slots.key_ranges, slots.sinks, slots.dsinks])?;
        let sizes = Sizes::of(p);
        if sizes.batch * sizes.heads > MOST_TILES {
            return Err(Refusal::new(format!("takes up to {MOST_TILES} heads in a batch")));
        }
        Ok(Self {
            sizes,
            dtype: p.layout(q).dtype(),
            has_softcap: p.has(slots.softcap),
            tensors: Heads::each(p, [q, k, v, dy, y, dq, dk, dv])?,
            slots,
            has_key_ranges: p.has(slots.key_ranges),
            has_dsinks: p.has(slots.dsinks),
            sinks_are_f32: p.dtype(slots.sinks) == Some(DType::F32),
        })
    }

    /// The passes of the op. Those that own keys are one if they `are_joined`.
    pub fn passes(&self, are_joined: bool) -> &'static [Pass] {
        match (self.slots.dy.exists(), are_joined) {
            (false, _) => &[Pass::Forward],
            (true, true) => &[Pass::KeyAndValueGradients, Pass::QueryGradient],
            (true, false) => &[Pass::KeyGradient, Pass::ValueGradient, Pass::QueryGradient],
        }
    }

    /// The first tensor whose rows are not made of aligned 16 bytes.
    pub fn unaligned(&self) -> Option<Slot> {
        self.tensors
            .iter()
            .flatten()
            .find(|tensor| !tensor.is_aligned(16 / self.dtype.size()))
            .map(|it| it.slot)
    }

    /// Tiles of `tile_rows`, which take the queries of a whole group of heads if it `folds`.
    pub fn grid(&self, pass: Pass, tile_rows: usize, folds: bool) -> Result<Grid, Refusal> {
        let Sizes { batch, heads, kv_heads, queries, keys, .. } = self.sizes;
        let units = if folds || pass.owns_keys() { kv_heads } else { heads };
        let tiles = if pass.owns_keys() { keys } else { heads / units * queries }.div_ceil(tile_rows);
        match batch * units * tiles {
            blocks @ ..=MOST_TILES => Ok(Grid { pass, units, tiles, tile_rows, splits: 1, blocks }),
            blocks => Err(Refusal::new(format!("takes up to {MOST_TILES} tiles, got {blocks}"))),
        }
    }

    /// Splits the keys of a forward pass, in runs of at least `step`, until it has about so many `blocks`.
    pub fn split(&self, grid: Grid, step: usize, blocks: usize) -> Grid {
        let Sizes { keys, queries, before, .. } = self.sizes;
        let most = if grid.pass == Pass::Forward { keys.min(before + queries) / step } else { 1 };
        let splits = (blocks / grid.blocks.max(1)).min(most).clamp(1, MOST_SPLITS);
        Grid { splits, blocks: grid.blocks * splits, ..grid }
    }

    /// The recipe of a source that includes `attention_tiles.h`.
    pub fn tiled(self, arch: &Arch, source: Source) -> Result<Recipe, Refusal> {
        self.recipe(false, |pass| {
            let rows =
                if pass == Pass::Forward && self.sizes.group() * self.sizes.queries <= 16 { 16 } else { 64 };
            let grid = self.split(self.grid(pass, rows, true)?, 64, 4 * arch.multiprocessors);
            let source = source.clone().number("ROWS", rows).number("PARTS", self.sizes.dim.div_ceil(64));
            Ok((grid, source, Launch::new("attention", grid.blocks, 256), self.params(grid)))
        })
    }

    /// The op's [`passes`](Self::passes), as `describe` gives them, with what comes before and after.
    pub fn recipe(
        self,
        are_joined: bool,
        describe: impl Fn(Pass) -> Result<(Grid, Source, Launch, Params), Refusal>,
    ) -> Result<Recipe, Refusal> {
        let Sizes { batch, heads, queries, dim, .. } = self.sizes;
        let mut recipe = Recipe::default();
        for (position, &pass) in self.passes(are_joined).iter().enumerate() {
            let (grid, source, launch, params) = describe(pass)?;
            if position == 0 && pass != Pass::Forward {
                recipe = self.prepare(grid);
            }
            recipe =
                recipe.then(source.dtype("T", self.dtype).symbol("PASS", pass.symbol()), &[launch], params);
            if grid.splits > 1 {
                let (source, rows) = (Source::portable("attention_combine.cu"), batch * heads * queries);
                let source = source.dtype("T", self.dtype).number("THREADS", THREADS);
                recipe = (recipe.then(
                    source,
                    &[Launch::new("attention_combine", rows, THREADS)],
                    self.params(grid),
                ))
                .scratch(rows * grid.splits * (dim + 2) * size_of::<f32>());
            }
        }
        Ok(recipe)
    }

    fn padded_queries(&self) -> usize {
        self.sizes.queries.next_multiple_of(QUERY_PADDING)
    }

    fn statistics_bytes(&self) -> usize {
        self.sizes.batch * self.sizes.heads * self.padded_queries() * 2 * size_of::<f32>()
    }

    /// `grid` is that of the keys.
    fn prepare(self, grid: Grid) -> Recipe {
        let Sizes { batch, heads, .. } = self.sizes;
        let key_tiles = usize::from(self.has_key_ranges) * batch * grid.tiles;
        let launches = [
            ("attention_statistics", batch * heads * self.padded_queries() / (THREADS / 8)),
            ("attention_readers", key_tiles),
            ("attention_dsinks", usize::from(self.has_dsinks) * heads),
        ];
        let vector = if self.unaligned().is_none() { 16 / self.dtype.size() } else { 1 };
        let source =
            Source::portable("attention_prepare.cu").dtype("T", self.dtype).number("THREADS", THREADS);
        let launches = launches.map(|(entry, blocks)| Launch::new(entry, blocks, THREADS));
        (Recipe::default().then(source.number("VECTOR", vector), &launches, self.params(grid)))
            .scratch(self.statistics_bytes() + key_tiles * 2 * size_of::<i32>())
    }

    /// The `Params` of `attention.h`.
    pub fn params(self, Grid { pass, units, tiles, tile_rows, splits, .. }: Grid) -> Params {
        let (sizes @ Sizes { batch, heads, kv_heads, queries, keys, dim, before, after, .. }, slots) =
            (self.sizes, self.slots);
        let streamed = if pass.owns_keys() { queries * sizes.group() } else { keys };
        let groups = SECTION_BYTES / (2 * streamed * dim * self.dtype.size()).max(1);
        let least = (groups * (units / kv_heads)).max(SECTION_TILES.div_ceil(tiles.max(1)));
        let section = (batch * units).div_ceil((batch * units / least).max(1));
        let [batch, heads, kv_heads, queries, keys, dim, before, after, padded_queries] =
            [batch, heads, kv_heads, queries, keys, dim, before, after, self.padded_queries()]
                .map(|len| len as u32);
        let [units, tiles, tile_rows, splits, section] =
            [units, tiles, tile_rows, splits, section].map(|len| len as u32);
        Params::of(move |args| {
            let [q, k, v, dy, y, dq, dk, dv] = self.tensors.map(|tensor| Heads::param(tensor, args));
            let [lse, key_ranges, sinks, dsinks] =
                [slots.lse, slots.key_ranges, slots.sinks, slots.dsinks].map(|slot| args.address(slot));
            let [partials, statistics, readers] =
                [0, 0, self.statistics_bytes()].map(|offset| args.scratch(offset));
            let scale = sizes.scale(args.scalar(slots.scale).into()) as f32;
            // A greater cap changes no score, and would overflow.
            let softcap = if self.has_softcap { args.scalar(slots.softcap).min(1e30) } else { 0.0 };
            fields! {
                q, k, v, dy, y, dq, dk, dv, lse, key_ranges, sinks, dsinks, partials, statistics, readers,
                batch, heads, kv_heads, queries, keys, dim, before, after, padded_queries,
                units, tiles, tile_rows, splits, section, sinks_are_f32: self.sinks_are_f32, scale, softcap,
            }
        })
    }
}
