//! The changes to a module's instructions. They go through LLVM's C interface, as inkwell does not
//! expose inline assembly or constant expressions.

use std::{ffi::c_char, iter, slice};

use inkwell::{
    llvm_sys::{LLVMOpcode, LLVMTypeKind, core::*, prelude::*, target::*},
    module::Module,
    values::{AsValueRef, FunctionValue},
};

use super::{lines::Lines, ptx};
use crate::{
    Result, fiber,
    memory::{self, SHARED_BASE},
    models::{self, Architecture},
    provenance::{SharedArray, tagged},
    site::{Input, MAX_WORDS, Operand, Site},
};

const SHARED_ADDRESS_SPACE: u32 = 3;
const UNNAMED: *const c_char = c"".as_ptr();

/// Rewrites `module` and adds the function `entry`. Gives the shared variables and the lines.
pub fn for_host(
    module: &Module<'_>,
    kernel: FunctionValue<'_>,
    entry: &str,
    architecture: Architecture,
    is_traced: bool,
) -> Result<(Vec<SharedArray>, Vec<String>)> {
    let builder = module.get_context().create_builder();
    let pointer = module.get_context().ptr_type(Default::default());
    let entry = module.add_function(
        entry,
        module.get_context().void_type().fn_type(&[pointer.into()], false),
        None,
    );
    // SAFETY: every handle below belongs to this module, which no other thread has. Lists are
    // collected before they are changed, and no value is used after it has been erased.
    unsafe {
        let module = module.as_mut_ptr();
        let rewriter = Rewriter {
            module,
            context: LLVMGetModuleContext(module),
            builder: builder.as_mut_ptr(),
            layout: LLVMGetModuleDataLayout(module),
            architecture,
            lines: Lines::default(),
        };
        let shared = rewriter.place_shared_variables(is_traced);
        for function in chain(LLVMGetFirstFunction(module), LLVMGetNextFunction) {
            if LLVMIsDeclaration(function) == 0 {
                rewriter.rewrite_function(function)?;
            }
        }
        rewriter.define_entry(entry.as_value_ref(), kernel.as_value_ref());
        Ok((shared, rewriter.lines.0.take()))
    }
}

/// One of LLVM's linked lists.
unsafe fn chain<T>(first: *mut T, next: unsafe extern "C" fn(*mut T) -> *mut T) -> Vec<*mut T> {
    let present = |item: *mut T| (!item.is_null()).then_some(item);
    // SAFETY: the caller gives a list's first item and its step.
    iter::successors(present(first), |&item| present(unsafe { next(item) })).collect()
}

unsafe fn text(
    value: LLVMValueRef,
    get: unsafe extern "C" fn(LLVMValueRef, *mut usize) -> *const c_char,
) -> String {
    let mut length = 0;
    // SAFETY: LLVM gives that many bytes.
    unsafe {
        let start = get(value, &mut length);
        String::from_utf8_lossy(slice::from_raw_parts(start.cast(), length)).into_owned()
    }
}

/// All methods need what `for_host` promises.
struct Rewriter {
    module: LLVMModuleRef,
    context: LLVMContextRef,
    builder: LLVMBuilderRef,
    layout: LLVMTargetDataRef,
    architecture: Architecture,
    lines: Lines,
}

// Each body is LLVM calls from end to end, sound for the one reason that `for_host` gives.
#[allow(unsafe_op_in_unsafe_fn)]
impl Rewriter {
    unsafe fn number(&self, value: u64) -> LLVMValueRef {
        LLVMConstInt(LLVMInt64TypeInContext(self.context), value, 0)
    }

    /// Calls a host function whose arguments and result are all 64-bit.
    unsafe fn call_host(&self, address: *const (), arguments: &mut [LLVMValueRef]) -> LLVMValueRef {
        let (word, count) = (LLVMInt64TypeInContext(self.context), arguments.len() as u32);
        let signature = LLVMFunctionType(word, vec![word; arguments.len()].as_mut_ptr(), count, 0);
        let function = LLVMConstIntToPtr(
            self.number(address as u64),
            LLVMPointerTypeInContext(self.context, 0),
        );
        LLVMBuildCall2(self.builder, signature, function, arguments.as_mut_ptr(), count, UNNAMED)
    }

    unsafe fn address_of(&self, pointer: LLVMValueRef) -> LLVMValueRef {
        LLVMBuildPtrToInt(self.builder, pointer, LLVMInt64TypeInContext(self.context), UNNAMED)
    }

