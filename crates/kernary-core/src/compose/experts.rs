//! The two passes of a mixture of experts, over a row for each choice in the order of the experts.

use super::program::or_refusal;
use super::{Program, Variable};
use crate::DType::{F32, I32};
use crate::backend::{OpDef, Slot};
use crate::ops::experts::Sizes;
use crate::ops::{
    Add, CopyInto, ExpertRouting, Fill, Fp6GroupedGemm, GateLayout, GatedActivation, GatedActivationBackward,
    GatherSum, GroupedGemm, GroupedOuter, families, fp6_grouped_gemm, gated_activation,
    gated_activation_backward, grouped_gemm, grouped_outer,
};
use crate::{DType, Result};

/// Tensor cores read rows of whole 16 bytes, so a column is given to them so many times over.
const COLUMN_COPIES: usize = 8;

/// A factor of a grouped product: a matrix, and the rows to take from it unless it has one for each choice.
type Factor = (Variable, Option<Variable>);

struct Layer<'s, 'p> {
    steps: &'s mut Program<'p>,
    gate: GateLayout,
    dtype: DType,
    /// The width of an expert's activations, and of its first layer's outputs.
    inner: usize,
    outputs: usize,
    /// The lists of [`ExpertRouting`].
    ends: Variable,
    choices: Variable,
    tokens: Variable,
    places: Variable,
}

impl<'s, 'p> Layer<'s, 'p> {
    fn route(steps: &'s mut Program<'p>) -> Result<Self> {
        let (p, slots) = (steps.problem(), families::Experts::of(steps.problem().op()));
        p.require_contiguous(&[slots.top_k_index, slots.top_k_weights, slots.hidden])?;
        let ([x, index], Sizes { experts, outputs, inner }) =
            (steps.tensors([slots.x, slots.top_k_index])?, Sizes::of(p));
        let ends = steps.temporary("ends", I32, &[experts])?;
        let choices = steps.temporary("choices", I32, &[index.layout().len()])?;
        let tokens = steps.temporary("tokens", I32, choices.shape())?;
        let places = steps.temporary("places", I32, index.shape())?;
        steps.step(ExpertRouting::new(index, ends, choices, tokens, places));
        let gate = GateLayout::of(p, slots.gate);
        Ok(Self { steps, gate, dtype: x.dtype(), inner, outputs, ends, choices, tokens, places })
    }

    fn rows(&self) -> usize {
        self.choices.layout().len()
    }

    /// A temporary with a row for each choice.
    fn sorted(&mut self, name: &'static str, dtype: DType, width: usize) -> Result<Variable> {
        self.steps.temporary(name, dtype, &[self.rows(), width])
    }

    fn column(&self, tensor: Variable) -> Result<Variable> {
        tensor.reshape(&[self.rows(), 1])
    }

    /// The gate and what it multiplies.
    fn halves(&self, hidden: Variable) -> Result<(Variable, Option<Variable>)> {
        let up = (self.gate != GateLayout::None).then(|| hidden.narrow(1, self.inner, self.inner));
        Ok((hidden.narrow(1, 0, self.inner)?, up.transpose()?))
    }

    /// Views of a matrix with the gate's half first and of an interleaved one, in which their elements correspond.
    fn paired(&self, halves: Variable, interleaved: Variable) -> Result<[Variable; 2]> {
        let pairs = interleaved.reshape(&[self.rows(), self.inner, 2])?;
        Ok([halves.reshape(&[self.rows(), 2, self.inner])?, pairs.transpose(1, 2)?])
    }

    /// The pairs of slots that pass the gate's options to a call of `op`.
    fn gate_options(&self, op: &OpDef) -> impl Iterator<Item = (Slot, Slot)> + use<> {
        let [to, from] = [op, self.steps.problem().op()].map(|op| {
            let &families::Gating { activation, limit, alpha, up_offset, clamp_activation } =
                families::Gating::of(op);
            [activation, limit, alpha, up_offset, clamp_activation]
        });
        to.into_iter().zip(from)
    }

