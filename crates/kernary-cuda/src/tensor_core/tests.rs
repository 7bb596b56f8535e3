//! The layer's test kernels against their oracles. Without an sm_90 card they are only compiled.

use std::array::from_fn;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use kernary_core::backend::Slot;
use kernary_core::{DType, Layout, Refusal, Result, Target, bf16, f16};
use kernary_simt::device::Modules;
use kernary_simt::{Arch, Args, Gpu, Launch, Param, Params, Recipe, Source, fields};
use probe::{A, B, C, D, OP, OUT, Probe};

use super::{KERNELS, Schedule, Strided, TensorMap, fit_pipeline};
use crate::architecture::Architecture;
use crate::runtime::Context;
use crate::toolchain::CudaToolchain;
use crate::{card, nvrtc};

#[allow(dead_code, reason = "only a part of what `op` writes is needed")]
mod probe {
    use kernary_core as kernary;

    /// Bytes for a test kernel, and from it.
    #[kernary::op("probe")]
    pub struct Probe {
        a: Input,
        b: Input,
        c: Input,
        d: Input,
        out: Output,
    }
}

/// So few that every persistent block takes several tiles.
const MULTIPROCESSORS: usize = 3;

/// The named target's limits, on a small chip.
fn limits(target: &str) -> Arch {
    Arch { multiprocessors: MULTIPROCESSORS, ..Architecture::named(target).unwrap().limits }
}

