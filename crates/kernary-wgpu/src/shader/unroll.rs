//! Writing out loops. WGSL cannot ask for it, and an array indexed by a counter may leave the registers.

const MARK: &str = " { // unrolled";

/// Replaces each marked `for (var i = 0u; i < COUNT; i++)` with a copy of its body for each `i`. `COUNT` is a literal
/// or one of `numbers`, and the body ends at the next brace with the loop's indentation.
pub(super) fn expand(source: &str, numbers: &[(&str, usize)]) -> String {
    let lines: Vec<_> = source.lines().collect();
    let mut text = String::new();
    write_lines(&mut text, &lines, numbers);
    text
}

fn write_lines(text: &mut String, mut lines: &[&str], numbers: &[(&str, usize)]) {
    while let Some((line, rest)) = lines.split_first() {
        let indent = &line[..line.len() - line.trim_start().len()];
        let end = || rest.iter().position(|line| line.strip_prefix(indent) == Some("}"));
        let Some(((counter, count), end)) =
            marked_loop(line, numbers).and_then(|found| Some((found, end()?)))
        else {
            text.extend([line, "\n"]);
            lines = rest;
            continue;
        };
        for value in 0..count {
            *text += &format!("{indent}{{ const {counter} = {value}u;\n");
            write_lines(text, &rest[..=end], numbers);
        }
        lines = &rest[end + 1..];
    }
}

fn marked_loop<'a>(line: &'a str, numbers: &[(&str, usize)]) -> Option<(&'a str, usize)> {
    let (counter, rest) = line.trim().strip_suffix(MARK)?.strip_prefix("for (var ")?.split_once(" = 0u; ")?;
    let (bound, _) = rest.split_once(" < ")?.1.split_once(';')?;
    let named = numbers.iter().find(|(name, _)| *name == bound).map(|(_, value)| *value);
    Some((counter, named.or_else(|| bound.strip_suffix('u')?.parse().ok())?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn nested_loops_are_written_out_whatever_the_line_ends() {
        let source = "for (var i = 0u; i < N; i++) { // unrolled\r\n  for (var j = 0u; j < 1u; j++) { // unrolled\r\n    \
                      f(i, j);\r\n  }\r\n}\r\ng();\r\n";
        let inner = "  { const j = 0u;\n    f(i, j);\n  }\n}\n";
        assert_eq!(
            super::expand(source, &[("N", 2)]),
            format!("{{ const i = 0u;\n{inner}{{ const i = 1u;\n{inner}g();\n")
        );
    }
}
