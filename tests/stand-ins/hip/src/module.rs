//! Reads an object file, and links one of its kernels for a launch.
//!
//! The system's linker and loader could not say how much shared memory a kernel uses, or put a guard after
//! each of its arrays.

use std::collections::BTreeSet;
use std::ffi::CStr;

use elf::endian::LittleEndian;
use elf::{ElfBytes, abi};

use crate::chip::Chip;
use crate::machine::{MAX_THREADS, builtins};
use crate::pages::{PAGE, Pages};
use crate::status::{Failure, INVALID_IMAGE, Result, refuse, require};

pub(crate) struct Module {
    pub chip: Chip,
    pub params_bytes: usize,
    pub kernels: Vec<Kernel>,
    sections: Vec<Section>,
    /// Calls a kernel with a copy of its parameters.
    enter: Place,
}

pub(crate) struct Kernel {
    pub name: String,
    pub max_threads: usize,
    pub static_shared_bytes: usize,
    entry: Place,
    /// All that the kernel can reach.
    sections: BTreeSet<usize>,
}

/// One function or variable.
struct Section {
    /// `None` for shared memory.
    contents: Option<Vec<u8>>,
    bytes: usize,
    alignment: usize,
    relocations: Vec<Relocation>,
}

#[derive(Clone, Copy)]
struct Place {
    section: usize,
    offset: usize,
}

struct Relocation {
    offset: usize,
    target: Target,
    addend: isize,
}

enum Target {
    Own(Place),
    Host(usize),
    DynamicShared,
}

/// A kernel in memory, ready to run.
pub(crate) struct Image {
    _code: Pages,
    pub shared: Vec<Pages>,
    pub enter: usize,
    pub entry: usize,
}

impl From<elf::ParseError> for Failure {
    fn from(error: elf::ParseError) -> Self {
        Self { status: INVALID_IMAGE, detail: error.to_string() }
    }
}

impl Module {
    /// Like HIP, this is given no length, so it takes one from the file's header.
    ///
    /// # Safety
    /// If `image` starts as an object file for this host does, it must be a whole one.
    pub unsafe fn parse_at(image: *const u8) -> Result<Self> {
        // SAFETY: each read is within what the bytes before it promise. Section headers come last.
        unsafe {
            let is_elf = (0..4).all(|at| image.add(at).read() == abi::ELFMAGIC[at]);
            require!(is_elf, INVALID_IMAGE, "the image is no ELF file");
            let header = image.cast::<libc::Elf64_Ehdr>().read_unaligned();
            require!(header.e_machine == abi::EM_X86_64, INVALID_IMAGE, "the image is not the stand-in's");
            let bytes = header.e_shoff as usize + usize::from(header.e_shnum) * size_of::<libc::Elf64_Shdr>();
            Self::parse(std::slice::from_raw_parts(image, bytes))
        }
    }