    fn multiply(&mut self, (a, rows): Factor, b: Variable, bias: Option<Variable>, c: Variable) {
        self.steps
            .step(GroupedGemm::new(a, b, self.ends, c))
            .set(grouped_gemm::A_ROWS, rows)
            .set(grouped_gemm::BIAS, bias);
    }

    /// One of the experts' layers, whose weight may be in FP6.
    fn project(&mut self, (a, rows): Factor, [weight, scales, bias]: [Slot; 3], c: Variable) -> Result<()> {
        let ([weight], bias) = (self.steps.tensors([weight])?, self.steps.optional(bias)?);
        if weight.layout().packing().is_none() {
            self.multiply((a, rows), weight.transpose(1, 2)?, bias, c);
        } else {
            self.steps
                .step(Fp6GroupedGemm::new(a, weight, self.ends, c))
                .pass(fp6_grouped_gemm::SCALES, scales)
                .set(fp6_grouped_gemm::A_ROWS, rows)
                .set(fp6_grouped_gemm::BIAS, bias);
        }
        Ok(())
    }

    /// `c = aᵀ · b` for each expert, the way round that writes along the rows of `c` in memory.
    fn outer(&mut self, a: Factor, b: Factor, c: Variable) -> Result<()> {
        let is_transposed = c.layout().strides()[2] != 1;
        let ((a, a_rows), (b, b_rows), c) =
            if is_transposed { (b, a, c.transpose(1, 2)?) } else { (a, b, c) };
        let step = self.steps.step(GroupedOuter::new(a, b, self.ends, c));
        step.set(grouped_outer::A_ROWS, a_rows).set(grouped_outer::B_ROWS, b_rows);
        Ok(())
    }

    /// Each expert's sum of `rows`, times any `weights`.
    fn sum_rows(&mut self, rows: Factor, weights: Option<Variable>, sums: Variable) -> Result<()> {
        let factors = self.sorted("factors", self.dtype, COLUMN_COPIES)?;
        match weights {
            Some(weights) => self.steps.step(CopyInto::new(weights.broadcast(factors.shape())?, factors)),
            None => self.steps.step(Fill::new(factors, 1.0)),
        };
        let [experts, width] = [0, 1].map(|dim| sums.shape()[dim]);
        let copies = self.steps.temporary("sums", F32, &[experts, COLUMN_COPIES * width])?;
        self.outer((factors, None), rows, copies.reshape(&[experts, COLUMN_COPIES, width])?)?;
        self.steps.step(CopyInto::new(copies.narrow(1, 0, width)?, sums));
        Ok(())
    }

    fn forward(mut self) -> Result<()> {
        let slots = families::Experts::of(self.steps.problem().op());
        let [x, weights, y] = self.steps.tensors([slots.x, slots.top_k_weights, slots.y])?;
        let hidden = match self.steps.optional(slots.hidden)? {
            Some(kept) => kept.reshape(&[self.rows(), self.outputs])?,
            None => self.sorted("hidden", self.dtype, self.outputs)?,
        };
        let interleaved = self.steps.temporary_if(
            self.gate == GateLayout::Interleaved,
            "interleaved",
            self.dtype,
            hidden.shape(),
        )?;
        let first = [slots.gate_up_proj, slots.gate_up_scales, slots.gate_up_bias];
        self.project((x, Some(self.tokens)), first, interleaved.unwrap_or(hidden))?;
        if let Some(interleaved) = interleaved {
            let [to, from] = self.paired(hidden, interleaved)?;
            self.steps.step(CopyInto::new(from, to));
        }

        let ((gate, up), options) = (self.halves(hidden)?, self.gate_options(&gated_activation::OP));
        let activations = self.sorted("activations", self.dtype, self.inner)?;
        self.steps
            .step(GatedActivation::new(gate, activations))
            .set(gated_activation::UP, up)
            .pass_all(options);
        let results = self.sorted("results", self.dtype, x.shape()[1])?;
        self.project((activations, None), [slots.down_proj, slots.down_scales, slots.down_bias], results)?;
        self.steps.step(GatherSum::new(results, self.places, y).weights(weights));
        Ok(())
    }

