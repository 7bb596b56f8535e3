//! The tensor-core products at sizes for which the conformance suite's oracle is too slow. Every sum is exact in f32,
//! so the results must equal the plain kernel's. These need an sm_90 card.

use std::collections::BTreeMap;
use std::sync::Arc;

use kernary_core::ops::fp6_gemm::OP;
use kernary_core::ops::{CopyInto, Fp6Gemm, Fp6Pack};
use kernary_core::policy::Overrides;
use kernary_core::{Call, DType, Device, Layout, Result, Target, Tensor};
use kernary_simt::device::Modules;
use kernary_simt::fp6_gemm::SLOTS;
use kernary_simt::{Arch, Gpu};

use super::many_rows::{self, Division};
use super::tiling::{Instruction, Tiling};
use crate::architecture::{Architecture, HOPPER};
use crate::{CudaToolchain, card};

/// The card with the limits of the named target, so that the tilings are known. Unless it `is_own`, it has the order
/// and the lack of clusters of an older card.
fn hopper(test: &str, is_own: bool) -> Option<(Device, Arch)> {
    let mut architecture = Architecture::named("sm_90").unwrap();
    if !is_own {
        (architecture.limits.fp6_in_column_order, architecture.limits.cluster_blocks) = (false, 1);
    }
    let arch = architecture.limits.clone();
    let device = card::hopper(|context| {
        crate::kernels("cuda:0", architecture, Some(context), &Overrides::new()).unwrap()
    });
    Some((device.inspect_err(|reason| card::skip(test, reason)).ok()?, arch))
}

/// Random values with a prime period, which is quicker than drawing them all.
fn noise<T: Copy>(len: usize, mut draw: impl FnMut(&mut fastrand::Rng) -> T) -> Vec<T> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    let period = Vec::from_iter((0..100_003).map(|_| draw(&mut random)));
    let mut values = period.repeat(len.div_ceil(period.len()));
    values.truncate(len);
    values
}

fn check(
    device: &Device,
    kernel: &str,
    [m, n, k]: [usize; 3],
    [dtype, format]: [DType; 2],
    is_mx: bool,
) -> Result<()> {
    let converted = |from: &Tensor, dtype| -> Result<Tensor> {
        let mut to = device.zeros(Layout::new(dtype, from.shape())?)?;
        device.run(CopyInto::new(from, &mut to)).map(|()| to)
    };
    // Some rows' first block has a scale far below the others. It meets zeros, so that the sums stay exact.
    let blocks = k.div_ceil(32);
    let mut block_scales = noise(n * blocks, |random| random.u8(126..128));
    block_scales.iter_mut().step_by(333 * blocks).for_each(|scale| *scale = 60);
    // Sums in FP8 keep fewer bits, and so must have few terms.
    let rarity = if kernel.contains("fp8") { k / 8 } else { 1 };
    let mut x = noise(m * k, |random| f32::from(random.i8(-1..=1) * i8::from(random.usize(..rarity) == 0)));
    x.chunks_mut(k).for_each(|row| row[..32].fill(0.0));

    let x = converted(&device.upload(&x, &[m, k])?, dtype)?;
    let block_scales = device.upload(&block_scales, &[n, blocks])?;
    let scales = device.upload(&noise(n, |random| 2f32.powi(random.i32(-3..1))), &[n])?;
    let bias = device.upload(&noise(n, |random| f32::from(random.i8(..))), &[n])?;
    let bias = converted(&bias, if m % 2 == 0 { dtype } else { DType::F32 })?;
    let mut codes = device.zeros(Layout::new(format, &[n, k])?)?;
    device.write(&mut codes, &noise(n * k, |random| random.u8(..64)))?;
    let layout = if is_mx { Fp6Pack::block_scaled_layout } else { Fp6Pack::layout };
    let mut weight = device.zeros(layout(device.target(), codes.layout())?)?;
    let pack = Fp6Pack::new(&codes, &mut weight);
    device.run(if is_mx { pack.block_scales(&block_scales) } else { pack })?;

    let product = |kernel| -> Result<Vec<f32>> {
        let mut y = device.zeros(Layout::new(dtype, &[m, n])?)?;
        let gemm = match is_mx {
            true => Fp6Gemm::block_scaled(&x, &weight, &mut y),
            false => Fp6Gemm::new(&x, &weight, &scales, &mut y),
        };
        device.run(Call::from(gemm.bias(&bias)).using(kernel))?;
        device.download(&converted(&y, DType::F32)?)
    };
    let (found, expected) = (product(kernel)?, product("fp6_gemm/plain")?);
    let wrong =
        (0..m * n).find(|&at| found[at] != expected[at]).map(|at| (at / n, at % n, found[at], expected[at]));
    assert_eq!(wrong, None, "{kernel} {m}x{n}x{k}, {dtype} by {format}, block scales: {is_mx}");
    Ok(())
}

