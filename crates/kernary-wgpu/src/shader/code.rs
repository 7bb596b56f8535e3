//! Writing WGSL.

use std::fmt::{Display, Write};

#[derive(Default)]
pub(crate) struct Code {
    pub text: String,
    depth: usize,
}

/// Writes a formatted line.
macro_rules! emit {
    ($code:expr, $($line:tt)*) => { $code.line(format_args!($($line)*)) };
}
pub(crate) use emit;

impl Code {
    pub fn line(&mut self, line: impl Display) {
        writeln!(self.text, "{:1$}{line}", "", 4 * self.depth).expect("a string takes any text");
    }

    /// Starts a block, which [`close`](Self::close) ends.
    pub fn open(&mut self, head: impl Display) {
        emit!(self, "{head} {{");
        self.depth += 1;
    }

    pub fn close(&mut self) {
        self.depth -= 1;
        self.line("}");
    }

    /// Starts a loop of `k` up to a constant.
    pub fn open_unrolled(&mut self, count: &str) {
        self.open(format_args!("for (var k = 0u; k < {count}; k++)"));
    }

    /// That loop with one statement.
    pub fn unrolled(&mut self, count: &str, statement: impl Display) {
        self.open_unrolled(count);
        self.line(statement);
        self.close();
    }
}
