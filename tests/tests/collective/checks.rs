//! What every rank of a communicator runs. Each works out the answer from what it knows the others to hold.

use std::fmt::Debug;

use kernary::collective::{Communicator, Reduction};
use kernary::{DType, Element, Layout, Result, Tensor, ViewMut, bf16, f16};

/// Odd, so that a part of 16-bit elements starts in the middle of a word.
const PART: usize = 5;

type Combine = fn(i32, i32) -> i32;
const REDUCTIONS: [(Reduction, Combine); 3] =
    [(Reduction::Sum, |a, b| a + b), (Reduction::Max, i32::max), (Reduction::Min, i32::min)];

pub fn all(comm: &Communicator) {
    every_collective(comm, PART, |value| value as f32);
    every_collective(comm, PART, |value| f16::from_f32(value as f32));
    every_collective(comm, PART, |value| bf16::from_f32(value as f32));
    every_collective(comm, PART, |value| value);
    every_collective(comm, 0, |value| value);
    moves(comm, PART, |value| i64::from(value) * 0x1_0000_0003);
    if !comm.engine().starts_with("HCCL") {
        moves(comm, PART, |value| value as u8);
    }
    a_nan_reaches_every_sum(comm);
    bad_arguments_are_named(comm);
    differences_are_named_on_every_rank(comm);
}

/// Small integers, whose sums are exact in every type. No rank always has the largest.
fn value(rank: usize, index: usize) -> i32 {
    ((index * (rank + 3) + 7 * rank) % 23) as i32 - 11
}

/// A tensor with one more element at each end, which no collective may touch.
struct Guarded<T> {
    tensor: Tensor,
    guard: T,
}

impl<T: Element + PartialEq + Debug> Guarded<T> {
    fn new(comm: &Communicator, values: impl Iterator<Item = i32>, convert: fn(i32) -> T) -> Self {
        let data: Vec<_> = [99].into_iter().chain(values).chain([99]).map(convert).collect();
        Self { tensor: comm.device().upload(&data, &[data.len()]).unwrap(), guard: data[0] }
    }

    fn inside(&mut self) -> ViewMut<'_> {
        let len = self.tensor.shape()[0] - 2;
        self.tensor.view_mut().narrow(0, 1, len).unwrap()
    }

    fn read(&self) -> Vec<T> {
        let data = self.tensor.device().download::<T>(&self.tensor).unwrap();
        assert_eq!([data[0], data[data.len() - 1]], [self.guard; 2], "a guard was overwritten");
        data[1..data.len() - 1].to_vec()
    }
}

/// `part` is the number of elements in each rank's share.
pub fn every_collective<T: Element + PartialEq + Debug>(
    comm: &Communicator,
    part: usize,
    convert: fn(i32) -> T,
) {
    let (rank, ranks) = (comm.rank(), comm.ranks());
    let own = || Guarded::new(comm, (0..ranks * part).map(|index| value(rank, index)), convert);
    for (reduction, combine) in REDUCTIONS {
        let reduced = |index| (0..ranks).map(|rank| value(rank, index)).reduce(combine).unwrap();
        let expected: Vec<_> = (0..ranks * part).map(reduced).map(convert).collect();
        let what = format!("{reduction:?} of {} on {comm:?}", T::DTYPE);

        let (mut whole, mut in_place, mut input) = (own(), own(), own());
        let mut output = Guarded::new(comm, (0..part).map(|_| 50), convert);
        comm.all_reduce(whole.inside(), reduction).unwrap();
        comm.reduce_scatter_in_place(in_place.inside(), reduction).unwrap();
        comm.reduce_scatter(input.inside().view(), output.inside(), reduction).unwrap();
        assert_eq!(whole.read(), expected, "all_reduce, {what}");
        assert_eq!(output.read(), expected[rank * part..][..part], "reduce_scatter, {what}");
        assert_eq!(in_place.read()[rank * part..][..part], output.read(), "in place, {what}");
        assert_eq!(input.read(), own().read(), "the input of reduce_scatter, {what}");
    }
    moves(comm, part, convert);
}

