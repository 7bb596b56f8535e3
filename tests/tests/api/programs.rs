//! Ops of a user's that are made of calls.
#![allow(unsafe_code, reason = "plans and graphs do not borrow their tensors")]

use kernary::DType::{Bf16, F32, I64};
use kernary::backend::Stream;
use kernary::ops::{CopyInto, Gemm, GradNorm, RmsNorm, Swiglu};
use kernary::{Call, Error, Layout, Result, Tensor};

use crate::support::{Exclusive, device, layout};

/// Normed gated layers on a residual stream.
mod stack {
    use kernary::ops::{CopyInto, Gemm, RmsNorm, Swiglu, gemm, rms_norm};
    use kernary::{Output, Program, Result};

    #[kernary::op("stack", program)]
    pub struct Stack {
        #[slot(rows)]
        x: Input,
        gate_up: Vec<Input>,
        down: Vec<Input>,
        #[slot(like(x))]
        y: Output,
        #[slot(per_column(x))]
        gain: Option<Input>,
        #[slot(default(1e-6, NonNegative))]
        eps: f64,
        #[slot(default(1.0, Finite))]
        branch_scale: f64,
    }

    fn program(p: &mut Program<'_>) -> Result<()> {
        let ([x, y], new) = (p.tensors([X, Y])?, Output::temporary);
        let rows = p.problem().rows(Y)?;
        let (x, y) = (x.reshape(&[rows.count, rows.width])?, y.reshape(&[rows.count, rows.width])?);
        p.step(CopyInto::new(x, y));
        for (gate_up, down) in p.list(GATE_UP)?.into_iter().zip(p.list(DOWN)?) {
            let norm = p.step(RmsNorm::new(y, new("h"))).pass(rms_norm::WEIGHT, GAIN);
            let [h] = norm.pass(rms_norm::EPS, EPS).temporaries()?;
            let [wide] = p.step(Gemm::new(h, gate_up.transpose(0, 1)?, new("wide"))).temporaries()?;
            let [gated] = p.step(Swiglu::halves(wide, new("gated"))).temporaries()?;
            p.step(Gemm::new(gated, down, y).beta(1.0)).pass(gemm::ALPHA, BRANCH_SCALE);
        }
        Ok(())
    }
}

const WIDTH: usize = 64;

struct Weights {
    gate_up: Vec<Tensor>,
    down: Vec<Tensor>,
    gain: Tensor,
}

fn random(dev: &Exclusive, seed: u64, shape: &[usize]) -> Tensor {
    let values = dev.floats(&dev.random(seed, &[(F32, shape.iter().product())])[0]);
    dev.upload(&values, shape).unwrap()
}

impl Weights {
    fn new(dev: &Exclusive, layers: u64) -> Self {
        let list =
            |first, rows| (first..first + layers).map(|seed| random(dev, seed, &[rows, WIDTH])).collect();
        Self { gate_up: list(10, 2 * WIDTH), down: list(50, WIDTH), gain: random(dev, 1, &[WIDTH]) }
    }

    fn call<'a>(&'a self, x: &'a Tensor, y: &'a mut Tensor) -> stack::Stack<'a> {
        stack::Stack::new(x, &self.gate_up, &self.down, y).gain(&self.gain)
    }

    /// The same calls, one at a time.
    fn by_hand(&self, dev: &Exclusive, x: &Tensor, eps: f64, branch_scale: f64) -> Result<Vec<f32>> {
        let rows = x.layout().len() / WIDTH;
        let [mut y, mut h, mut wide, mut gated] = [1, 1, 2, 1].map(|n| dev.blank(F32, &[rows, n * WIDTH]));
        dev.run(CopyInto::new(x.view().reshape(&[rows, WIDTH])?, &mut y))?;
        for (gate_up, down) in self.gate_up.iter().zip(&self.down) {
            dev.run(RmsNorm::new(&y, &mut h).weight(&self.gain).eps(eps))?;
            dev.run(Gemm::new(&h, gate_up.view().transpose(0, 1)?, &mut wide))?;
            dev.run(Swiglu::halves(&wide, &mut gated))?;
            dev.run(Gemm::new(&gated, down, &mut y).beta(1.0).alpha(branch_scale))?;
        }
        dev.download(&y)
    }
}

