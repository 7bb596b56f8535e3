//! The stand-in must refuse what it claims to, or a pass on it means nothing.

use crate::abi::{DEVICE_ANY, DEVICE_GAUDI2, DEVICE_GAUDI3, DRAM_TO_HOST, HOST_TO_DRAM, Handle, Status};
use crate::array::{Array, Form, from_floats};
use crate::dtype::DType::{self, *};
use crate::dtype::{Binary16, Brain16};
use crate::graph::Place;
use crate::queue::Stream;
use crate::refusal::Result;
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::{kernels, recipe_file};

const LEN: usize = 4;
const BYTES: usize = 4 * LEN;

fn settings() -> Settings {
    Settings::read(|name| (name == "GC_KERNEL_PATH").then(String::new))
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, status: Status, words: &str) {
    let refusal = result.err().expect("a refusal");
    assert!(refusal.status == status && refusal.reason.contains(words), "{refusal:?}");
}

/// A card with a stream, and a graph whose tensors are vectors of f32.
struct Bench {
    runtime: Runtime,
    stream: Handle,
    graph: Handle,
}

impl Bench {
    fn new() -> Self {
        let mut runtime = Runtime::new(settings());
        let (stream, graph) =
            (runtime.streams.add(Stream::new()), runtime.create_graph(DEVICE_GAUDI2).unwrap());
        Self { runtime, stream, graph }
    }

    fn section(&mut self) -> Option<Handle> {
        self.runtime.create_section(self.graph).ok()
    }

    fn tensor(&mut self, name: &str, section: Option<Handle>) -> Handle {
        let tensor = self.runtime.create_tensor(self.graph, Some(name.into())).unwrap();
        self.runtime.set_sizes(tensor, &[LEN as u64]).unwrap();
        self.runtime.set_dtype(tensor, F32 as _).unwrap();
        section
            .into_iter()
            .for_each(|section| self.runtime.assign(tensor, Place { section, offset: 0 }).unwrap());
        tensor
    }

    fn persistent(&mut self, name: &str) -> Handle {
        let section = self.section();
        self.tensor(name, section)
    }

    fn node(&mut self, guid: &str, input: Handle, output: Handle) -> u64 {
        self.runtime.add_node(self.graph, guid.into(), &[], &[input], &[output]).unwrap()
    }

    fn square_root(&mut self) -> Handle {
        let (x, y) = (self.persistent("x"), self.persistent("y"));
        self.node("sqrt_fwd_f32", x, y);
        self.runtime.compile(self.graph).unwrap()
    }

    fn buffer(&mut self) -> u64 {
        self.runtime.memory.allocate(2 * BYTES as u64).unwrap()
    }

    fn launch(&mut self, recipe: Handle, tensors: &[(&str, u64)]) -> Result {
        let (workspace, compiled) = (self.buffer(), self.runtime.recipes.get(recipe)?);
        let bindings: Vec<_> =
            tensors.iter().map(|&(name, address)| (compiled.id_of(name), address)).collect();
        self.runtime.launch(self.stream, recipe, &bindings, workspace)
    }

    fn on_host(&mut self, address: usize) -> f32 {
        let range = self.runtime.host.range(address, 4).unwrap();
        f32::from_le_bytes(self.runtime.host.get_mut(range).unwrap().try_into().unwrap())
    }
}

#[test]
fn a_result_arrives_only_with_a_wait() {
    let mut bench = Bench::new();
    let (recipe, x, y, stream) = (bench.square_root(), bench.buffer(), bench.buffer(), bench.stream);
    let (host, event) = (bench.runtime.host.allocate(BYTES).unwrap(), bench.runtime.create_event(0).unwrap());
    bench.runtime.fill(stream, x, &9_f32.to_le_bytes(), LEN).unwrap();
    bench.launch(recipe, &[("x", x), ("y", y)]).unwrap();
    bench.runtime.record(event, stream).unwrap();
    bench.runtime.copy(stream, y, BYTES, host as u64, DRAM_TO_HOST).unwrap();
    assert_refused(bench.runtime.poll_event(event), Status::Busy, "pending");
    bench.runtime.finish_event(event).unwrap();
    assert!(bench.on_host(host).is_nan());
    bench.runtime.finish_stream(stream).unwrap();
    assert_eq!(bench.on_host(host), 3.0);
}

#[test]
fn whatever_is_freed_under_queued_work_fails_the_wait() {
    for (freed, words) in
        ["not within a live device", "was destroyed", "freed or unmapped"].iter().enumerate()
    {
        let mut bench = Bench::new();
        let (recipe, x, y) = (bench.square_root(), bench.buffer(), bench.buffer());
        let host = bench.runtime.host.allocate(BYTES).unwrap();
        bench.runtime.copy(bench.stream, host as u64, BYTES, x, HOST_TO_DRAM).unwrap();
        bench.launch(recipe, &[("x", x), ("y", y)]).unwrap();
        match freed {
            0 => bench.runtime.memory.free(y).unwrap(),
            1 => drop(bench.runtime.recipes.remove(recipe)),
            _ => bench.runtime.host.free(host).unwrap(),
        }
        assert_refused(bench.runtime.finish_stream(bench.stream), Status::Fail, words);
    }
}