    /// The experts' results are never needed: a weight's gradient is `(dy · down_proj) · activation + dy · down_bias`.
    fn backward(mut self) -> Result<()> {
        use gated_activation_backward as step;

        use crate::ops::experts_backward::*;
        let [x, weights, first, second, hidden, dy] =
            self.steps.tensors([X, TOP_K_WEIGHTS, GATE_UP_PROJ, DOWN_PROJ, HIDDEN, DY])?;
        let (p, rows, of_tokens) = (self.steps.problem(), self.rows(), Some(self.tokens));
        p.require_contiguous(&[DTOP_K_WEIGHTS])?;
        let scales = self.sorted("scales", F32, 1)?;
        self.steps.step(GatherSum::new(self.column(weights)?, self.column(self.choices)?, scales));

        let dactivations = self.sorted("dactivations", self.dtype, self.inner)?;
        self.multiply((dy, of_tokens), second, None, dactivations);
        let mut dhidden = self.sorted("dhidden", self.dtype, self.outputs)?;
        let scaled =
            self.steps.temporary_if(p.has(DDOWN_PROJ), "activations", self.dtype, dactivations.shape())?;
        let dscales = self.steps.temporary_if(p.has(DTOP_K_WEIGHTS), "dscales", F32, &[rows])?;
        let ((gate, up), (dgate, dup)) =
            (self.halves(hidden.reshape(dhidden.shape())?)?, self.halves(dhidden)?);
        let (call, options) =
            (GatedActivationBackward::new(gate, dactivations, dgate), self.gate_options(&step::OP));
        (self.steps.step(call.scale(scales.reshape(&[rows])?)).pass_all(options))
            .set(step::UP, up)
            .set(step::DUP, dup)
            .set(step::DSCALE, dscales)
            .set(step::Y, scaled);
        if self.gate == GateLayout::Interleaved {
            let interleaved = self.sorted("interleaved", self.dtype, self.outputs)?;
            let [from, to] = self.paired(std::mem::replace(&mut dhidden, interleaved), interleaved)?;
            self.steps.step(CopyInto::new(from, to));
        }

        if let Some((dscales, dweights)) = dscales.zip(self.steps.optional(DTOP_K_WEIGHTS)?) {
            let mut dscales = self.column(dscales)?;
            if let Some(bias) = self.steps.optional(DOWN_BIAS)? {
                p.require_contiguous(&[DOWN_BIAS])?;
                let (of_bias, sum) = (self.sorted("of_bias", F32, 1)?, self.sorted("dscales", F32, 1)?);
                self.multiply((dy, of_tokens), bias.reshape(&[bias.shape(), &[1]].concat())?, None, of_bias);
                self.steps.step(Add::new(std::mem::replace(&mut dscales, sum), of_bias, sum));
            }
            self.steps.step(GatherSum::new(dscales, self.column(self.places)?, self.column(dweights)?));
        }
        if let Some((scaled, dsecond)) = scaled.zip(self.steps.optional(DDOWN_PROJ)?) {
            self.outer((dy, of_tokens), (scaled, None), dsecond)?;
        }
        if let Some(dbias) = self.steps.optional(DDOWN_BIAS)? {
            self.sum_rows((dy, of_tokens), Some(scales), dbias)?;
        }
        if let Some(dfirst) = self.steps.optional(DGATE_UP_PROJ)? {
            self.outer((dhidden, None), (x, of_tokens), dfirst)?;
        }
        if let Some(dbias) = self.steps.optional(DGATE_UP_BIAS)? {
            self.sum_rows((dhidden, None), None, dbias)?;
        }
        if let Some(dx) = self.steps.optional(DX)? {
            let parts = self.sorted("dx_parts", self.dtype, x.shape()[1])?;
            self.multiply((dhidden, None), first, None, parts);
            self.steps.step(GatherSum::new(parts, self.places, dx));
        }
        Ok(())
    }
}

pub(crate) fn forward(steps: &mut Program<'_>) -> Result<()> {
    or_refusal(Layer::route(steps).and_then(Layer::forward))
}

pub(crate) fn backward(steps: &mut Program<'_>) -> Result<()> {
    or_refusal(Layer::route(steps).and_then(Layer::backward))
}
