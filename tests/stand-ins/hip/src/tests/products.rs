//! Matrix instructions and rocBLAS.

use super::*;
use crate::api::rocblas::*;
use crate::status::LAUNCH_FAILURE;

/// An instruction, with where AMD's matrix instruction calculator says that each element lives. That is the
/// inverse of what the stand-in computes. A's element `[i][k]` lies as B's `[k][i]` does.
struct Instruction {
    target: &'static str,
    /// The builtin's name, called on `a`, `b` and `c`.
    call: &'static str,
    /// The rows of A, its columns, and its elements in a lane.
    shape: [usize; 3],
    /// The lanes that hold A's `[i][k]`, and its index in them.
    input: fn(usize, usize) -> (Vec<usize>, usize),
    /// The lane that holds D's `[i][j]`, and its index there.
    output: fn(usize, usize) -> (usize, usize),
}

const INSTRUCTIONS: [Instruction; 5] = [
    Instruction {
        target: "gfx942",
        call: "mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)",
        shape: [16, 16, 4],
        input: |i, k| (vec![16 * (k / 4) + i], k % 4),
        output: |i, j| (16 * (i / 4) + j, i % 4),
    },
    Instruction {
        target: "gfx942",
        call: "mfma_f32_32x32x8f16(a, b, c, 0, 0, 0)",
        shape: [32, 8, 4],
        input: |i, k| (vec![32 * (k / 4) + i], k % 4),
        output: |i, j| (32 * (i / 4) % 64 + j, 4 * (i / 8) + i % 4),
    },
    // The calculator does not cover this one.
    Instruction {
        target: "gfx950",
        call: "mfma_f32_16x16x32_f16(a, b, c, 0, 0, 0)",
        shape: [16, 32, 8],
        input: |i, k| (vec![16 * (k / 8) + i], k % 8),
        output: |i, j| (16 * (i / 4) + j, i % 4),
    },
    Instruction {
        target: "gfx1100",
        call: "wmma_f32_16x16x16_f16_w32(a, b, c)",
        shape: [16, 16, 16],
        input: |i, k| (vec![i, i + 16], k),
        output: |i, j| (16 * i % 32 + j, i / 2),
    },
    Instruction {
        target: "gfx1201",
        call: "wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)",
        shape: [16, 16, 8],
        input: |i, k| (vec![16 * (k / 4 % 2) + i], 4 * (k / 8) + k % 4),
        output: |i, j| (16 * (i / 8) + j, i % 8),
    },
];

/// A lane's floats in memory: its parts of A, B and C.
const ROOM: usize = 48;

impl Instruction {
    fn wave(&self) -> usize {
        if self.call.starts_with("mfma") { 64 } else { 32 }
    }

    fn kernel(&self) -> Handle {
        let (call, [side, _, inputs]) = (self.call, self.shape);
        let sums = side * side / self.wave();
        kernel(&format!(
            "_Float16 __attribute__((vector_size(2 * {inputs}))) a, b; \
             float __attribute__((vector_size(4 * {sums}))) c; \
             data += {ROOM} * t; \
             for (int e = 0; e < {inputs}; e++) a[e] = data[e], b[e] = data[16 + e]; \
             for (int e = 0; e < {sums}; e++) c[e] = data[32 + e]; \
             c = __builtin_amdgcn_{call}; \
             for (int e = 0; e < {sums}; e++) data[32 + e] = c[e];"
        ))
    }

    fn launch(&self, gpu: &Gpu, lanes: &[f32], threads: usize) -> usize {
        let data = gpu.upload(lanes);
        ok(gpu.launch(self.kernel(), [1, threads as u32, 0], data));
        data
    }
}

fn pairs(rows: usize, columns: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| (row, column)))
}

#[test]
#[ignore = "needs g++"]
fn matrix_instructions_have_amds_layouts() {
    let value =
        |matrix: usize, i: usize, j: usize| ((i * 37 + j * j * 11 + i * j + matrix * 5) % 61) as f32 - 30.0;
    for instruction @ Instruction { target, call, shape: [side, depth, _], input, output } in &INSTRUCTIONS {
        let sum_at = |i, j| ROOM * output(i, j).0 + 32 + output(i, j).1;
        let mut lanes = vec![0.0; ROOM * instruction.wave()];
        for (i, k) in pairs(*side, *depth) {
            let (holders, index) = input(i, k);
            for (lane, matrix) in holders.into_iter().flat_map(|lane| [(lane, 0), (lane, 1)]) {
                lanes[ROOM * lane + 16 * matrix + index] = value(matrix, i, k);
            }
        }
        pairs(*side, *side).for_each(|(i, j)| lanes[sum_at(i, j)] = value(2, i, j));
        let gpu = Gpu::new(target);
        let found = gpu.download(instruction.launch(&gpu, &lanes, instruction.wave()), lanes.len());
        for (i, j) in pairs(*side, *side) {
            let dot: f32 = (0..*depth).map(|k| value(0, i, k) * value(1, j, k)).sum();
            assert_eq!(found[sum_at(i, j)], dot + value(2, i, j), "{call} [{i}][{j}]");
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn a_matrix_instruction_needs_a_whole_wave_whose_copies_agree() {
    let distinct: Vec<_> = (0..ROOM * 64).map(|at| (at / ROOM) as f32).collect();
    for (instruction, words) in
        [(&INSTRUCTIONS[0], "only 32 threads"), (&INSTRUCTIONS[3], "different operands")]
    {
        let gpu = Gpu::new(instruction.target);
        instruction.launch(&gpu, &distinct, 32);
        refused(hipStreamSynchronize(gpu.stream), LAUNCH_FAILURE, words);
    }
}

#[test]
#[ignore = "needs g++"]
fn only_gfx90a_flushes_subnormal_halves() {
    let lanes: Vec<_> = (0..ROOM * 64).map(|at| [0.5f32.powi(20), 1.0, 0.0][at % ROOM / 16]).collect();
    for (target, sum) in [("gfx90a", 0.0), ("gfx942", 0.5f32.powi(16))] {
        let gpu = Gpu::new(target);
        assert_eq!(gpu.download(INSTRUCTIONS[0].launch(&gpu, &lanes, 64), ROOM)[32], sum);
    }
}

#[test]
fn rocblas_multiplies_by_columns_and_checks_its_arguments() {
    let gpu = Gpu::new("gfx942");
    let handle = made(|out| rocblas_create_handle(out));
    ok(rocblas_set_stream(handle, gpu.stream));
    let [a, b, c] =
        [[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0], [f32::NAN; 4]].map(|matrix| gpu.upload(&matrix));
    let multiply = |a_operation, leading, c_type, beta: f32| {
        let (alpha, beta) = (Some(&2.0), Some(&beta));
        rocblas_gemm_ex(
            handle,
            a_operation,
            111,
            2,
            2,
            2,
            alpha,
            a,
            151,
            leading,
            b,
            151,
            2,
            beta,
            c,
            c_type,
            2,
            c,
            c_type,
            2,
            151,
            0,
            0,
            0,
        )
    };
    ok(multiply(111, 2, 151, 0.0));
    assert_eq!(gpu.download(c, 4), [46.0, 68.0, 62.0, 92.0]);
    ok(multiply(112, 2, 151, -1.0));
    assert_eq!(gpu.download(c, 4), [-12.0, 10.0, -16.0, 14.0]);
    refused(multiply(111, 1, 151, 0.0), 4, "leading dimension of 1");
    refused(multiply(111, 3, 151, 0.0), 6, "not in an allocation");
    refused(multiply(111, 2, 150, 0.0), 2, "no product of the types");
}
