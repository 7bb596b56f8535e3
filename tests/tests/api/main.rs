//! The public API, on `kernary::best()`, so that the same binary checks a GPU.
