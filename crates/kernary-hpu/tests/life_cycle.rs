//! Opening, sharing and closing cards, and what happens when Synapse fails.
#![allow(unsafe_code, reason = "one test launches a plan")]

mod support;

use kernary_core::backend::{DeviceKind, Stream};
use kernary_core::ops::{CrossEntropy, Fill, Gemm, Softmax, Swiglu};
use kernary_core::{DType, Device, Error, FaultKind, Layout, Result, Tensor};
use kernary_hpu::{device_count, open};
use support::Handle;

const FAIL: i32 = 26;

fn zeros(device: &Device, shape: &[usize]) -> Result<Tensor> {
    device.zeros(Layout::new(DType::F32, shape)?)
}

fn assert_clean() {
    assert_eq!((support::violations(), support::leaks()), (0, Vec::new()));
}

#[test]
fn a_device_says_what_it_is() {
    for (card, architecture) in support::each_card().zip(kernary_hpu::TARGETS) {
        card.run(|| {
            let info = open(0).unwrap().info().clone();
            assert_eq!(
                (&*info.name, &*info.architecture, info.kind),
                ("hpu:0", *architecture, DeviceKind::StandIn)
            );
            assert!(info.details[0].1.starts_with("1.21.0"), "{info:?}");
            assert_clean();
        });
    }
}

#[test]
fn an_unusable_installation_says_what_is_wrong() {
    for (name, value, cause) in [
        ("SYNAPSE_STAND_IN_VERSION", "1.15.1", "1.15.1.stand-in, which is too old"),
        ("GC_KERNEL_PATH", "", "GC_KERNEL_PATH is unset"),
        ("SYNAPSE_STAND_IN_CARDS", "0", "finds no card"),
        ("HABANA_VISIBLE_MODULES", "0,7", "\"0,7\", but must list modules among [0]"),
        ("HABANA_VISIBLE_MODULES", "0,0", "\"0,0\", but must not repeat module 0"),
        ("HLS_MODULE_ID", "7", "\"7\", but must name one module among [0]"),
        ("SYNAPSE_STAND_IN_FAIL", "synDriverGetVersion:1:26", "synDriverGetVersion failed"),
        ("SYNAPSE_STAND_IN_FAIL", "synInitialize:1:26", "synInitialize failed"),
    ] {
        support::gaudi2().with(name, value).run(|| {
            let error = open(0).unwrap_err();
            assert!(
                matches!(error, Error::Unavailable { .. }) && error.to_string().contains(cause),
                "{error}"
            );
        });
    }
}

#[test]
fn a_process_holds_one_card_at_a_time() {
    support::gaudi3().with("SYNAPSE_STAND_IN_CARDS", "4").with("HABANA_VISIBLE_MODULES", "3,1").run(|| {
        assert_eq!((device_count().unwrap(), support::live(Handle::Device)), (2, 0));
        assert!(open(2).unwrap_err().to_string().contains("the last card is hpu:1"));
        let (first, second) = (open(1).unwrap(), open(1).unwrap());
        let tensor = first.upload(&[1.5f32], &[1]).unwrap();
        drop((first, second));
        assert!(open(0).unwrap_err().to_string().contains("this process holds hpu:1"));
        assert_eq!(tensor.device().download::<f32>(&tensor).unwrap(), [1.5]);
        drop(tensor);
        open(0).unwrap();
        assert_eq!(support::count("synDeviceAcquireByModuleId"), 2);
        assert_clean();
    });
}

#[test]
fn intels_variables_choose_the_modules() {
    for (visible, own, expected) in [
        ("", "", Ok(&[0, 1, 2, 3][..])),
        ("3,1", "", Ok(&[3, 1])),
        ("", "2", Ok(&[2])),
        ("3,1", "1", Ok(&[1])),
        ("3,1", "2", Err("must name one module among [3, 1]")),
        ("", "1,2", Err("must name one module")),
    ] {
        let cards = support::gaudi2().with("SYNAPSE_STAND_IN_CARDS", "4");
        cards.with("HABANA_VISIBLE_MODULES", visible).with("HLS_MODULE_ID", own).run(|| match expected {
            Err(cause) => assert!(device_count().unwrap_err().to_string().contains(cause)),
            Ok(modules) => {
                assert_eq!(device_count().unwrap(), modules.len());
                for (ordinal, module) in modules.iter().enumerate() {
                    support::fail("synDeviceAcquireByModuleId", 1, FAIL);
                    let said = open(ordinal).unwrap_err().to_string();
                    assert!(said.ends_with(&format!("may hold module {module}")), "{said}");
                }
            }
        });
    }
}

