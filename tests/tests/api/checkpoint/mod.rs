//! `kernary::checkpoint`.

mod files;
mod folders;
mod mutation;
mod quark;
mod reading;
mod released;
mod selection;
mod writing;
