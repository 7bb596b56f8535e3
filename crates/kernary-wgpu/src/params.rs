//! A dispatch's parameters. One list gives both the shader's struct and the bytes of each launch.

use std::sync::Arc;

use kernary_core::backend::Frame;

use crate::dispatch::Dispatch;
use crate::runtime::MAX_PARAMS_BYTES;
use crate::shader::{Code, emit, records};

/// The rows of one job's table.
pub(crate) const MAX_SEGMENTS: usize = 256;
const _: () = assert!(MAX_SEGMENTS * size_of::<records::Segment>() + 1024 <= MAX_PARAMS_BYTES);

#[derive(Clone)]
pub(crate) enum Param {
    Count(usize),
    /// The two words of an i64.
    Wide(i64),
    Float(Arc<dyn Fn(&Frame<'_>) -> f32 + Send + Sync>),
    Table(Vec<[usize; 4]>),
    /// Where one of the dispatch's tensors lies.
    View(usize),
    Workgroups,
    SegmentCount,
    /// Only the rows in use are sent, so this comes last.
    Segments,
}

/// What only a launch knows.
pub(crate) struct Launch<'a> {
    pub frame: &'a Frame<'a>,
    pub views: &'a [records::Tensor],
    pub segments: &'a [records::Segment],
    pub workgroups: usize,
}

impl Param {
    fn alignment(&self) -> usize {
        match self {
            Self::Count(_) | Self::Float(_) | Self::Workgroups | Self::SegmentCount => 4,
            Self::Wide(_) => 8,
            Self::Table(_) | Self::View(_) | Self::Segments => 16,
        }
    }

    fn wgsl_type(&self) -> String {
        match self {
            Self::Count(_) | Self::Workgroups | Self::SegmentCount => "u32".into(),
            Self::Wide(_) => "vec2u".into(),
            Self::Float(_) => "f32".into(),
            Self::Table(rows) => format!("array<vec4u, {}>", rows.len()),
            Self::View(_) => "Tensor".into(),
            Self::Segments => format!("array<Segment, {MAX_SEGMENTS}>"),
        }
    }

    fn write(&self, launch: &Launch<'_>, words: &mut Vec<u32>) {
        match self {
            Self::Count(count) => words.push(*count as u32),
            Self::Wide(value) => words.extend([*value as u32, (*value >> 32) as u32]),
            Self::Float(value) => words.push(value(launch.frame).to_bits()),
            Self::Table(rows) => words.extend(rows.iter().flatten().map(|&n| n as u32)),
            Self::View(tensor) => words.extend(bytemuck::cast::<_, [u32; 4]>(launch.views[*tensor])),
            Self::Workgroups => words.push(launch.workgroups as u32),
            Self::SegmentCount => words.push(launch.segments.len() as u32),
            Self::Segments => words.extend_from_slice(bytemuck::cast_slice(launch.segments)),
        }
    }
}

fn fields(dispatch: &Dispatch) -> impl Iterator<Item = (&str, &Param)> {
    let table = (!dispatch.segments.is_empty()).then_some(("segments", &Param::Segments));
    dispatch.params.iter().map(|(name, param)| (&**name, param)).chain(table)
}

/// Declares `struct Params`.
pub(crate) fn declare(dispatch: &Dispatch, code: &mut Code) {
    code.open("struct Params");
    for (name, param) in fields(dispatch) {
        emit!(code, "@align({}) {name}: {},", param.alignment(), param.wgsl_type());
    }
    code.close();
}

pub(crate) fn bytes(dispatch: &Dispatch, launch: &Launch<'_>) -> Vec<u8> {
    let mut words = Vec::new();
    for (_, param) in fields(dispatch) {
        words.resize(words.len().next_multiple_of(param.alignment() / 4), 0);
        param.write(launch, &mut words);
    }
    words.resize(words.len().next_multiple_of(4), 0);
    bytemuck::cast_slice(&words).into()
}
