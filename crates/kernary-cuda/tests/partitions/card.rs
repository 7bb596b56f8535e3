//! A part of a card gives what the whole gives. These need an sm_90 card.

use std::io::Write;

use kernary_core::Device;

use crate::green::Green;
use crate::work::{IN_CLUSTERS, Place, Work, lamb, wide_norm, with_clusters_of};

fn hopper(test: &str) -> Option<Device> {
    let skip = |why: &dyn std::fmt::Display| writeln!(std::io::stderr(), "skipped {test}: {why}").unwrap();
    let device = kernary_cuda::open(0).inspect_err(|error| skip(error)).ok()?;
    if device.info().architecture != "sm_90" {
        skip(&"the card is not sm_90");
        return None;
    }
    Some(device)
}

/// The sums may be in another order.
fn assert_as_on_the_whole_card(work: Work, whole: &Device, part: Place<'_>) {
    let [(_, expected), (kernel, found)] = [Place(whole, None), part].map(|place| {
        let (kernel, output) = work(place).unwrap();
        (kernel, place.0.download::<f32>(&output).unwrap())
    });
    assert!(expected.iter().any(|&value| value != 0.0));
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-6 * b.abs().max(1.0);
    assert_eq!(found.iter().zip(&expected).position(|pair| !is_close(pair)), None, "{kernel}");
}

#[test]
fn the_whole_card_has_clusters_of_eight() {
    let Some(device) = hopper("the size of clusters") else { return };
    assert_eq!(wide_norm(Place(&device, None)).unwrap().0, "rms_norm/row");
}

#[test]
fn lamb_in_one_pass_runs_in_a_green_context() {
    let Some(device) = hopper("LAMB in a green context") else { return };
    assert_eq!(lamb(Place(&device, None)).unwrap().0, "lamb/on_chip");
    for green in [Green::one_group(), Green::one_group().with_default_stream(), Green::one_pair()] {
        assert_as_on_the_whole_card(lamb, &device, Place(&device, Some(&green)));
    }
}

#[test]
fn clusters_run_in_a_green_context_of_one_group() {
    let Some(device) = hopper("clusters in a green context") else { return };
    let green = Green::one_group();
    for work in IN_CLUSTERS {
        assert_as_on_the_whole_card(work, &device, Place(&device, Some(&green)));
    }
}

#[test]
fn smaller_clusters_give_the_same_results() {
    let Some(device) = hopper("smaller clusters") else { return };
    let (pair, limited) = (Green::one_pair(), [1, 2, 4].map(with_clusters_of));
    for work in IN_CLUSTERS {
        assert_as_on_the_whole_card(work, &device, Place(&limited[0], Some(&pair)));
        limited.iter().for_each(|limited| assert_as_on_the_whole_card(work, &device, Place(limited, None)));
    }
}

#[test]
fn a_green_context_too_small_for_a_cluster_names_the_way_out() {
    let Some(device) = hopper("a green context too small for a cluster") else { return };
    let message = wide_norm(Place(&device, Some(&Green::one_pair()))).unwrap_err().to_string();
    assert!(message.contains("`cluster_blocks = 1`"), "{message}");
}
