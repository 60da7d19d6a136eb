//! What a built kernel's machine code must and must not hold.

use goblin::elf::Elf;

use super::{Machine, cdna_order};
use crate::{
    Target, cache::Entry, compiler::disassemble, ops::gemm::main_loop::WARP, template::Value,
};

/// A spill, a warning, a missing instruction, or a signal out of order.
pub(super) fn flaw_of(entry: &Entry, machine: Machine) -> Option<String> {
    let made = &entry.description;
    let mut needed = Vec::new();
    // Disassembling costs as much as compiling, so it takes a sample.
    let uses_tensor_cores = made.kernel.starts_with("gemm") && made.kernel != "gemm_fp32";
    if uses_tensor_cores && made.id.as_str().ends_with(['0', '1', '2']) {
        let is_fp8 = made.parameters["DTYPE"] == Value::from(machine.target.fp8());
        let code = disassemble(&entry.binary, machine.target).unwrap();
        let is_own = made.kernel == "gemm" || made.parameters["LOOP"] == Value::from("cdna");
        let main_loop = if is_own { machine.main_loop } else { WARP };
        needed = instructions(Machine { main_loop, ..machine }, is_fp8);
        // Rows shorter than a wide load cannot use one.
        let is_short = matches!(made.parameters["K"], Value::Int(..16));
        needed.retain(|name| !(code.contains(name) || is_short && name.ends_with("dwordx4")));
    }
    if machine.target.is_amd() && !made.kernel.starts_with("gemm") {
        needed.extend(cdna_order::flaws(&disassemble(&entry.binary, machine.target).unwrap()));
    }
    if machine.target.is_amd() && reads_dispatch_packet(entry) {
        needed.push("the dispatch packet");
    }
    let is_sound = made.resources.spill_bytes == 0
        && !uses_stack(entry, machine.target)
        && made.warnings.is_empty()
        && needed.is_empty();
    (!is_sound).then(|| {
        format!(
            "{} {}: {:?} {:?}, lacks or has {needed:?}",
            made.kernel,
            serde_json::json!(made.parameters),
            made.resources,
            made.warnings
        )
    })
}

/// The packet lies in uncached memory. A kernel asks for its address with ENABLE_SGPR_DISPATCH_PTR
/// (LLVM's AMDGPU guide, "Kernel Descriptor").
fn reads_dispatch_packet(entry: &Entry) -> bool {
    const PROPERTIES: u64 = 56;
    let (elf, name) =
        (Elf::parse(&entry.binary).unwrap(), format!("{}.kd", entry.description.kernel));
    let descriptor = elf.dynsyms.iter().find(|it| elf.dynstrtab[it.st_name] == name).unwrap();
    let section = &elf.section_headers[descriptor.st_shndx];
    let start = descriptor.st_value - section.sh_addr + section.sh_offset;
    entry.binary[(start + PROPERTIES) as usize] & 2 != 0
}

/// AMD's compiler can leave a frame for a spill that it has then done without.
fn uses_stack(entry: &Entry, target: Target) -> bool {
    let is_touched = || {
        let code = disassemble(&entry.binary, target).unwrap();
        ["scratch_load", "scratch_store", "src_private_base"].iter().any(|it| code.contains(it))
    };
    let is_amd = matches!(target, Target::Gfx942 | Target::Gfx950);
    entry.description.resources.stack_bytes > 0 && (!is_amd || is_touched())
}

/// What a GEMM's machine code must hold.
fn instructions(machine: Machine, is_fp8: bool) -> Vec<&'static str> {
    match (machine.main_loop.name(), machine.target, is_fp8) {
        ("wgmma", _, true) => vec!["QGMMA", "UTMALDG"],
        ("wgmma", _, false) => vec!["HGMMA", "UTMALDG"],
        ("tcgen05", _, true) => vec!["UTCQMMA", "LDTM", "UTMALDG"],
        ("tcgen05", _, false) => vec!["MMA", "UTCBAR", "LDTM", "UTMALDG"],
        ("cdna", ..) => vec!["v_mfma_", "buffer_load_dwordx4"],
        (_, Target::Gfx942, true) => vec!["v_mfma_f32_16x16x32_fp8_fp8", "global_load_dwordx4"],
        (_, Target::Gfx942, false) => vec!["v_mfma_f32_16x16x16_", "global_load_dwordx4"],
        (_, Target::Gfx950, true) => {
            vec!["v_mfma_scale_f32_16x16x128_f8f6f4", "global_load_dwordx4"]
        }
        (_, Target::Gfx950, false) => vec!["v_mfma_f32_16x16x32_", "global_load_dwordx4"],
        (_, Target::Sm89, true) => vec!["QMMA", "LDGSTS"],
        (_, Target::Sm120, true) => vec!["QMMA.SF", "LDGSTS"],
        _ => vec!["HMMA", "LDGSTS"],
    }
}
