//! The endurance scenarios, on each device but the CPU, which `cargo test` covers, and on a stand-in of each kind.

use anyhow::Result;

use crate::checklist::Checklist;
use crate::process::{Run, cargo};
use crate::program::Machine;
use crate::stand_ins::{self, Variables};

pub fn check(list: &mut Checklist, machine: &Machine) {
    let devices = machine.backends.iter().flat_map(|backend| &backend.devices);
    for device in devices.filter(|device| device.name != "cpu" && device.handicap.is_none()) {
        list.check(&format!("endurance on {}", device.label()), || run(&device.name, Variables::new()));
    }
    for backend in stand_ins::BACKENDS {
        let usual = stand_ins::configurations(backend).expect("it has a stand-in").remove(0);
        list.optional(&format!("endurance on {}", usual.name), stand_ins::find_tools(backend), || {
            run(backend, usual.stand_in.variables()?)
        });
    }
}

fn run(device: &str, variables: Variables) -> Result<()> {
    cargo("test --quiet --workspace --test endurance").env("KERNARY_DEVICE", device).envs(variables).run()
}
