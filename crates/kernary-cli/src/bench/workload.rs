//! The tensors and calls of one problem, and their timing.

use std::thread;
use std::time::{Duration, Instant};

use kernary::ops::fp6_pack::block_scales_layout;
use kernary::ops::{Fp6Pack, Fp6Quantize};
use kernary::{Call, DType, Device, Error, Grade, Graph, Layout, Plan, Result, Tensor, View, ViewMut};
use typed_arena::Arena;

use super::noise::{Distribution, Noise};

/// Inputs rotate over this many bytes, several times any L2 cache.
const ROTATE_BYTES: f64 = 400e6;
const WARM_UPS: usize = 3;
const REPLAYS: usize = 9;
/// A problem that has taken this long gets no more warm-ups, and no more replays than `MIN_REPLAYS`.
const PATIENCE: Duration = Duration::from_secs(1);
const MIN_REPLAYS: usize = 3;
/// A graphics driver lowers the clock while the host prepares a problem, to half on an H200, and raises it under load.
const CLOCK_RAMP: Duration = Duration::from_millis(800);
/// Full load meets the power limit, which leaves an H200's clock up to a fifth lower for about half this long.
/// The same as `REST_SECONDS` in `benches/peers.py`.
const REST: Duration = Duration::from_millis(200);

/// Builds a problem. It owns every tensor that it hands out, so they outlive the plans that point at them.
pub struct Workload<'a> {
    /// The dtype of the data.
    pub dtype: DType,
    dims: &'a [usize],
    device: &'a Device,
    noise: &'a mut Noise,
    tensors: &'a Arena<Tensor>,
    /// The bytes that it may still allocate.
    room: u64,
    plans: Vec<Plan>,
    repeats: usize,
}

/// The least that one repeat must move and compute.
#[derive(Clone, Copy)]
pub struct Cost {
    pub bytes: f64,
    /// Operations of matrix products alone.
    pub flops: f64,
}

pub struct Timing {
    pub us: f64,
    pub replays: usize,
    pub kernels: Vec<&'static str>,
    pub scratch_bytes: usize,
    pub in_graph: bool,
    pub forecast: Forecast,
    pub cost: Cost,
}

/// What queries say of one repeat.
#[derive(Clone, Copy)]
pub struct Forecast {
    /// That of the worst call.
    pub grade: Option<Grade>,
    pub time: Option<Duration>,
}

