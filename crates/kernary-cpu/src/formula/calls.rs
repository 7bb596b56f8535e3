//! A formula's elementwise nodes in the machine's terms.

use kernary_core::Refusal;
use kernary_core::formula::lowering::{Binary, Formula, Id, Operation, Unary};

use super::machine::Function;
use crate::float::Float;

#[derive(Clone)]
pub(super) struct Call {
    pub(super) function: Function,
    pub(super) operands: Vec<Id>,
}

/// The call of each elementwise node. One that is fused into all its users has none.
pub(super) fn calls(formula: &Formula) -> Result<Vec<Option<Call>>, Refusal> {
    let mut uses = vec![0; formula.nodes.len()];
    let operands = formula.nodes.iter().flat_map(|node| node.operation.operands());
    operands.chain(formula.stores.iter().map(|store| store.value)).for_each(|id| uses[id] += 1);
    let (mut calls, mut unfused_uses) = (Vec::new(), uses.clone());
    for node in &formula.nodes {
        let Some((inner, call)) = fused(formula, node.operation, &uses) else {
            let operands = node.operation.operands().collect();
            calls.push(match node.operation {
                Operation::Binary(Binary::Mul, a, b) if a == b => {
                    Some(Call { function: Function::Square, operands: vec![a] })
                }
                operation => function(operation)?.map(|function| Call { function, operands }),
            });
            continue;
        };
        calls.push(Some(call));
        unfused_uses[inner] -= 1;
        if unfused_uses[inner] == 0 {
            calls[inner] = None;
        }
    }
    Ok(calls)
}

/// An operand that `operation` can compute in passing, and the call that does both.
fn fused(formula: &Formula, operation: Operation, uses: &[usize]) -> Option<(Id, Call)> {
    // Any other operand is computed once for many elements.
    let varying =
        |id: Id| Some(formula.nodes[id]).filter(|it| it.extent.has_columns()).map(|it| it.operation);
    let (inner, function, operands) = match operation {
        Operation::Binary(Binary::Add, a, b) => {
            [(a, b), (b, a)].into_iter().find_map(|(product, term)| {
                let Operation::Binary(Binary::Mul, a, b) = varying(product)? else { return None };
                (uses[product] == 1).then(|| (product, Function::MulAdd, vec![a, b, term]))
            })?
        }
        Operation::Select(mask, yes, no) => match varying(mask)? {
            Operation::Binary(Binary::Less, a, b) => (mask, Function::IfLess, vec![a, b, yes, no]),
            Operation::Binary(Binary::Equal, a, b) => (mask, Function::IfEqual, vec![a, b, yes, no]),
            Operation::Unary(Unary::IsNan, a) => (mask, Function::IfEqual, vec![a, a, no, yes]),
            _ => return None,
        },
        _ => return None,
    };
    Some((inner, Call { function, operands }))
}

fn function(operation: Operation) -> Result<Option<Function>, Refusal> {
    Ok(Some(match operation {
        Operation::Unary(unary, _) => match unary {
            Unary::Neg => Function::Neg,
            Unary::Abs => Function::Abs,
            Unary::Sqrt => Function::Sqrt,
            Unary::Rsqrt => Function::Rsqrt,
            Unary::Recip => Function::Recip,
            Unary::Exp => Function::Exp,
            Unary::Log => Function::Log,
            Unary::Tanh => Function::Tanh,
            Unary::Round(dtype) => match Float::try_from(dtype)? {
                Float::F32 => Function::Copy,
                Float::F16 => Function::RoundToF16,
                Float::Bf16 => Function::RoundToBf16,
            },
            Unary::IsNan => Function::IsNan,
            Unary::Not => Function::Not,
        },
        Operation::Binary(binary, ..) => match binary {
            Binary::Add => Function::Add,
            Binary::Sub => Function::Sub,
            Binary::Mul => Function::Mul,
            Binary::Div => Function::Div,
            Binary::Less => Function::Less,
            Binary::Equal => Function::Equal,
            Binary::And => Function::And,
            Binary::Or => Function::Or,
        },
        Operation::Select(..) => Function::Select,
        Operation::Constant(_)
        | Operation::Uniform(_)
        | Operation::Column
        | Operation::Load(_)
        | Operation::LabelIs(..)
        | Operation::LabelIsColumn(_)
        | Operation::Reduce(..) => return Ok(None),
    }))
}
