//! Any formula as a graph of single operations, which the compiler fuses as it can.

use kernary_core::Refusal;
use kernary_core::backend::Slot;
use kernary_core::formula::lowering::{self, Binary, Formula, Node, Operation, Reduction, Unary};

use super::countable;
use crate::graph::{Elem, Float, Home, Mask, Raw, Region};
use crate::program::Step;

pub(super) fn check(formula: &Formula) -> Result<(), Refusal> {
    formula.nodes.iter().try_for_each(|node| match node.operation {
        Operation::LabelIsColumn(tensor) => countable(slot(formula, tensor), "classes", formula.width),
        Operation::Column => countable(slot(formula, 0), "columns", formula.width),
        _ => Ok(()),
    })
}

fn slot(formula: &Formula, tensor: usize) -> Slot {
    let lowering::Home::Slot(slot) = formula.tensors[tensor].home else {
        unreachable!("only a pass has scratch")
    };
    slot
}

fn region(formula: &Formula, tensor: usize) -> Region {
    let (home, tensor) = (Home::Operand(slot(formula, tensor), 0), formula.tensors[tensor]);
    Region::of(home, tensor.operand.layout).advanced(tensor.offset)
}

pub(super) fn describe(s: &Step<'_>, formula: &Formula) {
    let mut values = Vec::new();
    for &node in &formula.nodes {
        values.push(compute(s, formula, node, &values));
    }
    for store in &formula.stores {
        let (region, shape) =
            (region(formula, store.tensor), formula.shape(formula.tensors[store.tensor].extent));
        s.put(&region, converted(values[store.value], region.elem).broadcast(&shape));
    }
}

/// Bytes go by way of i32, whose casts have probes.
fn converted(value: Raw<'_>, to: Elem) -> Raw<'_> {
    if [value.elem(), to].contains(&Elem::U8) { value.int().cast(to) } else { value.cast(to) }
}

/// A matrix with the shape of the node's extent.
fn compute<'g>(s: &'g Step<'_>, formula: &Formula, node: Node, values: &[Raw<'g>]) -> Raw<'g> {
    let (float, mask) =
        (|id: usize| -> Float<'g> { values[id].typed() }, |id: usize| -> Mask<'g> { values[id].typed() });
    let shape = formula.shape(node.extent);
    match node.operation {
        Operation::Constant(bits) => s.filled(f32::from_bits(bits), &shape).raw(),
        Operation::Uniform(index) => s.uniform(formula.uniforms[index].clone()).reshape(&shape).raw(),
        Operation::Column => s.range(formula.width).float().reshape(&shape).raw(),
        Operation::Load(tensor) => converted(s.load(&region(formula, tensor), &shape), Elem::F32),
        Operation::LabelIs(tensor, label) => s.integers(slot(formula, tensor)).equals(label).column().raw(),
        Operation::LabelIsColumn(tensor) => {
            let labels = s.integers(slot(formula, tensor));
            labels
                .is_below(formula.width)
                .select(labels.low, -1)
                .column()
                .equals(s.range(formula.width))
                .raw()
        }
        Operation::Unary(function, a) => match function {
            Unary::Neg => (-float(a)).raw(),
            Unary::Abs => float(a).abs().raw(),
            Unary::Sqrt => float(a).sqrt().raw(),
            Unary::Rsqrt => float(a).rsqrt().raw(),
            Unary::Recip => (s.constant(1.0) / float(a)).raw(),
            Unary::Exp => float(a).exp().raw(),
            Unary::Log => float(a).log().raw(),
            Unary::Tanh => float(a).tanh().raw(),
            Unary::Round(dtype) => float(a).rounded(Elem::of(dtype)).raw(),
            Unary::IsNan => (!float(a).equals(float(a))).raw(),
            Unary::Not => (!mask(a)).raw(),
        },
        Operation::Binary(function, a, b) => match function {
            Binary::Add => (float(a) + float(b)).raw(),
            Binary::Sub => (float(a) - float(b)).raw(),
            Binary::Mul => (float(a) * float(b)).raw(),
            Binary::Div => float(a).div_precise(float(b)).raw(),
            Binary::Less => float(a).less(float(b)).raw(),
            Binary::Equal => float(a).equals(float(b)).raw(),
            Binary::And => (mask(a) & mask(b)).raw(),
            Binary::Or => (mask(a) | mask(b)).raw(),
        },
        Operation::Select(holds, yes, no) => mask(holds).select(float(yes), float(no)).raw(),
        Operation::Reduce(reduction, a) => {
            let is_kept = [node.extent.has_rows(), node.extent.has_columns()];
            let axes = Vec::from_iter((0..2).filter(|&axis| !is_kept[axis]));
            match reduction {
                Reduction::Sum => float(a).sum(&axes).raw(),
                Reduction::Max => float(a).max(&axes).raw(),
            }
        }
    }
}