/// Runs a kernel on up to four inputs and an output of `len` elements, whose bits are all set before. With no card it
/// compiles the kernel for `target`, and gives `None`.
fn run<T: Pod, P: Param>(
    target: &str,
    (source, launch): (Source, Launch),
    inputs: &[&[u8]],
    len: usize,
    params: impl Fn(&Args<'_>) -> Result<P> + Clone + Send + Sync + 'static,
) -> Option<Vec<T>> {
    let kernels = |name: &str, context: Option<Arc<Context>>| {
        let Architecture { capability, limits, .. } = Architecture::named(name).unwrap();
        let driver = Modules::new(CudaToolchain { capability, flags: Vec::new() }, context.clone());
        let gpu = Gpu { arch: Arc::new(limits), driver: Arc::new(driver) };
        let (source, params) = (source.clone(), params.clone());
        let kernel = gpu.kernel("probe/test", &OP, &[A, B, C, D, OUT], move |_, _| {
            let (context, params) = (context.clone(), params.clone());
            let params = Params::default().try_and(move |args| {
                let _entered = context.as_ref().map(|context| context.enter()).transpose()?;
                params(args)
            });
            Ok(Recipe::default().then(source.clone(), &[launch], params))
        });
        Target::new(name, vec![kernel])
    };
    let device = match card::hopper(|context| kernels("sm_90", Some(context))) {
        Ok(device) => device,
        Err(reason) => {
            let is_compiled = nvrtc::get().is_ok();
            if is_compiled {
                let any = Layout::new(DType::U8, &[1]).unwrap();
                kernels(target, None).compile(Probe::new(any, any, any, any, any)).unwrap();
            }
            let step = if is_compiled { "running" } else { "compiling and running" };
            card::skip(&format!("{step} {}", launch.entry), reason);
            return None;
        }
    };
    let upload = |bytes: &[u8]| device.upload(bytes, &[bytes.len()]).unwrap();
    let [a, b, c, d] = from_fn(|at| upload(inputs.get(at).copied().unwrap_or(&[0])));
    let mut out = upload(&vec![u8::MAX; len * size_of::<T>()]);
    device.run(Probe::new(&a, &b, &c, &d, &mut out)).unwrap();
    Some(pod_collect_to_vec(&device.download::<u8>(&out).unwrap()))
}

/// Integers from -2 to 2, which every format holds and whose sums are exact.
fn integers(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    Vec::from_iter((0..len).map(|_| f32::from(random.i8(-2..=2))))
}

/// An operand's type.
#[derive(Clone, Copy, Debug)]
enum Format {
    F16,
    Bf16,
    E4m3,
}

impl Format {
    fn define(self, source: Source) -> Source {
        match self {
            Self::F16 => source.dtype("T", DType::F16),
            Self::Bf16 => source.dtype("T", DType::Bf16),
            Self::E4m3 => source.symbol("T", "e4m3"),
        }
    }

    fn encode(self, integers: &[f32]) -> Vec<u8> {
        let bytes = |&value: &f32| match self {
            Self::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Self::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Self::E4m3 => vec![[0xc0, 0xb8, 0, 0x38, 0x40][(value + 2.0) as usize]],
        };
        integers.iter().flat_map(bytes).collect()
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn contiguous<const RANK: usize>(slot: Slot, element_bytes: usize, shape: [usize; RANK]) -> Strided<RANK> {
    Strided { slot, element_bytes, shape, strides: from_fn(|dim| shape[dim + 1..].iter().product()) }
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len());
    let is_close = |at: &usize| (found[*at] - expected[*at]).abs() <= tolerance;
    let wrong = (0..found.len()).find(|at| !is_close(at)).map(|at| (at, found[at], expected[at]));
    assert_eq!(wrong, None, "{case:?}");
}

/// An instruction, and for wgmma where A lies.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Mma,
    Registers,
    Shared,
}

fn check_product(target: &str, form: Form, format: Format, tile_n: usize, is_transposed: [bool; 2]) {
    // No size is a whole number of tiles, and the rows make more than one band.
    let [m, n, k]: [usize; 3] = [592, 272, 304];
    let (arch, a, b) = (limits(target), integers(m * k, 1), integers(n * k, 2));
    let stored = |values: &[f32], is_transposed| {
        let rows = values.len() / k;
        let transpose = Vec::from_iter((0..values.len()).map(|at| values[at % rows * k + at / rows]));
        format.encode(if is_transposed { &transpose } else { values })
    };
    let source = (format.define(KERNELS.source("test_product.cu")))
        .flag("USES_WGMMA", form != Form::Mma)
        .flag("A_IN_REGISTERS", form != Form::Shared)
        .flag("A_IS_TRANSPOSED", is_transposed[0])
        .flag("B_IS_TRANSPOSED", is_transposed[1])
        .number("TILE_N", tile_n);
    let schedule = Schedule { tiles: m.div_ceil(64) * n.div_ceil(tile_n), split_k: 1, residents: 1 };
    let launch =
        Launch { shared_bytes: arch.shared_bytes, ..schedule.launch(&arch, "test_product", 128).unwrap() };
    let inputs = [&*stored(&a, is_transposed[0]), &*stored(&b, is_transposed[1])];
    let params = move |args: &Args<'_>| {
        let [a, b, c] = [A, B, OUT].map(|slot| args.address(slot));
        Ok(fields! { a, b, c, m: m as u32, n: n as u32, k: k as u32 })
    };
    let Some(found) = run(target, (source, launch), &inputs, m * n, params) else { return };
    let expected = Vec::from_iter(a.chunks(k).flat_map(|a| b.chunks(k).map(|b| dot(a, b))));
    assert_close(&found, &expected, 0.0, (form, format, tile_n, is_transposed));
}

#[test]
fn mma_multiplies_tiles_as_they_are_and_transposed() {
    check_product("sm_80", Form::Mma, Format::F16, 64, [false, true]);
    check_product("sm_80", Form::Mma, Format::Bf16, 64, [true, false]);
    // Its instruction is newer than the oldest compiler.
    if nvrtc::get().is_ok_and(|nvrtc| nvrtc.version < kernary_simt::device::Version(12, 4)) {
        return card::skip("mma in e4m3", "it needs NVRTC 12.4");
    }
    check_product("sm_89", Form::Mma, Format::E4m3, 64, [false, false]);
}

#[test]
fn wgmma_multiplies_at_every_width_from_registers_and_from_shared_memory() {
    for (tile_n, formats, is_transposed) in [
        (16, [Format::F16, Format::E4m3], [false, false]),
        (32, [Format::Bf16, Format::F16], [true, false]),
        (64, [Format::F16, Format::Bf16], [true, true]),
        (128, [Format::E4m3, Format::Bf16], [false, false]),
        (256, [Format::Bf16, Format::F16], [false, true]),
    ] {
        for (form, format) in [Form::Registers, Form::Shared].into_iter().zip(formats) {
            check_product("sm_90", form, format, tile_n, is_transposed);
        }
    }
}

