//! The choice of device, on made-up backends.
#![allow(unsafe_code, reason = "the made-up accelerator has no memory and no kernels")]

use super::Registry;
use crate::backend::{Accelerator, Allocation, DeviceInfo, DeviceKind, Mem};
use crate::backends::{BUILT_IN, Backend};
use crate::{Device, Error, Fault, Result, Target};

struct Idle(DeviceInfo, Target);

// SAFETY: it never hands out memory or runs anything.
unsafe impl Accelerator for Idle {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }
    fn target(&self) -> &Target {
        &self.1
    }
    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Err(Error::out_of_memory(&self.0.name, bytes))
    }
    unsafe fn write(&self, _: Mem, _: &[u8]) -> Result<()> {
        unreachable!("there is no memory")
    }
    unsafe fn read(&self, _: Mem, _: &mut [u8]) -> Result<()> {
        unreachable!("there is no memory")
    }
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
    fn take_fault(&self) -> Option<Fault> {
        None
    }
}

fn device(name: &str, handicap: Option<&str>) -> Result<Device> {
    device_of_kind(DeviceKind::Hardware, name, handicap)
}

fn device_of_kind(kind: DeviceKind, name: &str, handicap: Option<&str>) -> Result<Device> {
    let mut info = DeviceInfo::new(name, "made up", "none");
    (info.kind, info.handicap) = (kind, handicap.map(Into::into));
    Ok(Device::new(Idle(info, Target::new(name, Vec::new()))))
}

const HOST: Backend = Backend {
    name: "host",
    device_count: || Ok(1),
    hardware_present: || false,
    is_software: |_| false,
    open: |_, _| device("host", None),
    targets: &["host"],
    target: |name, _| Ok(Target::new(name, Vec::new())),
};
const TWO_CARDS: Backend = Backend {
    name: "card",
    device_count: || Ok(2),
    hardware_present: || true,
    open: |index, _| device(&format!("card:{index}"), None),
    targets: &["gen_1", "gen_2"],
    ..HOST
};
const NO_DRIVER: Backend =
    Backend { device_count: || Err(Error::unavailable("card", "install the driver")), ..TWO_CARDS };
const NO_CARD: Backend = Backend { hardware_present: || false, ..NO_DRIVER };
const NO_COMPILER: Backend =
    Backend { open: |index, _| device(&format!("card:{index}"), Some("install the compiler")), ..TWO_CARDS };
const FIRST_CARD_BUSY: Backend = Backend {
    open: |index, _| {
        if index == 0 { Err(Error::unavailable("card:0", "busy")) } else { device("card:1", None) }
    },
    ..TWO_CARDS
};
const STAND_IN: Backend = Backend {
    open: |index, _| {
        device_of_kind(DeviceKind::StandIn, &format!("card:{index}"), Some("install the compiler"))
    },
    ..TWO_CARDS
};
const ADAPTER: Backend = Backend { name: "adapter", open: |_, _| device("adapter:0", None), ..HOST };
const SOFTWARE: Backend =
    Backend { open: |_, _| device_of_kind(DeviceKind::Software, "adapter:0", None), ..ADAPTER };

/// The chosen device's name or the error, and the warnings.
fn best(backends: &'static [Backend], forced: Option<&str>) -> (String, String) {
    let mut warnings = String::new();
    let chosen = Registry::new(backends).best(forced, &mut |warning| warnings.push_str(warning));
    (chosen.map_or_else(|error| error.to_string(), |device| device.name().into()), warnings)
}

