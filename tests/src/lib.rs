//! The code blocks of the README and the docs, run as doctests. The other tests are in `tests/`.
