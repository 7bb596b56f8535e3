//! Each op's slots, and the dtypes of its data.

use std::path::Path;

use anyhow::{Result, bail};

use super::interface::Interface;
use crate::process::{Run, command};
use crate::program::Program;

/// A program that is built against each revision's core. rustdoc does not show a constant's value.
pub const PROBE: &str = r#"//! Prints every slot.
fn main() {
    for op in kernary_core::ops::ALL {
        for (index, slot) in op.slots().iter().enumerate() {
            println!("{}\t{index}\t{}\t{:?}\t{}", op.name(), slot.name(), slot.kind(), slot.is_required());
        }
    }
}
"#;
pub const PROBE_NAME: &str = "print_slots";
pub const PROBE_PATH: &str = "crates/kernary-core/examples/print_slots.rs";

pub fn read(probe: &Path, program: &Program) -> Result<Interface> {
    let mut interface = Interface::default();
    for line in command(probe, "").read()?.lines() {
        let &[op, index, name, kind, is_required] = &*line.split('\t').collect::<Vec<_>>() else {
            bail!("{PROBE_NAME} printed {line:?}");
        };
        interface.offer(op, "");
        // A kernel counts on a required slot, so that may not become optional either.
        let need = if is_required == "true" { "required" } else { "optional" };
        interface.offer(format!("{op} slot {index}"), format!("{name}: {need} {kind}"));
        if is_required == "true" {
            interface.demand(op, format!("slot {index}"));
        }
    }
    for row in program.ops("cpu")?.rows.iter().filter(|row| row.accepted > 0) {
        interface.offer(format!("{} in {}", row.op, row.dtype), "");
    }
    Ok(interface)
}