#[test]
fn a_program_gives_the_bits_of_its_steps_for_any_number_of_rows() -> Result<()> {
    let dev = device();
    let weights = Weights::new(&dev, 3);
    for (tokens, eps, scale) in [(5, 1e-6, 1.0), (0, 1e-6, 1.0), (1, 0.1, 0.5), (5, 0.1, 1.0), (5, 0.2, 1.0)]
    {
        let (x, mut y) = (random(&dev, 2, &[2, tokens, WIDTH]), dev.blank(F32, &[2, tokens, WIDTH]));
        dev.run(weights.call(&x, &mut y).eps(eps).branch_scale(scale))?;
        assert_eq!(dev.floats(&y), weights.by_hand(&dev, &x, eps, scale)?);
    }
    Ok(())
}

#[test]
fn a_plan_takes_new_scalars_and_is_captured() -> Result<()> {
    let dev = device();
    let (weights, x) = (Weights::new(&dev, 2), random(&dev, 2, &[3, WIDTH]));
    let mut y = dev.zeros(x.layout())?;
    let mut plan = dev.plan(weights.call(&x, &mut y).eps(0.5))?;
    let mut scratch = dev.upload(&vec![0xff_u8; plan.scratch_bytes()], &[plan.scratch_bytes()])?;
    plan.set_scalar(stack::EPS, 2.0)?;
    // SAFETY: the tensors are alive, and are next used on the same queue.
    unsafe { plan.launch(Stream::Own, Some(scratch.view_mut()))? };
    assert_eq!(dev.floats(&y), weights.by_hand(&dev, &x, 2.0, 1.0)?);

    plan.set_scalar(stack::EPS, 3.0)?;
    let mut graph = dev.capture(vec![plan])?;
    // SAFETY: as above.
    unsafe { graph.replay()? };
    assert_eq!(dev.floats(&y), weights.by_hand(&dev, &x, 3.0, 1.0)?);
    Ok(())
}

#[test]
fn layers_share_their_scratch() -> Result<()> {
    let dev = device();
    let (x, mut y) = (dev.blank(F32, &[512, WIDTH]), dev.blank(F32, &[512, WIDTH]));
    let [one, many] =
        [1, 20].map(|n| dev.plan(Weights::new(&dev, n).call(&x, &mut y)).unwrap().scratch_bytes());
    assert_eq!(one, many);
    // `gated` takes the place of `h`.
    let (weights, wide) = (Weights::new(&dev, 1), dev.blank(F32, &[512, 2 * WIDTH]));
    let up =
        dev.plan(Gemm::new(&x, weights.gate_up[0].view().transpose(0, 1)?, &mut dev.zeros(wide.layout())?))?;
    let down = dev.plan(Gemm::new(&x, &weights.down[0], &mut y).beta(1.0))?;
    let (temporaries, own) = (3 * x.layout().span_bytes(), up.scratch_bytes().max(down.scratch_bytes()));
    assert!((temporaries..=temporaries + own).contains(&one), "{one} for {temporaries} and {own}");
    Ok(())
}

#[test]
fn a_query_names_the_kernel_of_each_step_on_every_target() -> Result<()> {
    let [x, gate_up, down] = [[8, 64], [128, 64], [64, 64]].map(|shape| layout(Bf16, &shape));
    for name in ["cpu", "sm_90", "gfx942"] {
        let target = kernary::target(name)?;
        let support = target.query(stack::Stack::new(x, [gate_up], [down], x))?;
        assert_eq!(support.kernel(), Some("stack/composed"), "{name}: {support}");
        let ops = support.steps().iter().map(|kernel| kernel.split('/').next().unwrap());
        assert_eq!(Vec::from_iter(ops), ["copy", "rms_norm", "gemm", "swiglu", "gemm"]);
        let norm = target.query(RmsNorm::new(x, x))?;
        assert_eq!((Some(support.steps()[1]), norm.steps().len()), (norm.kernel(), 0));
    }
    Ok(())
}

