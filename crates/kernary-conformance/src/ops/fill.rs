use kernary_core::DType::{Bf16, F16, F32};
use kernary_core::ops::fill::*;

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, Rows, Sizes, pick, swept_rows};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::exact;
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::tensor;

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    Expected::default().near(DST, vec![exact(args.scalar(VALUE).value); args.array(DST).len()])
}

fn cases() -> Vec<Case> {
    let sizes: Sizes<'_> = &[
        (Quick, (&[4099], Dense)),
        (Quick, (&[5, 7], Ragged)),
        (Quick, (&[2, 3, 128], Padded)),
        (Full, (&[300, 4099], Shifted)),
    ];
    let special = [
        Rows::new(1, tensor(F32, &[])),
        Rows::new(2, tensor(F16, &[7, 33]).strides(&[2, 15])),
        Rows::named("pitfall-empty", Quick, tensor(F32, &[2, 0])),
        Rows::named("pitfall-32-bit-offset", Huge, tensor(Bf16, &[3, 4096]).tiled(PAST_2_POW_31)),
    ];
    let case = |rows: Rows| rows.case(&OP, DST, &[]).scalar(VALUE, pick(rows.turn, &[0.0, 0.1, -3.0, 1e5]));
    swept_rows(sizes).chain(special).map(case).collect()
}
