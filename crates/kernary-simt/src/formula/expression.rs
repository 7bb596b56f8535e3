//! A formula's arithmetic as C++ statements. Node 3 is `v3`, so no text of a user's gets in.

use kernary_core::backend::Slot;
use kernary_core::formula::lowering::{Binary, Formula, Home, Id, Operation, Unary};

pub(super) struct Expressions<'f> {
    formula: &'f Formula,
    /// How many nodes and stores read each node.
    uses: Vec<usize>,
}

impl<'f> Expressions<'f> {
    pub fn new(formula: &'f Formula) -> Self {
        let mut uses = vec![0; formula.nodes.len()];
        let operands = formula.nodes.iter().flat_map(|node| node.operation.operands());
        operands.chain(formula.stores.iter().map(|store| store.value)).for_each(|id| uses[id] += 1);
        Self { formula, uses }
    }

    /// The factors of `id`, if it is a product that nothing else reads. Only those join a sum: left to itself, the
    /// compiler might fuse in one sweep and not in another, and `z − max(z)` would not be 0 at the maximum.
    pub fn fused_product(&self, id: Id) -> Option<[Id; 2]> {
        let Operation::Binary(Binary::Mul, a, b) = self.formula.nodes[id].operation else { return None };
        (self.uses[id] == 1).then_some([a, b])
    }

    /// The definition of node `id`. The kernel says where a `uniform` and an `element` of a tensor are.
    pub fn statement(
        &self,
        id: Id,
        uniform: impl Fn(usize) -> String,
        element: impl Fn(usize) -> String,
    ) -> String {
        let operation = self.formula.nodes[id].operation;
        let value = match operation {
            Operation::Constant(bits) => constant(f32::from_bits(bits)),
            Operation::Uniform(index) => uniform(index),
            Operation::Column => "(f32)((u32)at.column() + i)".into(),
            Operation::Load(tensor) => element(tensor),
            Operation::LabelIs(tensor, label) => format!("{} == (i64){label:#x}ull", element(tensor)),
            Operation::LabelIsColumn(tensor) => format!("place_of({}, at) == i", element(tensor)),
            Operation::Unary(function, a) => unary(function, a),
            Operation::Binary(function, a, b) => self.binary(function, a, b),
            Operation::Select(mask, yes, no) => format!("v{mask} ? v{yes} : v{no}"),
            Operation::Reduce(..) => unreachable!("a sweep lists its reductions apart"),
        };
        format!("const {} v{id} = {value};", if operation.is_mask() { "bool" } else { "f32" })
    }

    fn binary(&self, function: Binary, a: Id, b: Id) -> String {
        let sum = |sign| match (self.fused_product(a), self.fused_product(b)) {
            (Some([x, y]), _) => format!("fmaf(v{x}, v{y}, {sign}v{b})"),
            (None, Some([x, y])) => format!("fmaf({sign}v{x}, v{y}, v{a})"),
            (None, None) => format!("v{a} + {sign}v{b}"),
        };
        match function {
            Binary::Add => sum(""),
            Binary::Sub => sum("-"),
            Binary::Mul => format!("unfused_product(v{a}, v{b})"),
            Binary::Div => format!("v{a} / v{b}"),
            Binary::Less => format!("v{a} < v{b}"),
            Binary::Equal => format!("v{a} == v{b}"),
            Binary::And => format!("v{a} && v{b}"),
            Binary::Or => format!("v{a} || v{b}"),
        }
    }
}

/// `name(in, out)`, which computes one element of an elementwise formula whose scalars have their defaults.
pub(crate) fn element_function(name: &str, formula: &Formula, inputs: &[Slot], outputs: &[Slot]) -> String {
    let position = |slots: &[Slot], tensor: usize| {
        slots.iter().position(|&slot| formula.tensors[tensor].home == Home::Slot(slot))
    };
    let uniform = |index: usize| constant(formula.uniforms[index].default_value());
    let element = |tensor| format!("in[{}]", position(inputs, tensor).expect("every input is listed"));
    let expressions = Expressions::new(formula);
    let nodes = (0..formula.nodes.len()).map(|id| expressions.statement(id, uniform, element));
    let stores = formula.stores.iter();
    let stores =
        stores.filter_map(|it| Some(format!("out[{}] = v{};", position(outputs, it.tensor)?, it.value)));
    let body = String::from_iter(nodes.chain(stores).map(|line| format!("    {line}\n")));
    format!(
        "DEVICE void {name}(const f32 (&in)[{}], f32 (&out)[{}]) {{\n{body}}}\n",
        inputs.len(),
        outputs.len()
    )
}

fn constant(value: f32) -> String {
    let sign = if value.is_sign_negative() { "-" } else { "" };
    match (value.is_nan(), value.is_infinite()) {
        (true, _) => "NOT_A_NUMBER".into(),
        (false, true) => format!("{sign}INFINITE"),
        (false, false) => format!("{value:?}f"),
    }
}

fn unary(function: Unary, a: Id) -> String {
    match function {
        Unary::Neg => format!("-v{a}"),
        Unary::Abs => format!("fabsf(v{a})"),
        Unary::Sqrt => format!("fast_sqrt(v{a})"),
        Unary::Rsqrt => format!("rsqrtf(v{a})"),
        Unary::Recip => format!("fast_reciprocal(v{a})"),
        Unary::Exp => format!("fast_exp(v{a})"),
        Unary::Log => format!("fast_log(v{a})"),
        Unary::Tanh => format!("tanhf(v{a})"),
        Unary::Round(dtype) => format!("rounded_to_{dtype}(v{a})"),
        Unary::IsNan => format!("v{a} != v{a}"),
        Unary::Not => format!("!v{a}"),
    }
}