#[test]
fn strides_that_a_view_or_a_step_cannot_take_are_a_refusal() -> Result<()> {
    let target = kernary::target("cpu")?;
    let [x, gate_up, down] = [&[2, 2, 4][..], &[8, 4], &[4, 4]].map(|shape| layout(F32, shape));
    let stack = |x, y| stack::Stack::new(x, [gate_up], [down], y);
    assert!(target.query(stack(Layout::strided(F32, &[2, 2, 4], &[16, 8, 1])?, x))?.kernel().is_some());
    let refusal = |call| target.query(call).unwrap().refusals()[0].to_string();
    assert!(refusal(stack(x.transpose(0, 1)?, x)).starts_with("stack/composed needs `x` to be contiguous"));
    assert!(refusal(stack(x, x.transpose(0, 1)?)).starts_with("stack/composed needs `y` to be dense rows"));
    let spread = refusal(stack(x, x).gain(Layout::strided(F32, &[4], &[2])?));
    assert!(spread.contains("in step 1, rms_norm is unsupported on cpu"), "{spread}");
    Ok(())
}

/// The norm of what a stack adds, with a program, a formula and a list among its steps.
mod change {
    use kernary::ops::GradNorm;
    use kernary::{Call, Output, Program, Result};

    use super::{difference, stack};

    #[kernary::op("change", program)]
    pub struct Change {
        x: Input,
        gate_up: Vec<Input>,
        down: Vec<Input>,
        norm: Output,
        #[slot(default(1e-6, NonNegative))]
        eps: f64,
    }

    fn program(p: &mut Program<'_>) -> Result<()> {
        let [x, norm] = p.tensors([X, NORM])?;
        let inner = p.step(Call::new(&stack::OP).input(stack::X, x).output(stack::Y, Output::temporary("y")));
        let [y] = inner
            .pass(stack::GATE_UP, GATE_UP)
            .pass(stack::DOWN, DOWN)
            .pass(stack::EPS, EPS)
            .temporaries()?;
        let [added] = p.step(difference::Difference::new(y, x, Output::temporary("added"))).temporaries()?;
        p.step(GradNorm::new([added.narrow(0, 0, 1)?, added.narrow(0, 1, 2)?], norm));
        Ok(())
    }
}

mod difference {
    #[kernary::op("difference", formula)]
    pub struct Difference {
        #[slot(rows)]
        a: Input,
        #[slot(like(a))]
        b: Input,
        #[slot(like(a))]
        y: Output,
    }

    fn formula(op: Terms<'_>) {
        op.y.set(op.a - op.b);
    }
}

#[test]
fn steps_may_be_programs_and_formulas_and_take_lists() -> Result<()> {
    let dev = device();
    let (mut weights, x) = (Weights::new(&dev, 2), random(&dev, 2, &[3, WIDTH]));
    weights.gain = dev.vector(F32, &[1.0; WIDTH]);
    let [mut found, mut expected] = [(); 2].map(|()| dev.blank(F32, &[]));
    dev.run(change::Change::new(&x, &weights.gate_up, &weights.down, &mut found).eps(0.25))?;
    let added = weights.by_hand(&dev, &x, 0.25, 1.0)?.into_iter().zip(dev.floats(&x)).map(|(y, x)| y - x);
    dev.run(GradNorm::new([&dev.vector(F32, &Vec::from_iter(added))], &mut expected))?;
    crate::support::assert_close(dev.floats(&found)[0], dev.floats(&expected)[0]);
    Ok(())
}

/// Runs the steps at the position `case` in a table, on matrices of `[4, 6]`.
mod scripted {
    use std::sync::OnceLock;

    use kernary::ops::{CopyInto, Fill, Gemm, RmsNorm, Swiglu, SwigluBackward, fill, rms_norm};
    use kernary::{Call, DType, Output, Program, Result, Variable};

    #[kernary::op("scripted", program)]
    pub struct Scripted {
        #[slot(rank(2))]
        x: Input,
        #[slot(like(x))]
        y: Output,
        absent: Option<Input>,
        #[slot(default(0))]
        case: i64,
        #[slot(default(1e-6, NonNegative))]
        eps: f64,
    }

    type Steps = fn(&mut Program<'_>, [Variable; 3]) -> Result<()>;

    fn step<'p>(p: &mut Program<'p>, call: impl Into<Call<'p>>) -> Result<()> {
        p.step(call).temporaries().map(|[]| ())
    }

    fn copy(p: &mut Program<'_>, src: Variable, dst: Variable) -> Result<()> {
        step(p, CopyInto::new(src, dst))
    }

    pub static STOLEN: OnceLock<Variable> = OnceLock::new();

