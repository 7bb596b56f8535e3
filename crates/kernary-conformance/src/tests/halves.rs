//! An arena gives each tensor its own memory, so operands that interleave are tested here.

use kernary_core::ops::{Geglu, GegluBackward, Swiglu, SwigluBackward};
use kernary_core::{DType, Result, Tensor};

use crate::array::Array;
use crate::spec::tensor;

#[test]
fn the_halves_of_one_tensor_give_the_bits_of_two_tensors() -> Result<()> {
    const WIDTH: usize = 275;
    let cpu = kernary_cpu::open()?;
    for (&dtype, is_gelu) in DType::FLOATS.iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
        let random = |seed| tensor(dtype, &[3, WIDTH]).normal(0.0, 2.0).generate(seed).upload(&cpu);
        let joined = |halves: [&Tensor; 2]| -> Result<Array> {
            let [first, second] =
                [Array::download(halves[0])?.values(), Array::download(halves[1])?.values()];
            let rows = first.chunks(WIDTH).zip(second.chunks(WIDTH)).flat_map(|(a, b)| [a, b].concat());
            Ok(Array::of(dtype, &[3, 2 * WIDTH], rows))
        };
        let (gate, up, dy) = (random(0)?, random(1)?, random(2)?);
        let (mut y, mut dgate, mut dup, mut fused_y) = (random(3)?, random(4)?, random(5)?, random(6)?);
        let gate_up = joined([&gate, &up])?.upload(&cpu)?;
        let mut dgate_up = cpu.zeros(gate_up.layout())?;
        if is_gelu {
            cpu.run(Geglu::new(&gate, &up, &mut y))?;
            cpu.run(Geglu::halves(&gate_up, &mut fused_y))?;
            cpu.run(GegluBackward::new(&gate, &up, &dy, &mut dgate, &mut dup))?;
            cpu.run(GegluBackward::halves(&gate_up, &dy, &mut dgate_up))?;
        } else {
            cpu.run(Swiglu::new(&gate, &up, &mut y))?;
            cpu.run(Swiglu::halves(&gate_up, &mut fused_y))?;
            cpu.run(SwigluBackward::new(&gate, &up, &dy, &mut dgate, &mut dup))?;
            cpu.run(SwigluBackward::halves(&gate_up, &dy, &mut dgate_up))?;
        }
        assert_eq!(Array::download(&fused_y)?, Array::download(&y)?);
        assert_eq!(Array::download(&dgate_up)?, joined([&dgate, &dup])?);
    }
    Ok(())
}
