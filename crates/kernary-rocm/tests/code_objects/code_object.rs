//! What the compiler says of its own output, in the note that LLVM's "AMDGPU backend" guide describes.

use object::elf::NoteType;
use object::read::elf::{ElfFile64, SectionHeader};
use serde::Deserialize;

const NT_AMDGPU_METADATA: NoteType = NoteType(32);

#[derive(Deserialize)]
pub struct Metadata {
    #[serde(rename = "amdhsa.target")]
    pub target: String,
    #[serde(rename = "amdhsa.kernels")]
    pub kernels: Vec<Kernel>,
}

#[derive(Deserialize)]
pub struct Kernel {
    #[serde(rename = ".name")]
    pub name: String,
    #[serde(rename = ".args")]
    pub arguments: Vec<Argument>,
    #[serde(rename = ".wavefront_size")]
    pub wave: usize,
    #[serde(rename = ".max_flat_workgroup_size")]
    pub most_threads: usize,
    #[serde(rename = ".group_segment_fixed_size")]
    pub shared_bytes: usize,
    #[serde(rename = ".private_segment_fixed_size")]
    pub scratch_bytes: usize,
    #[serde(rename = ".uses_dynamic_stack")]
    pub has_dynamic_stack: bool,
    #[serde(rename = ".vgpr_spill_count")]
    pub vector_spills: usize,
    #[serde(rename = ".sgpr_spill_count")]
    pub scalar_spills: usize,
}

#[derive(Deserialize)]
pub struct Argument {
    #[serde(rename = ".value_kind")]
    pub kind: String,
    #[serde(rename = ".offset")]
    pub offset: usize,
    #[serde(rename = ".size")]
    pub size: usize,
}

impl Metadata {
    pub fn of(code: &[u8]) -> Self {
        let elf: ElfFile64<'_> = ElfFile64::parse(code).unwrap();
        let endian = elf.endian();
        let sections = elf.elf_section_table().iter();
        let mut notes =
            sections.filter_map(|section| section.notes(endian, code).unwrap()).flatten().flatten();
        let note = notes.find(|note| note.name() == b"AMDGPU" && note.n_type(endian) == NT_AMDGPU_METADATA);
        rmp_serde::from_slice(note.expect("a code object has metadata").desc()).unwrap()
    }
}
