//! The endurance scenarios, on each device but the CPU, which `cargo test` covers, and on a stand-in of each kind.

use anyhow::Result;

use crate::checklist::Checklist;
use crate::process::{Run, cargo};
use crate::program::Device;
use crate::stand_ins::{self, Variables};

pub fn on_device(list: &mut Checklist, device: &Device) {
    if device.name != "cpu" {
        let name = device.name.clone();
        list.check(&format!("endurance on {}", device.label()), move || run(&name, Variables::new()));
    }
}

pub fn on_stand_ins(list: &mut Checklist) {
    for backend in stand_ins::BACKENDS {
        let usual = stand_ins::configurations(backend).expect("it has a stand-in").remove(0);
        list.optional(&format!("endurance on {}", usual.name), stand_ins::find_tools(backend), move || {
            run(backend, usual.stand_in.variables()?)
        });
    }
}

fn run(device: &str, variables: Variables) -> Result<()> {
    cargo("test --quiet --workspace --test endurance").env("KERNARY_DEVICE", device).envs(variables).run()
}