/// Adds a benchmark's calls to a workload.
pub type Build = fn(&mut Workload<'_>) -> Result<Cost>;

/// A problem's calls as a graph, with their tensors.
pub struct Prepared {
    pub kernels: Vec<&'static str>,
    scratch_bytes: usize,
    cost: Cost,
    forecast: Forecast,
    repeats: usize,
    device: Device,
    graph: Graph,
    _tensors: Arena<Tensor>,
}

impl Prepared {
    /// `tenants` is how many such problems are to be in the device's memory at once.
    pub fn new(
        device: &Device,
        noise: &mut Noise,
        build: Build,
        dtype: DType,
        dims: &[usize],
        tenants: u64,
    ) -> Result<Self> {
        let arena = Arena::new();
        let room = device.info().memory_bytes.map_or(u64::MAX, |total| total / 4 * 3 / tenants);
        let mut workload =
            Workload { dtype, dims, device, noise, tensors: &arena, room, plans: Vec::new(), repeats: 1 };
        let cost = build(&mut workload)?;
        let Workload { plans, repeats, .. } = workload;
        let once = plans[..plans.len() / repeats].iter();
        let forecast = Forecast {
            grade: once.clone().map(Plan::grade).min(),
            time: once.clone().map(Plan::estimate).sum(),
        };
        let kernels = once.map(Plan::kernel).collect();
        let scratch_bytes = plans.iter().map(Plan::scratch_bytes).max().unwrap_or(0);
        let graph = device.capture(plans)?;
        // So that filling these tensors does not overlap a timing on another instance's queue.
        device.synchronize()?;
        Ok(Self {
            kernels,
            scratch_bytes,
            cost,
            forecast,
            repeats,
            device: device.clone(),
            graph,
            _tensors: arena,
        })
    }

    #[allow(unsafe_code)]
    pub fn replay(&mut self, count: usize) -> Result<Duration> {
        // SAFETY: the plans point only into the tensors, which outlive the graph and are reached by nothing else.
        self.device.time(|| (0..count).try_for_each(|_| unsafe { self.graph.replay() }))
    }

    pub fn us_per_call(&self, replay: Duration) -> f64 {
        replay.as_secs_f64() * 1e6 / self.repeats as f64
    }

    /// Lets a card's clock recover from idling, and from the load of the problem before.
    pub fn settle_clock(&mut self, on_cpu: bool) -> Result<()> {
        if on_cpu {
            return Ok(());
        }
        if !self.graph.is_recorded() {
            self.raise_clock()?;
        }
        thread::sleep(REST);
        Ok(())
    }

    /// Replays for [`CLOCK_RAMP`], in runs so long that the waits hardly count.
    fn raise_clock(&mut self) -> Result<()> {
        let (start, mut count) = (Instant::now(), 1);
        while start.elapsed() < CLOCK_RAMP {
            let run = Instant::now();
            self.replay(count)?;
            count *= if run.elapsed() < CLOCK_RAMP / 16 { 2 } else { 1 };
        }
        Ok(())
    }
}

/// Builds one problem, and returns the median time of a repeat.
pub fn time(
    device: &Device,
    noise: &mut Noise,
    build: Build,
    dtype: DType,
    dims: &[usize],
    on_cpu: bool,
) -> Result<Timing> {
    let mut prepared = Prepared::new(device, noise, build, dtype, dims, 1)?;
    prepared.settle_clock(on_cpu)?;
    sample(|| prepared.replay(1), 1, WARM_UPS)?;
    let mut times = sample(|| prepared.replay(1), MIN_REPLAYS, REPLAYS)?;
    device.synchronize()?;
    times.sort();
    let (us, in_graph) = (prepared.us_per_call(times[times.len() / 2]), prepared.graph.is_recorded());
    let Prepared { kernels, scratch_bytes, cost, forecast, .. } = prepared;
    Ok(Timing { us, replays: times.len(), kernels, scratch_bytes, in_graph, forecast, cost })
}

fn sample(mut replay: impl FnMut() -> Result<Duration>, least: usize, most: usize) -> Result<Vec<Duration>> {
    let start = Instant::now();
    let mut times = (0..least).map(|_| replay()).collect::<Result<Vec<_>>>()?;
    if start.elapsed() < PATIENCE {
        for _ in least..most {
            times.push(replay()?);
        }
    }
    Ok(times)
}

/// How many sets of inputs of this size it takes to defeat the cache.
pub fn sets_beyond_cache(bytes_per_set: f64) -> usize {
    ((ROTATE_BYTES / bytes_per_set) as usize).min(63) + 1
}

/// How many repeats go in a graph. The same rule as `rotation` in `benches/peers.py`.
pub fn rotation(bytes_per_set: f64) -> usize {
    sets_beyond_cache(bytes_per_set).max(4)
}

impl<'a> Workload<'a> {
    /// The numbers in the shape, if it has `N`.
    pub fn try_dims<const N: usize>(&self) -> Option<[usize; N]> {
        self.dims.try_into().ok()
    }

    /// The numbers in the shape, of which the benchmark's form has `N`.
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        self.try_dims().expect("a benchmark reads as many numbers as its form has")
    }

    /// The size of a tensor of the workload's dtype.
    pub fn bytes(&self, shape: &[usize]) -> f64 {
        shape.iter().map(|&dim| dim as f64).product::<f64>() * self.dtype.size() as f64
    }

    /// Appends a call to the graph. Its tensors must come from this workload.
    pub fn call<'c>(&mut self, call: impl Into<Call<'c>>) -> Result<()> {
        self.plans.push(self.device.plan(call)?);
        Ok(())
    }

    /// Runs a call now, to make an input.
    pub fn prepare<'c>(&mut self, call: impl Into<Call<'c>>) -> Result<()> {
        self.device.run(call)
    }

    /// Makes the graph hold `repeats` of what `once` appends. Times are reported for one.
    pub fn repeat(
        &mut self,
        repeats: usize,
        mut once: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        self.repeats = repeats;
        (0..repeats).try_for_each(|index| once(self, index))
    }

    /// A zeroed tensor of the workload's dtype.
    pub fn output(&mut self, shape: &[usize]) -> Result<ViewMut<'a>> {
        self.zeros(self.dtype, shape)
    }

    pub fn zeros(&mut self, dtype: DType, shape: &[usize]) -> Result<ViewMut<'a>> {
        Ok(self.tensor(dtype, shape)?.view_mut())
    }

    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Result<&'a mut Tensor> {
        self.keep(Layout::new(dtype, shape)?)
    }

    /// Standard normal values of the workload's dtype.
    pub fn input(&mut self, shape: &[usize]) -> Result<View<'a>> {
        Ok(Tensor::view(self.random(self.dtype, shape)?))
    }

    pub fn random(&mut self, dtype: DType, shape: &[usize]) -> Result<&'a mut Tensor> {
        let tensor = self.tensor(dtype, shape)?;
        self.noise.fill(tensor, None)?;
        Ok(tensor)
    }

    /// The distribution of `map(z)`, for a standard normal `z`.
    pub fn distribution(&self, map: impl Fn(f32) -> f32) -> Result<Distribution> {
        self.noise.distribution(map)
    }

    /// Values of the workload's dtype from another distribution.
    pub fn input_from(&mut self, distribution: &Distribution, shape: &[usize]) -> Result<View<'a>> {
        let tensor = self.keep(Layout::new(self.dtype, shape)?)?;
        self.noise.fill(tensor, Some(distribution))?;
        Ok(Tensor::view(tensor))
    }

    /// `count` uniform i64 values below `end`.
    pub fn indices(&mut self, count: usize, end: usize) -> Result<View<'a>> {
        self.indices_with(count, end, |_| ())
    }

    /// The same, once `edit` has changed them.
    pub fn indices_with(
        &mut self,
        count: usize,
        end: usize,
        edit: impl FnOnce(&mut [i64]),
    ) -> Result<View<'a>> {
        let tensor = self.keep(Layout::new(DType::I64, &[count])?)?;
        let mut indices = self.noise.indices(count, end);
        edit(&mut indices);
        self.device.write(&mut *tensor, &indices)?;
        Ok(Tensor::view(tensor))
    }

    /// `copies` separate packings of one random FP6 matrix, and its scales: one for each row, or `in_blocks`.
    pub fn fp6_weights(
        &mut self,
        format: DType,
        in_blocks: bool,
        [n, k]: [usize; 2],
        copies: usize,
    ) -> Result<(Vec<View<'a>>, View<'a>)> {
        let dense = self.input(&[n, k])?;
        let mut codes = self.zeros(format, &[n, k])?;
        let scales = self.keep(if in_blocks {
            block_scales_layout(codes.layout())
        } else {
            Layout::new(DType::F32, &[n])
        }?)?;
        let quantize = if in_blocks { Fp6Quantize::block_scaled } else { Fp6Quantize::new };
        self.device.run(quantize(dense, codes.view_mut(), &mut *scales))?;
        let layout = if in_blocks { Fp6Pack::block_scaled_layout } else { Fp6Pack::layout };
        let layout = layout(self.device.target(), codes.layout())?;
        let pack = |_| {
            let packed = self.keep(layout)?;
            let pack = Fp6Pack::new(codes.view(), &mut *packed);
            self.device.run(if in_blocks { pack.block_scales(&*scales) } else { pack })?;
            Ok(Tensor::view(packed))
        };
        Ok(((0..copies).map(pack).collect::<Result<_>>()?, Tensor::view(scales)))
    }

    fn keep(&mut self, layout: Layout) -> Result<&'a mut Tensor> {
        // A host that overcommits would grant the memory and kill the process once it was touched.
        let left = self.room.checked_sub(layout.span_bytes() as u64);
        self.room = left.ok_or_else(|| Error::out_of_memory(self.device.name(), layout.span_bytes()))?;
        Ok(self.tensors.alloc(self.device.zeros(layout)?))
    }
}

#[cfg(test)]
mod tests {
    use super::rotation;

    #[test]
    fn rotation_counts_are_those_of_the_peers() {
        let bytes = [8.0 * 4096.0 * 4.0, 4096.0 * 4096.0 * 0.75, 32768.0 * 768.0 * 4.0, 4e9];
        assert_eq!(bytes.map(rotation), [64, 32, 4, 4]);
    }
}
