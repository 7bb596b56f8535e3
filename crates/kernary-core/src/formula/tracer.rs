//! Recording what a formula's function does with its terms.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use super::float::{Float, Labels, Out};
use super::lowering::{Binary, Extent, Formula, Home, Id, Node, Operation, Store, Tensor, Uniform};
use super::uniform::{self, Step};
use super::{MAX_NODES, MAX_TENSORS, Minifloat};
use crate::backend::{Access, Dims, Problem, Shape, Slot, SlotKind};
use crate::{DType, Layout, Refusal};

/// What `op` makes a formula's terms from.
#[derive(Debug)]
pub struct Tracer<'p> {
    p: &'p Problem,
    /// The shape of the data.
    shape: Vec<usize>,
    draft: RefCell<Draft>,
}

#[derive(Debug)]
struct Draft {
    formula: Formula,
    known: HashMap<Node, Id>,
    /// What the host computes. Operands are positions here.
    steps: Vec<Step>,
    /// The node that gives a step's result to the device.
    sent: HashMap<usize, Id>,
    mistake: Option<String>,
}

/// Where a value is computed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Value {
    Literal(f64),
    Host(usize),
    Device(Id),
}

/// Stands for the result of a mistake, which is reported once the function has returned.
const SPOILED: Value = Value::Literal(f64::NAN);
const WRITABLE: &[DType] = &[DType::F32, DType::F16, DType::Bf16, DType::E4m3, DType::E5m2];
const READABLE: &[DType] =
    &[DType::F32, DType::F16, DType::Bf16, DType::E4m3, DType::E5m2, DType::E3m2, DType::E2m3, DType::U8];

impl Formula {
    /// The formula of `p`, whose op must have one.
    pub fn of(p: &Problem) -> Result<Self, Refusal> {
        let slots = || p.op().slots().iter().copied().filter(|&slot| p.has(slot) && slot.access().is_some());
        let data = slots()
            .find(|&slot| p.op().rule(slot).shape_in(p) == Shape::Rows)
            .and_then(|slot| p.optional(slot));
        let shape = data.map(|layout| layout.shape().to_vec()).unwrap_or_default();
        let (Some(trace), Some((&width, leading))) = (p.op().formula, shape.split_last()) else {
            return Err(Refusal::new("needs a tensor that is declared as `#[slot(rows)]`"));
        };
        let rows = leading.iter().product();
        let formula = Self { rows, width, tensors: vec![], uniforms: vec![], nodes: vec![], stores: vec![] };
        let draft =
            Draft { formula, known: HashMap::new(), steps: vec![], sent: HashMap::new(), mistake: None };
        let tracer = Tracer { p, shape, draft: draft.into() };
        trace(&tracer);

        let Draft { formula, mistake, .. } = &*tracer.draft.borrow();
        let is_stored = |slot| {
            let stored = formula.stores.iter().map(|store| formula.tensors[store.tensor]);
            let lens = stored
                .filter(|tensor| tensor.home == Home::Slot(slot))
                .map(|tensor| tensor.operand.layout.len());
            lens.reduce(|a, b| a + b) == Some(p.layout(slot).len())
        };
        let message = match (mistake, slots().find(|&slot| slot.is_written() && !is_stored(slot))) {
            (Some(mistake), _) => mistake.clone(),
            (None, Some(slot)) => format!("never sets {slot}, but must set every output"),
            (None, None) if formula.tensors.len() > MAX_TENSORS => {
                format!("takes at most {MAX_TENSORS} tensors, got {}", formula.tensors.len())
            }
            (None, None) => return Ok(formula.pruned(&formula.stores)),
        };
        Err(Refusal::new(message))
    }
}

