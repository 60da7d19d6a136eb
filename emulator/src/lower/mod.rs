//! Turns a GPU's bitcode into host code that calls the emulator for all that a GPU would do.

mod lines;
mod ptx;
mod rewrite;

use std::{
    ffi::{CStr, CString},
    ptr,
    sync::LazyLock,
};

use inkwell::{
    GlobalVisibility, OptimizationLevel,
    attributes::{Attribute, AttributeLoc},
    context::Context,
    llvm_sys::{
        execution_engine::{LLVMExecutionEngineGetErrMsg, LLVMGetGlobalValueAddress},
        support::LLVMAddSymbol,
    },
    memory_buffer::MemoryBuffer,
    module::{Linkage, Module},
    passes::PassBuilderOptions,
    targets::{CodeModel, InitializationConfig, RelocMode, Target, TargetMachine},
    types::AnyTypeEnum,
    values::{ArrayValue, FunctionValue, GlobalValue},
};

use crate::{Result, abi::Region, models::Architecture, provenance::SharedArray};

/// Takes the address of each argument.
pub type Entry = unsafe extern "C" fn(arguments: *const u64);

pub struct Kernel {
    pub name: String,
    pub architecture: Architecture,
    pub entry: Entry,
    /// Their names, which only a traced kernel has.
    pub parameters: Vec<String>,
    /// In a block.
    pub max_threads: usize,
    /// Dynamic shared memory starts here, after the static variables.
    pub static_shared_bytes: usize,
    /// In the order of their addresses.
    pub shared_arrays: Vec<SharedArray>,
    /// Its strings and tables.
    pub constants: Vec<Region>,
    /// Whether it is a user's, whose bitcode has lines and names.
    pub is_traced: bool,
    lines: Vec<String>,
}

impl Kernel {
    /// For a message, from the number that an access or a site has.
    pub fn at_line(&self, number: usize) -> String {
        let line = number.checked_sub(1).and_then(|index| self.lines.get(index));
        line.map_or(String::new(), |line| format!(" ({line})"))
    }
}

const ENTRY: &str = "warpsmith.entry";
const MAX_THREADS: usize = 1024;

/// Host code calls this to move a bf16, and older C libraries lack it. The result is in the low
/// bits of a floating-point register.
extern "C" fn narrow_to_bf16(value: f32) -> f32 {
    f32::from_bits(half::bf16::from_f32(value).to_bits().into())
}

fn host_machine() -> Result<TargetMachine> {
    static READY: LazyLock<Result<()>> = LazyLock::new(|| {
        // SAFETY: the name ends in NUL, and the function lives as long as the process.
        unsafe { LLVMAddSymbol(c"__truncsfbf2".as_ptr(), narrow_to_bf16 as *mut _) };
        Target::initialize_native(&InitializationConfig::default())
    });
    READY.clone()?;
    let triple = TargetMachine::get_default_triple();
    let target = Target::from_triple(&triple).map_err(|error| error.to_string())?;
    let machine = target.create_target_machine(
        &triple,
        "",
        "",
        OptimizationLevel::None,
        RelocMode::Default,
        CodeModel::JITDefault,
    );
    machine.ok_or("LLVM cannot compile for this host".into())
}

pub fn compile(bitcode: &[u8], name: &str, target: &str) -> Result<Kernel> {
    let architecture = Architecture::named(target);
    let machine = host_machine()?;
    // The code lives as long as the process, and so must the context that its engine refers to.
    let context: &'static Context = Box::leak(Box::new(Context::create()));
    let buffer = MemoryBuffer::create_from_memory_range_copy(bitcode, name);
    let module = Module::parse_bitcode_from_buffer(&buffer, context)
        .map_err(|error| format!("its bitcode cannot be read: {error}"))?;
    let kernel = module
        .get_function(name)
        .filter(|kernel| kernel.count_basic_blocks() > 0)
        .ok_or("its bitcode does not define it")?;

    let max_threads = launch_bound(kernel).unwrap_or(MAX_THREADS);
    let mut parameters = argument_names(&module);
    parameters.resize(kernel.count_params() as usize, String::new());
    keep_only(&module, name, &machine)?;
    let is_traced = kernel.get_subprogram().is_some();
    if !is_traced {
        inline_all(&module, &machine)?;
    }
    let (shared_arrays, lines) =
        rewrite::for_host(&module, kernel, ENTRY, architecture, is_traced)?;
    module.strip_debug_info();
    let static_shared_bytes =
        shared_arrays.last().map_or(0, |it| it.offset + it.bytes.unwrap_or(0));
    let constants = export_constants(&module);

    let engine = module
        .create_jit_execution_engine(OptimizationLevel::None)
        .map_err(|error| error.to_string())?;
    let address = engine.get_function_address(ENTRY).map_err(|error| error.to_string())?;
    let mut message = ptr::null_mut();
    // SAFETY: the engine is alive, and on failure gives a C string, which is left to leak.
    unsafe {
        // Without this, a symbol that did not resolve would be a call to address 0.
        if LLVMExecutionEngineGetErrMsg(engine.as_mut_ptr(), &mut message) != 0 {
            return Err(CStr::from_ptr(message).to_string_lossy().trim().into());
        }
    }
    let region = |(name, bytes): (CString, u64)| {
        // SAFETY: the engine is alive, and the name ends in NUL.
        let address = unsafe { LLVMGetGlobalValueAddress(engine.as_mut_ptr(), name.as_ptr()) };
        Region { address, bytes }
    };
    let constants = constants
        .into_iter()
        .map(|(name, kind)| region((name, machine.get_target_data().get_abi_size(&kind))))
        .collect();
    std::mem::forget((engine, module));
    // SAFETY: `rewrite` gave the function this type.
    let entry = unsafe { std::mem::transmute::<usize, Entry>(address) };
    Ok(Kernel {
        name: name.into(),
        architecture,
        entry,
        parameters,
        max_threads,
        static_shared_bytes,
        shared_arrays,
        constants,
        is_traced,
        lines,
    })
}

