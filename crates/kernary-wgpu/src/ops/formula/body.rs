//! The function `run` for some sweeps of a pass. Tensor `n` is `tn`, and `heldn` is a member's part of its stripe.

use std::collections::BTreeSet;
use std::ops::Range;

use kernary_core::formula::lowering::{Extent, Formula, Id, Operation, Reduction, Store, Sweep};

use super::expression;
use super::pass::{Pass, Schedule, access, binding_of, is_label};
use crate::dispatch::Access;
use crate::shader::{Code, emit};

#[derive(Default)]
pub(super) struct Body {
    pub code: Code,
    /// The tensors that need a binding.
    pub tensors: BTreeSet<usize>,
    pub uniforms: BTreeSet<usize>,
    /// Whether it reads earlier stages' results from `reduced`.
    pub reads_reduced: bool,
    /// The reductions for which each team leaves a value, in the order of the rows of `parts`.
    pub of_teams: Vec<Id>,
    /// Those for which each workgroup leaves a stripe, in the order of `column_parts`. With any, the kernel is
    /// persistent: a fixed number of workgroups go through the rows.
    pub of_columns: Vec<Id>,
}

impl Body {
    pub fn new(pass: &Pass, own: Range<usize>) -> Self {
        let (formula, sweeps) = (&pass.formula, &pass.sweeps[own.clone()]);
        let mut of_columns = Vec::from_iter(sweeps.iter().flat_map(|sweep| sweep.reductions.iter().copied()));
        of_columns.retain(|&id| formula.nodes[id].extent == Extent::PerColumn);
        let body = Self { of_columns, ..Self::default() };
        let mut writer =
            Writer { pass, formula, sweeps, body, held: BTreeSet::new(), labels: BTreeSet::new() };
        writer.run(&pass.sweeps[..own.start]);
        writer.body
    }
}

struct Writer<'a> {
    pass: &'a Pass,
    formula: &'a Formula,
    sweeps: &'a [Sweep],
    body: Body,
    /// The tensors whose stripes are in scope.
    held: BTreeSet<usize>,
    /// Those whose label for the row is.
    labels: BTreeSet<usize>,
}

/// The start of a reduction, and whether it is a maximum.
fn identity(reduction: Reduction) -> (&'static str, bool) {
    match reduction {
        Reduction::Sum => ("0.0", false),
        Reduction::Max => ("minus_infinity()", true),
    }
}

