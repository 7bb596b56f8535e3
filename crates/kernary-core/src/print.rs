//! A tensor's values as text.

use std::fmt;

use crate::ops::CopyInto;
use crate::{DType, Element, Output, Result, Tensor, View, bf16, f16};

/// A tensor with more elements shows only the ends of each dimension.
const MOST_ELEMENTS: usize = 1000;
const ENTRIES_AT_AN_END: usize = 3;

/// Waits for the queue and shows the values, with the formatter's precision. FP6 and FP8 show as codes.
///
/// ```
/// let dev = kernary::best()?;
/// let x = dev.upload(&[1.0f32, 2.5, 3.0, 4.0], &[2, 2])?;
/// assert_eq!(format!("{x:.1}"), "[[1.0, 2.5],\n [3.0, 4.0]]");
/// assert_eq!(dev.upload(&[7; 2000], &[2000])?.to_string(), "[7, 7, 7, ..., 7, 7, 7]");
/// # Ok::<(), kernary::Error>(())
/// ```
impl fmt::Display for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.layout.packing().is_some() || self.layout.is_empty() {
            return write!(f, "{}", self.layout);
        }
        match text(*self, 0, self.layout.len() > MOST_ELEMENTS, f.precision()) {
            Ok(text) => f.write_str(&text),
            Err(error) => write!(f, "{self:?}, which cannot be read: {error}"),
        }
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.view(), f)
    }
}

fn text(view: View<'_>, depth: usize, is_cut: bool, precision: Option<usize>) -> Result<String> {
    let (layout, rank) = (view.layout, view.layout.shape().len());
    let Some(&len) = layout.shape().first() else { return Ok(elements(view, precision)?.concat()) };
    let entries = |start: usize, count: usize| match rank {
        1 => elements(view.narrow(0, start, count)?, precision),
        _ => {
            (start..start + count).map(|at| text(view.select(0, at)?, depth + 1, is_cut, precision)).collect()
        }
    };
    let entries = match is_cut && len > 2 * ENTRIES_AT_AN_END {
        true => {
            let [first, last] = [0, len - ENTRIES_AT_AN_END].map(|start| entries(start, ENTRIES_AT_AN_END));
            [first?, vec!["...".into()], last?].concat()
        }
        false => entries(0, len)?,
    };
    let gap = if rank == 1 { " ".into() } else { "\n".repeat(rank - 1) + &" ".repeat(depth + 1) };
    Ok(format!("[{}]", entries.join(&format!(",{gap}"))))
}

fn elements(view: View<'_>, precision: Option<usize>) -> Result<Vec<String>> {
    fn each<T: Element + fmt::Display>(view: View<'_>, precision: Option<usize>) -> Result<Vec<String>> {
        let [dense] = view.device.eval(CopyInto::new(view, Output::NEW))?;
        let show = |value| precision.map_or_else(|| format!("{value}"), |digits| format!("{value:.digits$}"));
        // A fault is left for the caller's own wait to find.
        Ok(view.device.read::<T>(dense.view())?.into_iter().map(show).collect())
    }
    match view.layout.dtype() {
        DType::F32 => each::<f32>(view, precision),
        DType::F16 => each::<f16>(view, precision),
        DType::Bf16 => each::<bf16>(view, precision),
        DType::I32 => each::<i32>(view, precision),
        DType::I64 => each::<i64>(view, precision),
        DType::U8 | DType::E3m2 | DType::E2m3 | DType::E4m3 | DType::E5m2 => each::<u8>(view, precision),
    }
}