    /// Gives each shared variable an address in a range that no host memory has. Accesses to it
    /// are sent on to the running block's own copy.
    unsafe fn place_shared_variables(&self, is_traced: bool) -> Vec<SharedArray> {
        let mut shared = chain(LLVMGetFirstGlobal(self.module), LLVMGetNextGlobal);
        shared.retain(|&global| {
            LLVMGetPointerAddressSpace(LLVMTypeOf(global)) == SHARED_ADDRESS_SPACE
        });
        // The most aligned come first, as a compiler has them, or padding could pass the limit.
        shared.sort_by_key(|&it| (LLVMIsDeclaration(it), std::cmp::Reverse(LLVMGetAlignment(it))));
        let (mut used, mut arrays) = (0u64, Vec::new());
        for global in shared {
            let is_dynamic = LLVMIsDeclaration(global) != 0;
            used = used.next_multiple_of(if is_dynamic {
                1024
            } else {
                16.max(LLVMGetAlignment(global).into())
            });
            let address = SHARED_BASE + used;
            let address = if is_traced { tagged(address, arrays.len()) } else { address };
            LLVMReplaceAllUsesWith(
                global,
                LLVMConstIntToPtr(self.number(address), LLVMTypeOf(global)),
            );
            let size = || LLVMABISizeOfType(self.layout, LLVMGlobalGetValueType(global)) as usize;
            let (name, bytes) = (text(global, LLVMGetValueName2), (!is_dynamic).then(size));
            arrays.push(SharedArray {
                name: SharedArray::name_in(&name),
                offset: used as usize,
                bytes,
            });
            used += bytes.unwrap_or(0) as u64;
            LLVMDeleteGlobal(global);
        }
        arrays
    }

    unsafe fn rewrite_function(&self, function: LLVMValueRef) -> Result<()> {
        let blocks = chain(LLVMGetFirstBasicBlock(function), LLVMGetNextBasicBlock);
        let instructions: Vec<_> = blocks
            .iter()
            .flat_map(|&block| chain(LLVMGetFirstInstruction(block), LLVMGetNextInstruction))
            .collect();
        LLVMPositionBuilderBefore(self.builder, instructions[0]);
        let words = LLVMBuildAlloca(
            self.builder,
            LLVMArrayType2(LLVMInt32TypeInContext(self.context), MAX_WORDS as u64),
            UNNAMED,
        );

        let mut replaced = Vec::new();
        for instruction in instructions {
            LLVMPositionBuilderBefore(self.builder, instruction);
            let size_of = |value| self.number(LLVMStoreSizeOfType(self.layout, LLVMTypeOf(value)));
            let aligned =
                || u64::from(LLVMGetAlignment(instruction).min(16)) << memory::ALIGNMENT_SHIFT;
            let is_ordered =
                || LLVMGetVolatile(instruction) != 0 || LLVMGetOrdering(instruction) as u32 != 0;
            match LLVMGetInstructionOpcode(instruction) {
                LLVMOpcode::LLVMLoad => {
                    self.guard(
                        instruction,
                        0,
                        size_of(instruction),
                        aligned() | if is_ordered() { memory::POLLS | memory::ORDERED } else { 0 },
                    );
                }
                LLVMOpcode::LLVMStore => {
                    let order = if is_ordered() { memory::ORDERED } else { 0 };
                    let bytes = size_of(LLVMGetOperand(instruction, 0));
                    self.guard(instruction, 1, bytes, aligned() | memory::WRITES | order);
                }
                LLVMOpcode::LLVMAtomicRMW | LLVMOpcode::LLVMAtomicCmpXchg => {
                    self.guard(
                        instruction,
                        0,
                        size_of(LLVMGetOperand(instruction, 1)),
                        aligned() | memory::WRITES | memory::ORDERED,
                    );
                }
                LLVMOpcode::LLVMSDiv
                | LLVMOpcode::LLVMUDiv
                | LLVMOpcode::LLVMSRem
                | LLVMOpcode::LLVMURem => {
                    self.spare_host_from_zero(instruction);
                }
                LLVMOpcode::LLVMCall => replaced.extend(self.rewrite_call(instruction, words)?),
                _ => {}
            }
        }
        replaced.into_iter().for_each(|instruction| LLVMInstructionEraseFromParent(instruction));
        Ok(())
    }

    /// A GPU gives some number for a division by zero, and the host would end the process.
    unsafe fn spare_host_from_zero(&self, division: LLVMValueRef) {
        let (divisor, kind) = (LLVMGetOperand(division, 1), LLVMTypeOf(division));
        if LLVMIsConstant(divisor) == 0
            && LLVMGetTypeKind(kind) == LLVMTypeKind::LLVMIntegerTypeKind
        {
            let is_zero = LLVMBuildIsNull(self.builder, divisor, UNNAMED);
            let other =
                LLVMBuildSelect(self.builder, is_zero, LLVMConstInt(kind, 1, 0), divisor, UNNAMED);
            LLVMSetOperand(division, 1, other);
        }
    }

