//! A pass as the struct that `run` in `formula.h` takes. Tensor 3 is `t3`, so no text of a user's gets in.

use kernary_core::DType;
use kernary_core::formula::lowering::{Extent, Formula, Id, Reduction, Sweep};

use super::expression::Expressions;
use super::{Pass, reduction};

/// `Reducer::MOST_VALUES` in the prelude.
const REDUCED_AT_ONCE: usize = 4;

macro_rules! emit {
    ($code:expr, $($format:tt)*) => {
        $code.line(&format!($($format)*))
    };
}

pub(super) fn generate(pass: &Pass<'_>) -> String {
    let formula = pass.formula;
    let mut code =
        Code { pass, formula, expressions: Expressions::new(formula), text: String::new(), depth: 0 };
    code.line("// Host defines: BLOCKS, THREADS.\n\n#include \"formula.h\"\n");
    code.line("struct Pass {");
    code.load();
    code.members();
    code.compute();
    code.finish();
    code.line("};\n\nKERNEL(formula, THREADS, BLOCKS_IF_CHEAP(BLOCKS)) { run<Pass>(p); }");
    code.text
}

struct Code<'a> {
    pass: &'a Pass<'a>,
    formula: &'a Formula,
    expressions: Expressions<'a>,
    text: String,
    depth: usize,
}