    pub fn parse(object: &[u8]) -> Result<Self> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(object)?;
        let sections = read_sections(&file)?;
        let mut globals = Vec::new();
        if let Some((symbols, names)) = file.symbol_table()? {
            for symbol in symbols.iter().filter(|s| s.st_bind() == abi::STB_GLOBAL && !s.is_undefined()) {
                globals.push((names.get(symbol.st_name as usize)?, Place::of(&symbol)));
            }
        }
        let find = |wanted: &str| match globals.iter().find(|(name, _)| *name == wanted) {
            Some(&(_, place)) => Ok(place),
            None => refuse!(INVALID_IMAGE, "the image lacks {wanted}"),
        };
        let constant = |name| {
            find(name)
                .map(|place| &sections[place.section].contents.as_deref().unwrap_or(&[])[place.offset..])
        };
        let target = CStr::from_bytes_until_nul(constant("__stand_in_target")?).unwrap_or_default();
        let (Some(chip), Some(&params_bytes)) =
            (Chip::parse(&target.to_string_lossy()), constant("__stand_in_params_bytes")?.first_chunk())
        else {
            refuse!(INVALID_IMAGE, "the image names no target or no size of parameters");
        };
        let enter = find("__stand_in_enter")?;
        // Mangled names start with an underscore, as the stand-in's own do.
        let entries = globals.iter().filter(|(name, _)| !name.starts_with('_'));
        let kernels: Vec<_> =
            entries.map(|&(name, entry)| Kernel::new(name, entry, enter, &sections)).collect();
        for Kernel { name, static_shared_bytes: bytes, .. } in &kernels {
            let limit = chip.shared_bytes();
            require!(
                *bytes <= limit,
                INVALID_IMAGE,
                "{name} has {bytes} bytes of shared memory, over {limit}"
            );
        }
        Ok(Self { chip, params_bytes: usize::from_le_bytes(params_bytes), kernels, sections, enter })
    }

    pub fn link(&self, kernel: &Kernel, dynamic_shared_bytes: usize) -> Result<Image> {
        let sections = || kernel.sections.iter().map(|&index| (index, &self.sections[index]));
        let room = sections().filter(|(_, s)| s.contents.is_some()).map(|(_, s)| s.bytes + s.alignment).sum();
        let (mut code, dynamic) = (Pages::new(room, PAGE)?, Pages::new(dynamic_shared_bytes, 16)?);
        let (start, dynamic_address) = (code.address, dynamic.address);
        let (mut addresses, mut shared, mut next) = (vec![0; self.sections.len()], vec![dynamic], start);
        for (index, section) in sections() {
            if section.contents.is_some() {
                addresses[index] = next.next_multiple_of(section.alignment);
                next = addresses[index] + section.bytes;
            } else {
                let pages = Pages::new(section.bytes, section.alignment)?;
                addresses[index] = pages.address;
                shared.push(pages);
            }
        }
        let address = |place: Place| addresses[place.section] + place.offset;
        let [_, bytes, _] = code.parts();
        for (index, section) in sections() {
            let Some(contents) = &section.contents else { continue };
            let bytes = &mut bytes[addresses[index] - start..][..section.bytes];
            bytes.copy_from_slice(contents);
            for Relocation { offset, target, addend } in &section.relocations {
                let value = match *target {
                    Target::Own(place) => address(place),
                    Target::Host(address) => address,
                    Target::DynamicShared => dynamic_address,
                };
                bytes[*offset..][..8].copy_from_slice(&value.wrapping_add_signed(*addend).to_le_bytes());
            }
        }
        code.allow(libc::PROT_READ | libc::PROT_EXEC)?;
        Ok(Image { _code: code, shared, enter: address(self.enter), entry: address(kernel.entry) })
    }
}

impl Place {
    fn of(symbol: &elf::symbol::Symbol) -> Self {
        Self { section: symbol.st_shndx.into(), offset: symbol.st_value as usize }
    }
}

impl Kernel {
    fn new(name: &str, entry: Place, enter: Place, all: &[Section]) -> Self {
        let (mut sections, mut unvisited) = (BTreeSet::new(), vec![entry.section, enter.section]);
        while let Some(index) = unvisited.pop() {
            if sections.insert(index) {
                unvisited.extend(all[index].relocations.iter().filter_map(
                    |relocation| match relocation.target {
                        Target::Own(place) => Some(place.section),
                        _ => None,
                    },
                ));
            }
        }
        let shared = sections.iter().map(|&index| &all[index]).filter(|section| section.contents.is_none());
        Self {
            name: name.into(),
            // See `__launch_bounds__` in builtins.h.
            max_threads: if entry.offset == 0 { MAX_THREADS } else { entry.offset },
            static_shared_bytes: shared.map(|section| section.bytes).sum(),
            entry,
            sections,
        }
    }
}

fn read_sections(file: &ElfBytes<'_, LittleEndian>) -> Result<Vec<Section>> {
    let (Some(headers), Some((symbols, names))) = (file.section_headers(), file.symbol_table()?) else {
        refuse!(INVALID_IMAGE, "the image has no symbols");
    };
    let mut sections = Vec::new();
    for header in headers {
        let is_shared = header.sh_type == abi::SHT_NOBITS;
        sections.push(Section {
            contents: if is_shared { None } else { Some(file.section_data(&header)?.0.into()) },
            bytes: header.sh_size as usize,
            alignment: header.sh_addralign.max(1) as usize,
            relocations: Vec::new(),
        });
    }
    for header in headers.iter().filter(|header| header.sh_type == abi::SHT_RELA) {
        for relocation in file.section_data_as_relas(&header)? {
            let symbol = symbols.get(relocation.r_sym as usize)?;
            let (name, kind) = (names.get(symbol.st_name as usize)?, relocation.r_type);
            require!(kind == abi::R_X86_64_64, INVALID_IMAGE, "`{name}` needs a relocation of kind {kind}");
            let target = if !symbol.is_undefined() {
                Target::Own(Place::of(&symbol))
            } else if symbol.st_bind() == abi::STB_WEAK {
                Target::DynamicShared
            } else if let Some(address) = builtins::address_of(name) {
                Target::Host(address)
            } else {
                refuse!(INVALID_IMAGE, "`{name}` is undefined");
            };
            let (offset, addend) = (relocation.r_offset as usize, relocation.r_addend as isize);
            sections[header.sh_info as usize].relocations.push(Relocation { offset, target, addend });
        }
    }
    Ok(sections)
}
