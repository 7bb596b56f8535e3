//! Unrolling loops in naga's IR. WGSL cannot ask for it, and an array indexed by a counter may leave the registers.

use foldhash::HashMap;
use wgpu::naga::compact::{KeepUnused, compact};
use wgpu::naga::{
    Arena, BinaryOperator, Block, Constant, Expression, Handle, Literal, LocalVariable, Module, Range, Span,
    Statement,
};

/// The longest loop that is unrolled.
const MAX_COUNT: u32 = 16;

type Value = Handle<Expression>;

/// Unrolls each `for (var i = 0u; i < COUNT; i++)` with a small constant `COUNT`, unless its body has a `break`, a
/// `continue`, or anything but arithmetic, stores, calls, branches, loops and barriers.
pub(super) fn short_loops(module: &mut Module) {
    let (constants, globals) = (&module.constants, &module.global_expressions);
    for (_, function) in module.functions.iter_mut() {
        let (expressions, locals) = (&mut function.expressions, &function.local_variables);
        Unroller { expressions, locals, constants, globals }.unroll_within(&mut function.body);
        // A name would keep an expression of a loop that is gone.
        function.named_expressions.clear();
    }
    compact(module, KeepUnused::Yes);
}

struct Unroller<'a> {
    expressions: &'a mut Arena<Expression>,
    locals: &'a Arena<LocalVariable>,
    constants: &'a Arena<Constant>,
    globals: &'a Arena<Expression>,
}

/// One copy of a loop's body.
struct Iteration {
    /// The pointer to the loop's variable.
    counter: Value,
    number: Value,
    copies: HashMap<Value, Value>,
}

impl Iteration {
    /// Points each operand at its copy. The counter may only be loaded.
    fn rename<'a>(&self, operands: impl IntoIterator<Item = &'a mut Value>) -> Option<()> {
        operands.into_iter().try_for_each(|operand| {
            *operand = *self.copies.get(operand).unwrap_or(operand);
            (*operand != self.counter).then_some(())
        })
    }
}