#[allow(missing_docs, reason = "only the code that `op` writes calls these")]
impl<'f> Tracer<'f> {
    pub fn problem(&self) -> &'f Problem {
        self.p
    }

    pub fn input(&'f self, slot: Slot, element: usize) -> Float<'f> {
        let load = |(tensor, extent)| self.node(Operation::Load(tensor), extent);
        let loaded =
            Float::new(self, self.tensor(slot, element, Access::Read, READABLE).map_or(SPOILED, load));
        self.minifloat_in(slot).map_or(loaded, |format| format.decode(loaded))
    }

    pub fn labels(&'f self, slot: Slot) -> Labels<'f> {
        Labels { tracer: self, slot }
    }

    pub fn output(&'f self, slot: Slot, element: usize) -> Out<'f> {
        Out { tracer: self, slot, element }
    }

    pub fn scalar(&'f self, slot: Slot) -> Float<'f> {
        let is_scalar = self.p.op().slots().contains(&slot) && matches!(slot.kind(), SlotKind::Scalar(..));
        Float::new(
            self,
            if is_scalar {
                self.step(Step::Scalar(slot))
            } else {
                self.fail(format!("needs {slot} to be a scalar"))
            },
        )
    }

    /// Backends see the codes of such a tensor as bytes.
    pub(super) fn minifloat_in(&self, slot: Slot) -> Option<Minifloat> {
        self.p.op().slots().contains(&slot).then(|| Minifloat::of(self.p.dtype(slot)?)).flatten()
    }

    pub(super) fn fail(&self, message: String) -> Value {
        self.draft.borrow_mut().mistake.get_or_insert(message);
        SPOILED
    }

    /// Kernels rely on what this checks, so it does not take the declaration's word for it.
    fn tensor(
        &self,
        slot: Slot,
        element: usize,
        access: Access,
        dtypes: &[DType],
    ) -> Option<(usize, Extent)> {
        let is_own = self.p.op().slots().contains(&slot) && slot.kind() == SlotKind::Tensor(access);
        let found =
            is_own.then(|| self.p.operands(slot).first().copied().zip(self.declared_extent(slot))).flatten();
        let (leading, last) = self.shape.split_at(self.shape.len() - 1);
        let fitting = found.filter(|(operand, extent)| {
            let layout = &operand.layout;
            let has_shape = match extent {
                Extent::One => element < layout.len() && (layout.len() == 1 || layout.shape().len() == 1),
                Extent::PerRow => layout.shape() == leading,
                Extent::PerColumn => layout.shape() == last,
                Extent::PerElement => layout.shape() == self.shape,
            };
            has_shape && layout.packing().is_none() && dtypes.contains(&layout.dtype())
        });
        let Some((operand, extent)) = fitting else {
            let shape = &self.shape;
            self.fail(format!("needs {slot} to be of {dtypes:?}, and declared to have one value or one for each row, column or element of {shape:?}"));
            return None;
        };
        let is_part = extent == Extent::One && operand.layout.len() > 1;
        let (offset, layout) =
            if is_part { operand.layout.narrow(0, element, 1).ok()? } else { (0, operand.layout) };
        let bytes = || Layout::strided(DType::U8, layout.shape(), layout.strides()).ok();
        let layout = if self.minifloat_in(slot).is_some() { bytes()? } else { layout };
        let tensor = Tensor { home: Home::Slot(slot), offset, operand: operand.part(offset, layout), extent };
        Some((self.draft.borrow_mut().formula.adopt(tensor), extent))
    }

    fn declared_extent(&self, slot: Slot) -> Option<Extent> {
        let op = self.p.op();
        let followed = |shape: &Shape| match *shape {
            Shape::Of(Dims::All(other), None) => Some(op.rule(other).shape_in(self.p)),
            _ => None,
        };
        match std::iter::successors(Some(op.rule(slot).shape_in(self.p)), followed)
            .take(op.slots().len())
            .last()?
        {
            Shape::Rows => Some(Extent::PerElement),
            Shape::Single | Shape::Vector(_) => Some(Extent::One),
            Shape::Of(Dims::Leading(_), None) => Some(Extent::PerRow),
            Shape::Of(Dims::Last(_), None) => Some(Extent::PerColumn),
            Shape::Any | Shape::Of(..) => None,
        }
    }

    pub(super) fn extent(&self, value: Value) -> Extent {
        if let Value::Device(id) = value { self.draft.borrow().formula.nodes[id].extent } else { Extent::One }
    }

    /// The dtype of the tensor that `value` was loaded from.
    pub(super) fn dtype(&self, value: Value) -> Option<DType> {
        let (Value::Device(id), formula) = (value, &self.draft.borrow().formula) else { return None };
        formula.nodes[id].operation.tensor().map(|tensor| formula.tensors[tensor].operand.layout.dtype())
    }

    /// The number of values with this extent.
    pub(super) fn count(&self, extent: Extent) -> Value {
        let [rows, width] = self.draft.borrow().formula.shape(extent);
        self.step(Step::Number((rows * width) as f64))
    }

    pub(super) fn column(&self) -> Value {
        self.node(Operation::Column, Extent::PerColumn)
    }

    fn is_full(&self) -> bool {
        let size = |draft: &Draft| draft.steps.len() + draft.formula.nodes.len();
        let is_full = size(&self.draft.borrow()) >= MAX_NODES;
        if is_full {
            self.fail(format!("takes more than the limit of {MAX_NODES} operations"));
        }
        is_full
    }

    fn step(&self, step: Step) -> Value {
        if self.is_full() {
            return SPOILED;
        }
        let steps = &mut self.draft.borrow_mut().steps;
        steps.push(step);
        Value::Host(steps.len() - 1)
    }

    fn node(&self, operation: Operation, extent: Extent) -> Value {
        if self.is_full() { SPOILED } else { Value::Device(self.draft.borrow_mut().node(operation, extent)) }
    }

    /// An elementwise `operation`, whose operands are positions in `values`. `are_masks` tells their types.
    pub(super) fn apply(&self, operation: Operation, values: &[Value], are_masks: &[bool]) -> Value {
        let literal = |value: &Value| if let Value::Literal(number) = *value { Some(number) } else { None };
        if let Some(numbers) = values.iter().map(literal).collect::<Option<Vec<_>>>() {
            return Value::Literal(uniform::compute(operation, |at| numbers[at]));
        }
        if self.is_full() {
            return SPOILED;
        }
        let extent = values.iter().fold(Extent::One, |extent, &value| extent | self.extent(value));
        let mut draft = self.draft.borrow_mut();
        let is_on_host = !values.iter().any(|value| matches!(value, Value::Device(_)));
        let operands = Vec::from_iter(values.iter().zip(are_masks).map(|(&value, &is_mask)| match value {
            Value::Literal(number) if is_on_host => {
                draft.steps.push(Step::Number(number));
                draft.steps.len() - 1
            }
            Value::Host(step) if is_on_host => step,
            _ => draft.on_device(value, is_mask),
        }));
        drop(draft);
        let operation = operation.with_operands(|at| operands[at]);
        if is_on_host { self.step(Step::Compute(operation)) } else { self.node(operation, extent) }
    }

    /// `operation` is given the node of `value`.
    pub(super) fn reduce(
        &self,
        operation: impl FnOnce(Id) -> Operation,
        value: Value,
        extent: Extent,
    ) -> Value {
        let operand = self.draft.borrow_mut().on_device(value, false);
        self.node(operation(operand), extent)
    }

    /// `operation` is given the tensor in `slot`, and the result varies over `more` as well.
    pub(super) fn test_labels(
        &self,
        slot: Slot,
        operation: impl FnOnce(usize) -> Operation,
        more: Extent,
    ) -> Value {
        match self.tensor(slot, 0, Access::Read, DType::INDICES) {
            Some((tensor, Extent::PerRow)) => self.node(operation(tensor), Extent::PerRow | more),
            _ => self.fail(format!("needs {slot} to have a label for each row")),
        }
    }

    pub(super) fn store(&self, slot: Slot, element: usize, value: Value) {
        let Some((tensor, extent)) =
            self.p.has(slot).then(|| self.tensor(slot, element, Access::Write, WRITABLE)).flatten()
        else {
            return;
        };
        let (found, is_set) = (self.extent(value), self.draft.borrow().formula.is_written(tensor));
        if is_set {
            self.fail(format!("sets {slot} twice, but must set each output once"));
        } else if found | extent != extent {
            self.fail(format!("sets {slot} to a value that is {found:?}, but needs one that is {extent:?}"));
        } else {
            let mut draft = self.draft.borrow_mut();
            let value = draft.on_device(value, false);
            draft.formula.stores.push(Store { tensor, value });
        }
    }
}

impl Draft {
    fn node(&mut self, operation: Operation, extent: Extent) -> Id {
        *self.known.entry(Node { operation, extent }).or_insert_with(|| self.formula.push(operation, extent))
    }

    fn on_device(&mut self, value: Value, is_mask: bool) -> Id {
        let number = match value {
            Value::Device(id) => return id,
            Value::Literal(number) => self.node(Operation::Constant((number as f32).to_bits()), Extent::One),
            Value::Host(step) => self.send(step),
        };
        if !is_mask {
            return number;
        }
        let zero = self.node(Operation::Constant(0), Extent::One);
        self.node(Operation::Binary(Binary::Less, zero, number), Extent::One)
    }

    fn send(&mut self, last: usize) -> Id {
        if let Some(&id) = self.sent.get(&last) {
            return id;
        }
        let mut needed = BTreeSet::from([last]);
        for at in (0..=last).rev() {
            if let (true, Step::Compute(operation)) = (needed.contains(&at), self.steps[at]) {
                needed.extend(operation.operands());
            }
        }
        let needed = Vec::from_iter(needed);
        let steps = needed.iter().map(|&at| match self.steps[at] {
            Step::Compute(it) => {
                Step::Compute(it.with_operands(|old| needed.partition_point(|&at| at < old)))
            }
            leaf => leaf,
        });
        self.formula.uniforms.push(Uniform(steps.collect()));
        let id = self.node(Operation::Uniform(self.formula.uniforms.len() - 1), Extent::One);
        self.sent.insert(last, id);
        id
    }
}
