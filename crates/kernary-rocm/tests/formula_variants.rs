//! What the source of a formula's kernel depends on.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use kernary_core::ops::{Geglu, Softmax, SoftmaxBackward};
use kernary_core::{DType, Layout, Result, Target};
use kernary_simt::device::NoDevice;
use kernary_simt::{Driver, Function, Launch};

#[derive(Default)]
struct Sources(Mutex<BTreeSet<String>>);

impl Driver for Sources {
    fn load(&self, _: &str, text: &str, _: Launch) -> Result<Box<dyn Function>> {
        self.0.lock().unwrap().insert(text.into());
        Ok(Box::new(NoDevice))
    }

    fn fault_address(&self) -> u64 {
        0
    }
}

/// How many different sources `compile` needs for these shapes.
fn variants(shapes: impl Iterator<Item = [usize; 2]>, compile: impl Fn(&Target, Layout)) -> usize {
    let sources = Arc::new(Sources::default());
    let target = kernary_rocm::target_with_driver("gfx942", sources.clone()).unwrap();
    shapes.for_each(|shape| compile(&target, Layout::new(DType::Bf16, &shape).unwrap()));
    sources.0.lock().unwrap().len()
}

#[test]
fn one_variant_serves_contiguous_elements_of_any_shape() {
    let shapes = [[1, 1], [3, 7], [8192, 14336], [5, 50257], [1 << 20, 4099]];
    assert_eq!(variants(shapes.into_iter(), |target, x| target.compile(Geglu::new(x, x, x)).unwrap()), 1);
}

#[test]
fn rows_compile_by_the_class_of_their_width_alone() {
    let compile = |target: &Target, x| target.compile(SoftmaxBackward::new(x, x, x)).unwrap();
    assert_eq!(variants([1, 2, 77, 1 << 20].map(|rows| [rows, 4096]).into_iter(), compile), 1);
    // Rows of whole vectors, and ragged ones.
    assert_eq!(variants((2056..=4096).step_by(17).map(|width| [64, width]), compile), 2);
}

#[test]
fn narrow_rows_have_two_variants_for_each_kind_of_vector() {
    let compile = |target: &Target, x| target.compile(Softmax::new(x, x)).unwrap();
    let count = variants((1..=1024).map(|width| [64, width]), compile);
    // Whole and ragged rows of vectors of 8, 4 and 2, and single elements.
    assert_eq!(count, 2 * 7);
}
