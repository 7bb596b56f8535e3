//! What the passes and forms of each norm share.

use super::Casting;
use crate::DType;
use crate::formula::{Float, Out};

fn inverse_rms<'f>(x: Float<'f>, eps: Float<'f>) -> Float<'f> {
    (x.square().row_mean() + eps).rsqrt()
}

pub(super) fn times<'f>(value: Float<'f>, gain: Option<Float<'f>>) -> Float<'f> {
    gain.map_or(value, |gain| value * gain)
}

/// Rows brought to a mean square of 1.
pub(super) struct Rms<'f> {
    rho: Float<'f>,
    unit: Float<'f>,
    gain: Option<Float<'f>>,
    /// What `unit` is rounded to before it meets the gain.
    cast: DType,
}

impl<'f> Rms<'f> {
    pub fn new(
        x: Float<'f>,
        eps: Float<'f>,
        weight: Option<Float<'f>>,
        offset: Float<'f>,
        casting: Casting,
        dtype: DType,
    ) -> Self {
        let (rho, cast) = (inverse_rms(x, eps), if casting == Casting::Llama { dtype } else { DType::F32 });
        Self { rho, unit: x * rho, gain: weight.map(|weight| weight + offset), cast }
    }

    pub fn result(&self) -> Float<'f> {
        times(self.unit.rounded(self.cast), self.gain)
    }

    /// Sets the gradient of the weight, and returns that of the rows.
    pub fn gradient(&self, dy: Float<'f>, dweight: Out<'f>) -> Float<'f> {
        dweight.set((dy * self.unit.rounded(self.cast)).column_sum());
        let a = times(dy, self.gain);
        self.rho * (a - self.unit * (a * self.unit).row_mean())
    }
}

/// Rows brought to mean 0 and variance 1.
pub(super) struct Standardized<'f> {
    rho: Float<'f>,
    unit: Float<'f>,
    weight: Option<Float<'f>>,
}

impl<'f> Standardized<'f> {
    pub fn new(x: Float<'f>, eps: Float<'f>, weight: Option<Float<'f>>) -> Self {
        let centered = x - x.row_mean();
        let rho = inverse_rms(centered, eps);
        Self { rho, unit: centered * rho, weight }
    }

    pub fn result(&self, bias: Option<Float<'f>>) -> Float<'f> {
        bias.into_iter().fold(times(self.unit, self.weight), |y, bias| y + bias)
    }

    /// Sets the gradients of the weight and the bias, and returns that of the rows.
    pub fn gradient(&self, dy: Float<'f>, dweight: Out<'f>, dbias: Out<'f>) -> Float<'f> {
        dweight.set((dy * self.unit).column_sum());
        dbias.set(dy.column_sum());
        let a = times(dy, self.weight);
        self.rho * (a - a.row_mean() - self.unit * (a * self.unit).row_mean())
    }
}

/// What brings the cube, the square and the first power of each row to a mean square of 1.
pub(super) struct Powers<'f> {
    /// The rows times `scale`, which keeps a sixth power from overflowing.
    pub scaled: Float<'f>,
    pub scale: Float<'f>,
    /// For the powers of `scaled`.
    pub rho: [Float<'f>; 3],
}

impl<'f> Powers<'f> {
    pub fn new(x: Float<'f>, eps: Float<'f>) -> Self {
        let scale = 1.0 / x.abs().row_max().at_least(1.0);
        let scaled = x * scale;
        let powers = |u: Float<'f>| [u.square() * u, u.square(), u];
        let (of_rows, of_scale) = (powers(scaled), powers(scale));
        Self {
            scaled,
            scale,
            rho: std::array::from_fn(|k| inverse_rms(of_rows[k], eps * of_scale[k].square())),
        }
    }
}