#[test]
fn an_error_carries_what_synapse_says_of_it() {
    let brief = "the stand-in's status 26 (Synapse status 26)";
    for (version, message) in [("1.19.0", ""), ("1.21.0", ": an injected failure")] {
        support::gaudi2().with("SYNAPSE_STAND_IN_VERSION", version).run(|| {
            let device = open(0).unwrap();
            support::fail("synStreamSynchronize", 1, FAIL);
            let said = device.synchronize().unwrap_err().to_string();
            assert!(said.ends_with(&format!("{brief}{message}")), "{said}");
        });
    }
}

#[test]
fn threads_share_a_device_and_its_workspace() {
    support::gaudi2().run(|| {
        let shared = open(0).unwrap();
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let device = if thread == 0 { open(0).unwrap() } else { shared.clone() };
                scope.spawn(move || {
                    for round in 1..30 {
                        let (mut tensor, value) =
                            (zeros(&device, &[round]).unwrap(), (100 * thread + round) as f32);
                        device.run(Fill::new(&mut tensor, value.into())).unwrap();
                        assert_eq!(device.download::<f32>(&tensor).unwrap(), vec![value; round]);
                    }
                });
            }
        });
        drop(shared);
        assert_clean();
    });
}

#[test]
fn transfers_larger_than_the_staging_memory_arrive_whole() {
    support::gaudi2().run(|| {
        let (device, data) = (open(0).unwrap(), Vec::from_iter(0..5_000_000));
        let tensors = [3, data.len()].map(|len| device.upload(&data[..len], &[len]).unwrap());
        assert!(
            tensors
                .iter()
                .all(|tensor| device.download::<i32>(tensor).unwrap() == data[..tensor.layout().len()])
        );
    });
}

#[test]
fn exhausted_memory_is_an_error_and_freed_memory_serves_again() {
    support::gaudi2().with("SYNAPSE_STAND_IN_MEMORY", (16 << 20).to_string()).run(|| {
        let device = open(0).unwrap();
        let quarters = |count: usize| zeros(&device, &[count << 20]);
        let held = quarters(3).unwrap();
        for too_many in [2, 1 << 30] {
            assert!(matches!(quarters(too_many), Err(Error::OutOfMemory { .. })));
        }
        // The pool keeps this, and must give it up for the next.
        drop(zeros(&device, &[500_000]).unwrap());
        let rest = zeros(&device, &[900_000]).unwrap();
        drop((held, rest, device));
        assert_clean();
    });
}

/// Uses every function of Synapse that the backend has, if a first run has filled the disk cache with a part.
fn exercise(width: usize) -> Result<()> {
    let device = open(0)?;
    let (x, mut square) = (device.upload(&[1.0f32, 2.0], &[1, 2])?, zeros(&device, &[1, 1])?);
    device.run(Gemm::new(&x, x.view().transpose(0, 1)?, &mut square).alpha(2.0))?;
    let (mut logits, labels) = (zeros(&device, &[1, width])?, device.upload(&[0], &[1])?);
    device.run(CrossEntropy::in_place(&mut logits, &labels, &mut zeros(&device, &[])?))?;
    assert_eq!(device.download::<f32>(&square)?, [10.0]);
    device.run(CrossEntropy::in_place(&mut logits, &labels, &mut zeros(&device, &[])?))?;
    device.check_faults()
}

