//! A node as WGSL over `formula.wgsl`. Node `n` is the quad `vn`, and one that is the same along a row has four equal
//! lanes, which a compiler merges.

use kernary_core::formula::lowering::{Binary, Formula, Id, Operation, Unary};

use super::pass::{access, binding_of, is_single};
use crate::dispatch::Access;
use crate::shader::Format;

/// Any node but a reduction.
pub(super) fn of(formula: &Formula, id: Id) -> String {
    match formula.nodes[id].operation {
        Operation::Constant(bits) => match f32::from_bits(bits) {
            value if value.is_normal() || bits == 0 => format!("vec4({value:e}f)"),
            _ => format!("vec4(from_bits({bits:#x}u))"),
        },
        Operation::Uniform(index) => format!("vec4(p.u{index})"),
        Operation::Column => "column_numbers(column)".into(),
        Operation::Load(t) if access(formula, t) == Access::Stripes => format!("unpack_as_t{t}(held{t}[k])"),
        Operation::Load(t) if is_single(formula, t) => {
            let (binding, column) = binding_of(formula, t);
            format!("vec4(get_t{binding}(0u, {column}u))")
        }
        Operation::Load(t) => format!("vec4(get_t{t}(own_row, 0u))"),
        Operation::LabelIs(t, label) => {
            let label = format!("vec2({}u, {}u)", label as u32, (label >> 32) as u32);
            if !formula.tensors[t].extent.has_columns() {
                return format!("vec4(all(label{t} == {label}))");
            }
            let lanes = [0, 1, 2, 3]
                .map(|lane| format!("all(index_t{t}(nearest_column(column, {lane}u)) == {label})"));
            format!("vec4({})", lanes.join(", "))
        }
        Operation::LabelIsColumn(t) => format!("is_label(column, label{t})"),
        Operation::Unary(function, a) => unary(function, a),
        Operation::Binary(function, a, b) => binary(function, a, b, is_multiplied(formula, id)),
        Operation::Select(mask, yes, no) => format!("safe_select(v{no}, v{yes}, v{mask})"),
        Operation::Reduce(..) => unreachable!("a sweep lists reductions apart"),
    }
}

fn unary(function: Unary, a: Id) -> String {
    let name = match function {
        Unary::Neg => "-",
        Unary::Not => "!",
        Unary::Abs => "abs",
        Unary::Sqrt => "safe_sqrt",
        Unary::Rsqrt => "safe_rsqrt",
        Unary::Recip => "safe_recip",
        Unary::Exp => "safe_exp",
        Unary::Log => "safe_log",
        Unary::Tanh => "safe_tanh",
        Unary::IsNan => "are_nans",
        Unary::Round(dtype) => {
            &format!("round_{}", Format::of(dtype).expect("a formula rounds only to floats"))
        }
    };
    format!("{name}(v{a})")
}

/// Fences keep fast math from regrouping anything. A product may still fuse with a sum, as on other backends.
fn binary(function: Binary, a: Id, b: Id, is_multiplied: bool) -> String {
    match function {
        Binary::Add => format!("fenced(v{a} + v{b})"),
        Binary::Sub => format!("fenced(v{a} - v{b})"),
        Binary::Mul if is_multiplied => format!("fenced(v{a} * v{b})"),
        Binary::Mul => format!("v{a} * v{b}"),
        Binary::Div => format!("safe_divide(v{a}, v{b})"),
        Binary::Less => format!("(v{a} < v{b}) & are_ordered(v{a}, v{b})"),
        Binary::Equal => format!("(v{a} == v{b}) & are_ordered(v{a}, v{b})"),
        Binary::And => format!("v{a} & v{b}"),
        Binary::Or => format!("v{a} | v{b}"),
    }
}

fn is_multiplied(formula: &Formula, id: Id) -> bool {
    let multiplies =
        |operation| matches!(operation, Operation::Binary(Binary::Mul, a, b) if a == id || b == id);
    formula.nodes[id..].iter().any(|node| multiplies(node.operation))
}