#[test]
fn a_grouped_product_gathers_its_rows_with_and_without_split_k() {
    // Some groups are empty, and one is more than a band high.
    const ENDS: [u32; 6] = [0, 130, 130, 131, 1300, 1364];
    let [groups, tokens, rows, n, k] = [ENDS.len(), 200, ENDS[5] as usize, 136, 456];
    let (x, weights) = (integers(tokens * k, 3), integers(groups * n * k, 4));
    let sources = Vec::from_iter((0..rows).map(|row| (row * 37 % tokens) as u32));
    let inputs =
        [&*Format::Bf16.encode(&x), &*Format::Bf16.encode(&weights), cast_slice(&sources), cast_slice(&ENDS)];
    let map = TensorMap::of_tiles(contiguous(B, 2, [groups, n, k]), 128).unwrap();
    let params = move |args: &Args<'_>| {
        let [x, sources, ends, y] = [A, C, D, OUT].map(|slot| args.address(slot));
        Ok(
            fields! { weights: map.encode(args)?, x, sources, ends, y, groups: groups as u32, n: n as u32, k: k as u32 },
        )
    };
    for split_k in [1, 4] {
        let (arch, tiles) = (limits("sm_90"), (rows / 128 + groups) * n.div_ceil(128));
        let (stages, shared_bytes) = fit_pipeline(&arch, 1, 2 * 128 * 128, 0);
        let source = KERNELS.source("test_grouped.cu").number("SPLIT", split_k).number("STAGES", stages);
        let launch = Schedule { tiles, split_k, residents: 1 }.launch(&arch, "test_grouped", 384).unwrap();
        let kernel = (source, Launch { shared_bytes, ..launch });
        let Some(found) = run("sm_90", kernel, &inputs, rows * n, params) else { continue };
        let expected = sources.iter().zip(0..).flat_map(|(&source, row)| {
            let (x, group) = (&x[source as usize * k..][..k], ENDS.partition_point(|&end| end <= row));
            weights[group * n * k..][..n * k].chunks(k).map(|weight| dot(x, weight))
        });
        assert_close(&found, &Vec::from_iter(expected), 0.0, split_k);
    }
}

#[test]
fn attention_chains_two_products_and_stores_by_tma() {
    let [batches, heads, queries, keys, width] = [2, 3, 100, 200, 128];
    let (arch, scale) = (limits("sm_90"), (width as f32).sqrt().recip());
    let [q, k, v] =
        [(queries, 5), (keys, 6), (keys, 7)].map(|(len, seed)| integers(batches * len * heads * width, seed));
    // In memory, heads lie within positions.
    let maps =
        [(A, queries, 64), (B, keys, 64), (C, keys, 64), (OUT, queries, 16)].map(|(slot, len, rows)| {
            let (shape, strides) =
                ([batches, heads, len, width], [len * heads * width, width, heads * width, 1]);
            TensorMap::of_tiles(Strided { slot, element_bytes: 2, shape, strides }, rows).unwrap()
        });
    let params = move |args: &Args<'_>| {
        let [q, k, v, out] = maps.map(|map| map.encode(args));
        let [batches, heads, queries, keys] = [batches, heads, queries, keys].map(|len| len as u32);
        Ok(fields! { q: q?, k: k?, v: v?, out: out?, batches, heads, queries, keys, scale })
    };
    let source = Format::F16.define(KERNELS.source("test_attention.cu")).number("HEAD_WIDTH", width);
    let schedule = Schedule { tiles: queries.div_ceil(64) * batches * heads, split_k: 1, residents: 1 };
    let launch =
        Launch { shared_bytes: arch.shared_bytes, ..schedule.launch(&arch, "test_attention", 160).unwrap() };
    let inputs = [&q, &k, &v].map(|values| Format::F16.encode(values));
    let inputs = inputs.each_ref().map(Vec::as_slice);
    let Some(found) = run::<u16, _>("sm_90", (source, launch), &inputs, q.len(), params) else { return };

    let expected = q.chunks(width).enumerate().flat_map(|(row, q)| {
        let start = |key: usize| ((row / (queries * heads) * keys + key) * heads + row % heads) * width;
        let weights = Vec::from_iter((0..keys).map(|key| f64::from(dot(q, &k[start(key)..]) * scale).exp()));
        let sum = |column| (0..keys).map(|key| weights[key] * f64::from(v[start(key) + column])).sum::<f64>();
        Vec::from_iter((0..width).map(|column| (sum(column) / weights.iter().sum::<f64>()) as f32))
    });
    let found = Vec::from_iter(found.into_iter().map(|bits| f16::from_bits(bits).to_f32()));
    // Values are up to 2, and both the weights and the result are rounded to f16.
    assert_close(&found, &Vec::from_iter(expected), 2.0 * f16::EPSILON.to_f32(), "attention");
}

