//! The limits that a caller sets on linear cross-entropy. Its values are the conformance suite's business.

use kernary::DType::{Bf16, F32, I64};
use kernary::ops::LinearCrossEntropy;
use kernary::{DType, Error, FaultKind, Tensor};

use crate::support::{Exclusive, assert_close, device};

/// Zeroed tensors for a call with both gradients.
struct Head {
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    loss: Tensor,
    dx: Tensor,
    dweight: Tensor,
}

impl Head {
    fn new(dev: &Exclusive, dtype: DType, [tokens, hidden, classes]: [usize; 3]) -> Self {
        let [x, dx, weight, dweight] =
            [tokens, tokens, classes, classes].map(|rows| dev.blank(dtype, &[rows, hidden]));
        Self { x, weight, labels: dev.blank(I64, &[tokens]), loss: dev.blank(F32, &[]), dx, dweight }
    }

    fn call(&mut self) -> LinearCrossEntropy<'_> {
        let call = LinearCrossEntropy::new(&self.x, &self.weight, &self.labels, &mut self.loss);
        call.dx(&mut self.dx).dweight(&mut self.dweight)
    }
}

#[test]
fn a_bound_on_the_kept_rows_that_is_too_low_is_a_fault() {
    let dev = device();
    let mut head = Head::new(&dev, F32, [5, 4, 7]);
    dev.write(&mut head.labels, &[1i64, -100, 6, 0, -100]).unwrap();
    for bound in [2, 0] {
        dev.run(head.call().max_kept_rows(bound)).unwrap();
        let outcome = dev.synchronize();
        assert!(
            matches!(&outcome, Err(Error::Fault(fault)) if fault.kind() == FaultKind::KeptRows),
            "{outcome:?}"
        );
        dev.rejects(outcome, &["keeps 3 rows", &format!("(`max_kept_rows`) is {bound}")]);
        assert!(bound == 0 || dev.floats(&head.loss)[0].is_nan());
    }
    for bound in [3, 4, usize::MAX] {
        dev.run(head.call().max_kept_rows(bound)).unwrap();
        assert_close(dev.floats(&head.loss)[0], 7f32.ln());
    }
}

#[test]
fn a_budget_that_is_too_small_names_one_that_works() {
    let dev = device();
    let mut head = Head::new(&dev, F32, [5, 4, 700]);
    let message = dev.run(head.call().scratch_budget(100)).unwrap_err().to_string();
    assert!(message.contains("linear_cross_entropy") && message.contains("got 100"), "{message}");
    let (_, rest) = message.split_once("`scratch_budget` of at least ").expect(&message);
    let least: usize = rest.split(' ').next().unwrap().parse().unwrap();
    dev.rejects(dev.run(head.call().scratch_budget(least - 1)), &["`scratch_budget`"]);
    dev.run(head.call().scratch_budget(least)).unwrap();
    assert_close(dev.floats(&head.loss)[0], 700f32.ln());
}

#[test]
fn scratch_is_within_the_budget_and_by_default_a_quarter_of_the_logits() {
    let dev = device();
    let shape @ [tokens, hidden, classes] = [16384, 64, 32000];
    for &dtype in DType::FLOATS {
        let by_default = |tokens| {
            let mut head = Head::new(&dev, dtype, [tokens, hidden, classes]);
            dev.plan(head.call()).unwrap().scratch_bytes()
        };
        let (scratch, row) = (by_default(tokens), classes * dtype.size());
        assert!((tokens / 8..=tokens / 4).contains(&scratch.div_ceil(row)), "{scratch} of {dtype}");
        // Chunks are not made shorter than this.
        assert_eq!([4096, 8192].map(|tokens| by_default(tokens) / row), [2048; 2], "{dtype}");
    }
    let mut head = Head::new(&dev, Bf16, shape);
    for budget in [48 << 20, 300 << 20] {
        let scratch = dev.plan(head.call().scratch_budget(budget)).unwrap().scratch_bytes();
        assert!((budget / 2..=budget).contains(&scratch), "{scratch} for a budget of {budget}");
    }
}