    /// Has the emulator check and translate the pointer that is an instruction's `operand`.
    unsafe fn guard(
        &self,
        instruction: LLVMValueRef,
        operand: u32,
        bytes: LLVMValueRef,
        flags: u64,
    ) {
        let pointer = LLVMGetOperand(instruction, operand);
        let mut base = pointer;
        while !LLVMIsAGetElementPtrInst(base).is_null() || !LLVMIsAAddrSpaceCastInst(base).is_null()
        {
            base = LLVMGetOperand(base, 0);
        }
        // A thread's own variables and the module's constants are the host's already.
        if LLVMIsAAllocaInst(base).is_null() && LLVMIsAGlobalVariable(base).is_null() {
            let flags = flags | memory::PLAIN | self.lines.of(instruction) << memory::LINE_SHIFT;
            let address = self.call_host(
                fiber::access as *const (),
                &mut [self.address_of(pointer), bytes, self.number(flags)],
            );
            LLVMSetOperand(
                instruction,
                operand,
                LLVMBuildIntToPtr(self.builder, address, LLVMTypeOf(pointer), UNNAMED),
            );
        }
    }

    /// Gives the instructions that are no longer used, in an order in which they can be erased.
    unsafe fn rewrite_call(
        &self,
        call: LLVMValueRef,
        words: LLVMValueRef,
    ) -> Result<Vec<LLVMValueRef>> {
        let callee = LLVMGetCalledValue(call);
        if !LLVMIsAInlineAsm(callee).is_null() {
            return self.call_model(call, words, None);
        }
        let name = text(callee, LLVMGetValueName2);
        if name.starts_with("llvm.amdgcn.") || name.starts_with("llvm.nvvm.") {
            return self.call_model(call, words, Some(name));
        }
        if ["llvm.memcpy", "llvm.memmove", "llvm.memset"].iter().any(|stem| name.starts_with(stem))
        {
            let bytes = LLVMBuildZExt(
                self.builder,
                LLVMGetOperand(call, 2),
                LLVMInt64TypeInContext(self.context),
                UNNAMED,
            );
            self.guard(call, 0, bytes, memory::WRITES);
            if !name.starts_with("llvm.memset") {
                self.guard(call, 1, bytes, 0);
            }
        } else if ["llvm.trap", models::INDEX_IS_OUTSIDE, models::IN_PIPELINE]
            .contains(&name.as_str())
        {
            return self.call_model(call, words, Some(name));
        } else if !name.starts_with("llvm.")
            && (LLVMIsAFunction(callee).is_null() || LLVMIsDeclaration(callee) != 0)
        {
            return Err(format!("the function `{name}` has no model"));
        }
        LLVMSetInstructionCallConv(call, 0);
        Ok(Vec::new())
    }

