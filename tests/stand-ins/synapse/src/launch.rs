//! Binding a recipe to memory, and running it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::abi::{Handle, Status};
use crate::array::Array;
use crate::graph::Operand;
use crate::handles;
use crate::memory::POISON;
use crate::queue::Work;
use crate::recipe::Recipe;
use crate::refusal::{Refusal, Result, require};
use crate::runtime::Runtime;

/// Synapse rounds the workspace's address up to this without a word, so it would overrun.
const WORKSPACE_ALIGNMENT: u64 = 128;

pub struct Launch {
    recipe: Handle,
    /// Of each persistent operand.
    addresses: Vec<Option<u64>>,
    workspace: u64,
}

impl Runtime {
    /// `bindings` holds tensors' ids with their addresses.
    pub fn launch(
        &mut self,
        stream: Handle,
        handle: Handle,
        bindings: &[(u64, u64)],
        workspace: u64,
    ) -> Result {
        let recipe = self.recipes.get(handle)?;
        let is_for_card = recipe.plan.device_type == self.settings.card.device_type;
        require!(is_for_card, DeviceTypeMismatch, "the recipe was compiled for another type of card");
        let mut addresses = vec![None; recipe.plan.operands.len()];
        for &(id, address) in bindings {
            let index = recipe.operand_with_id(id)?;
            let Operand { name, form, .. } = &recipe.plan.operands[index];
            require!(
                addresses[index].replace(address).is_none(),
                FailedSectionValidation,
                "{name} is bound twice"
            );
            let is_aligned = address.is_multiple_of(form.dtype.bytes() as u64);
            require!(is_aligned, FailedSectionValidation, "{name} is {form:?}, but lies at {address:#x}");
            self.memory.get(address, form.bytes()).map_err(|refusal| invalid_section(name, refusal))?;
        }
        let bytes = recipe.workspace_bytes;
        self.memory.get(workspace, bytes).map_err(|refusal| invalid_section("the workspace", refusal))?;
        let is_aligned = workspace.is_multiple_of(WORKSPACE_ALIGNMENT);
        require!(is_aligned, FailedSectionValidation, "the workspace at {workspace:#x} is not aligned");
        check_sections(recipe, &addresses, workspace..workspace + bytes as u64)?;
        self.enqueue(stream, Work::Launch(Launch { recipe: handle, addresses, workspace }))
    }

    pub fn execute(&mut self, Launch { recipe, addresses, workspace }: &Launch) -> Result {
        let (recipe, memory) = (self.recipes.get(*recipe)?, &mut self.memory);
        let (operands, nodes) = (&recipe.plan.operands, &recipe.plan.nodes);
        memory.get_mut(*workspace, recipe.workspace_bytes)?.fill(POISON);
        let mut temporaries = vec![Vec::new(); operands.len()];
        let mut reads_left = vec![0_usize; operands.len()];
        nodes.iter().flat_map(|node| &node.inputs).for_each(|&input| reads_left[input] += 1);

        for index in recipe.schedule(handles::unique() as u64) {
            let node = &nodes[index];
            let inputs = node.inputs.iter().map(|&input| {
                let form = &operands[input].form;
                let temporary = Ok(&temporaries[input][..]);
                let bytes =
                    addresses[input].map_or(temporary, |address| memory.get(address, form.bytes()))?;
                Ok(Array { form, bytes })
            });
            let results = recipe.kernels[index](&inputs.collect::<Result<Vec<_>>>()?)
                .map_err(|refusal| Status::Fail.misuse(format!("{}: {}", node.guid, refusal.reason)))?;
            for (&output, result) in node.outputs.iter().zip(results) {
                debug_assert_eq!(result.len(), operands[output].form.bytes(), "a result of {}", node.guid);
                match addresses[output] {
                    Some(address) => memory.get_mut(address, result.len())?.copy_from_slice(&result),
                    None => temporaries[output] = result,
                }
            }
            for &input in &node.inputs {
                reads_left[input] -= 1;
                if reads_left[input] == 0 {
                    temporaries[input] = Vec::new();
                }
            }
        }
        Ok(())
    }
}

fn invalid_section(name: &str, refusal: Refusal) -> Refusal {
    Status::FailedSectionValidation.misuse(format!("{name}: {}", refusal.reason))
}

/// A section reaches from its base to the end of its last tensor. Even two that are only read may not overlap.
fn check_sections(recipe: &Recipe, addresses: &[Option<u64>], workspace: Range<u64>) -> Result {
    let mut sections = BTreeMap::new();
    for (Operand { name, form, place }, address) in recipe.plan.operands.iter().zip(addresses) {
        let Some(place) = place else { continue };
        let base = address.and_then(|address| address.checked_sub(place.offset));
        let Some(base) = base else {
            return Err(Status::FailedSectionValidation.misuse(format!("{name} is not bound")));
        };
        let (span, first) = sections.entry(place.section).or_insert((base..base, name.as_str()));
        require!(
            span.start == base,
            FailedSectionValidation,
            "{first} and {name} give their section two bases"
        );
        span.end = span.end.max(base + place.offset + form.bytes() as u64);
    }
    let mut spans: Vec<_> = sections.into_values().chain([(workspace, "the workspace")]).collect();
    spans.sort_by_key(|(span, _)| span.start);
    for ((low, first), (high, second)) in spans.iter().zip(&spans[1..]) {
        require!(
            low.end <= high.start,
            FailedSectionValidation,
            "the sections of {first} and {second} overlap"
        );
    }
    Ok(())
}
