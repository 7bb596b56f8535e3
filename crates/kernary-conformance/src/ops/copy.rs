use kernary_core::DType::{self, Bf16, F16, F32, U8};
use kernary_core::ops::copy::*;

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, for_floats, pick};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::exact;
use crate::case::Case;
use crate::oracle::{Args, Expected, Want};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, Spec, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    match args.dtype(SRC) == args.dtype(DST) {
        true => Expected::default().want(DST, Want::Bits(args.array(SRC).clone())),
        false => Expected::default().near(DST, args.values(SRC).into_iter().map(exact).collect()),
    }
}

/// Random bits hold NaNs, infinities, subnormals and values beyond the range of the other dtype.
fn case(src: Spec, dst: Spec) -> Case {
    Case::new(&OP).tensor(SRC, if src.fill.is_some() { src } else { src.fill(Fill::Bits) }).tensor(DST, dst)
}

fn cases() -> Vec<Case> {
    let casts = for_floats(DType::FLOATS).flat_map(|(turn, from, &to)| {
        let (src, dst) = (|shape| tensor(from, shape), |shape| tensor(to, shape));
        [
            case(src(&[4099]), dst(&[4099])),
            case(
                src(&[5, 275]).placed(pick(turn, &[Padded, Ragged])),
                dst(&[5, 275]).placed(pick(turn, &[Shifted, Padded, Dense])),
            ),
            case(src(&[130, 1031]).transposed(), dst(&[1031, 130])).tier(Full),
            case(src(&[300, 4096]), dst(&[300, 4096]).placed(pick(turn, &[Dense, Padded]))).tier(Full),
        ]
    });
    let others = [DType::INDICES, DType::BYTES].concat().into_iter().flat_map(|dtype| {
        let like = |shape| tensor(dtype, shape);
        [case(like(&[1031]), like(&[1031])), case(like(&[7, 33]).offset(1), like(&[33, 7]).transposed())]
    });
    let ties = [
        1.0 + 0.5f64.powi(8),
        1.0 + 3.0 * 0.5f64.powi(8),
        1.0 + 0.5f64.powi(11),
        65519.0,
        65520.0,
        0.5f64.powi(25),
    ];
    let ties = [F16, Bf16].map(|to| case(tensor(F32, &[6]).values(&ties), tensor(to, &[6])).named("ties"));
    let rank6 = [2, 3, 1, 4, 2, 3];
    let special = [
        case(tensor(F32, &[]), tensor(F16, &[])),
        case(tensor(F32, &[2, 0]), tensor(F32, &[2, 0])).named("pitfall-empty"),
        case(tensor(Bf16, &[5, 128]).strides(&[0, 1]), tensor(Bf16, &[5, 128])).named("broadcast"),
        case(tensor(F32, &[5, 7]).strides(&[0, 0]), tensor(Bf16, &[5, 7]).strides(&[20, 2]))
            .named("broadcast"),
        case(tensor(F16, &rank6).strides(&[1, 2, 99, 7, 100, 30]), tensor(F32, &rank6).placed(Ragged)),
        case(tensor(U8, &[81920, 4]).placed(Ragged), tensor(U8, &[81920, 4]))
            .named("pitfall-many-rows")
            .tier(Full),
    ];
    let huge = [(Bf16, Bf16, Huge), (Bf16, F32, Huge), (F32, F16, Quick)].map(|(from, to, tier)| {
        let case = case(tensor(from, &[3, 4096]), tensor(to, &[3, 4096])).tier(tier);
        match tier {
            Huge => case.tiled(&[SRC, DST], PAST_2_POW_31).named("pitfall-32-bit-offset"),
            _ => case.tiled(&[SRC, DST], 20),
        }
    });
    casts.chain(others).chain(ties).chain(special).chain(huge).collect()
}