impl Unroller<'_> {
    fn unroll_within(&mut self, block: &mut Block) {
        for index in 0..block.len() {
            match &mut block[index] {
                Statement::Block(inner) | Statement::Loop { body: inner, .. } => self.unroll_within(inner),
                Statement::If { accept, reject, .. } => {
                    [accept, reject].into_iter().for_each(|it| self.unroll_within(it))
                }
                _ => {}
            }
            let span = block.span_iter().nth(index).map_or(Span::UNDEFINED, |(_, span)| *span);
            if let Some(unrolled) = self.unrolled(&block[..=index], span) {
                block[index] = Statement::Block(unrolled);
            }
        }
    }

    fn number(&self, value: Value) -> Option<u32> {
        let expression = match self.expressions[value] {
            Expression::Constant(constant) => &self.globals[self.constants[constant].init],
            ref own => own,
        };
        if let Expression::Literal(Literal::U32(number)) = *expression { Some(number) } else { None }
    }

    /// The variable and the constant in `variable OP constant`.
    fn operands(&self, value: Value, wanted: BinaryOperator) -> Option<(Value, u32)> {
        let Expression::Binary { op, left, right } = self.expressions[value] else { return None };
        let Expression::Load { pointer } = self.expressions[left] else { return None };
        Some((pointer, self.number(right).filter(|_| op == wanted)?))
    }

    /// The last of `statements` unrolled, if it is what naga makes of such a loop.
    fn unrolled(&mut self, statements: &[Statement], span: Span) -> Option<Block> {
        let [before @ .., Statement::Loop { body, continuing, break_if: None }] = statements else {
            return None;
        };
        let [Statement::Emit(_), Statement::If { condition, accept, reject }, Statement::Block(body)] =
            &body[body.len().checked_sub(3)?..]
        else {
            return None;
        };
        let (Statement::Store { pointer: counter, value: next }, [], [Statement::Break]) =
            (continuing.last()?, &accept[..], &reject[..])
        else {
            return None;
        };
        let Expression::LocalVariable(variable) = self.expressions[*counter] else { return None };
        let start = match before.last() {
            Some(Statement::Store { pointer, value }) if pointer == counter => *value,
            _ => self.locals[variable].init?,
        };
        let (tested, count) = self.operands(*condition, BinaryOperator::Less)?;
        let counts_from_zero =
            self.number(start)? == 0 && self.operands(*next, BinaryOperator::Add)? == (*counter, 1);
        // Nothing else can change a variable that the loop declares, or read it afterwards.
        let is_own = span.to_range()?.contains(&self.locals.get_span(variable).to_range()?.start);
        if !is_own || !counts_from_zero || tested != *counter || count > MAX_COUNT {
            return None;
        }
        let mut unrolled = Block::new();
        for number in 0..count {
            let number = self.expressions.append(Expression::Literal(Literal::U32(number)), Span::UNDEFINED);
            let mut iteration = Iteration { counter: *counter, number, copies: HashMap::default() };
            unrolled.extend_block(self.copy_block(body, &mut iteration, false)?);
        }
        Some(unrolled)
    }

    fn copy_block(
        &mut self,
        block: &Block,
        iteration: &mut Iteration,
        is_in_inner_loop: bool,
    ) -> Option<Block> {
        let mut copy = Block::new();
        for (statement, &span) in block.span_iter() {
            let mut statement = statement.clone();
            match &mut statement {
                Statement::Emit(values) => {
                    for value in values.clone() {
                        let new = self.copy_expression(value, iteration)?;
                        if !self.expressions[new].needs_pre_emit() {
                            copy.push(Statement::Emit(Range::new_from_bounds(new, new)), span);
                        }
                    }
                    continue;
                }
                Statement::Block(inner) => *inner = self.copy_block(inner, iteration, is_in_inner_loop)?,
                Statement::If { condition, accept, reject } => {
                    iteration.rename([condition])?;
                    *accept = self.copy_block(accept, iteration, is_in_inner_loop)?;
                    *reject = self.copy_block(reject, iteration, is_in_inner_loop)?;
                }
                Statement::Loop { body, continuing, break_if: None } => {
                    *body = self.copy_block(body, iteration, true)?;
                    *continuing = self.copy_block(continuing, iteration, true)?;
                }
                Statement::Store { pointer, value } => iteration.rename([pointer, value])?,
                Statement::CooperativeStore { target, data } => {
                    iteration.rename([target, &mut data.pointer, &mut data.stride])?
                }
                Statement::Call { arguments, result, .. } => {
                    iteration.rename(arguments)?;
                    if let Some(result) = result {
                        *result = self.copy_expression(*result, iteration)?;
                    }
                }
                Statement::Break | Statement::Continue if is_in_inner_loop => {}
                Statement::ControlBarrier(_) => {}
                _ => return None,
            }
            copy.push(statement, span);
        }
        Some(copy)
    }

    fn copy_expression(&mut self, value: Value, iteration: &mut Iteration) -> Option<Value> {
        let mut expression = self.expressions[value].clone();
        match &mut expression {
            Expression::Load { pointer } if *pointer == iteration.counter => {
                iteration.copies.insert(value, iteration.number);
                return Some(iteration.number);
            }
            Expression::Load { pointer: a }
            | Expression::AccessIndex { base: a, .. }
            | Expression::Splat { value: a, .. }
            | Expression::Swizzle { vector: a, .. }
            | Expression::Unary { expr: a, .. }
            | Expression::Relational { argument: a, .. }
            | Expression::As { expr: a, .. }
            | Expression::Bitcast { expr: a, .. } => iteration.rename([a]),
            Expression::Access { base: a, index: b } | Expression::Binary { left: a, right: b, .. } => {
                iteration.rename([a, b])
            }
            Expression::Select { condition, accept, reject } => iteration.rename([condition, accept, reject]),
            Expression::Math { arg, arg1, arg2, arg3, .. } => {
                iteration.rename([arg1, arg2, arg3].into_iter().flatten().chain([arg]))
            }
            Expression::Compose { components, .. } => iteration.rename(components),
            Expression::CooperativeMultiplyAdd { a, b, c } => iteration.rename([a, b, c]),
            Expression::CallResult(_) => Some(()),
            _ => None,
        }?;
        let copy = self.folded(&expression).unwrap_or(expression);
        let copy = self.expressions.append(copy, self.expressions.get_span(value));
        iteration.copies.insert(value, copy);
        Some(copy)
    }

    /// An index that is known needs no check of its bounds.
    fn folded(&self, expression: &Expression) -> Option<Expression> {
        let number = match *expression {
            Expression::Access { base, index } => {
                return Some(Expression::AccessIndex { base, index: self.number(index)? });
            }
            Expression::Binary { op: BinaryOperator::Add, left, right } => {
                self.number(left)?.checked_add(self.number(right)?)
            }
            Expression::Binary { op: BinaryOperator::Multiply, left, right } => {
                self.number(left)?.checked_mul(self.number(right)?)
            }
            _ => None,
        };
        Some(Expression::Literal(Literal::U32(number?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capabilities::Capabilities;

    /// The indices at which `body` writes `x`, or `None` for one that is not a constant.
    fn indices(body: &str) -> Vec<Option<u32>> {
        let source = format!("const N = 2u; var<private> x: array<u32, 32>; fn f(n: u32) {{ {body} }}");
        let capabilities = Capabilities::new(&Default::default(), Default::default());
        let (module, _) = crate::shader::validate("loops", &source, &capabilities).unwrap();
        let index = |(_, expression): (_, &Expression)| match *expression {
            Expression::AccessIndex { index, .. } => Some(Some(index)),
            Expression::Access { .. } => Some(None),
            _ => None,
        };
        module
            .functions
            .iter()
            .flat_map(|(_, function)| function.expressions.iter().filter_map(index))
            .collect()
    }

    #[test]
    fn nested_loops_are_unrolled() {
        let body = "for (var i = 0u; i < N; i++) { for (var j = 0u; j < 3u; j++) { x[4u * i + j] = n; } }";
        assert_eq!(indices(body), [0, 1, 2, 4, 5, 6].map(Some));
    }

    #[test]
    fn other_loops_stay() {
        for body in [
            "for (var i = 0u; i < n; i++) { x[i] = n; }",
            "for (var i = 0u; i < 17u; i++) { x[i] = n; }",
            "for (var i = 1u; i < N; i++) { x[i] = n; }",
            "for (var i = 0u; i <= N; i++) { x[i] = n; }",
            "for (var i = 0u; i < N; i += 2u) { x[i] = n; }",
            "for (var i = 0u; i < N; i++) { x[i] = n; i += n; }",
            "for (var i = 0u; i < N; i++) { if i == n { break; } x[i] = n; }",
            "var i = 0u; i += n; x[31] += n; for (; i < N; i++) { x[i] = n; }",
        ] {
            assert_eq!(indices(body).last(), Some(&None), "{body}");
        }
    }
}