#[test]
fn best_is_silent_unless_it_passes_over_hardware() {
    assert_eq!(best(&[TWO_CARDS, HOST], None), ("card:0".into(), String::new()));
    assert_eq!(best(&[NO_CARD, HOST], None), ("host".into(), String::new()));
    let cases: [(&'static [Backend], _, _); 3] = [
        (&[NO_DRIVER, HOST], "host", "install the driver"),
        (&[NO_COMPILER, HOST], "host", "install the compiler"),
        (&[FIRST_CARD_BUSY, HOST], "card:1", "busy"),
    ];
    for (backends, expected, reason) in cases {
        let (chosen, warnings) = best(backends, None);
        assert_eq!(chosen, expected);
        assert!(warnings.contains(reason), "{warnings}");
    }
}

#[test]
fn vendors_come_before_an_adapter_and_that_before_the_cpu() {
    let mut preference = ["cuda", "rocm", "hpu", "wgpu", "cpu"].into_iter();
    assert!(BUILT_IN.iter().all(|backend| preference.any(|name| name == backend.name)));
    assert_eq!(best(&[TWO_CARDS, ADAPTER, HOST], None), ("card:0".into(), String::new()));
    assert_eq!(best(&[NO_CARD, ADAPTER, HOST], None), ("adapter:0".into(), String::new()));
    let (chosen, warnings) = best(&[NO_COMPILER, ADAPTER, HOST], None);
    assert!(chosen == "adapter:0" && warnings.contains("install the compiler"), "{chosen}: {warnings}");
}

#[test]
fn what_is_not_hardware_is_used_only_when_named_and_causes_no_warning() {
    let backends = &[STAND_IN, SOFTWARE, HOST];
    assert_eq!(best(backends, None), ("host".into(), String::new()));
    assert_eq!(best(backends, Some("card")), ("card:0".into(), String::new()));
    assert_eq!(best(backends, Some("adapter")), ("adapter:0".into(), String::new()));
    assert!(best(&[SOFTWARE], None).0.contains("only when named"));
}

#[test]
fn best_does_not_open_what_is_known_to_be_software() {
    const KNOWN: Backend = Backend { is_software: |_| true, open: |_, _| panic!("it was opened"), ..ADAPTER };
    assert_eq!(best(&[KNOWN, HOST], None), ("host".into(), String::new()));
    assert!(best(&[KNOWN], None).0.contains("adapter:0 is not hardware"));
}

#[test]
fn best_says_why_nothing_works() {
    assert!(best(&[NO_CARD], None).0.contains("install the driver"));
    assert!(best(&[NO_COMPILER], None).0.contains("install the compiler"));
    assert!(best(&[], None).0.contains("without the features"));
}

#[test]
fn the_override_is_obeyed_and_never_substituted() {
    assert_eq!(best(&[TWO_CARDS, HOST], Some("host")), ("host".into(), String::new()));
    assert_eq!(best(&[NO_COMPILER, HOST], Some("card:1")).0, "card:1");
    for name in ["card", "crad"] {
        let (error, _) = best(&[NO_DRIVER, HOST], Some(name));
        assert!(error.contains("KERNARY_DEVICE") && error.contains(name), "{error}");
    }
}

#[test]
fn a_policy_that_does_not_suit_the_card_is_no_reason_to_take_the_host() {
    const UNSUITED: Backend =
        Backend { open: |_, _| Err(Error::file("p.toml", "no such kernel")), ..TWO_CARDS };
    assert_eq!(best(&[UNSUITED, HOST], None).0, "p.toml: no such kernel");
}

#[test]
fn overrides_cannot_change_under_a_shared_device() {
    let (registry, overrides) = (Registry::new(&[HOST]), crate::policy::Overrides::new());
    let shared = registry.open("host").unwrap();
    assert_ne!(registry.open_with("host", &overrides).unwrap(), shared);
    assert!(registry.install(overrides).unwrap_err().to_string().contains("already fixed"));
    assert_eq!(registry.open("host").unwrap(), shared);
}

#[test]
fn every_spelling_of_a_name_gives_one_device() {
    let registry = Registry::new(&[TWO_CARDS, HOST]);
    let first = registry.best(None, &mut |_| ()).unwrap();
    for name in ["card", "card:0", "CARD", " Card : 0\r\n"] {
        assert_eq!(registry.open(name).unwrap(), first);
    }
    assert_ne!(registry.open("card:1").unwrap(), first);
    assert_eq!(registry.probe()[0].devices[0], first);
}

#[test]
fn racing_threads_open_one_device() {
    let registry = Registry::new(&[TWO_CARDS]);
    let opened = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| registry.open("card:1").unwrap()))
            .map(|thread| thread.join().unwrap())
    });
    assert!(opened.iter().all(|device| *device == opened[0]));
}

#[test]
fn a_wrong_name_is_answered_with_the_valid_ones() {
    let registry = Registry::new(&[TWO_CARDS, HOST]);
    let error = |name| registry.open(name).unwrap_err().to_string();
    for name in ["", "gpu", "card:", "card:-1", "card:0:0", "card1", "card:99999999999999999999999"] {
        assert!(error(name).contains(r#"["card", "host"]"#), "{}", error(name));
    }
    assert_eq!(error("card:2"), "card:2 is unavailable: this machine has only card:0, card:1");
    for Backend { name, targets, .. } in BUILT_IN {
        let of_targets = targets.iter().map(|target| registry.target(target).unwrap_err().to_string());
        for error in of_targets.chain([error(name)]) {
            assert!(error.contains(&format!("without its `{name}` feature")), "{error}");
        }
    }

    assert_eq!(registry.target(" GEN2 ").unwrap().name(), "gen_2");
    assert!(registry.target("gen_3").unwrap_err().to_string().contains(r#"["gen_1", "gen_2", "host"]"#));
}

#[test]
fn probe_gives_devices_and_reasons() {
    let counts = |backends| -> Vec<_> {
        Registry::new(backends).probe().iter().map(|p| (p.backend, p.devices.len(), p.errors.len())).collect()
    };
    assert_eq!(counts(&[NO_CARD, HOST]), [("card", 0, 1), ("host", 1, 0)]);
    assert_eq!(counts(&[FIRST_CARD_BUSY]), [("card", 1, 1)]);
}
