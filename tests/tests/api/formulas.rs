//! Ops that a user declares.

use std::panic::catch_unwind;

use kernary::Call;
use kernary::DType::{Bf16, F32};
use kernary::backend::Stream;
use kernary::ops::{RmsNorm, layer_norm, rms_norm};

use crate::support::{device, layout};

mod scaled {
    #[kernary::op("scaled", formula)]
    pub struct Scaled {
        #[slot(rows)]
        x: Input,
        #[slot(like(x))]
        y: Output,
        #[slot(per_column(x))]
        shift: Option<Input>,
        #[slot(default(1.0, Positive))]
        factor: f64,
        #[slot(needs(shift))]
        subtracts: bool,
    }

    fn formula(op: Terms<'_>) {
        let y = op.x * op.factor.sqrt() / op.x.abs().greatest();
        op.y.set(op.shift.map_or(y, |shift| if op.subtracts { y - shift } else { y + shift }));
    }
}

mod mistaken {
    #[kernary::op("mistaken", formula)]
    pub struct Mistaken {
        #[slot(rows)]
        x: Input,
        #[slot(per_row(x))]
        y: Output,
        #[slot(floats)]
        shapeless: Option<Input>,
        #[slot(default(0))]
        mistake: i64,
    }

    fn formula(op: Terms<'_>) {
        let sums = op.shapeless.unwrap_or(op.x).row_sum();
        match op.mistake {
            1 => {}
            2 => (0..2).for_each(|_| op.y.set(sums)),
            3 => op.y.set(op.x),
            4 => op.y.set(sums.row_sum()),
            5 => op.y.set((0..1_000_000).fold(sums, |value, _| value.tanh())),
            6 => op.y.set(sums.rounded(kernary::DType::I32)),
            _ => op.y.set(sums),
        }
    }
}

#[test]
fn it_is_checked_queried_and_planned_as_a_built_in_op_is() {
    use scaled::{FACTOR, Scaled};
    let dev = device();
    let (x, shift, mut y) =
        (dev.vector(Bf16, &[1.0, -4.0]), dev.vector(F32, &[1.0, 2.0]), dev.blank(Bf16, &[2]));
    let mut plan = dev.plan(Scaled::new(&x, &mut y).shift(&shift).subtracts(true).factor(4.0)).unwrap();
    plan.set_scalar(FACTOR, 16.0).unwrap();
    let mut scratch = dev.blank(kernary::DType::U8, &[plan.scratch_bytes()]);
    // SAFETY: the tensors are alive, and are next used on the same queue.
    #[allow(unsafe_code)]
    unsafe {
        plan.launch(Stream::Own, Some(scratch.view_mut())).unwrap()
    };
    assert_eq!(dev.floats(&y), [0.0, -6.0]);

    dev.rejects(dev.run(Scaled::new(&x, &mut y).factor(0.0)), &["scaled", "`factor` is 0.0", "above 0"]);
    dev.rejects(dev.run(Scaled::new(&x, &mut y).subtracts(true)), &["`subtracts` is set", "`shift`"]);
    dev.rejects(dev.run(Scaled::new(&shift, &mut y)), &["`y` is bf16", "must be f32"]);
}

#[test]
fn every_backend_has_a_kernel_for_it() {
    let rows = layout(Bf16, &[8192, 4096]);
    for name in ["cpu", "sm_75", "sm_90", "gfx942", "gfx1100", "gaudi2", "webgpu"] {
        let support = kernary::target(name).unwrap().query(scaled::Scaled::new(rows, rows)).unwrap();
        assert!(support.kernel().is_some_and(|kernel| kernel.starts_with("scaled/")), "{name}: {support}");
    }
}

#[test]
fn a_mistake_in_a_formula_is_named() {
    let dev = device();
    let (x, mut y) = (dev.blank(F32, &[2, 3]), dev.blank(F32, &[2]));
    let mistakes =
        ["never sets `y`", "sets `y` twice", "is PerElement", "`row_sum`", "limit of 4096", "rounds to i32"];
    for (mistake, words) in (1..).zip(mistakes) {
        dev.rejects(dev.run(mistaken::Mistaken::new(&x, &mut y).mistake(mistake)), &["mistaken", words]);
    }
    dev.rejects(dev.run(mistaken::Mistaken::new(&x, &mut y).shapeless(&x)), &["`shapeless`", "declared"]);
    dev.run(mistaken::Mistaken::new(&x, &mut y)).unwrap();
}

#[test]
fn a_slot_serves_only_its_own_op() {
    let (dev, rows) = (device(), layout(F32, &[2, 3]));
    let call = Call::new(&layer_norm::OP).input(rms_norm::X, rows).output(layer_norm::Y, rows);
    dev.rejects(dev.query(call), &["layer_norm", "`x` is a slot of another op"]);
    let asked = catch_unwind(|| Call::from(RmsNorm::new(rows, rows)).problem().has(layer_norm::X));
    assert!(asked.unwrap_err().downcast_ref::<String>().unwrap().contains("a slot of another op"));
}