    /// Each with its error. The first has none.
    pub const CASES: &[(Steps, &str)] = &[
        (
            |p, [x, y, h]| {
                STOLEN.get_or_init(|| x);
                copy(p, x.narrow(1, 0, 3)?, h.narrow(1, 3, 3)?)?;
                copy(p, h.narrow(1, 3, 3)?, h.narrow(1, 0, 3)?)?;
                copy(p, h.reshape(&[24])?.narrow(0, 0, 18)?, y.reshape(&[24])?.narrow(0, 0, 18)?)?;
                copy(p, x.narrow(0, 0, 1)?.narrow(1, 5, 1)?.broadcast(&[1, 6])?, y.narrow(0, 3, 1)?)
            },
            "",
        ),
        (|p, [_, y, h]| copy(p, h, y), "step 0 (copy): `src` reads `h`, but no earlier step has written it"),
        (
            |p, [_, y, h]| step(p, Fill::new(h.narrow(1, 0, 5)?, 0.0)).and_then(|()| copy(p, h, y)),
            "step 1 (copy): `src` reads `h`, but no earlier step has written all",
        ),
        (
            |p, [x, y, _]| step(p, Gemm::new(x.narrow(1, 0, 4)?, x, y).beta(1.0)),
            "step 0 (gemm): `c` reads `y`, but no earlier",
        ),
        (|p, [x, ..]| step(p, Fill::new(x, 0.0)), "step 0 (fill): `dst` writes `x`, but that is an input"),
        (
            |p, [x, _, h]| copy(p, x, h).and_then(|()| copy(p, h.narrow(1, 0, 3)?, h.narrow(1, 2, 3)?)),
            "step 1 (copy): `src` and `dst` overlap in `h`",
        ),
        (
            |p, [x, _, h]| copy(p, x, h.narrow(0, 0, 1)?.broadcast(&[4, 6])?),
            "but an output must not overlap itself (here `dst` is `h`)",
        ),
        (
            |p, [_, y, _]| copy(p, *STOLEN.get().unwrap(), y),
            "step 0 (copy): `src` is `x`, a variable of another program",
        ),
        (
            |p, [x, y, _]| step(p, CopyInto::new(x.layout(), y)),
            "`src` is a tensor or a bare layout, but a step",
        ),
        (
            |p, [x, _, h]| step(p, RmsNorm::new(x, h.transpose(0, 1)?)),
            "step 0 (rms_norm): `y` has shape [6, 4], but must have shape [4, 6], like `x` (here `x` is `x`, `y` is `h`)",
        ),
        (|p, _| p.tensors([ABSENT]).map(drop), "`absent` is missing"),
        (|p, _| p.tensors([fill::DST]).map(drop), "`dst` is a slot of another op"),
        (|p, _| p.list(X).map(drop), "`x` does not hold a list"),
        (|p, [x, _, h]| copy(p, x, h), "`y` is an output, but no step writes it"),
        (
            |p, [_, y, _]| step(p, Fill::new(y.narrow(0, 1, 3)?, 0.0)),
            "`y` is an output, but the steps write only",
        ),
        (|_, [.., h]| h.narrow(1, 5, 2).map(drop), "before step 0: narrow: in `h`, 5..7 of dimension 1"),
        (|_, [.., h]| h.transpose(0, 1)?.reshape(&[24]).map(drop), "reshape: in `h`, f32[6, 4] with strides"),
        (|_, [.., h]| h.broadcast(&[4, 1]).map(drop), "in `h`, f32[4, 6] does not repeat to shape [4, 1]"),
        (
            |p, [_, y, _]| p.step(Fill::new(y, 0.0)).pass(fill::VALUE, EPS).temporaries().map(|[]| ()),
            "step 0 (fill): `value` is Scalar(0.0, Finite), but is passed `eps`, which is Scalar(1e-6, NonNegative)",
        ),
        (
            |p, [x, y, _]| p.step(RmsNorm::new(x, y)).pass(EPS, rms_norm::EPS).temporaries().map(|[]| ()),
            "step 0 (rms_norm): `eps` is a slot of another op",
        ),
        (
            |p, _| step(p, Fill::new(Output::temporary("t"), 0.0)),
            "step 0 (fill): the layout of `dst` does not",
        ),
        (|p, [x, ..]| step(p, Swiglu::new(x, x, Output::temporary("t"))), "it makes 1 temporaries, not 0"),
        (
            |p, [x, ..]| step(p, SwigluBackward::halves(x, x.narrow(1, 0, 3)?, Output::temporary("t"))),
            "`dgate_up` is `t`, but the op declares no layout for it",
        ),
        (
            |p, [x, y, _]| p.step(Scripted::new(x, y)).pass(CASE, CASE).temporaries().map(|[]| ()),
            "programs may be nested only 32 deep",
        ),
    ];

