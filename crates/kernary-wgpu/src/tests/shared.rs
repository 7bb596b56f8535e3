//! A program's own device and buffers.

use kernary_core::ops::Add;
use kernary_core::{DType, Layout};
use wgpu::BufferUsages;

use crate::SharedDevice;
use crate::runtime::USAGE;

#[test]
#[ignore = "needs an adapter"]
fn buffers_are_read_and_written_in_the_order_of_the_queue() {
    let adapter = &crate::adapters::all().unwrap()[0];
    let open = || pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let ((device, queue), (other, _)) = (open(), open());
    let buffer = |device: &wgpu::Device, usage| {
        device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 16,
            usage,
            mapped_at_creation: false,
        })
    };
    let [x, y] = [USAGE; 2].map(|usage| buffer(&device, usage));
    let result = buffer(&device, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
    let shared = SharedDevice::new(adapter, device.clone(), queue.clone()).unwrap();
    let lend = |buffer, len| shared.lend(buffer, Layout::new(DType::F32, &[len]).unwrap());
    for (buffer, len, cause) in [
        (&x, 5, "has 16 bytes"),
        (&result, 3, "usage"),
        (&buffer(&other, USAGE), 3, "must be of this device"),
    ] {
        let error = shared.lend(buffer, Layout::new(DType::F32, &[len]).unwrap()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }

    queue.write_buffer(&x, 0, bytemuck::cast_slice(&[1.0f32, 2.0, 3.0, 4.0]));
    let (input, mut output) = (lend(&x, 3).unwrap(), lend(&y, 3).unwrap());
    shared.device().run(Add::new(&input, &input, &mut output)).unwrap();
    drop((input, output));
    shared.submit().unwrap();
    let mut encoder = device.create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(&y, 0, &result, 0, 16);
    queue.submit([encoder.finish()]);
    result.map_async(wgpu::MapMode::Read, .., Result::unwrap);
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    assert_eq!(bytemuck::cast_slice::<_, f32>(&result.get_mapped_range(..).unwrap()), [2.0, 4.0, 6.0, 0.0]);
}
