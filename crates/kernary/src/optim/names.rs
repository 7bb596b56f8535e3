//! The names by which a state file finds its parameters.

use std::collections::HashMap;

use crate::{Error, Result};

pub(super) fn check(op: &'static str, names: &[String], params: usize) -> Result<()> {
    let message = if names.len() == params {
        let Err(name) = positions(names) else { return Ok(()) };
        format!("`names` has {name:?} twice, but each parameter needs its own")
    } else {
        format!("`names` has {} entries, but `params` has {params}", names.len())
    };
    Err(Error::invalid(op, message))
}

/// The position in `saved` of each of `own`, which are as many. An error reads on from the file's name.
pub(super) fn find(saved: &[String], own: &[String]) -> Result<Vec<usize>, String> {
    let positions = positions(saved).map_err(|name| format!("is damaged: it names {name:?} twice"))?;
    let find = |name: &String| {
        positions.get(name).copied().ok_or_else(|| {
            format!("has no parameter named {name:?}; an optimizer built with no `names` takes its states in order")
        })
    };
    own.iter().map(find).collect()
}

/// The error is a name that is there twice.
fn positions(names: &[String]) -> Result<HashMap<&String, usize>, &String> {
    let mut positions = HashMap::new();
    let repeated = names.iter().zip(0..).find(|&(name, index)| positions.insert(name, index).is_some());
    repeated.map_or(Ok(positions), |(name, _)| Err(name))
}
