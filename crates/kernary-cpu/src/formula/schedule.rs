//! A pass as steps over a tile, with a place in the arena for each value.

use std::collections::{HashMap, HashSet};

use kernary_core::Refusal;
use kernary_core::formula::lowering::{Extent, Formula, Id, Operation, Reduction, Store};

use super::calls::{Call, calls};
use super::machine::{Function, Instruction, Place, STRIP};
use super::tiling::Tiling;

pub(super) enum Step {
    /// Of an operation that has no operands.
    Load(Operation, Place),
    /// Turns a value for each row into one for each element.
    Broadcast {
        from: Place,
        to: Place,
    },
    Run(Vec<Instruction>),
    /// Gives terms to one of the pass's reductions.
    Reduce(usize, Place),
    /// Takes the result of a reduction along rows, and starts it again.
    Finish(usize, Place),
    /// To one of the pass's tensors.
    Store(usize, Place),
}

/// One of the formula's sweeps.
pub(super) struct Loop {
    /// For a tile's rows, first.
    pub(super) per_row: Vec<Step>,
    /// For each tile along those rows.
    pub(super) per_tile: Vec<Step>,
}

#[derive(Clone, Copy)]
pub(super) struct Reducer {
    pub(super) reduction: Reduction,
    pub(super) extent: Extent,
    /// The tensor that takes the result, unless that has a value for each row.
    pub(super) output: Option<usize>,
}

pub(super) struct Schedule {
    pub(super) formula: Formula,
    pub(super) tiling: Tiling,
    /// What is the same for all of a task's tiles.
    pub(super) per_task: Vec<Step>,
    pub(super) loops: Vec<Loop>,
    pub(super) reducers: Vec<Reducer>,
    pub(super) arena_strips: usize,
}

impl Schedule {
    pub(super) fn new(formula: Formula) -> Result<Self, Refusal> {
        let tiling = Tiling::new(&formula);
        let mut scheduler = Scheduler::new(&formula, &tiling)?;
        let loops = scheduler.loops();
        let Scheduler { per_task, reducers, arena, .. } = scheduler;
        Ok(Self { formula, tiling, per_task, loops, reducers, arena_strips: arena.strips })
    }

    /// The running results of every task for one reduction. Those along rows need none beyond their tile.
    pub(super) fn partials_of(&self, reducer: Reducer) -> usize {
        let [down, across] = self.tiling.grid();
        reducer.output.map_or(0, |_| (down * across).saturating_mul(self.tiling.totals_len(reducer.extent)))
    }

    pub(super) fn partials_len(&self) -> usize {
        self.reducers.iter().map(|&reducer| self.partials_of(reducer)).fold(0, usize::saturating_add)
    }
}

/// Hands out places, and first those whose values are dead.
#[derive(Default)]
struct Arena {
    strips: usize,
    /// By their number of strips.
    dead: HashMap<usize, Vec<Place>>,
}

impl Arena {
    /// A place that nothing else writes, not even for an earlier tile.
    fn reserve(&mut self, strips: usize) -> Place {
        let start = self.strips as u32;
        self.strips += strips;
        Place { start, step_mask: if strips == 1 { 0 } else { !0 } }
    }

    fn borrow(&mut self, strips: usize) -> Place {
        self.dead.get_mut(&strips).and_then(Vec::pop).unwrap_or_else(|| self.reserve(strips))
    }

    fn give_back(&mut self, strips: usize, place: Place) {
        self.dead.entry(strips).or_default().push(place);
    }
}

struct Scheduler<'a> {
    formula: &'a Formula,
    tiling: &'a Tiling,
    calls: Vec<Option<Call>>,
    arena: Arena,
    /// Of each value that outlasts the program that computes it.
    places: HashMap<Id, Place>,
    /// Of values for each row, as values for each element.
    broadcasts: HashMap<Id, Place>,
    per_task: Vec<Step>,
    reducers: Vec<Reducer>,
}

