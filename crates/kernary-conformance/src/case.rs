//! A case: one call of one op, as data.

use std::fmt;

use kernary_core::backend::{Access, OpDef, Slot, SlotKind};
use kernary_core::{Call, DType, Input, Output, Result, Target};

use crate::Tier;
use crate::draw::Draw;
use crate::spec::{Fill, Spec};

/// The value of a slot that holds no tensor.
#[derive(Clone, Debug)]
pub(crate) enum Setting {
    Scalar(f64),
    Integer(i64),
    Choice(String),
}

impl Setting {
    pub(crate) fn apply<'a>(&self, call: Call<'a>, slot: Slot) -> Call<'a> {
        match self {
            Self::Scalar(value) => call.scalar(slot, *value),
            Self::Integer(value) => call.integer(slot, *value),
            Self::Choice(name) => call.choice(slot, name),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub(crate) op: &'static OpDef,
    pub(crate) tier: Tier,
    /// Whether a backend may have no kernel for it.
    pub(crate) may_refuse: bool,
    pub(crate) tensors: Vec<(Slot, Vec<Spec>)>,
    pub(crate) settings: Vec<(Slot, Setting)>,
    pub(crate) name: Option<&'static str>,
    pub(crate) draw: Option<Draw>,
    /// Whether it breaks a rule of its op, so that a query and a run must both fail.
    pub(crate) is_invalid: bool,
    /// Whether a formula's kernel is left out where another kernel comes before it.
    pub(crate) spares_formulas: bool,
}

