//! [`Fp6Dequantize`] and its slots.

use super::{CopyInto, Fp6Unpack, fp6_gemm, fp6_pack};
use crate::backend::Problem;
use crate::{DType, Program, Result, op};

/// The values of a packed weight: each code times its scale, rounded once.
#[op("fp6_dequantize", check, program)]
pub struct Fp6Dequantize {
    /// A packed weight, `[N, K]`.
    #[slot(packed)]
    packed: Input,
    /// The result, `[N, K]` of T.
    #[slot(floats, shape(All(packed)))]
    weight: Output,
    /// A scale for each row, `[N]` of f32. Unset if, and only if, `packed` holds block scales.
    scales: Option<Input>,
}

fn check(p: &Problem) -> Result<()> {
    fp6_gemm::check_scales(p, SCALES, PACKED)
}

mod values {
    use crate::op;
    use crate::ops::norm_formulas::times;

    #[op("fp6_values", formula)]
    pub(crate) struct Values {
        #[slot(rows, dtypes(E3m2, E2m3))]
        codes: Input,
        #[slot(floats, shape(All(codes)))]
        weight: Output,
        #[slot(per_row(codes))]
        scales: Option<Input>,
        /// That of its block, for each code.
        #[slot(dtypes(U8), shape(All(codes)))]
        block_scales: Option<Input>,
    }

    /// A power of two is applied bit by bit, which is exact on every backend.
    fn formula(op: Terms<'_>) {
        let mut value = times(op.codes, op.scales);
        if let Some(byte) = op.block_scales {
            let (shrinks, mut left) = (byte.less(127.0), (byte - 127.0).abs());
            for step in [64f64, 32.0, 16.0, 8.0, 4.0, 2.0, 1.0] {
                let stays = left.less(step);
                value = stays.select(value, value * shrinks.select((-step).exp2(), step.exp2()));
                left = stays.select(left, left - step);
            }
        }
        op.weight.set(value);
    }
}

fn program(p: &mut Program<'_>) -> Result<()> {
    let ([packed, weight], scales) = (p.tensors([PACKED, WEIGHT])?, p.optional(SCALES)?);
    let (n, k) = (weight.shape()[0], weight.shape()[1]);
    let codes = p.temporary("codes", packed.dtype(), &[n, k])?;
    let (unpack, values) = (Fp6Unpack::new(packed, codes), values::Values::new(codes, weight));
    if let Some(scales) = scales {
        p.step(unpack);
        p.step(values.scales(scales));
        return Ok(());
    }
    let blocks = k.div_ceil(fp6_pack::BLOCK);
    let bytes = p.temporary("block scales", DType::U8, &[n, blocks])?;
    let spread = p.temporary("spread scales", DType::U8, &[n, blocks, fp6_pack::BLOCK])?;
    p.step(unpack.block_scales(bytes));
    p.step(CopyInto::new(bytes.reshape(&[n, blocks, 1])?.broadcast(spread.shape())?, spread));
    p.step(values.block_scales(spread.reshape(&[n, blocks * fp6_pack::BLOCK])?.narrow(1, 0, k)?));
    Ok(())
}
