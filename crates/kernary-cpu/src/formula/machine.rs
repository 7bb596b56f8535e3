//! Elementwise programs.
//!
//! A program runs on one *strip* of a few vectors at a time. The last result stays in registers for the next
//! instruction, so a chain of operations touches the cache only for its other operands, and choosing each instruction
//! overlaps the arithmetic of the one before.

use bytemuck::{Pod, Zeroable};

use crate::float::Float;
use crate::prefetch::Ahead;
use crate::simd::math::{abs, exp, ln, tanh};
use crate::simd::{LANES, Vector, vectorized};

/// The vectors in a strip.
const VECTORS: usize = 8;
/// The elements in a strip.
pub(super) const STRIP: usize = VECTORS * LANES;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Strip([[f32; LANES]; VECTORS]);

/// Where a value is in the arena.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Place {
    /// Its first strip.
    pub(super) start: u32,
    /// All ones if it has a strip for each of the tile's, and 0 if one serves for all.
    pub(super) step_mask: u32,
}

impl Place {
    #[inline(always)]
    fn strip(self, at: u32) -> usize {
        self.start.wrapping_add(at & self.step_mask) as usize
    }
}

/// Of the operands `a` to `d`. A mask is 1 or 0.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Function {
    Copy,
    Neg,
    Abs,
    Square,
    Sqrt,
    Rsqrt,
    Recip,
    Exp,
    Log,
    Tanh,
    RoundToF16,
    RoundToBf16,
    IsNan,
    Not,
    Add,
    Sub,
    Mul,
    Div,
    Less,
    Greater,
    Equal,
    And,
    Or,
    /// `a·b + c`.
    MulAdd,
    /// `b` where `a` holds, and `c` elsewhere.
    Select,
    /// `c` where `a < b`, and `d` elsewhere.
    IfLess,
    /// `c` where `a == b`, and `d` elsewhere.
    IfEqual,
}

impl Function {
    /// What gives the same result with `a` and `b` exchanged.
    pub(super) fn mirrored(self) -> Option<Self> {
        match self {
            Self::Add | Self::Mul | Self::MulAdd | Self::Equal | Self::IfEqual | Self::And | Self::Or => {
                Some(self)
            }
            Self::Less => Some(Self::Greater),
            _ => None,
        }
    }
}

pub(super) struct Instruction {
    pub(super) function: Function,
    /// Whether `a` is the last instruction's result, and so has no need of a place.
    pub(super) is_chained: bool,
    pub(super) operands: [Place; 4],
    /// Where the result is kept, if more than the next instruction needs it.
    pub(super) result: Option<Place>,
}

vectorized! {
    /// Runs `program` on the first `len` elements of a tile, and perhaps a few more, and asks for as many elements from each of `ahead`.
    pub(super) fn run(program: &[Instruction], len: usize, ahead: &mut [Ahead], arena: &mut [Strip]) {
        // Where registers are few, a strip is taken in parts.
        const HELD: usize = if V::HELD < VECTORS { V::HELD } else { VECTORS };
        let (zero, one) = (V::zero(), V::splat(1.0));
        let mut last = [zero; HELD];
        for first in (0..len.div_ceil(LANES)).step_by(HELD) {
            let (at, part) = ((first / VECTORS) as u32, first % VECTORS / HELD);
            for ahead in &mut *ahead {
                (0..HELD).for_each(|_| ahead.fetch());
            }
            for Instruction { function, is_chained, operands, result } in program {
                macro_rules! apply {
                    (|$a:pat_param $(, $other:ident = $position:literal)*| $value:expr) => {{
                        $(let $other = &arena[operands[$position].strip(at)].0.as_chunks::<HELD>().0[part];)*
                        for vector in 0..HELD {
                            let ($a, $($other),*) = (last[vector], $(V::from_array($other[vector])),*);
                            last[vector] = $value;
                        }
                    }};
                }
                // A long function's loop is not unrolled, so it goes between copies, and `last` can stay in registers.
                // In place, a function that ends by selecting its operand would end in a slow masked store.
                macro_rules! apply_long {
                    (|$a:ident| $value:expr) => {{
                        let (given, mut results) = (last, [zero; HELD]);
                        for (result, &$a) in results.iter_mut().zip(&given) {
                            *result = $value;
                        }
                        last = results;
                    }};
                }
                if !is_chained {
                    apply!(|_, a = 0| a);
                }
                match function {
                    Function::Copy => {}
                    Function::Neg => apply!(|a| a * V::splat(-1.0)),
                    Function::Abs => apply!(|a| abs(a)),
                    Function::Square => apply!(|a| a * a),
                    Function::Sqrt => apply!(|a| a.sqrt()),
                    Function::Rsqrt => apply!(|a| one / a.sqrt()),
                    Function::Recip => apply!(|a| one / a),
                    Function::Exp => apply_long!(|a| exp(a)),
                    Function::Log => apply_long!(|a| ln(a)),
                    Function::Tanh => apply_long!(|a| tanh(a).0),
                    Function::RoundToF16 => apply_long!(|a| a.round_to(Float::F16)),
                    Function::RoundToBf16 => apply_long!(|a| a.round_to(Float::Bf16)),
                    Function::IsNan => apply!(|a| a.if_equal(a, zero, one)),
                    Function::Not => apply!(|a| one - a),
                    Function::Add => apply!(|a, b = 1| a + b),
                    Function::Sub => apply!(|a, b = 1| a - b),
                    Function::Mul => apply!(|a, b = 1| a * b),
                    Function::Div => apply!(|a, b = 1| a / b),
                    Function::Less => apply!(|a, b = 1| a.if_below(b, one, zero)),
                    Function::Greater => apply!(|a, b = 1| b.if_below(a, one, zero)),
                    Function::Equal => apply!(|a, b = 1| a.if_equal(b, one, zero)),
                    Function::And => apply!(|a, b = 1| a & b),
                    Function::Or => apply!(|a, b = 1| a | b),
                    Function::MulAdd => apply!(|a, b = 1, c = 2| a.mul_add(b, c)),
                    Function::Select => apply!(|a, b = 1, c = 2| zero.if_below(a, b, c)),
                    Function::IfLess => apply!(|a, b = 1, c = 2, d = 3| a.if_below(b, c, d)),
                    Function::IfEqual => apply!(|a, b = 1, c = 2, d = 3| a.if_equal(b, c, d)),
                }
                if let Some(result) = result {
                    let strip = &mut arena[result.strip(at)].0.as_chunks_mut::<HELD>().0[part];
                    for vector in 0..HELD {
                        strip[vector] = last[vector].to_array();
                    }
                }
            }
        }
    }
}
