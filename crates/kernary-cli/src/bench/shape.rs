//! Shapes as text, such as `16384x4096` or `m16n4096k4096`.

/// The largest number in a shape. It is beyond any device's memory, and scaling it cannot overflow.
pub const MAX_DIM: u64 = 1 << 40;

/// How a benchmark's shapes are spelt, and those that it times by default.
pub struct Shapes {
    /// Each `{name}` stands for a number.
    pub forms: &'static [&'static str],
    /// A shape is one piece from each list, joined.
    pub accelerator: &'static [&'static [&'static str]],
    /// The same for a CPU, which gets smaller problems.
    pub cpu: &'static [&'static [&'static str]],
}

impl Shapes {
    pub fn defaults(&self, on_cpu: bool) -> Vec<String> {
        let lists = if on_cpu { self.cpu } else { self.accelerator };
        lists.iter().fold(vec![String::new()], |heads, pieces| {
            pieces.iter().flat_map(|piece| heads.iter().map(move |head| format!("{head}{piece}"))).collect()
        })
    }

    /// The numbers in `shape`, if it has one of the forms.
    pub fn parse(&self, shape: &str) -> Option<Vec<usize>> {
        self.forms.iter().find_map(|form| parse(form, shape))
    }
}

fn parse(mut form: &str, mut shape: &str) -> Option<Vec<usize>> {
    let mut dims = Vec::new();
    while let Some((literal, rest)) = form.split_once('{') {
        let digits = shape.strip_prefix(literal)?;
        shape = digits.trim_start_matches(|c: char| c.is_ascii_digit());
        let dim = digits[..digits.len() - shape.len()].parse().ok();
        dims.push(dim.filter(|&dim: &usize| (1..=MAX_DIM).contains(&(dim as u64)))?);
        form = rest.split_once('}')?.1;
    }
    (form == shape).then_some(dims)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_must_fit_the_whole_form() {
        assert_eq!(parse("m{m}n{n}k{k}", "m1n20k300"), Some(vec![1, 20, 300]));
        assert_eq!(parse("{size}MiB", "16MiB"), Some(vec![16]));
        assert_eq!(parse("bert-large", "bert-large"), Some(vec![]));
        for shape in ["", "4", "4x", "x4", "4x4x4", "0x4", "-4x4", "4x4 ", "4x99999999999999999999", "4×4"] {
            assert_eq!(parse("{rows}x{cols}", shape), None, "{shape}");
        }
    }
}