impl Writer<'_> {
    fn run(&mut self, earlier: &[Sweep]) {
        self.body.code.open("fn run(workgroup: u32)");
        self.body.code.line("let span = workgroup % p.spans;");
        self.body.code.line("let walker = workgroup / p.spans;");
        if self.body.of_columns.is_empty() {
            self.start_row();
            self.row(earlier);
        } else {
            self.start_rows();
            self.row(earlier);
            self.end_rows();
        }
        self.body.code.close();
    }

    /// The tensors that `sweeps` read in stripes.
    fn inputs(&self, sweeps: &[Sweep]) -> BTreeSet<usize> {
        let ids = sweeps.iter().flat_map(|sweep| &sweep.per_element);
        let tensors = ids.filter_map(|&id| self.formula.nodes[id].operation.tensor());
        tensors.filter(|&t| access(self.formula, t) == Access::Stripes).collect()
    }

    fn has_rows(&self, t: usize) -> bool {
        self.formula.tensors[t].extent.has_rows()
    }

    fn fetch(&mut self, tensors: impl IntoIterator<Item = usize>) {
        for t in tensors {
            let row = if self.has_rows(t) { "row" } else { "0u" };
            if self.held.insert(t) {
                emit!(self.body.code, "let held{t} = fetch_stripe_t{t}({row}, first);");
            }
        }
    }

    fn start_row(&mut self) {
        let (inputs, stores) = (self.inputs(self.sweeps), self.sweeps.iter().flat_map(|sweep| &sweep.stores));
        // Unaligned writes cost the most, so an output decides where quads start.
        let mut tensors = stores.map(|store| store.tensor).chain(inputs.iter().copied());
        let lead = match tensors.find(|&t| self.pass.shifts && self.has_rows(t)) {
            Some(t) => format!("lead_of(t{t}, row)"),
            None => "0u".into(),
        };
        self.body.code.line("let row = team_number(walker);");
        emit!(self.body.code, "let lead = {lead};");
        if self.pass.schedule != Schedule::Streamed {
            self.body.code.line("let first = span * STRIPE - lead;");
            self.fetch(inputs.into_iter().filter(|_| self.pass.teams.fetch_early()));
        }
    }

    /// Opens the loop over rows, in which the next row is on its way from memory while this one is worked on.
    fn start_rows(&mut self) {
        self.body.code.line("let first = span * STRIPE;");
        self.fetch(Vec::from_iter(self.inputs(self.sweeps).into_iter().filter(|&t| !self.has_rows(t))));
        let last_to_reduce = self.sweeps.len().saturating_sub(1).max(1);
        let prefetched = &self.inputs(&self.sweeps[..last_to_reduce]) - &self.held;
        let code = &mut self.body.code;
        for &id in &self.body.of_columns {
            emit!(code, "var columns{id}: array<vec4f, HELD>;");
            code.unrolled(
                "HELD",
                format_args!("columns{id}[k] = vec4f({});", identity(self.pass.reduction(id).0).0),
            );
        }
        prefetched
            .iter()
            .for_each(|t| emit!(code, "var next{t} = fetch_stripe_t{t}(team_number(walker), first);"));
        code.line("// Iterations: div_ceil(p.rows, p.walkers * TEAMS)");
        code.open("for (var top = walker * TEAMS; top < p.rows; top += p.walkers * TEAMS)");
        code.line("let row = top + thread / TEAM;");
        for t in prefetched {
            emit!(code, "let held{t} = next{t};");
            emit!(code, "next{t} = fetch_stripe_t{t}(row + p.walkers * TEAMS, first);");
            self.held.insert(t);
        }
    }

    fn end_rows(&mut self) {
        let code = &mut self.body.code;
        code.close();
        for (index, &id) in self.body.of_columns.iter().enumerate() {
            code.open_unrolled("HELD");
            emit!(
                code,
                "let part = reduce_shares(columns{id}[k], {});",
                identity(self.pass.reduction(id).0).1
            );
            let row = format_args!("{index}u * p.walkers + walker");
            emit!(code, "if own_share() == 0u {{ store_column_parts({row}, column_of(first, k), part); }}");
            code.close();
        }
    }

    fn row(&mut self, earlier: &[Sweep]) {
        self.body.code.line("let own_row = min(row, p.rows - 1u);");
        self.body.code.line("let is_leader = row < p.rows && member() == 0u;");
        for sweep in earlier {
            self.nodes(&sweep.per_row);
            for id in &sweep.reductions {
                if let Some(column) = self.pass.staged_reductions.iter().position(|staged| staged == id) {
                    emit!(self.body.code, "let v{id} = vec4(get_reduced(own_row, {column}u));");
                    self.body.reads_reduced = true;
                }
            }
        }
        for (number, sweep) in self.sweeps.iter().enumerate() {
            self.nodes(&sweep.per_row);
            for &Store { tensor: t, value, .. } in &sweep.row_stores {
                emit!(self.body.code, "if is_leader && span == 0u {{ set_t{t}(row, 0u, v{value}.x); }}");
                self.body.tensors.insert(t);
            }
            if sweep.has_loop() {
                self.sweep(number);
            }
        }
    }

    fn fetch_labels(&mut self, ids: &[Id]) {
        for t in ids.iter().filter_map(|&id| self.formula.nodes[id].operation.tensor()) {
            if is_label(self.formula, t)
                && !self.formula.tensors[t].extent.has_columns()
                && self.labels.insert(t)
            {
                emit!(self.body.code, "let label{t} = index_t{t}(own_row);");
            }
        }
    }

    fn nodes(&mut self, ids: &[Id]) {
        self.fetch_labels(ids);
        for &id in ids {
            let operation = self.formula.nodes[id].operation;
            self.body.tensors.extend(operation.tensor().map(|t| binding_of(self.formula, t).0));
            if let Operation::Uniform(index) = operation {
                self.body.uniforms.insert(index);
            }
            emit!(self.body.code, "let v{id} = {};", expression::of(self.formula, id));
        }
    }

    fn sweep(&mut self, number: usize) {
        let sweep = &self.sweeps[number];
        let mut of_teams = sweep.reductions.clone();
        of_teams.retain(|id| !self.body.of_columns.contains(id));
        for &id in &of_teams {
            emit!(self.body.code, "var own{id} = f32({});", identity(self.pass.reduction(id).0).0);
        }
        self.fetch_labels(&sweep.per_element);
        if self.pass.schedule == Schedule::Streamed {
            self.body.code.line("// Iterations: div_ceil(p.width + 3u, STRIPE)");
            self.body.code.open("for (var start = 0u; start < p.width + lead; start += STRIPE)");
            // Each sweep starts where the last one ended, which is the likeliest to be still in cache.
            let start = if number.is_multiple_of(2) { "start" } else { "last_stripe(lead) - start" };
            emit!(self.body.code, "let first = {start} - lead;");
            self.held.clear();
            self.stripe(number);
            self.body.code.close();
        } else {
            self.stripe(number);
        }
        for reduction in [Reduction::Sum, Reduction::Max] {
            let alike =
                Vec::from_iter(of_teams.iter().copied().filter(|&id| self.pass.reduction(id).0 == reduction));
            alike.chunks(3).for_each(|ids| self.reduce(reduction, ids));
        }
    }

    fn stripe(&mut self, number: usize) {
        let sweep = &self.sweeps[number];
        self.fetch(self.inputs(&self.sweeps[number..=number]));
        // Only columns would notice a row past the last.
        let has_columns = sweep.reductions.iter().any(|id| self.body.of_columns.contains(id));
        self.body.code.open(if has_columns { "if row < p.rows" } else { "" });
        for Store { tensor: t, .. } in &sweep.stores {
            emit!(self.body.code, "var results{t}: Held;");
            self.body.tensors.insert(*t);
        }
        self.body.code.open_unrolled("HELD");
        self.body.code.line("let column = column_of(first, k);");
        self.nodes(&sweep.per_element);
        let code = &mut self.body.code;
        for &id in &sweep.reductions {
            match (self.pass.reduction(id), self.body.of_columns.contains(&id)) {
                ((Reduction::Sum, term), true) => emit!(code, "columns{id}[k] += v{term};"),
                ((Reduction::Max, term), true) => {
                    emit!(code, "columns{id}[k] = max(columns{id}[k], v{term});")
                }
                ((Reduction::Sum, term), false) => {
                    emit!(code, "own{id} = with_sum(own{id}, v{term}, column);")
                }
                ((Reduction::Max, term), false) => {
                    emit!(code, "own{id} = with_max(own{id}, v{term}, column);")
                }
            }
        }
        for Store { tensor: t, value, .. } in &sweep.stores {
            emit!(code, "results{t}[k] = pack_as_t{t}(v{value});");
        }
        code.close();
        for Store { tensor: t, .. } in &sweep.stores {
            emit!(code, "put_stripe_t{t}(row, first, results{t});");
        }
        code.close();
    }

    /// Finishes up to three reductions within the team.
    fn reduce(&mut self, reduction: Reduction, ids: &[Id]) {
        let own =
            [0, 1, 2].map(|lane| ids.get(lane).map_or("0.0".into(), |id| format!("own{id}"))).join(", ");
        let (code, first, takes_max) = (&mut self.body.code, ids[0], identity(reduction).1);
        emit!(code, "let reduced{first} = team_reduce(vec3({own}), {}u, {takes_max});", ids.len());
        for (lane, &id) in ids.iter().enumerate() {
            if self.formula.nodes[id].reduces_row() && self.pass.schedule != Schedule::Staged {
                emit!(code, "let v{id} = vec4(reduced{first}[{lane}]);");
            } else {
                let index = self.body.of_teams.len();
                emit!(
                    code,
                    "if is_leader {{ set_parts({index}u, row * p.spans + span, reduced{first}[{lane}]); }}"
                );
                self.body.of_teams.push(id);
            }
        }
    }
}
