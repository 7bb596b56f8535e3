//! What an adapter offers, which is all that choosing a kernel sees of it.

use kernary_core::Refusal;
use wgpu::{AdapterInfo, Backend, CooperativeScalarType, Features, Limits};

/// Bindings and allocations start on a multiple of this, the largest alignment that WebGPU lets an adapter ask.
pub(crate) const GRANULE: usize = 256;
/// A handle holds its offset in this many bits.
pub(crate) const OFFSET_BITS: u32 = 40;
/// lavapipe has one counter for all the loops of a thread. Each pass through a loop takes one from it, the pass that
/// only finds the end too, and at 0 every loop ends, with no error (`LP_MAX_TGSI_LOOP_ITERATIONS` in Mesa). The same
/// bound on every adapter keeps a workgroup from holding a GPU until a desktop's watchdog resets it.
pub(crate) const MAX_ITERATIONS: usize = 65535;
/// What is set aside for loops that do not grow with the problem.
const FIXED_ITERATIONS: usize = 4096;
/// What an accessor's loop takes for an unaligned quad.
const ITERATIONS_OF_A_QUAD: usize = 5;
/// A team's reduction takes as many iterations as this many of those.
pub(crate) const QUADS_OF_A_REDUCTION: usize = 13;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    pub subgroups: bool,
    /// Whether the adapter's own widening of f16 is used.
    pub f16: bool,
    /// Whether it can run `cooperative.wgsl`.
    pub cooperative: bool,
    /// Whether shaders have the fences of `prelude.wgsl`.
    pub fences: bool,
    /// lavapipe compiles the uniforms that decide a branch into the shader. Release 22.3 does so anew at each
    /// dispatch, and frees nothing. It leaves a storage buffer alone, but the baseline has none to spare.
    pub params_in_storage: bool,
    pub threads: usize,
    pub workgroups_per_dimension: usize,
    pub storage_buffers: usize,
    pub binding_bytes: usize,
    pub buffer_bytes: usize,
    /// For a thread's loops over the problem.
    pub iterations: usize,
}

impl Capabilities {
    pub fn new(limits: &Limits, features: Features) -> Self {
        let bytes = |limit: u64| usize::try_from(limit).unwrap_or(usize::MAX);
        Self {
            subgroups: features.contains(Features::SUBGROUP),
            f16: features.contains(Features::SHADER_F16),
            cooperative: features.contains(
                Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
            ),
            fences: true,
            params_in_storage: false,
            threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
                as usize,
            workgroups_per_dimension: limits.max_compute_workgroups_per_dimension as usize,
            storage_buffers: limits.max_storage_buffers_per_shader_stage as usize,
            // Shaders count bytes in 32 bits, with room to run past the end.
            binding_bytes: bytes(limits.max_storage_buffer_binding_size.min(1 << 31)),
            buffer_bytes: bytes(limits.max_buffer_size.min(1 << OFFSET_BITS)),
            iterations: MAX_ITERATIONS - FIXED_ITERATIONS,
        }
    }

    /// How many iterations a thread may take, if each moves `quads` that may be unaligned. It is a power of two.
    pub fn loop_limit(&self, quads: usize) -> usize {
        1 << (self.iterations / (1 + quads * ITERATIONS_OF_A_QUAD)).max(1).ilog2()
    }

    /// The most that a tensor in one binding may span, wherever it starts.
    pub fn span_bytes(&self) -> usize {
        self.binding_bytes / GRANULE * GRANULE - GRANULE
    }
}

/// Refuses a shader in which even one iteration, which moves `quads`, is too long.
pub(crate) fn require_few_iterations(quads: usize) -> Result<(), Refusal> {
    require_iterations(
        quads * ITERATIONS_OF_A_QUAD,
        MAX_ITERATIONS - FIXED_ITERATIONS - 1,
        "use fewer reductions",
    )
}

pub(crate) fn require_iterations(needed: usize, limit: usize, way_out: &str) -> Result<(), Refusal> {
    if needed <= limit {
        return Ok(());
    }
    Err(Refusal::new(format!(
        "needs {needed} iterations of a thread's loops, but takes up to {limit}; {way_out}"
    )))
}

/// Whether shaders can tell which threads share a subgroup. For DX12, naga only guesses it from the local index.
pub(crate) fn knows_subgroups(adapter: &AdapterInfo) -> bool {
    adapter.backend != Backend::Dx12 && adapter.subgroup_min_size >= 4
}

/// `cooperative.wgsl` multiplies 16×16 matrices of f16 in subgroups of 32, with 48 KiB of workgroup memory.
pub(crate) fn suits_cooperative(adapter: &wgpu::Adapter, limits: &Limits) -> bool {
    let (about, shapes) = (adapter.get_info(), adapter.cooperative_matrix_properties());
    let is_wanted = |shape: &wgpu::CooperativeMatrixProperties| {
        [shape.m_size, shape.n_size, shape.k_size] == [16; 3]
            && (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
    };
    [about.subgroup_min_size, about.subgroup_max_size] == [32; 2]
        && limits.max_compute_workgroup_storage_size >= 48 << 10
        && shapes.iter().any(is_wanted)
}

/// A fence costs an integer operation, and those limit the norms on an H200. So NVIDIA's Vulkan driver, on which the
/// suite passes without them, is spared.
pub(crate) fn needs_fences(adapter: &AdapterInfo) -> bool {
    adapter.backend != Backend::Vulkan || adapter.driver != "NVIDIA"
}

/// Refuses if `needed` is above the limit that WebGPU calls `name`.
pub(crate) fn require(
    what: impl std::fmt::Display,
    needed: usize,
    name: &str,
    limit: usize,
) -> Result<(), Refusal> {
    if needed <= limit {
        return Ok(());
    }
    Err(Refusal::new(format!("needs {needed} {what}, but the adapter's {name} allows {limit}")))
}
