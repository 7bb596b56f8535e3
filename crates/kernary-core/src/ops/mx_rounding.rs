//! Rounding activations to an OCP MX format, and back to their dtype.

use super::fp6_pack::BLOCK;
use super::{CopyInto, Fill, ScaleRule};
use crate::{DType, Program, Result, Variable};

choices! {
    /// The elements of an OCP MX format, in which each 32 values of a row share a power of two.
    pub enum ActivationFormat {
        /// The activations stay as they are.
        None = "none",
        /// MXFP6 with three bits of mantissa.
        E2m3 = "e2m3",
        /// MXFP6 with two.
        E3m2 = "e3m2",
        /// MXFP8 with three.
        E4m3 = "e4m3",
        /// MXFP8 with two.
        E5m2 = "e5m2",
    }
}

impl ActivationFormat {
    /// The dtype of its elements.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::None => None,
            Self::E2m3 => Some(DType::E2m3),
            Self::E3m2 => Some(DType::E3m2),
            Self::E4m3 => Some(DType::E4m3),
            Self::E5m2 => Some(DType::E5m2),
        }
    }
}

mod blocks {
    use super::{ActivationFormat, ScaleRule};
    use crate::formula::Minifloat;
    use crate::op;

    /// Each row is a block.
    #[op("mx_round", formula)]
    pub(crate) struct Round {
        #[slot(rows)]
        x: Input,
        #[slot(like(x))]
        y: Output,
        format: ActivationFormat,
        scale_rule: ScaleRule,
    }

    /// The scale is found bit by bit, which is exact on every backend. The steps add up to E8M0's range.
    fn formula(op: Terms<'_>) {
        const STEPS: [f64; 7] = [64.0, 32.0, 16.0, 8.0, 4.0, 2.0, 1.0];
        let Some(format) = op.format.dtype().and_then(Minifloat::of) else { return op.y.set(op.x) };
        let (greatest, limit) = (op.x.abs().row_max(), format.block_limit(op.scale_rule));
        let (mut scale, mut inverse) = (greatest.constant(1.0), greatest.constant(1.0));
        for factor in STEPS.map(f64::exp2).into_iter().chain(STEPS.map(|step| (-step).exp2())) {
            let next = greatest * inverse * factor.recip();
            let moves = if factor > 1.0 { !next.less(limit / 2.0) } else { next.less(limit) };
            scale = moves.select(scale * factor, scale);
            inverse = moves.select(inverse * factor.recip(), inverse);
        }
        let rounded = format.nearest(op.x * inverse) * scale;
        op.y.set(greatest.greater(f64::from(f32::MAX)).select(f64::NAN, rounded));
    }
}

/// Adds the steps that round the rows of `x`, and gives the result. A short last block is padded with zeros.
pub(super) fn round(
    p: &mut Program<'_>,
    mut x: Variable,
    format: ActivationFormat,
    rule: ScaleRule,
) -> Result<Variable> {
    let (last, mut shape) = (x.shape().len() - 1, x.shape().to_vec());
    let width = shape[last];
    shape[last] = width.next_multiple_of(BLOCK);
    if shape[last] != width || !x.layout().is_contiguous() {
        let padded = p.temporary("padded", x.dtype(), &shape)?;
        if shape[last] != width {
            p.step(Fill::new(padded, 0.0));
        }
        p.step(CopyInto::new(x, padded.narrow(last, 0, width)?));
        x = padded;
    }
    let (rounded, blocks) = (p.temporary("rounded", x.dtype(), &shape)?, [x.layout().len() / BLOCK, BLOCK]);
    p.step(
        blocks::Round::new(x.reshape(&blocks)?, rounded.reshape(&blocks)?).format(format).scale_rule(rule),
    );
    rounded.narrow(last, 0, width)
}
