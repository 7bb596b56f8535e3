//! One shader over one grid of workgroups, described before there is a device or an address.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use kernary_core::Refusal;
use kernary_core::backend::{Frame, Slot};

use crate::capabilities::{Capabilities, require};
use crate::matrix::{Home, Matrix};
use crate::params::Param;
use crate::shader::File;

/// WebGPU's default limit.
pub(crate) const THREADS: usize = 256;
/// Teams that hold stripes need many registers, and small workgroups fit more of them: 77% of copy against 68% for
/// `layer_norm.fwd 16384x4096` on an H200.
pub(crate) const STRIPE_THREADS: usize = 128;
/// Elements that make 256 workgroups at a quad a thread.
const LARGE: usize = 1 << 18;
/// Counts stay below this, so that a shader can step past one without wrapping.
const MAX_COUNT: usize = i32::MAX as usize;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// `load_x` and `store_x`, or `fetch_x` and `put_x` for bits. They check their bounds.
    Quads,
    /// `load_x`, and `fetch_stripe_x` and `put_stripe_x` for bits.
    Stripes,
    /// `get_x` and `set_x`, `bits_x` and `set_bits_x`, or `index_x`.
    Elements,
}

/// Of a tensor or a parameter in the shader.
type Name = Cow<'static, str>;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub name: Name,
    pub matrix: Option<Matrix>,
    pub access: Access,
}

impl Tensor {
    /// The matrix, if it is taken in stripes and has 16-bit elements.
    pub fn short_stripes(&self) -> Option<Matrix> {
        self.matrix.filter(|matrix| self.access == Access::Stripes && matrix.dtype.size() == 2)
    }
}

/// How a tensor is bound: as whole quads, as words for single elements, or both if only some quads are aligned.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Binding {
    None,
    Quads,
    Words,
    QuadsAndWords,
}

impl Binding {
    pub fn count(self) -> usize {
        match self {
            Self::None => 0,
            Self::Quads | Self::Words => 1,
            Self::QuadsAndWords => 2,
        }
    }
}

/// A run of one tensor of each list, in `list.wgsl`'s terms.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub tensor: usize,
    pub start: usize,
    pub len: usize,
    pub first_chunk: usize,
    pub workgroups: usize,
}

/// How teams take rows.
#[derive(Clone, Copy)]
pub(crate) struct Stripes {
    width: usize,
    /// The quads of a stripe that each member holds.
    held: usize,
    /// Whether rows end where a stripe does.
    pub is_full: bool,
}

