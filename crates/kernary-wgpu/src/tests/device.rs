//! Memory, batching and errors on a real adapter.

use kernary_core::backend::Stream;
use kernary_core::ops::{Embedding, Fill, Lamb};
use kernary_core::{DType, Device, Error, Layout, Tensor};

use super::open;

fn still_works(device: &Device) {
    let mut x = device.upload(&[1.0f32; 3], &[3]).unwrap();
    device.run(Fill::new(&mut x, 2.0)).unwrap();
    assert_eq!(device.download::<f32>(&x).unwrap(), [2.0; 3]);
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn transfers_start_and_end_at_any_byte() {
    let (device, _) = open(None);
    let mut model = vec![0u8; 1 << 20];
    let mut bytes = device.upload(&model, &[model.len()]).unwrap();
    let spans = (0..5).flat_map(|start| [0, 1, 2, 3, 4, 5, 7, 700_001].map(|len| (start * 13, len)));
    for (turn, (start, len)) in spans.enumerate() {
        let data: Vec<_> = (0..len).map(|i| (i * 7 + turn) as u8).collect();
        device.write(bytes.view_mut().narrow(0, start, len).unwrap(), &data).unwrap();
        model[start..][..len].copy_from_slice(&data);
        assert!(device.download::<u8>(bytes.view().narrow(0, start, len).unwrap()).unwrap() == data);
        assert!(device.download::<u8>(&bytes).unwrap() == model, "{len} bytes at {start}");
    }
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn reused_memory_is_zero_and_earlier_work_on_it_is_not_disturbed() {
    let (device, _) = open(None);
    let (table, indices) =
        (device.upload(&[5.0f32; 7], &[1, 7]).unwrap(), device.upload(&[0i32], &[1]).unwrap());
    let mut y = device.zeros(table.layout()).unwrap();
    device.run(Embedding::new(&table, &indices, &mut y)).unwrap();
    drop(table);
    let successor = device.zeros(y.layout()).unwrap();
    assert_eq!(device.download::<f32>(&successor).unwrap(), [0.0; 7]);
    assert_eq!(device.download::<f32>(&y).unwrap(), [5.0; 7]);
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn a_step_over_400_tensors_is_one_submission() {
    let (device, runtime) = open(None);
    let list = || -> Vec<Tensor> {
        (0..400).map(|i| device.upload(&vec![1.0f32; 50 + i], &[50 + i]).unwrap()).collect()
    };
    let [mut params, grads, mut m, mut v] = [list(), list(), list(), list()];
    let mut step = device.upload(&[0i64], &[]).unwrap();
    device.synchronize().unwrap();
    let before = runtime.submissions();
    device.run(Lamb::new(&mut params, &grads, &mut m, &mut v, &mut step)).unwrap();
    device.synchronize().unwrap();
    assert_eq!(runtime.submissions() - before, 1);
    assert!(params.iter().all(|param| device.download::<f32>(param).unwrap().iter().all(|&p| p < 1.0)));
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn a_fault_reaches_a_caller_who_never_waits() {
    let (device, _) = open(None);
    let (table, indices) =
        (device.upload(&[5.0f32], &[1, 1]).unwrap(), device.upload(&[-9i64], &[1]).unwrap());
    device.run(Embedding::new(&table, &indices, &mut device.zeros(table.layout()).unwrap())).unwrap();
    let polls = (0..10_000).map(|_| std::thread::sleep(std::time::Duration::from_millis(1)));
    let error = polls.map(|()| device.check_faults()).find_map(Result::err).expect("the fault arrives");
    assert!(error.to_string().contains("holds -9 at position 0"), "{error}");
    still_works(&device);
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
#[allow(unsafe_code)]
fn errors_leave_the_device_usable() {
    let (device, runtime) = open(None);
    let huge = device.zeros(Layout::new(DType::U8, &[isize::MAX as usize]).unwrap());
    assert!(matches!(huge, Err(Error::OutOfMemory { .. })));
    let bad_shader = runtime.pipelines.get(&runtime.context, "bad", "fn main( {", 1);
    assert!(matches!(bad_shader, Err(Error::Compile { .. })));
    assert!(matches!(runtime.context.buffer(4, wgpu::BufferUsages::empty()), Err(Error::Driver { .. })));

    let mut x = device.upload(&[1.0f32], &[1]).unwrap();
    let plan = device.plan(Fill::new(&mut x, 2.0)).unwrap();
    // SAFETY: `x` outlives the call, which is refused.
    let on_stream = unsafe { plan.launch(Stream::Raw(1), None) };
    assert!(matches!(on_stream, Err(Error::Invalid { .. })));
    still_works(&device);
}

#[test]
#[ignore = "needs a Vulkan, Metal or DX12 adapter"]
fn a_lost_device_gives_errors() {
    let (device, runtime) = open(None);
    let mut x = device.upload(&[1.0f32], &[1]).unwrap();
    device.run(Fill::new(&mut x, 2.0)).unwrap();
    runtime.context.device.destroy();
    let results = [
        device.download::<f32>(&x).map(drop),
        device.synchronize(),
        device.run(Fill::new(&mut x, 3.0)),
        device.write(&mut x, &[4.0f32]),
        device.zeros(x.layout()).map(drop),
        device.time(|| Ok(())).map(drop),
    ];
    for result in results {
        assert!(matches!(result, Err(Error::Driver { .. })), "{result:?}");
    }
}