impl<'a> Scheduler<'a> {
    fn new(formula: &'a Formula, tiling: &'a Tiling) -> Result<Self, Refusal> {
        let (calls, arena, places, broadcasts) = (calls(formula)?, Arena::default(), [].into(), [].into());
        Ok(Self { formula, tiling, calls, arena, places, broadcasts, per_task: vec![], reducers: vec![] })
    }

    /// The strips that a tile's values take. Those for each column are repeated for each row.
    fn strips(&self, extent: Extent) -> usize {
        let [rows, cols] = self.tiling.tile;
        match extent {
            Extent::One => 1,
            Extent::PerRow => rows.div_ceil(STRIP),
            Extent::PerColumn | Extent::PerElement => (rows * cols).div_ceil(STRIP),
        }
    }

    fn loops(&mut self) -> Vec<Loop> {
        let (nodes, mut loops, mut finishes) = (&self.formula.nodes, Vec::new(), Vec::new());
        for sweep in self.formula.sweeps() {
            let (singles, of_rows): (Vec<_>, Vec<_>) =
                sweep.per_row.iter().partition(|&&id| nodes[id].extent == Extent::One);
            let steps = self.lasting(&singles, Extent::One, &[]);
            self.per_task.extend(steps);
            let mut per_row = std::mem::take(&mut finishes);
            per_row.extend(self.lasting(&of_rows, Extent::PerRow, &sweep.row_stores));

            let terms = sweep.reductions.iter().flat_map(|&id| nodes[id].operation.operands());
            let results = Vec::from_iter(terms.chain(sweep.stores.iter().map(|store| store.value)));
            let mut per_tile = self.inputs(&sweep.per_element, &results, &mut per_row);
            let mut places = self.places.clone();
            places.extend(&self.broadcasts);
            let (program, places, borrowed) =
                self.program(&sweep.per_element, Extent::PerElement, &results, places);
            per_tile.push(Step::Run(program));
            let (terms, values) = places.split_at(sweep.reductions.len());
            for (&id, &terms) in sweep.reductions.iter().zip(terms) {
                per_tile.push(Step::Reduce(self.reducers.len(), terms));
                finishes.extend(self.add_reducer(id));
            }
            per_tile.extend(stores(&sweep.stores, values));
            let strips = self.strips(Extent::PerElement);
            borrowed.into_iter().for_each(|place| self.arena.give_back(strips, place));
            loops.push(Loop { per_row, per_tile: if sweep.has_loop() { per_tile } else { vec![] } });
        }
        loops
    }

    /// The step that finishes the reduction, if it is along rows.
    fn add_reducer(&mut self, id: Id) -> Option<Step> {
        let (node, index) = (self.formula.nodes[id], self.reducers.len());
        let Operation::Reduce(reduction, _) = node.operation else {
            unreachable!("{node:?} reduces nothing")
        };
        let store = self.formula.stores.iter().find(|store| store.value == id && node.spans_rows());
        self.reducers.push(Reducer {
            reduction,
            extent: node.extent,
            output: store.map(|store| store.tensor),
        });
        node.reduces_row().then(|| Step::Finish(index, self.place(id)))
    }

    fn place(&mut self, id: Id) -> Place {
        let strips = self.strips(self.formula.nodes[id].extent);
        *self.places.entry(id).or_insert_with(|| self.arena.reserve(strips))
    }

    fn leaves(&self, ids: &[Id]) -> Vec<Id> {
        let is_leaf = |id: &Id| self.formula.nodes[*id].operation.operands().next().is_none();
        ids.iter().copied().filter(is_leaf).collect()
    }

    /// The steps for nodes that do not vary along a row. Later sweeps may use any of them.
    fn lasting(&mut self, ids: &[Id], extent: Extent, outputs: &[Store]) -> Vec<Step> {
        ids.iter().for_each(|&id| _ = self.place(id));
        let load = |id: Id| Step::Load(self.formula.nodes[id].operation, self.places[&id]);
        let mut steps = Vec::from_iter(self.leaves(ids).into_iter().map(load));
        let results = Vec::from_iter(outputs.iter().map(|store| store.value));
        let (program, values, _) = self.program(ids, extent, &results, self.places.clone());
        steps.extend((!program.is_empty()).then_some(Step::Run(program)));
        steps.extend(stores(outputs, &values));
        steps
    }