#[derive(Clone)]
pub(crate) struct Dispatch {
    /// The file with the function `run`, unless that is `generated`.
    pub kernel: &'static File,
    pub generated: Option<Arc<str>>,
    pub workgroups: usize,
    pub threads: usize,
    pub team: Option<usize>,
    pub stripes: Option<Stripes>,
    pub flags: Vec<(&'static str, bool)>,
    pub numbers: Vec<(&'static str, usize)>,
    pub tensors: Vec<Tensor>,
    pub params: Vec<(Name, Param)>,
    pub segments: Vec<Segment>,
    pub may_fault: bool,
}

/// A power of two of threads, up to `most`, that takes `items` at no more than `each` a thread if it can.
pub(crate) fn team_for(items: usize, each: usize, most: usize) -> usize {
    items.div_ceil(each).min(most).next_power_of_two()
}

/// The quads for each thread: `wanted`, which keeps more loads in flight, once a matrix fills a large GPU anyway.
pub(crate) fn quads_each([rows, width]: [usize; 2], wanted: usize) -> usize {
    if rows.saturating_mul(width) >= LARGE { wanted } else { 1 }
}

impl Dispatch {
    pub fn new(kernel: &'static File, workgroups: usize) -> Self {
        Self {
            kernel,
            generated: None,
            workgroups,
            threads: THREADS,
            team: None,
            stripes: None,
            flags: Vec::new(),
            numbers: Vec::new(),
            tensors: Vec::new(),
            params: vec![("workgroups".into(), Param::Workgroups), ("zero".into(), Param::Count(0))],
            segments: Vec::new(),
            may_fault: false,
        }
    }

    /// `count` teams of `team` threads.
    pub fn in_teams(kernel: &'static File, count: usize, team: usize) -> Self {
        Self::in_workgroups_of(team.max(THREADS), kernel, count, team)
    }

    /// For `team/stripes.wgsl`: `count` teams on rows of `width`, whose members hold `held` quads at a time.
    pub fn in_stripes(kernel: &'static File, [count, width]: [usize; 2], team: usize, held: usize) -> Self {
        let teams = Self::in_workgroups_of(team.max(STRIPE_THREADS), kernel, count, team);
        let is_full = width > 0 && width.is_multiple_of(team * held * 4);
        Self { stripes: Some(Stripes { width, held, is_full }), ..teams }.number("HELD", held)
    }

    fn in_workgroups_of(threads: usize, kernel: &'static File, count: usize, team: usize) -> Self {
        Self { threads, ..Self::new(kernel, count.div_ceil(threads / team)).team(team) }
    }

    /// For `grid.wgsl`: a thread for every `items` quads of a large matrix.
    pub fn over_quads(kernel: &'static File, [rows, width]: [usize; 2], items: usize) -> Self {
        let (quads_in_row, items) = (width.div_ceil(4), quads_each([rows, width], items));
        let quads = rows.saturating_mul(quads_in_row);
        Self::new(kernel, quads.div_ceil(THREADS * items))
            .number("ITEMS", items)
            .flag("IS_ONE_ROW", rows == 1)
            .count("quads", quads)
            .count("quads_in_row", quads_in_row)
    }

    /// For `list.wgsl`, with `chunk` elements to a workgroup.
    pub fn over_segments(kernel: &'static File, segments: &[Segment], chunk: usize) -> Self {
        let workgroups = segments.iter().map(|segment| segment.workgroups).sum();
        let dispatch = Self::new(kernel, workgroups).number("CHUNK", chunk);
        Self { segments: segments.into(), ..dispatch }.param("segment_count", Param::SegmentCount)
    }

    pub fn team(self, team: usize) -> Self {
        Self { team: Some(team), ..self }
    }

    /// Binds the record of `fault.wgsl`.
    pub fn may_fault(self) -> Self {
        Self { may_fault: true, ..self }
    }

    pub fn flag(mut self, name: &'static str, value: bool) -> Self {
        self.flags.push((name, value));
        self
    }

    /// A constant, so each value is another shader.
    pub fn number(mut self, name: &'static str, value: usize) -> Self {
        self.numbers.push((name, value));
        self
    }

    /// The shader also gets the view `name` and the constant `HAS_NAME`.
    pub fn tensor(mut self, name: impl Into<Name>, matrix: Option<Matrix>, access: Access) -> Self {
        let (name, view) = (name.into(), Param::View(self.tensors.len()));
        self.tensors.push(Tensor { name: name.clone(), matrix, access });
        self.param(name, view)
    }

    pub fn quads(self, name: &'static str, matrix: impl Into<Option<Matrix>>) -> Self {
        self.tensor(name, matrix.into(), Access::Quads)
    }

    pub fn elements(self, name: &'static str, matrix: impl Into<Option<Matrix>>) -> Self {
        self.tensor(name, matrix.into(), Access::Elements)
    }

    pub fn each_by_quads<const N: usize>(
        self,
        names: [&'static str; N],
        matrices: [Option<Matrix>; N],
    ) -> Self {
        names.into_iter().zip(matrices).fold(self, |dispatch, (name, matrix)| dispatch.quads(name, matrix))
    }

    pub fn each_by_stripes<const N: usize>(
        self,
        names: [&'static str; N],
        matrices: [Option<Matrix>; N],
    ) -> Self {
        (names.into_iter().zip(matrices))
            .fold(self, |all, (name, matrix)| all.tensor(name, matrix, Access::Stripes))
    }

    pub fn param(mut self, name: impl Into<Name>, value: Param) -> Self {
        self.params.push((name.into(), value));
        self
    }

    pub fn count(self, name: &'static str, value: usize) -> Self {
        self.param(name, Param::Count(value))
    }

    /// The part of a list that this dispatch takes, as `first` and `len`.
    pub fn run(self, run: &Range<usize>) -> Self {
        self.count("first", run.start).count("len", run.len())
    }

    /// A number worked out at each launch. One beyond the range of f32 becomes the nearest within it.
    pub fn float(
        self,
        name: &'static str,
        value: impl Fn(&Frame<'_>) -> f64 + Send + Sync + 'static,
    ) -> Self {
        self.param(name, Param::Float(Arc::new(move |frame| (value(frame) as f32).clamp(f32::MIN, f32::MAX))))
    }

    /// The scalar in `slot`, under the slot's name.
    pub fn scalar(self, slot: Slot) -> Self {
        self.float(slot.name(), move |frame| frame.scalar(slot))
    }

    pub fn name(&self) -> &'static str {
        self.kernel.name
    }

    pub fn listed(&self) -> impl Iterator<Item = (&Tensor, Slot)> {
        self.tensors.iter().filter_map(|tensor| match tensor.matrix?.home {
            Home::List(slot) => Some((tensor, slot)),
            _ => None,
        })
    }

    /// One answer for all tensors, so that a kernel may shift its quads to suit any of them.
    pub fn is_aligned(&self) -> bool {
        let by_quads = self.tensors.iter().filter(|tensor| tensor.access != Access::Elements);
        self.stripes.is_none_or(|stripes| stripes.width.is_multiple_of(4))
            && by_quads
                .filter_map(|tensor| tensor.matrix)
                .all(|matrix| matrix.is_empty() || matrix.is_aligned(4))
    }

    /// Whether stripes have 16-bit tensors, all of which can move two quads at once.
    pub fn is_paired(&self) -> bool {
        let mut short = self.tensors.iter().filter_map(Tensor::short_stripes).peekable();
        let holds_pairs = self.stripes.is_some_and(|stripes| stripes.held.is_multiple_of(2));
        holds_pairs && self.is_aligned() && short.peek().is_some() && short.all(|matrix| matrix.is_aligned(8))
    }

    /// Whether every quad of a stripe lies within the row.
    pub fn is_full(&self) -> bool {
        self.stripes.is_some_and(|stripes| stripes.is_full) && self.is_aligned()
    }

    /// Unaligned tensors get a second binding, first come first served, while the adapter has one to spare.
    pub fn bindings(&self, capabilities: &Capabilities) -> Vec<Binding> {
        let is_bound = |tensor: &&Tensor| tensor.matrix.is_some_and(|matrix| !matrix.is_empty());
        let mut spare = (capabilities.storage_buffers)
            .saturating_sub(self.tensors.iter().filter(is_bound).count() + usize::from(self.may_fault));
        let is_aligned = self.is_aligned();
        let binding = |tensor| match Some(tensor).filter(is_bound).map(|tensor| tensor.access) {
            None => Binding::None,
            Some(Access::Elements) => Binding::Words,
            Some(_) if is_aligned => Binding::Quads,
            Some(_) if spare > 0 => {
                spare -= 1;
                Binding::QuadsAndWords
            }
            Some(_) => Binding::Words,
        };
        self.tensors.iter().map(binding).collect()
    }

    pub fn binding_count(&self, capabilities: &Capabilities) -> usize {
        self.bindings(capabilities).into_iter().map(Binding::count).sum::<usize>()
            + usize::from(self.may_fault)
    }

    /// Refuses what passes a limit of the adapter, by the limit's name.
    pub fn check(&self, capabilities: &Capabilities) -> Result<(), Refusal> {
        let Capabilities { threads, workgroups_per_dimension: side, storage_buffers, .. } = *capabilities;
        require("threads", self.threads, "max_compute_invocations_per_workgroup", threads)?;
        let bindings = self.binding_count(capabilities);
        require("bindings", bindings, "max_storage_buffers_per_shader_stage", storage_buffers)?;
        let rows_of_workgroups = self.workgroups.div_ceil(side);
        require("rows of workgroups", rows_of_workgroups, "max_compute_workgroups_per_dimension", side)?;

        let mut counts = vec![("workgroups", self.workgroups)];
        for (name, matrix) in self.tensors.iter().filter_map(|tensor| Some((&*tensor.name, tensor.matrix?))) {
            let owner = if let Home::Slot(slot) = matrix.home { slot.name() } else { "scratch" };
            let (what, limit) = (format_args!("bytes of `{owner}` at once"), capabilities.span_bytes());
            require(what, matrix.span_bytes(), "max_storage_buffer_binding_size", limit)?;
            counts.push((name, matrix.rows.max(matrix.width)));
        }
        for (name, param) in &self.params {
            counts.extend(if let Param::Count(count) = param { Some((&**name, *count)) } else { None });
        }
        match counts.into_iter().find(|(_, count)| *count > MAX_COUNT) {
            Some((name, count)) => {
                Err(Refusal::new(format!("counts up to {MAX_COUNT}, got {count} for `{name}`")))
            }
            None => Ok(()),
        }
    }
}
