use kernary_core::DType::{self, Bf16, E2m3, F32};
use kernary_core::ops::fp6_dequantize::*;
use kernary_core::ops::fp6_pack::BLOCK;

use super::OpSuite;
use super::fp6::{PAST_2_POW_32_PACKED, code_values, codes, scale_value};
use super::shapes::{for_floats, pick};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::exact;
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::Place::{Dense, Padded};
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let ((n, k), values) = (args.rows(WEIGHT), code_values(args.dtype(PACKED)));
    let ([codes, block_scales], scales) = (args.array(PACKED).split_at(k), args.values_or(SCALES, 1.0, n));
    let value = |at: usize| {
        let code = values[usize::from(codes.bytes[at] % 64)];
        match block_scales.bytes.get(at / k * block_scales.shape[1] + at % k / BLOCK) {
            Some(&byte) => exact(code * scale_value(byte)),
            None => exact(code) * scales[at / k],
        }
    };
    Expected::default().near(WEIGHT, (0..n * k).map(value).collect())
}

fn cases() -> Vec<Case> {
    let case = |dtype, format, shape: [usize; 2], scales: Option<Fill>| {
        let case = Case::new(&OP).tensor(WEIGHT, tensor(dtype, &shape));
        match scales {
            Some(scales) => case.tensor(PACKED, codes(format, shape).packed_with(scales)),
            None => (case.tensor(PACKED, codes(format, shape).packed()))
                .tensor(SCALES, tensor(F32, &shape[..1]).uniform(0.001, 0.02)),
        }
    };
    let sizes = [
        (Quick, [37, 136], Dense),
        (Quick, [5, 70], Padded),
        (Quick, [0, 64], Dense),
        (Full, [3, 0], Dense),
        (Full, [100, 3424], Dense),
    ];
    let sized = for_floats(&sizes).flat_map(|(turn, dtype, &(tier, shape, place))| {
        [None, Some(Fill::Uniform(117.0, 135.0))].map(|scales| {
            case(dtype, pick(turn, DType::FP6), shape, scales)
                .map(WEIGHT, |weight| weight.placed(place))
                .tier(tier)
        })
    });
    let far = DType::FP6.iter().map(|&format| {
        case(Bf16, format, [16, 512], Some(Fill::Uniform(5.0, 250.0))).named("extreme-scales")
    });
    let huge = case(Bf16, E2m3, [3, 4096], None).tiled(OP.slots(), PAST_2_POW_32_PACKED);
    sized.chain(far).chain([huge.named("pitfall-32-bit-offset").tier(Huge)]).collect()
}
