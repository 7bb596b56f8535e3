//! The code blocks of the README and the docs, run as doctests. The other tests are in `tests/`.
//!
//! A page with Rust in it must be listed below:
//!
//! ```
//! use std::fs::{read_dir, read_to_string};
//!
//! // backends.md runs as a crate of its own.
//! let listed = read_to_string("src/lib.rs")?;
//! let pages = read_dir("..")?.chain(read_dir("../docs")?).map(|entry| entry.unwrap().path());
//! for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
//!     let is_listed = listed.contains(&format!("/{}\")]", page.file_name().unwrap().display()));
//!     let runs = is_listed || page.ends_with("backends.md");
//!     assert!(runs || !read_to_string(&page)?.contains("```rust"), "{page:?} is not listed");
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

#[cfg(doctest)]
#[doc = include_str!("../../docs/queries.md")]
mod queries {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
mod rust {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/writing-ops.md")]
mod writing_ops {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