/// FNV-1a, because the standard hasher may change between releases.
pub(crate) fn hash(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

pub(crate) fn is_written(slot: Slot) -> bool {
    slot.access() != Some(Access::Read)
}

pub(crate) fn is_list(slot: Slot) -> bool {
    matches!(slot.kind(), SlotKind::List(_))
}

/// `x`, or `grads.3` in a list.
pub(crate) fn tensor_name(slot: Slot, index: usize) -> String {
    if is_list(slot) { format!("{}.{index}", slot.name()) } else { slot.name().into() }
}

impl Case {
    /// A quick case with no slot set. Setting a slot again replaces it.
    pub(crate) fn new(op: &'static OpDef) -> Self {
        Self {
            op,
            tier: Tier::Quick,
            may_refuse: false,
            tensors: Vec::new(),
            settings: Vec::new(),
            name: None,
            draw: None,
            is_invalid: false,
            spares_formulas: false,
        }
    }

    pub(crate) fn tensor(self, slot: Slot, spec: Spec) -> Self {
        self.list(slot, [spec])
    }

    pub(crate) fn list(mut self, slot: Slot, specs: impl IntoIterator<Item = Spec>) -> Self {
        let usual = if slot.access() == Some(Access::Write) { Fill::Poison } else { Fill::Normal(0.0, 1.0) };
        let filled = |spec: Spec| if spec.fill.is_some() { spec } else { spec.fill(usual.clone()) };
        self.tensors.retain(|(other, _)| *other != slot);
        self.tensors.push((slot, specs.into_iter().map(filled).collect()));
        self.tensors.sort_by_key(|(slot, _)| self.op.slots().iter().position(|other| other == slot));
        self
    }

    /// Unsets any tensors in `slots`.
    pub(crate) fn without(mut self, slots: &[Slot]) -> Self {
        self.tensors.retain(|(slot, _)| !slots.contains(slot));
        self
    }

    /// Changes each tensor already in `slot`.
    pub(crate) fn map(self, slot: Slot, change: impl Fn(Spec) -> Spec) -> Self {
        match self.specs_in(slot).map(<[Spec]>::to_vec) {
            Some(specs) => self.list(slot, specs.into_iter().map(change)),
            None => self,
        }
    }

    /// Makes the tensors in `slots` so many times as long; see [`Spec::tiled`].
    pub(crate) fn tiled(self, slots: &[Slot], repeats: usize) -> Self {
        slots.iter().fold(self, |case, &slot| case.map(slot, |spec| spec.tiled(repeats)))
    }

    pub(crate) fn set(mut self, slot: Slot, setting: Setting) -> Self {
        self.settings.retain(|(other, _)| *other != slot);
        self.settings.push((slot, setting));
        self
    }

    pub(crate) fn scalar(self, slot: Slot, value: f64) -> Self {
        self.set(slot, Setting::Scalar(value))
    }

    pub(crate) fn integer(self, slot: Slot, value: i64) -> Self {
        self.set(slot, Setting::Integer(value))
    }

    pub(crate) fn choice(self, slot: Slot, name: &str) -> Self {
        self.set(slot, Setting::Choice(name.into()))
    }

    pub(crate) fn flag(self, slot: Slot) -> Self {
        self.choice(slot, "true")
    }

    pub(crate) fn when(self, condition: bool, change: impl FnOnce(Self) -> Self) -> Self {
        if condition { change(self) } else { self }
    }

    /// Names the kind of fault that the case is there to catch.
    pub(crate) fn named(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }

    pub(crate) fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    pub(crate) fn may_refuse(self) -> Self {
        Self { may_refuse: true, ..self }
    }

    pub(crate) fn specs_in(&self, slot: Slot) -> Option<&[Spec]> {
        self.tensors.iter().find(|(other, _)| *other == slot).map(|(_, specs)| specs.as_slice())
    }

    /// Every tensor, with its slot and its position in that.
    pub(crate) fn specs(&self) -> impl Iterator<Item = (Slot, usize, &Spec)> {
        (self.tensors.iter())
            .flat_map(|(slot, specs)| specs.iter().enumerate().map(|(index, spec)| (*slot, index, spec)))
    }

    /// The dtype of the data: that of the first tensor read.
    pub(crate) fn dtype(&self) -> Option<DType> {
        let is_data = |slot: Slot, spec: &Spec| {
            let dtype = spec.layout.dtype();
            !(is_list(slot) && is_written(slot))
                && (DType::FLOATS.contains(&dtype) || DType::FP6.contains(&dtype))
        };
        self.specs().find(|(slot, _, spec)| is_data(*slot, spec)).map(|(.., spec)| spec.layout.dtype())
    }

    /// A hash of the whole case. It seeds the data, and tells apart cases whose lines would be the same.
    pub(crate) fn seed(&self) -> u32 {
        let generated = self.specs().filter(|(.., spec)| !matches!(spec.fill, Some(Fill::Given(_))));
        let tensors: Vec<_> = generated.map(|(slot, _, spec)| (slot.name(), spec)).collect();
        let settings: Vec<_> = self.settings.iter().map(|(slot, setting)| (slot.name(), setting)).collect();
        hash(&format!("{:?}{tensors:?}{settings:?}", self.op))
    }

    /// The call, given what stands for the tensors that it reads and writes, in the order of [`Self::specs`].
    pub(crate) fn call<'a>(&self, inputs: Vec<Input<'a>>, outputs: Vec<Output<'a>>) -> Call<'a> {
        let (mut inputs, mut outputs) = (inputs.into_iter(), outputs.into_iter());
        let mut call = Call::new(self.op);
        for &(slot, ref specs) in &self.tensors {
            let (inputs, outputs) = (inputs.by_ref().take(specs.len()), outputs.by_ref().take(specs.len()));
            call = match (is_list(slot), is_written(slot)) {
                (true, true) => call.outputs(slot, outputs),
                (true, false) => call.inputs(slot, inputs),
                (false, true) => outputs.fold(call, |call, output| call.output(slot, output)),
                (false, false) => inputs.fold(call, |call, input| call.input(slot, input)),
            };
        }
        self.settings.iter().fold(call, |call, (slot, setting)| setting.apply(call, *slot))
    }

    /// The call with layouts in place of tensors.
    pub(crate) fn described(&self, target: &Target) -> Result<Call<'static>> {
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for (slot, _, spec) in self.specs() {
            match is_written(slot) {
                true => outputs.push(spec.operand(target)?.into()),
                false => inputs.push(spec.operand(target)?.into()),
            }
        }
        Ok(self.call(inputs, outputs))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.op.name())?;
        if let Some(draw) = self.draw {
            write!(f, " {draw}")?;
        }
        if let Some(name) = self.name {
            write!(f, " {name}")?;
        }
        for (slot, specs) in &self.tensors {
            match specs.as_slice() {
                [spec] => write!(f, " {}={spec}", slot.name())?,
                _ => write!(f, " {}={}-tensors", slot.name(), specs.len())?,
            }
        }
        for (slot, setting) in &self.settings {
            match setting {
                Setting::Scalar(value) => write!(f, " {}={value:?}", slot.name())?,
                Setting::Integer(value) => write!(f, " {}={value}", slot.name())?,
                Setting::Choice(name) => write!(f, " {}={name}", slot.name())?,
            }
        }
        write!(f, " seed={:08x}", self.seed())
    }
}