#[test]
fn copies_need_mapped_memory_and_stay_within_bounds() {
    let mut bench = Bench::new();
    let (device, unmapped) = (bench.buffer(), [0_u8; BYTES]);
    let host = bench.runtime.host.allocate(3 * BYTES).unwrap() as u64;
    let mut upload = |from, bytes| bench.runtime.copy(bench.stream, from, bytes, device, HOST_TO_DRAM);
    assert_refused(upload(unmapped.as_ptr() as u64, BYTES), Status::MappingNotFound, "not mapped");
    assert_refused(upload(host, 2 * BYTES + 1), Status::InvalidArgument, "not within");
    bench.runtime.memory.free(device).unwrap();
    assert_refused(bench.runtime.memory.free(device), Status::InvalidArgument, "no live allocation");
    assert_refused(bench.runtime.memory.allocate(5 << 30), Status::OutOfDeviceMemory, "not free");
}

#[test]
fn a_process_holds_one_card() {
    let mut runtime = Runtime::new(settings());
    assert_refused(runtime.acquire(DEVICE_GAUDI3, 0), Status::DeviceTypeMismatch, "type 5");
    assert_refused(runtime.acquire(DEVICE_ANY, 1), Status::NoDeviceFound, "module 1");
    runtime.acquire(DEVICE_ANY, 0).unwrap();
    assert_refused(runtime.acquire(DEVICE_ANY, 0), Status::DeviceAlreadyAcquired, "one card");
}

#[test]
fn a_launch_needs_every_tensor_and_sections_that_lie_apart() {
    let mut bench = Bench::new();
    let (recipe, x) = (bench.square_root(), bench.buffer());
    for (tensors, words) in [
        (&[("x", x)][..], "y is not bound"),
        (&[("x", x), ("z", x)], "no persistent tensor"),
        (&[("x", x), ("y", x + 4)], "overlap"),
        (&[("x", x), ("y", x + BYTES as u64 + 4)], "not within"),
        (&[("x", x + 2), ("y", x)], "lies at"),
    ] {
        assert_refused(bench.launch(recipe, tensors), Status::FailedSectionValidation, words);
    }
    bench.launch(recipe, &[("x", x), ("y", x + BYTES as u64)]).unwrap();
}

#[test]
fn an_update_in_place_must_be_ordered_against_each_reader() {
    for is_ordered in [false, true] {
        let mut bench = Bench::new();
        let (section, copy) = (bench.section(), bench.persistent("copy"));
        let (old, new) = (bench.tensor("old", section), bench.tensor("new", section));
        let (reader, writer) = (bench.node("identity", old, copy), bench.node("exp_fwd_f32", old, new));
        if is_ordered {
            bench.runtime.order(bench.graph, &[reader], &[writer]).unwrap();
            bench.runtime.compile(bench.graph).unwrap();
        } else {
            assert_refused(bench.runtime.compile(bench.graph), Status::Fail, "share memory");
        }
    }
}

#[test]
fn malformed_graphs_are_refused() {
    let compile = |edges: &[(usize, usize)]| {
        let mut bench = Bench::new();
        let tensors = [bench.persistent("a"), bench.persistent("b"), bench.tensor("temporary", None)];
        edges.iter().for_each(|&(from, to)| _ = bench.node("identity", tensors[from], tensors[to]));
        bench.runtime.compile(bench.graph)
    };
    assert_refused(compile(&[(0, 1), (1, 0)]), Status::Fail, "cycle");
    assert_refused(compile(&[(0, 1), (0, 1)]), Status::Fail, "two nodes write b");
    assert_refused(compile(&[(2, 1)]), Status::Fail, "not persistent");
    assert_refused(compile(&[(0, 2)]), Status::Fail, "no output");

    let mut bench = Bench::new();
    let (x, y) = (bench.persistent("x"), bench.persistent("y"));
    bench.node("identity", x, y);
    let Bench { mut runtime, graph, .. } = bench;
    assert_refused(runtime.create_tensor(graph, Some("x".into())), Status::NameIsAlreadyUsed, "x");
    assert_refused(runtime.set_sizes(x, &[1]), Status::ObjectAlreadyInitialized, "already uses x");
    runtime.destroy_graph(graph).unwrap();
    assert_refused(runtime.destroy_tensor(x), Status::InvalidArgument, "was destroyed");
}