fn check_each(device: &Device, kernel: &str, sizes: impl IntoIterator<Item = [usize; 3]>) {
    let variants = [DType::F16, DType::Bf16].map(|dtype| [(dtype, false), (dtype, true)]);
    std::thread::scope(|scope| {
        for (turn, size) in sizes.into_iter().enumerate() {
            scope.spawn(move || {
                for &(dtype, is_mx) in variants.as_flattened() {
                    check(device, kernel, size, [dtype, DType::FP6[turn % 2]], is_mx).unwrap();
                }
            });
        }
    });
}

/// The smallest problem of each block and split that some problem takes.
fn sizes_of_each_tiling(arch: &Arch, instruction: Instruction) -> Vec<[usize; 3]> {
    let mut sizes = Vec::new();
    for m in [1, 9, 17, 33, 65, 129, 257, 513] {
        for n in [40, 577, 1000, 2048, 4400, 8192, 11008, 14336, 28672] {
            sizes.extend([264, 1024, 3080, 8192, 16384].map(|k| [m, n, k]));
        }
    }
    sizes.sort_by_key(|size| std::cmp::Reverse(size.iter().product::<usize>()));
    let by_tiling = BTreeMap::from_iter(sizes.into_iter().map(|size| {
        let Tiling { block, tokens, split_k, .. } = Tiling::best(arch, HOPPER, instruction, size);
        ([block.warps, block.tiles, block.teams, tokens, split_k.min(2)], size)
    }));
    by_tiling.into_values().collect()
}

#[test]
fn every_tiling_of_wgmma_gives_the_plain_kernels_result() {
    let Some((device, arch)) = hopper("the tilings of wgmma", true) else { return };
    let sizes = sizes_of_each_tiling(&arch, Instruction::Wgmma);
    let several_tiles_a_block = [[64, 70001, 1024], [1100, 9000, 1160], [20000, 200, 1024]];
    check_each(&device, "fp6_gemm/wgmma", sizes.into_iter().chain(several_tiles_a_block));
}

/// On four multiprocessors, so that blocks take several output tiles at a size that suits compute-sanitizer. In the
/// second size, half of a cluster has no rows.
#[test]
fn every_division_of_many_rows_gives_the_plain_kernels_result() {
    const SIZES: [[usize; 3]; 2] = [[530, 1000, 656], [65, 8, 48]];
    let divisions = [false, true].into_iter().flat_map(|in_fp8| Division::all(SIZES[0], in_fp8));
    let name = |turn, division: Division| {
        format!("fp6_gemm/{}_{turn}", if division.in_fp8 { "fp8" } else { "wide" })
    };
    let named = Vec::from_iter(divisions.enumerate().map(|(turn, it)| (&*name(turn, it).leak(), it)));
    let device = card::hopper(|context| {
        let toolchain = CudaToolchain { capability: HOPPER, flags: Vec::new() };
        let driver = Arc::new(Modules::new(toolchain, Some(Arc::clone(&context))));
        let arch = Arch { multiprocessors: 4, ..Architecture::named("sm_90").unwrap().limits };
        let gpu = Gpu { arch: Arc::new(arch), driver };
        let forced = named.iter().map(|&(name, division)| {
            let context = Arc::clone(&context);
            gpu.kernel(name, &OP, SLOTS, move |arch, p| {
                let product = super::product(arch, p)?;
                many_rows::recipe(
                    arch,
                    product,
                    Division { size: product.size(), ..division },
                    Some(Arc::clone(&context)),
                )
            })
        });
        Target::new("cuda:0", forced.chain(kernary_simt::kernels(&gpu)).collect())
    });
    let Ok(device) = &device.inspect_err(|reason| card::skip("the divisions of many rows", reason)) else {
        return;
    };
    std::thread::scope(|scope| {
        for (turn, &(name, _)) in named.iter().enumerate() {
            let dtypes = [[DType::F16, DType::Bf16][turn / 2 % 2], DType::FP6[turn / 4 % 2]];
            scope.spawn(move || SIZES.map(|size| check(device, name, size, dtypes, turn % 3 > 0).unwrap()));
        }
    });
}

#[test]
fn every_tiling_of_mma_gives_the_plain_kernels_result() {
    for is_own in [false, true] {
        let Some((device, arch)) = hopper("the tilings of mma", is_own) else { return };
        check_each(
            &device,
            "fp6_gemm/mma",
            sizes_of_each_tiling(&arch, Instruction::Mma).into_iter().chain([[5, 1001, 2051]]),
        );
    }
}

/// The last two need several chunks of channels.
#[test]
fn cublaslt_gives_the_plain_kernels_result_in_either_order() {
    for is_own in [false, true] {
        let Some((device, _)) = hopper("a widened weight in either order", is_own) else { return };
        check_each(&device, "fp6_gemm/cublaslt", [[497, 1008, 2056], [530, 9008, 8192], [3000, 12016, 264]]);
    }
}