fn moves<T: Element + PartialEq + Debug>(comm: &Communicator, part: usize, convert: fn(i32) -> T) {
    let (rank, ranks, what) = (comm.rank(), comm.ranks(), format!("{} on {comm:?}", T::DTYPE));
    let share = |rank| (0..part).map(move |index| value(rank, index));
    let expected: Vec<_> = (0..ranks).flat_map(share).map(convert).collect();

    let mut input = Guarded::new(comm, share(rank), convert);
    let mut output = Guarded::new(comm, (0..ranks * part).map(|_| 50), convert);
    let only_own = (0..ranks).flat_map(|owner| share(owner).map(move |v| if owner == rank { v } else { 50 }));
    let mut in_place = Guarded::new(comm, only_own, convert);
    comm.all_gather(input.inside().view(), output.inside()).unwrap();
    comm.all_gather_in_place(in_place.inside()).unwrap();
    assert_eq!(output.read(), expected, "all_gather of {what}");
    assert_eq!(in_place.read(), expected, "all_gather_in_place of {what}");

    for root in 0..ranks {
        let mut tensor = Guarded::new(comm, share(rank), convert);
        comm.broadcast(tensor.inside(), root).unwrap();
        assert_eq!(tensor.read(), expected[root * part..][..part], "broadcast from {root} of {what}");
    }
}

fn a_nan_reaches_every_sum(comm: &Communicator) {
    let first = if comm.rank() == comm.ranks() - 1 { f32::NAN } else { 1.0 };
    let mut tensor = comm.device().upload(&[first, 2.0], &[2]).unwrap();
    comm.all_reduce(&mut tensor, Reduction::Sum).unwrap();
    let sums = comm.device().download::<f32>(&tensor).unwrap();
    assert!(sums[0].is_nan() && sums[1] == 2.0 * comm.ranks() as f32, "{sums:?}");
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, expected: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[allow(unsafe_code, reason = "only foreign views can overlap")]
fn bad_arguments_are_named(comm: &Communicator) {
    let (device, ranks, sum) = (comm.device(), comm.ranks(), Reduction::Sum);
    let zeros = |dtype, shape: &[usize]| device.zeros(Layout::new(dtype, shape).unwrap()).unwrap();
    let (mut whole, mut part) = (zeros(DType::F32, &[2 * ranks, 3]), zeros(DType::F32, &[6]));

    assert_fails(
        comm.broadcast(&mut part, ranks),
        &format!("broadcast: `root` is {ranks}, but must be below"),
    );
    assert_fails(comm.all_reduce(whole.view_mut().transpose(0, 1).unwrap(), sum), "must be contiguous");
    assert_fails(comm.all_reduce(&mut zeros(DType::I64, &[2]), sum), "must be f32, f16, bf16 or i32");
    assert_fails(comm.all_gather(&zeros(DType::F16, &[6]), &mut whole), "`input` is f16, but must be f32");
    assert_fails(
        comm.reduce_scatter(&whole, &mut zeros(DType::F32, &[7]), sum),
        &format!("`input` has {} elements, but must have {ranks} times the 7 of `output`", 6 * ranks),
    );
    if ranks > 1 {
        let mut uneven = zeros(DType::F32, &[ranks + 1]);
        assert_fails(comm.all_gather_in_place(&mut uneven), &format!("a multiple of the {ranks} ranks"));
    }
    let mut elsewhere = kernary_cpu::open().unwrap().zeros(part.layout()).unwrap();
    assert_fails(comm.all_reduce(&mut elsewhere, sum), "must be on the communicator's instance of");
    // SAFETY: the memory is live, and the call is refused before anything touches it.
    let alias = unsafe { ViewMut::from_raw(device, whole.view().address(), part.layout()) }.unwrap();
    assert_fails(comm.reduce_scatter(&whole, alias, sum), "only `reduce_scatter_in_place` allows");
}

fn differences_are_named_on_every_rank(comm: &Communicator) {
    let last = comm.ranks() - 1;
    let on_last = |usual, odd| if comm.rank() == last { odd } else { usual };
    let shapes = comm.agree("set_up", [("collective", "auto"), ("weight", on_last("[4, 8]", "[4, 1024]"))]);
    let counts = comm.agree("set_up", (comm.rank() == last).then_some(("bias", 3)));
    if last == 0 {
        shapes.and(counts).unwrap();
    } else {
        assert_fails(shapes, &format!("set_up: `weight` is [4, 8] on rank 0 and [4, 1024] on rank {last}"));
        assert_fails(counts, &format!("set_up: `bias` is missing on rank 0 and 3 on rank {last}"));
    }
    comm.agree("set_up", [("ranks", comm.ranks())]).unwrap();
    comm.agree("set_up", [("", ""); 0]).unwrap();
}