    unsafe fn call_model(
        &self,
        call: LLVMValueRef,
        words: LLVMValueRef,
        intrinsic: Option<String>,
    ) -> Result<Vec<LLVMValueRef>> {
        let word = LLVMInt32TypeInContext(self.context);
        let mut used = 0;
        let mut reserve = |kind| {
            let (first, count) =
                (used, LLVMStoreSizeOfType(self.layout, kind).div_ceil(4) as usize);
            used += count;
            (first, count)
        };
        let place = |first: usize| {
            LLVMBuildGEP2(self.builder, word, words, &mut self.number(first as u64), 1, UNNAMED)
        };
        let is_narrow = |kind| {
            LLVMGetTypeKind(kind) == LLVMTypeKind::LLVMIntegerTypeKind
                && LLVMGetIntTypeWidth(kind) < 32
        };

        let mut inputs = Vec::new();
        for index in 0..LLVMGetNumArgOperands(call) {
            let value = LLVMGetOperand(call, index);
            let value = if is_narrow(LLVMTypeOf(value)) {
                LLVMBuildZExt(self.builder, value, word, UNNAMED)
            } else {
                value
            };
            let (first, count) = reserve(LLVMTypeOf(value));
            LLVMSetAlignment(LLVMBuildStore(self.builder, value, place(first)), 4);
            inputs.push(Input::Words(first, count));
        }
        let result = LLVMTypeOf(call);
        let kinds: Vec<LLVMTypeRef> = match LLVMGetTypeKind(result) {
            LLVMTypeKind::LLVMVoidTypeKind => Vec::new(),
            LLVMTypeKind::LLVMStructTypeKind => (0..LLVMCountStructElementTypes(result))
                .map(|i| LLVMStructGetTypeAtIndex(result, i))
                .collect(),
            _ => vec![result],
        };
        let outputs: Vec<usize> = kinds.iter().map(|&kind| reserve(kind).0).collect();

        let statement = match intrinsic {
            Some(opcode) => {
                let result = Operand { input: Input::None, output: outputs.first().copied() };
                let operands = iter::once(result)
                    .chain(inputs.iter().map(|&input| Operand { input, output: None }))
                    .collect();
                ptx::Statement { opcode, operands, results: Vec::new() }
            }
            None => {
                let asm = LLVMGetCalledValue(call);
                ptx::parse(
                    &text(asm, LLVMGetInlineAsmAsmString),
                    &text(asm, LLVMGetInlineAsmConstraintString),
                    &inputs,
                    &outputs,
                )?
            }
        };
        let model =
            models::find(&statement.opcode, self.architecture).filter(|_| used <= MAX_WORDS);
        let model = model.ok_or_else(|| {
            format!("the instruction `{}` has no model on this target", statement.opcode)
        })?;
        let site = Site {
            name: statement.opcode,
            line: self.lines.of(call) as usize,
            model,
            operands: statement.operands,
            results: statement.results,
        };
        let site = self.number(Box::into_raw(Box::new(site)) as u64);
        self.call_host(fiber::execute as *const (), &mut [site, self.address_of(words)]);

        let load = |(&kind, &first): (&LLVMTypeRef, &usize)| {
            let value = LLVMBuildLoad2(
                self.builder,
                if is_narrow(kind) { word } else { kind },
                place(first),
                UNNAMED,
            );
            LLVMSetAlignment(value, 4);
            if is_narrow(kind) { LLVMBuildTrunc(self.builder, value, kind, UNNAMED) } else { value }
        };
        let values: Vec<LLVMValueRef> = kinds.iter().zip(&outputs).map(load).collect();
        let mut unused = Vec::new();
        if LLVMGetTypeKind(result) == LLVMTypeKind::LLVMStructTypeKind {
            // Rebuilding a structure of 128 values would take the code generator seconds.
            for user in chain(LLVMGetFirstUse(call), LLVMGetNextUse)
                .into_iter()
                .map(|usage| LLVMGetUser(usage))
            {
                if LLVMIsAExtractValueInst(user).is_null() {
                    return Err("the results of an asm statement are used as a whole".into());
                }
                LLVMReplaceAllUsesWith(user, values[*LLVMGetIndices(user) as usize]);
                unused.push(user);
            }
        } else if let [value] = values[..] {
            LLVMReplaceAllUsesWith(call, value);
        }
        unused.push(call);
        Ok(unused)
    }

    /// A function that takes the address of each argument, and calls the kernel.
    unsafe fn define_entry(&self, entry: LLVMValueRef, kernel: LLVMValueRef) {
        LLVMPositionBuilderAtEnd(
            self.builder,
            LLVMAppendBasicBlockInContext(self.context, entry, UNNAMED),
        );
        let word = LLVMInt64TypeInContext(self.context);
        let argument = |index: u32| {
            let slot = LLVMBuildGEP2(
                self.builder,
                word,
                LLVMGetParam(entry, 0),
                &mut self.number(index.into()),
                1,
                UNNAMED,
            );
            let address = LLVMBuildLoad2(self.builder, word, slot, UNNAMED);
            let kind = LLVMTypeOf(LLVMGetParam(kernel, index));
            // A structure is read in place, where all threads share it.
            let mut is_in_place = false;
            for name in ["byval", "byref"] {
                let attribute = LLVMGetEnumAttributeKindForName(name.as_ptr().cast(), name.len());
                is_in_place |= !LLVMGetEnumAttributeAtIndex(kernel, index + 1, attribute).is_null();
                LLVMRemoveEnumAttributeAtIndex(kernel, index + 1, attribute);
            }
            let pointer = LLVMBuildIntToPtr(
                self.builder,
                address,
                if is_in_place { kind } else { LLVMPointerTypeInContext(self.context, 0) },
                UNNAMED,
            );
            if is_in_place { pointer } else { LLVMBuildLoad2(self.builder, kind, pointer, UNNAMED) }
        };
        let mut arguments: Vec<LLVMValueRef> = (0..LLVMCountParams(kernel)).map(argument).collect();
        LLVMBuildCall2(
            self.builder,
            LLVMGlobalGetValueType(kernel),
            kernel,
            arguments.as_mut_ptr(),
            arguments.len() as u32,
            UNNAMED,
        );
        LLVMBuildRetVoid(self.builder);
    }
}