#[test]
fn a_kernel_takes_only_its_own_operands_and_parameters() {
    let refuses = |guid, dtypes: &[DType], params: &[u8], words| {
        let forms: Vec<_> = dtypes.iter().map(|&dtype| Form::new(dtype, &[2, 2])).collect();
        let forms: Vec<_> = forms.iter().collect();
        let (inputs, outputs) = forms.split_at(forms.len() - 1);
        assert_refused(kernels::find(guid, inputs, outputs, params, &settings()), Status::Fail, words);
    };
    refuses("lamb_fwd_f32", &[F32, F32], &[], "no such kernel");
    refuses("bitwise_and_fwd_f32", &[F32; 3], &[], "no such kernel");
    refuses("add_fwd_f32", &[F32, F32], &[], "2 inputs");
    refuses("add_fwd_f32", &[F32, BF16, F32], &[], "must be F32");
    refuses("less_fwd_f32", &[F32; 3], &[], "must be I8");
    refuses("softmax_fwd_f32", &[F32, F32], &[0; 8], "8 bytes");
    refuses("rotary_pos_embedding_fwd_f32", &[F32; 4], &[0; 8], "4 inputs");
    refuses("gemm", &[F16, BF16, F32], &[0; 2], "one float dtype");
    refuses("gemm", &[I32; 3], &[0; 2], "one float dtype");
}

/// What a kernel of Gaudi 2 makes of two numbers.
fn compute(guid: &str, dtype: DType, params: &[u8], operands: [f64; 2]) -> Result<f64> {
    let form = &Form::new(dtype, &[1]);
    let kernel = kernels::find(guid, &[form; 2], &[form], params, &settings())?;
    let operands = operands.map(|value| from_floats(dtype, [value]));
    let results = kernel(&operands.each_ref().map(|bytes| Array { form, bytes }))?;
    Ok(Array { form, bytes: &results[0] }.floats()[0])
}

#[test]
fn arithmetic_has_the_limits_of_a_card() {
    let float = |guid, a, b| compute(guid, F32, &[], [a, b]).unwrap();
    let (least, huge) = (f32::MIN_POSITIVE.into(), 2_f64.powi(127));
    assert!(float("div_fwd_f32", 21.0, 7.0) < 3.0 && float("div_precise_f32", 21.0, 7.0) == 3.0);
    assert_eq!([float("div_fwd_f32", huge, huge), float("div_precise_f32", huge, huge)], [0.0, 1.0]);
    assert_eq!([float("mult_fwd_f32", least, 0.5), float("mult_fwd_f32", least / 2.0, huge)], [0.0; 2]);
    assert_eq!(float("mult_fwd_f32", least, 1.0), least);
    for (guid, params) in [("add_fwd_i32", &[][..]), ("mult_fwd_i32", &[]), ("bitshift_fwd_i32", &[0; 4])] {
        assert_refused(compute(guid, I32, params, [i32::MAX.into(), 2.0]), Status::Fail, "no result");
    }
}

#[test]
fn a_gather_checks_its_indices() {
    let forms = [Form::new(F32, &[2]), Form::new(I32, &[2])];
    let gather =
        kernels::find("gather_fwd_f32", &forms.each_ref(), &[&forms[0]], &[0; 4], &settings()).unwrap();
    let bytes = from_floats(I32, [1.0, 2.0]);
    assert_refused(
        gather(&forms.each_ref().map(|form| Array { form, bytes: &bytes })),
        Status::Fail,
        "index 2",
    );
}

#[test]
fn a_damaged_recipe_file_is_noticed() {
    let mut bench = Bench::new();
    let recipe = bench.square_root();
    let mut file = recipe_file::encode(&bench.runtime.recipes.get(recipe).unwrap().plan);
    assert_eq!(recipe_file::encode(&recipe_file::decode(&file).unwrap()), file);
    file[40] ^= 1;
    assert!(recipe_file::decode(&file).is_none());
}

#[test]
fn sixteen_bit_formats_round_to_nearest_even() {
    assert_eq!([0x3c00, 0x0001, 0x7bff].map(Binary16::decode), [1.0, 2_f64.powi(-24), 65504.0]);
    assert_eq!([65519.0, 65520.0, -1e300].map(Binary16::encode), [0x7bff, 0x7c00, 0xfc00]);
    for bits in 0..0x7f7f_u16 {
        let [low, high] = [bits, bits + 1].map(Brain16::decode);
        assert_eq!(low, f32::from_bits(u32::from(bits) << 16).into());
        assert_eq!(
            [-low, low.midpoint(high)].map(Brain16::encode),
            [bits | 0x8000, bits.next_multiple_of(2)]
        );
    }
    for bits in 0..0x7bff_u16 {
        let [low, high] = [bits, bits + 1].map(Binary16::decode);
        assert_eq!([low, low.midpoint(high)].map(Binary16::encode), [bits, bits.next_multiple_of(2)]);
    }
}
