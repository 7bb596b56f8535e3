//! `kernary::checkpoint`.

mod files;
mod folders;
mod mutation;
mod quark;
mod reading;
mod selection;
mod writing;
