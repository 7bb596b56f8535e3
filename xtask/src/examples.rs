//! Finds the examples in documentation.

/// A fenced block of Markdown.
#[derive(Debug, PartialEq)]
pub struct Block {
    /// The text of the last heading before it.
    pub heading: String,
    /// What follows the opening fence, such as `rust,no_run`.
    pub tags: String,
    pub code: String,
}

pub fn in_markdown(markdown: &str) -> Vec<Block> {
    let (mut blocks, mut heading, mut open) = (Vec::new(), "", None::<Block>);
    for line in markdown.lines() {
        match (&mut open, line.strip_prefix("```")) {
            (Some(_), Some(_)) => blocks.extend(open.take()),
            (Some(block), None) => block.code.extend([line, "\n"]),
            (None, Some(tags)) => {
                open = Some(Block { heading: heading.into(), tags: tags.into(), code: String::new() })
            }
            (None, None) if line.starts_with('#') => heading = line.trim_start_matches(['#', ' ']),
            (None, None) => {}
        }
    }
    blocks
}

/// The code of the first block in `language`.
pub fn first(markdown: &str, language: &str) -> Option<String> {
    in_markdown(markdown).into_iter().find(|block| block.tags.starts_with(language)).map(|block| block.code)
}

/// The doctests in a file of Rust. One whose fence is an attribute, and so depends on a feature, is left out.
pub fn in_rust(source: &str) -> Vec<Block> {
    let text = |line: &str| {
        let text = ["///", "//!"].iter().find_map(|mark| line.trim_start().strip_prefix(mark))?;
        Some(format!("{}\n", text.strip_prefix(' ').unwrap_or(text)))
    };
    let lines = Vec::from_iter(source.lines().map(text));
    let comments =
        lines.split(Option::is_none).map(|lines| String::from_iter(lines.iter().flatten().cloned()));
    let blocks = comments.flat_map(|comment| in_markdown(&comment)).filter(|block| block.tags != "text");
    blocks
        .map(|block| Block { tags: format!("rust,{}", block.tags).trim_end_matches(',').into(), ..block })
        .collect()
}

/// The interactive sessions that end the docstrings in a file of Python.
pub fn in_python(source: &str) -> Vec<Block> {
    let session = |docstring: &str| {
        let lines = Vec::from_iter(
            docstring.trim_end().lines().skip_while(|line| !line.trim_start().starts_with(">>> ")),
        );
        let indent = lines.first()?.find('>')?;
        let code = lines.iter().flat_map(|line| [line.get(indent..).unwrap_or_default(), "\n"]).collect();
        Some(Block { heading: String::new(), tags: "pycon".into(), code })
    };
    source.split(r#"""""#).skip(1).step_by(2).filter_map(session).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn examples_are_found_in_doc_comments_and_docstrings() {
        let found = |blocks: Vec<Block>| {
            Vec::from_iter(blocks.into_iter().map(|block| block.tags + ": " + &block.code))
        };
        let rust = "//! ```text\n//! a\n//! ```\n#[doc = \"```\"]\n/// b\n/// ```\nfn b() {}\n  /// ```no_run\n  /// # c\n  ///\n  /// ```";
        assert_eq!(found(in_rust(rust)), ["rust,no_run: # c\n\n"]);
        let python = "\"\"\"A.\"\"\"\ndef b():\n    \"\"\"B.\n\n    >>> b(\n    ...  )\n    1\n    \"\"\"\n";
        assert_eq!(found(in_python(python)), ["pycon: >>> b(\n...  )\n1\n"]);
    }
}
