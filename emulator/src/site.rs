//! One GPU instruction in a kernel, and one thread's operands for it.
//!
//! Host code stores an instruction's inputs in an array of 32-bit words, calls the model, and loads
//! the results from the same array.

use crate::models::Model;

/// The most words that one instruction may take and give.
pub const MAX_WORDS: usize = 512;

#[derive(Clone, Copy, Debug)]
pub enum Input {
    /// The first word, and how many there are.
    Words(usize, usize),
    Immediate(u64),
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub input: Input,
    pub output: Option<usize>,
}

impl Operand {
    pub const NONE: Self = Self { input: Input::None, output: None };
}

pub struct Site {
    /// The PTX opcode or the LLVM intrinsic.
    pub name: String,
    /// See `Kernel::at_line`.
    pub line: usize,
    pub model: Model,
    /// In the order of the instruction's text; for an intrinsic, its result and then its arguments.
    pub operands: Vec<Operand>,
    /// Every result of the statement, even those that its text does not name.
    pub results: Vec<Operand>,
}

/// Its words lie on its thread's stack, which stands still while a model runs.
#[derive(Clone, Copy)]
pub struct Frame {
    pub site: &'static Site,
    pub thread: usize,
    words: *mut u32,
}

impl Frame {
    /// # Safety
    /// `words` has `MAX_WORDS` words, and nothing else touches them while the frame is in use.
    pub unsafe fn new(site: &'static Site, thread: usize, words: *mut u32) -> Self {
        Self { site, thread, words }
    }

    fn word(&self, index: usize) -> *mut u32 {
        assert!(index < MAX_WORDS);
        self.words.wrapping_add(index)
    }

    pub fn read(&self, operand: Operand, word: usize) -> u32 {
        match operand.input {
            // SAFETY: `word` checks the index, and `new` was promised the words.
            Input::Words(first, count) if word < count => unsafe { self.word(first + word).read() },
            Input::Immediate(value) if word < 2 => (value >> (32 * word)) as u32,
            _ => 0,
        }
    }

    pub fn write(&self, operand: Operand, word: usize, value: u32) {
        if let Some(first) = operand.output {
            // SAFETY: as for `read`.
            unsafe { self.word(first + word).write(value) }
        }
    }

    fn operand(&self, index: usize) -> Operand {
        self.site.operands.get(index).copied().unwrap_or(Operand::NONE)
    }

    /// One word of an operand that may be a vector.
    pub fn part(&self, index: usize, word: usize) -> u32 {
        self.read(self.operand(index), word)
    }

    pub fn u32(&self, index: usize) -> u32 {
        self.part(index, 0)
    }

    pub fn u64(&self, index: usize) -> u64 {
        u64::from(self.part(index, 1)) << 32 | u64::from(self.part(index, 0))
    }

    pub fn f32(&self, index: usize) -> f32 {
        f32::from_bits(self.u32(index))
    }

    pub fn set_part(&self, index: usize, word: usize, value: u32) {
        self.write(self.operand(index), word, value);
    }

    pub fn set(&self, index: usize, value: u32) {
        self.set_part(index, 0, value);
    }

    pub fn set_u64(&self, index: usize, value: u64) {
        self.set(index, value as u32);
        self.set_part(index, 1, (value >> 32) as u32);
    }
}
