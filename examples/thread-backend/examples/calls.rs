use kernary_core::ops::{Embedding, GradNorm, Softmax};
use kernary_core::{DType, Layout};

fn main() -> kernary_core::Result<()> {
    let device = thread_backend::open();
    let x = device.upload(&[3.0f32, 3.0, 4.0, 4.0], &[2, 2])?;
    let mut y = device.zeros(x.layout())?;
    device.run(Softmax::new(&x, &mut y))?;
    println!("{device}: {:?}", device.download::<f32>(&y)?);

    let mut norm = device.zeros(Layout::new(DType::F32, &[])?)?;
    device.run(GradNorm::new([&x, &x], &mut norm))?;
    println!("{:?}", device.download::<f32>(&norm)?);

    let halves = Layout::new(DType::Bf16, &[2, 2])?;
    println!("{}", device.query(Softmax::new(halves, halves))?);
    println!("{}", device.run(Softmax::new(&x, &mut y).log(true)).unwrap_err());

    let indices = device.upload(&[1i64, 7], &[2])?;
    device.run(Embedding::new(&x, &indices, &mut y))?;
    println!("{}", device.synchronize().unwrap_err());
    Ok(())
}
