//! [`Rescale`] and its slots.

use super::CopyInto;
use crate::{Program, Result, op};

/// Multiplies a tensor in place by a number on the device, as a gradient that was made early needs.
///
/// Mostly that number is 1, and then the GPU kernel moves no data.
#[op("rescale", program)]
pub struct Rescale {
    /// The tensor, `[.., n]` of T.
    #[slot(rows)]
    x: Update,
    /// One f32.
    #[slot(single)]
    factor: Input,
}

mod scaled {
    #[crate::op("scaled", formula)]
    pub(crate) struct Scaled {
        #[slot(rows)]
        x: Input,
        #[slot(single)]
        factor: Input,
        #[slot(like(x))]
        y: Output,
    }

    fn formula(op: Terms<'_>) {
        op.y.set(op.x * op.factor);
    }
}

/// A formula updates nothing, so the rows pass through scratch, so many elements at a time or in this many chunks.
const CHUNK: usize = 1 << 20;
const MOST_CHUNKS: usize = 64;

fn program(p: &mut Program<'_>) -> Result<()> {
    let (rows, [x, factor]) = (p.problem().rows(X)?, p.tensors([X, FACTOR])?);
    let x = x.reshape(&[rows.count, rows.width])?;
    let height = CHUNK.div_ceil(rows.width.max(1)).max(rows.count.div_ceil(MOST_CHUNKS));
    for start in (0..rows.count).step_by(height) {
        let chunk = x.narrow(0, start, height.min(rows.count - start))?;
        let y = p.temporary("scaled", x.dtype(), chunk.shape())?;
        p.step(scaled::Scaled::new(chunk, factor, y));
        p.step(CopyInto::new(y, chunk));
    }
    Ok(())
}