/// The renderer adds them to a user's source.
fn argument_names(module: &Module<'_>) -> Vec<String> {
    let text = module.get_global("ws_arguments").and_then(|global| global.get_initializer());
    let text = text.and_then(|it| ArrayValue::try_from(it).ok()).filter(|it| it.is_const_string());
    let bytes = text.as_ref().and_then(ArrayValue::as_const_string).unwrap_or_default();
    String::from_utf8_lossy(bytes).split([' ', '\0']).map(String::from).collect()
}

/// Gives each constant a name by which its address can be found.
fn export_constants<'a>(module: &Module<'a>) -> Vec<(CString, AnyTypeEnum<'a>)> {
    let constants = module.get_globals().filter(|it| it.is_constant() && !it.is_declaration());
    let export = |(index, global): (usize, GlobalValue<'a>)| {
        global.set_name(&format!("warpsmith.constant.{index}"));
        global.set_linkage(Linkage::External);
        global.set_visibility(GlobalVisibility::Default);
        (global.get_name().into(), global.get_value_type())
    };
    constants.enumerate().map(export).collect()
}

/// What `__launch_bounds__` gave. AMD's attribute is a range.
fn launch_bound(kernel: FunctionValue<'_>) -> Option<usize> {
    let bound = ["nvvm.maxntid", "amdgpu-flat-work-group-size"]
        .into_iter()
        .find_map(|key| kernel.get_string_attribute(AttributeLoc::Function, key))?;
    let threads = bound.get_string_value().to_str().ok()?.rsplit(',').next()?.parse().ok()?;
    Some(MAX_THREADS.min(threads))
}

/// Without x86's own conversions to bf16, which flush subnormal numbers.
fn host_features() -> String {
    let all = TargetMachine::get_host_cpu_features().to_string();
    all.replace("+avx512bf16", "-avx512bf16").replace("+avxneconvert", "-avxneconvert")
}

/// Moves the module to the host, and drops all that the kernel does not reach.
fn keep_only(module: &Module<'_>, kernel: &str, machine: &TargetMachine) -> Result<()> {
    module.set_triple(&machine.get_triple());
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    for list in
        ["llvm.compiler.used", "llvm.used"].into_iter().filter_map(|name| module.get_global(name))
    {
        // SAFETY: nothing refers to these lists.
        unsafe { list.delete() };
    }
    for function in module.get_functions().filter(|function| function.count_basic_blocks() > 0) {
        function.set_call_conventions(0);
        function.as_global_value().set_visibility(GlobalVisibility::Default);
        function.set_linkage(if function.get_name().to_bytes() == kernel.as_bytes() {
            Linkage::External
        } else {
            Linkage::Internal
        });
        // With the host's own features, 16-bit floats need no library.
        for (key, value) in [
            ("target-cpu", TargetMachine::get_host_cpu_name().to_string()),
            ("target-features", host_features()),
        ] {
            function.remove_string_attribute(AttributeLoc::Function, key);
            function.add_attribute(
                AttributeLoc::Function,
                module.get_context().create_string_attribute(key, &value),
            );
        }
    }
    module
        .run_passes("globaldce", machine, PassBuilderOptions::create())
        .map_err(|error| error.to_string())
}

/// A lambda that is left as a call takes the accumulators by address, and then each use is checked.
fn inline_all(module: &Module<'_>, machine: &TargetMachine) -> Result<()> {
    let always = Attribute::get_named_enum_kind_id("alwaysinline");
    let always = module.get_context().create_enum_attribute(always, 0);
    for function in module.get_functions().filter(|it| it.get_linkage() == Linkage::Internal) {
        function.add_attribute(AttributeLoc::Function, always);
    }
    module
        .run_passes("always-inline,function(sroa)", machine, PassBuilderOptions::create())
        .map_err(|error| error.to_string())
}
