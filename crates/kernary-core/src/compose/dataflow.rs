//! What the steps of a program may read and write, and how long each tensor is in use.

use std::ops::Range;

use super::program::Whole;
use crate::backend::{Problem, Value};
use crate::region::Region;
use crate::{Result, aliasing};

pub(super) struct Dataflow<'a> {
    program: &'a Problem,
    tensors: &'a [Whole],
    /// For each tensor, the parts that steps have written, and the steps from its first use to its last.
    written: Vec<Vec<Region>>,
    lifetimes: Vec<Range<usize>>,
}

impl<'a> Dataflow<'a> {
    pub fn new(program: &'a Problem, tensors: &'a [Whole]) -> Self {
        let written = tensors.iter().map(|_| Vec::new()).collect();
        Self { program, tensors, written, lifetimes: vec![0..0; tensors.len()] }
    }

    /// Takes the next step, whose problem is valid.
    pub fn follow(&mut self, index: usize, step: &Problem, values: &[Value]) -> Result<()> {
        if let Some((a, b, position)) = aliasing::find(step, values, |mem| (mem.handle(), mem.offset())) {
            let whole = &self.tensors[position as usize];
            return Err(
                step.invalid(format!("{a} and {b} overlap in {whole}, but an output needs its own memory"))
            );
        }
        // No write of a step overlaps its other tensors, so their order does not matter.
        for (&slot, &layout, mem) in step.tensors(values) {
            let position = mem.handle() as usize;
            let (whole, lifetime) = (&self.tensors[position], self.lifetimes[position].clone());
            self.lifetimes[position] = if lifetime.is_empty() { index } else { lifetime.start }..index + 1;
            if slot.is_written() && whole.argument.is_some_and(|(slot, _)| !slot.is_written()) {
                return Err(
                    step.invalid(format!("{slot} writes {whole}, but that is an input of the program"))
                );
            }
            if self.comes_filled(whole) {
                continue;
            }
            let (region, written) = (Region::new(mem.offset(), layout), &mut self.written[position]);
            if !step.reads(slot) {
                region.join(written);
            } else if !region.is_covered_by(written) {
                let part = if written.is_empty() { "it" } else { "all that it reads" };
                return Err(
                    step.invalid(format!("{slot} reads {whole}, but no earlier step has written {part}"))
                );
            }
        }
        Ok(())
    }

    /// After the last step: the lifetime of each tensor, which is empty if no step uses it.
    pub fn finish(self) -> Result<Vec<Range<usize>>> {
        for (whole, written) in self.tensors.iter().zip(&self.written) {
            let is_output = whole.argument.is_some() && !self.comes_filled(whole);
            if is_output && !Region::new(0, whole.operand.layout).is_covered_by(written) {
                let how_much =
                    if written.is_empty() { "no step writes it" } else { "the steps write only a part" };
                return Err(self.program.invalid(format!("{whole} is an output, but {how_much}")));
            }
        }
        Ok(self.lifetimes)
    }

    fn comes_filled(&self, whole: &Whole) -> bool {
        whole.argument.is_some_and(|(slot, _)| self.program.reads(slot))
    }
}
