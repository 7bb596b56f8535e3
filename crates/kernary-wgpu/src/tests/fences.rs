//! A check that a shader leaves fast math nothing to spoil.

use kernary_core::{Error, Result};
use naga::valid::ModuleInfo;
use naga::{BinaryOperator, Block, Expression, Function, Handle, Module, ScalarKind, Statement};

use crate::shader;

/// Adds the arguments and results of the calls in `block` that put a value through a fence.
fn find_fenced(module: &Module, block: &Block, found: &mut Vec<Handle<Expression>>) {
    let is_fence =
        |function: &Function| function.name.as_ref().is_some_and(|name| name.starts_with("fenced"));
    for statement in block {
        match statement {
            Statement::Call { function, arguments, result } if is_fence(&module.functions[*function]) => {
                found.extend(arguments.iter().chain(result));
            }
            Statement::Block(inner) => find_fenced(module, inner, found),
            Statement::If { accept: a, reject: b, .. } | Statement::Loop { body: a, continuing: b, .. } => {
                [a, b].into_iter().for_each(|inner| find_fenced(module, inner, found));
            }
            _ => {}
        }
    }
}

/// Kernels count on no exact difference with a constant, a product, or what is left of a difference already.
fn is_inexact(function: &Function, operand: Handle<Expression>, fenced: &[Handle<Expression>]) -> bool {
    match function.expressions[operand] {
        Expression::Literal(_) => true,
        Expression::Binary { op: BinaryOperator::Multiply | BinaryOperator::Subtract, .. } => true,
        Expression::Splat { value, .. } => is_inexact(function, value, fenced),
        _ => fenced.contains(&operand),
    }
}

/// The difference of two close values is exact, and kernels count on it, as in `x − mean`. Regrouped with what
/// follows, it is not. So each must go straight into a fence.
pub(super) fn check(name: &str, source: &str, module: &Module, info: &ModuleInfo) -> Result<()> {
    for (handle, function) in module.functions.iter() {
        let mut fenced = Vec::new();
        find_fenced(module, &function.body, &mut fenced);
        for (difference, expression) in function.expressions.iter() {
            let Expression::Binary { op: BinaryOperator::Subtract, left, right } = *expression else {
                continue;
            };
            let kind = info[handle][difference].ty.inner_with(&module.types).scalar_kind();
            let is_exact = ![left, right].into_iter().any(|operand| is_inexact(function, operand, &fenced));
            if kind == Some(ScalarKind::Float) && is_exact && !fenced.contains(&difference) {
                let text = &source[function.expressions.get_span(difference)];
                return Err(Error::compile(name, format!("`{text}` needs a fence")));
            }
        }
    }
    Ok(())
}

#[test]
fn a_bare_difference_is_caught() {
    let source = "fn log_softmax(z: vec4f, top: f32, log_sum: f32) -> vec4f { return (z - top) - log_sum; }";
    let capabilities = crate::capabilities::Capabilities::new(&Default::default(), Default::default());
    let (module, info) = shader::validate("bare", source, &capabilities).unwrap();
    let error = check("bare", source, &module, &info).unwrap_err();
    assert!(error.to_string().contains("`z - top` needs a fence"), "{error}");
}