    fn program(p: &mut Program<'_>) -> Result<()> {
        let ([x, y], h) = (p.tensors([X, Y])?, p.temporary("h", DType::F32, &[4, 6])?);
        CASES[Arguments(p.problem()).case() as usize].0(p, [x, y, h])
    }
}

#[test]
fn a_mistake_names_the_step_and_the_variable_and_launches_nothing() -> Result<()> {
    use scripted::{CASES, STOLEN, Scripted};

    let dev = device();
    let (x, mut y) =
        (dev.upload(&Vec::from_iter((0..24u8).map(f32::from)), &[4, 6])?, dev.blank(F32, &[4, 6]));
    dev.run(Scripted::new(&x, &mut y))?;
    let expected = [[0, 1, 2], [6, 7, 8], [12, 13, 14], [5u8; 3]].map(|half| [half; 2]);
    let expected = Vec::from_iter(expected.into_iter().flatten().flatten().map(f32::from));
    for (case, (_, message)) in (0..).zip(CASES).skip(1) {
        let queried = dev.query(Scripted::new(&x, &mut y).case(case));
        assert!(matches!(queried, Err(Error::Invalid { op: "scripted", .. })), "{message}: {queried:?}");
        dev.rejects(dev.run(Scripted::new(&x, &mut y).case(case)), &[message]);
    }
    dev.rejects(dev.run(Scripted::new(&x, &mut y).eps(1.0)), &["`eps` is set, but no step is passed it"]);
    dev.rejects(dev.run(Call::new(&scripted::OP).input(scripted::X, &x)), &["scripted: `y` is missing"]);
    dev.rejects(dev.run(Scripted::new(&x, &mut dev.blank(F32, &[4]))), &["scripted: `y` has shape [4]"]);
    dev.rejects(
        dev.run(CopyInto::new(*STOLEN.get().unwrap(), &mut y)),
        &["`x`, which only `Device::eval` or a program's step"],
    );
    assert_eq!(dev.floats(&y), expected);
    Ok(())
}

/// Its one step has a rule that relates two scalars.
mod clipped {
    use kernary::ops::{Lamb, lamb};
    use kernary::{Call, Program, Result};

    #[kernary::op("clipped", program)]
    pub struct Clipped {
        state: Vec<Update>,
        grad: Input,
        step: Update,
        #[slot(default(0.0, NonNegative))]
        min_trust: f64,
    }

    fn program(p: &mut Program<'_>) -> Result<()> {
        let ([grad, step], state) = (p.tensors([GRAD, STEP])?, p.list(STATE)?);
        let call = Call::from(Lamb::new([state[0]], [grad], [state[1]], [state[2]], step));
        p.step(call.scalar(lamb::MAX_TRUST, 2.0)).pass(lamb::MIN_TRUST, MIN_TRUST);
        Ok(())
    }
}

#[test]
fn a_passed_scalar_meets_the_rules_of_its_step_each_time() -> Result<()> {
    let dev = device();
    let mut state = [(); 3].map(|()| dev.blank(F32, &[4]));
    let (grad, mut step) = (dev.blank(F32, &[4]), dev.blank(I64, &[]));
    let words = ["clipped: step 0 (lamb): `min_trust` is 3, but must not exceed"];
    let mut plan = dev.plan(clipped::Clipped::new(&mut state, &grad, &mut step).min_trust(1.0))?;
    dev.rejects(plan.set_scalar(clipped::MIN_TRUST, 3.0), &words);
    dev.rejects(dev.query(clipped::Clipped::new(&mut state, &grad, &mut step).min_trust(3.0)), &words);
    dev.rejects(dev.run(clipped::Clipped::new(&mut state, &grad, &mut step).min_trust(3.0)), &words);
    dev.run(clipped::Clipped::new(&mut state, &grad, &mut step).min_trust(1.5))?;
    assert_eq!(dev.download::<i64>(&step)?, [1]);
    Ok(())
}
