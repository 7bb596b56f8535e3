//! The part of the portable FP6 packing that unpacking does not show: each row's range of block scales.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use kernary_core::ops::Fp6Pack;
use kernary_core::{DType, Device, Layout, Result};
use stand_in_setup::hip;

const N: usize = 37;
const K: usize = 300;
const BLOCKS: usize = K.div_ceil(32);

fn check_ranges(device: &Device) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    // Both zeros, and so few other codes that some blocks and some rows have none.
    let code = |_| if random.usize(..150) == 0 { random.u8(..64) } else { 32 * random.u8(..2) };
    let codes = Vec::from_iter((0..N * K).map(code));
    let scales = Vec::from_iter((0..N * BLOCKS).map(|_| random.u8(..255)));
    let range = |(codes, scales): (&[u8], &[u8])| {
        let used = codes.chunks(32).zip(scales).filter(|(codes, _)| codes.iter().any(|code| code % 32 != 0));
        let used = used.map(|(_, &scale)| scale);
        [used.clone().max().unwrap_or(0), used.min().unwrap_or(0), 0, 0]
    };
    let mut expected = Vec::from_iter(codes.chunks(K).zip(scales.chunks(BLOCKS)).flat_map(range));
    expected.resize(N.next_multiple_of(16) * 4, 0);

    let mut unpacked = device.zeros(Layout::new(DType::E2m3, &[N, K])?)?;
    device.write(&mut unpacked, &codes)?;
    let mut packed = device.zeros(Fp6Pack::block_scaled_layout(device.target(), unpacked.layout())?)?;
    device.run(Fp6Pack::new(&unpacked, &mut packed).block_scales(&device.upload(&scales, &[N, BLOCKS])?))?;
    let start = packed.layout().span_bytes() - expected.len();
    let words = packed.view().reinterpret(start, Layout::new(DType::U8, &[expected.len()])?)?;
    assert_eq!(device.download::<u8>(words)?, expected);
    Ok(())
}

#[test]
#[ignore = "needs g++"]
fn ranges_leave_out_blocks_of_zeros() {
    for target in hip::TARGETS {
        let stand_in = hip::stand_in(target, false).with("KERNARY_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
        stand_in.run(|| check_ranges(&kernary_rocm::open(0).unwrap()).unwrap());
    }
}