impl Code<'_> {
    /// Adds a line, indented by the braces that are open.
    fn line(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        self.text += &format!("{:1$}{line}\n", "", 4 * self.depth);
        self.depth += usize::from(line.ends_with('{'));
    }

    fn dtype(&self, tensor: usize) -> DType {
        self.formula.tensors[tensor].operand.layout.dtype()
    }

    /// The functor of the reduction `id`.
    fn functor(&self, id: Id) -> &'static str {
        match reduction(self.formula, id).0 {
            Reduction::Sum => "Sum",
            Reduction::Max => "Max",
        }
    }

    fn reads(&self, sweep: &Sweep, tensor: usize) -> bool {
        sweep.per_element.iter().any(|&id| self.formula.nodes[id].operation.tensor() == Some(tensor))
    }

    /// What a thread loads of a row, all before it uses any.
    fn load(&mut self) {
        let pass = self.pass;
        let mut inputs = Vec::new();
        for (t, _) in pass.inputs(Extent::PerElement) {
            let readers = pass.sweeps.iter().enumerate().filter(|(_, sweep)| self.reads(sweep, t));
            let is_needed = Vec::from_iter(readers.map(|(s, _)| format!("tile.runs({s})"))).join(" || ");
            inputs.push((t, format!("Held<{}>", self.dtype(t)), "load", format!("{t}, row, {is_needed}")));
        }
        for (extent, function, row) in
            [(Extent::PerRow, "load_per_row", ", row"), (Extent::One, "load_one", "")]
        {
            let input = |(t, _)| (t, format!("Vec<{}, 1>", self.dtype(t)), function, format!("{t}{row}"));
            inputs.extend(pass.inputs(extent).map(input));
        }
        self.line("struct Inputs {");
        inputs.iter().for_each(|(t, held, ..)| emit!(self, "{held} t{t};"));
        self.line("};");
        self.line("static DEVICE Inputs load(const Tile& tile, i64 row) {");
        self.line("Inputs in;");
        for (t, _, function, arguments) in inputs {
            emit!(self, "in.t{t} = tile.{function}<{}>({arguments});", self.dtype(t));
        }
        self.line("return in;");
        self.line("}");
    }

    /// What a thread keeps from row to row.
    fn members(&mut self) {
        let pass = self.pass;
        let kept =
            Vec::from_iter(pass.inputs(Extent::PerColumn).filter(|_| pass.keeps_columns()).map(|it| it.0));
        kept.iter().for_each(|&t| emit!(self, "Held<{}> t{t};", self.dtype(t)));
        for &id in &pass.totals {
            emit!(self, "f32 total{id} = {}::identity();", self.functor(id));
        }
        for &id in &pass.column_reductions {
            emit!(self, "ColumnParts<{}> columns{id};", self.functor(id));
        }
        self.line("DEVICE Pass(const Tile& tile) {");
        kept.iter().for_each(|&t| emit!(self, "t{t} = tile.load_per_column<{}>({t});", self.dtype(t)));
        self.line("}");
    }

    fn compute(&mut self) {
        let pass = self.pass;
        self.line("DEVICE void compute(const Params& p, Tile& tile, i64 row, const Inputs& in) {");
        for (s, sweep) in pass.sweeps.iter().enumerate() {
            sweep.per_row.iter().for_each(|&id| self.node(id));
            for store in &sweep.row_stores {
                let (t, value) = (store.tensor, store.value);
                emit!(self, "if (tile.runs({s})) tile.store_per_row<{}>({t}, row, v{value});", self.dtype(t));
            }
            if sweep.has_loop() {
                self.sweep(s, sweep);
            }
        }
        self.line("}");
    }

    fn sweep(&mut self, s: usize, sweep: &Sweep) {
        let (pass, formula) = (self.pass, self.formula);
        let of = |extent| {
            Vec::from_iter(sweep.reductions.iter().copied().filter(|&id| formula.nodes[id].extent == extent))
        };
        let (totals, of_row) = (of(Extent::One), of(Extent::PerRow));
        for &id in totals.iter().chain(&of_row) {
            emit!(self, "f32 part{id} = {}::identity();", self.functor(id));
        }
        emit!(self, "if (tile.runs({s})) {{");
        for (t, _) in pass.inputs(Extent::PerColumn) {
            if !pass.keeps_columns() && self.reads(sweep, t) {
                emit!(self, "const auto t{t} = tile.load_per_column<{}>({t});", self.dtype(t));
            }
        }
        self.line("tile.each(row, [&](auto at) {");
        sweep.stores.iter().for_each(|store| emit!(self, "f32 t{}[at.LEN];", store.tensor));
        self.line("UNROLL for (int i = 0; i < at.LEN; i++) {");
        sweep.per_element.iter().for_each(|&id| self.node(id));
        sweep.reductions.iter().for_each(|&id| self.accumulate(id));
        sweep.stores.iter().for_each(|store| emit!(self, "t{}[i] = v{};", store.tensor, store.value));
        self.line("}");
        for t in sweep.stores.iter().map(|store| store.tensor) {
            emit!(self, "tile.store<{}>({t}, row, at, t{t});", self.dtype(t));
        }
        self.line("});");
        self.line("}");

        // A total goes by way of the row's part, which keeps its chain of additions short.
        for id in totals {
            emit!(self, "total{id} = {}()(total{id}, part{id});", self.functor(id));
        }
        let alike = of_row.chunk_by(|&a, &b| reduction(formula, a).0 == reduction(formula, b).0);
        for ids in alike.flat_map(|ids| ids.chunks(REDUCED_AT_ONCE)) {
            let (first, parts) =
                (ids[0], Vec::from_iter(ids.iter().map(|id| format!("part{id}"))).join(", "));
            emit!(self, "f32 results{first}[] = {{{parts}}};");
            emit!(
                self,
                "tile.reduce_row<{}>({s}, {}, row, results{first});",
                self.functor(first),
                pass.number(first)
            );
            ids.iter().enumerate().for_each(|(i, id)| emit!(self, "const f32 v{id} = results{first}[{i}];"));
        }
    }

    fn accumulate(&mut self, id: Id) {
        let is_of_column = self.formula.nodes[id].extent == Extent::PerColumn;
        let part = if is_of_column { format!("at.of(columns{id})[i]") } else { format!("part{id}") };
        let (reduction, term) = reduction(self.formula, id);
        match self.expressions.fused_product(term).filter(|_| reduction == Reduction::Sum) {
            Some([a, b]) => emit!(self, "{part} = fmaf(v{a}, v{b}, {part});"),
            None => emit!(self, "{part} = {}()({part}, v{term});", self.functor(id)),
        }
    }

    /// Leaves the thread's parts of the reductions that span rows.
    fn finish(&mut self) {
        let pass = self.pass;
        self.line("DEVICE void finish(Tile& tile) {");
        for (s, sweep) in pass.sweeps.iter().enumerate() {
            for &id in &sweep.reductions {
                let (function, parts) = match self.formula.nodes[id].extent {
                    Extent::One => ("store_total_part", "total"),
                    Extent::PerColumn => ("store_column_parts", "columns"),
                    Extent::PerRow | Extent::PerElement => continue,
                };
                let (functor, number) = (self.functor(id), pass.number(id));
                emit!(self, "if (tile.runs({s})) tile.{function}<{functor}>({number}, {parts}{id});");
            }
        }
        self.line("}");
    }

    fn node(&mut self, id: Id) {
        let statement =
            self.expressions.statement(id, |index| format!("p.uniforms[{index}]"), |t| self.element(t));
        self.line(&statement);
    }

    fn element(&self, t: usize) -> String {
        match self.formula.tensors[t].extent {
            Extent::One | Extent::PerRow => format!("element(in.t{t}, 0)"),
            Extent::PerColumn => format!("element(at.of(t{t}), i)"),
            Extent::PerElement => format!("element(at.of(in.t{t}), i)"),
        }
    }
}