/// The box passes the end of its source, and lands elsewhere in a tensor of the same shape.
fn check_boxes<const RANK: usize>() {
    let last = |all: [usize; 5]| -> [usize; RANK] { from_fn(|dim| all[5 - RANK + dim]) };
    let (shape, box_shape) = (last([3, 4, 5, 6, 20]), last([2, 2, 3, 2, 8]));
    let (from_at, to_at) = (last([1, 3, 0, 2, 16]), last([0, 1, 2, 3, 4]));
    let [from, to] = [A, OUT].map(|slot| TensorMap::of_boxes(contiguous(slot, 4, shape), box_shape).unwrap());
    let (len, strides) = (shape.iter().product(), contiguous(A, 4, shape).strides);
    let values = Vec::from_iter(1..=len as u32);
    let source = (KERNELS.source("test_boxes.cu").number("DIMENSIONS", RANK))
        .number("BOX_BYTES", 4 * box_shape.iter().product::<usize>());
    let params = move |args: &Args<'_>| {
        let [from_at, to_at] = [from_at, to_at].map(|at| at.map(|index| index as u32));
        Ok(fields! { from: from.encode(args)?, to: to.encode(args)?, from_at, to_at })
    };
    let kernel = (source, Launch::new("test_boxes", 1, 1));
    let Some(found) = run::<u32, _>("sm_90", kernel, &[cast_slice(&values)], len, params) else { return };
    let expected = (0..len).map(|at| {
        let in_box: [usize; RANK] = from_fn(|dim| (at / strides[dim] % shape[dim]).wrapping_sub(to_at[dim]));
        if (0..RANK).any(|dim| in_box[dim] >= box_shape[dim]) {
            u32::MAX
        } else if (0..RANK).any(|dim| from_at[dim] + in_box[dim] >= shape[dim]) {
            0
        } else {
            values[(0..RANK).map(|dim| (from_at[dim] + in_box[dim]) * strides[dim]).sum::<usize>()]
        }
    });
    assert_eq!(found, Vec::from_iter(expected), "rank {RANK}");
}

#[test]
fn tma_copies_boxes_of_every_rank() {
    for check in [check_boxes::<1>, check_boxes::<2>, check_boxes::<3>, check_boxes::<4>, check_boxes::<5>] {
        check();
    }
}

#[test]
fn a_tensor_that_tma_cannot_address_is_refused() {
    let refusal = |shape, strides| -> Option<Refusal> {
        TensorMap::of_tiles(Strided { slot: A, element_bytes: 2, shape, strides }, 8).err()
    };
    assert!(refusal([4, 64], [72, 1]).is_none());
    for (shape, strides, reason) in [
        ([0, 64], [64, 1], "got [0, 64]"),
        ([1 << 31, 64], [64, 1], "from 1 to 2147483647"),
        ([4, 64], [68, 1], "got strides [68, 1]"),
        ([4, 64], [128, 2], "dense rows of `a`"),
        ([4, 64], [1 << 39, 1], "below 1099511627776"),
    ] {
        let found = refusal(shape, strides).expect("a refusal").to_string();
        assert!(found.contains(reason), "{found}");
    }
}