#[test]
fn a_failure_of_any_call_comes_back_as_an_error() {
    /// These cost only the disk cache, or have no caller to tell: they clean up or poll.
    const SURVIVED: &[&str] = &["Serialize", "Destroy", "Free", "Release", "Query"];
    support::gaudi2().run(|| {
        let mut widths = 2..;
        let mut attempt = || exercise(widths.next().unwrap());
        attempt().and_then(|()| attempt()).unwrap();
        let mut functions = support::called();
        functions.retain(|function| !["synInitialize", "synDriverGetVersion"].contains(&function.as_str()));
        // With those two and the one that describes a status, these are all that the backend declares.
        assert_eq!(functions.len(), 36, "{functions:?}");
        let (mut survived, fatal): (Vec<_>, Vec<_>) =
            functions.iter().partition(|function| SURVIVED.iter().any(|end| function.ends_with(end)));
        for function in fatal {
            support::fail(function, 1, FAIL);
            let said = attempt().expect_err(function).to_string();
            assert!(said.contains(&format!("{function} failed")) && said.contains("status 26"), "{said}");
            assert_clean();
        }
        // A card that was not given back cannot be acquired again, so that comes last.
        survived.sort_by_key(|function| *function == "synDeviceRelease");
        for function in survived {
            support::fail(function, 1, FAIL);
            attempt().expect(function);
        }
    });
}

#[test]
fn a_failure_to_fetch_a_fault_is_an_error_and_loses_nothing() {
    support::gaudi2().run(|| {
        let device = open(0).unwrap();
        let (logits, labels) = (zeros(&device, &[1, 2]).unwrap(), device.upload(&[9], &[1]).unwrap());
        let mut loss = zeros(&device, &[]).unwrap();
        for function in ["synMemCopyAsync", "synEventRecord", "synMemsetD8Async", "synStreamSynchronize"] {
            device.run(CrossEntropy::new(&logits, &labels, &mut loss)).unwrap();
            support::fail(function, 1, FAIL);
            assert!(matches!(device.synchronize(), Err(Error::Driver { call, .. }) if call == function));
            assert!(matches!(device.synchronize(), Err(Error::Fault(_))), "{function}");
            device.synchronize().unwrap();
        }
    });
}

#[test]
fn the_first_fault_is_found_by_polling_without_a_wait() {
    support::gaudi3().run(|| {
        let device = open(0).unwrap();
        let (logits, mut loss) = (zeros(&device, &[2, 3]).unwrap(), zeros(&device, &[]).unwrap());
        for labels in [[0, 7], [8, 0]] {
            device
                .run(CrossEntropy::new(&logits, &device.upload(&labels, &[2]).unwrap(), &mut loss))
                .unwrap();
        }
        let waits = support::count("synStreamSynchronize");
        let Some(Error::Fault(fault)) = (0..100).find_map(|_| device.check_faults().err()) else {
            panic!("no fault")
        };
        assert_eq!(
            (fault.kind(), fault.row(), support::count("synStreamSynchronize")),
            (FaultKind::Label, 1, waits)
        );
        device.synchronize().unwrap();
    });
}

#[test]
fn a_missing_wait_shows() {
    support::gaudi2().run(|| {
        let device = open(0).unwrap();
        let tensor = device.upload(&[1.5f32], &[1]).unwrap();
        support::fail("synStreamSynchronize", 1, 0);
        assert_ne!(device.download::<f32>(&tensor).unwrap(), [1.5]);
    });
}

#[test]
fn a_rejected_graph_leaves_the_device_usable_and_the_elementary_one_serves() {
    support::gaudi2().with("SYNAPSE_STAND_IN_WITHOUT", "softmax_fwd").run(|| {
        let device = open(0).unwrap();
        let [x, mut y] = [(); 2].map(|()| zeros(&device, &[2]).unwrap());
        let error = device.run(Softmax::new(&x, &mut y)).unwrap_err();
        assert!(
            matches!(error, Error::Compile { .. }) && error.to_string().contains("softmax_fwd_f32"),
            "{error}"
        );
        device.run(kernary_core::Call::from(Softmax::new(&x, &mut y)).using("softmax/elementary")).unwrap();
        assert_eq!(device.download::<f32>(&y).unwrap(), [0.5; 2]);
    });
}

#[test]
fn a_foreign_stream_is_refused() {
    support::gaudi2().run(|| {
        let device = open(0).unwrap();
        let [x, mut y] = [(); 2].map(|()| zeros(&device, &[2]).unwrap());
        let plan = device.plan(Swiglu::new(&x, &x, &mut y)).unwrap();
        // SAFETY: nothing is queued.
        let error = unsafe { plan.launch(Stream::Raw(1), None) }.unwrap_err();
        assert!(error.to_string().contains("must be the device's own"), "{error}");
    });
}
