//! Opening the card with kernels of a unit test's choosing.
#![allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]

use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;

use kernary_core::policy::Overrides;
use kernary_core::{Device, Target};

use crate::accelerator;
use crate::runtime::Context;

pub(crate) fn skip(test: &str, reason: impl Display) {
    writeln!(std::io::stderr(), "skipped {test}: {reason}").unwrap();
}

/// The first card if it is sm_90, with `target` for its kernels.
pub(crate) fn hopper(target: impl FnOnce(Arc<Context>) -> Target) -> Result<Device, String> {
    let mut card = accelerator::open(0, &Overrides::new()).map_err(|error| error.to_string())?;
    if card.info.architecture != "sm_90" {
        return Err("the card is not sm_90".into());
    }
    card.target = target(card.context.clone());
    Ok(Device::new(card))
}