    /// The loads for the nodes of a sweep. Those that are the same for many tiles, and broadcasts, go in outer steps.
    fn inputs(&mut self, ids: &[Id], results: &[Id], per_row: &mut Vec<Step>) -> Vec<Step> {
        let (nodes, mut per_tile) = (&self.formula.nodes, Vec::new());
        for id in self.leaves(ids) {
            let is_loaded = self.places.contains_key(&id);
            let load = Step::Load(nodes[id].operation, self.place(id));
            match self.tiling.has_whole_rows() {
                true if is_loaded => {}
                true if nodes[id].extent == Extent::PerColumn => self.per_task.push(load),
                _ => per_tile.push(load),
            }
        }
        let operands = ids.iter().flat_map(|&id| nodes[id].operation.operands());
        for id in operands.chain(results.iter().copied()) {
            if nodes[id].extent == Extent::PerRow && !self.broadcasts.contains_key(&id) {
                let strips = if self.tiling.tile[0] == 1 { 1 } else { self.strips(Extent::PerElement) };
                let to = self.arena.reserve(strips);
                self.broadcasts.insert(id, to);
                per_row.push(Step::Broadcast { from: self.places[&id], to });
            }
        }
        per_tile
    }

    /// The instructions for `ids`, given the `places` of their inputs and of what must last. With them come the places
    /// where `results` have all the values of `extent`, and which places it borrowed for that.
    fn program(
        &mut self,
        ids: &[Id],
        extent: Extent,
        results: &[Id],
        mut places: HashMap<Id, Place>,
    ) -> (Vec<Instruction>, Vec<Place>, Vec<Place>) {
        let mut calls = Vec::from_iter(ids.iter().filter_map(|&id| Some((id, self.calls[id].clone()?))));
        let mut last_reads = HashMap::new();
        let mut previous = None;
        for (at, (id, Call { function, operands })) in calls.iter_mut().enumerate() {
            if let Some(mirrored) = function.mirrored().filter(|_| previous == Some(operands[1])) {
                *function = mirrored;
                operands.swap(0, 1);
            }
            let is_chained = previous == Some(operands[0]);
            last_reads.extend(operands[usize::from(is_chained)..].iter().map(|&operand| (operand, at)));
            previous = Some(*id);
        }

        let (strips, mut borrowed) = (self.strips(extent), Vec::new());
        let mut borrow_whole = |arena: &mut Arena| {
            borrowed.push(arena.borrow(strips));
            borrowed[borrowed.len() - 1]
        };
        let (mut program, mut temporaries) = (Vec::new(), HashSet::new());
        for (at, (id, Call { function, operands })) in calls.iter().enumerate() {
            let is_chained = at > 0 && calls[at - 1].0 == operands[0];
            let place = |at| operands.get(at).and_then(|id| places.get(id)).copied().unwrap_or_default();
            let found = std::array::from_fn(place);
            for operand in operands {
                if last_reads.get(operand) == Some(&at) && temporaries.remove(operand) {
                    self.arena.give_back(1, places[operand]);
                }
            }
            if !places.contains_key(id) && results.contains(id) {
                places.insert(*id, borrow_whole(&mut self.arena));
            } else if !places.contains_key(id) && last_reads.contains_key(id) {
                places.insert(*id, self.arena.borrow(1));
                temporaries.insert(*id);
            }
            let result = places.get(id).copied();
            program.push(Instruction { function: *function, is_chained, operands: found, result });
        }
        let whole = results.iter().map(|id| match places[id] {
            place if place.step_mask != 0 || strips == 1 => place,
            place => {
                let result = borrow_whole(&mut self.arena);
                let (function, operands) = (Function::Copy, [place; 4]);
                program.push(Instruction { function, is_chained: false, operands, result: Some(result) });
                result
            }
        });
        let whole = whole.collect();
        (program, whole, borrowed)
    }
}

fn stores(stores: &[Store], values: &[Place]) -> Vec<Step> {
    stores.iter().zip(values).map(|(store, &place)| Step::Store(store.tensor, place)).collect()
}
