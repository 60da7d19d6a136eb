//! Finds accesses of shared memory by two threads, one of them a write, with no barrier between.
//!
//! It watches plain loads and stores of users' kernels. Whatever else can order threads, such as a
//! named barrier or a volatile flag, counts as a barrier of the whole block. So it may miss a race
//! there, and reports none that is not one.

use crate::{Result, machine::Machine, memory::SharedPlace};

#[derive(Clone, Copy, Default)]
struct Access {
    /// Zero if there has been none.
    time: u32,
    /// Its index in the block.
    thread: u16,
    line: u16,
}

#[derive(Clone, Copy, Default)]
struct History {
    write: Access,
    /// The latest, and an earlier one by another thread.
    reads: [Access; 2],
}

#[derive(Default)]
pub struct BlockState {
    /// By byte, as far as any has been touched.
    bytes: Vec<History>,
    met_at: u32,
}

/// Threads may all write one value. A write's value is only seen once it has been made.
pub struct Overwrite {
    place: SharedPlace,
    before: u8,
    fault: String,
}

impl Machine<'_> {
    pub fn note_block_barrier(&mut self, block: usize) {
        self.clock += 1;
        self.blocks[block].races.met_at = self.clock;
    }

    pub fn note_warp_barrier(&mut self, warp: usize) {
        self.clock += u32::from(self.kernel.is_traced);
        self.warps[warp].met_at = self.clock;
    }

    /// Judges the last write, if it may have been a race.
    #[inline]
    pub fn judge_overwrites(&mut self) -> Result<()> {
        if self.overwrites.is_empty() { Ok(()) } else { self.find_changed_overwrite() }
    }

    #[cold]
    fn find_changed_overwrite(&mut self) -> Result<()> {
        let has_changed =
            |it: &Overwrite| self.blocks[it.place.block].shared[it.place.offset] != it.before;
        std::mem::take(&mut self.overwrites)
            .into_iter()
            .find(has_changed)
            .map_or(Ok(()), |it| Err(it.fault))
    }

    pub fn watch(
        &mut self,
        thread: usize,
        place: SharedPlace,
        bytes: usize,
        writes: bool,
    ) -> Result<()> {
        let (own, warp_size) = (&self.threads[thread], self.warp_size());
        let now = Access { time: self.clock, thread: own.index as u16, line: own.line as u16 };
        let (block, warp_met_at) = (&mut self.blocks[place.block], self.warps[own.warp].met_at);
        let (state, kernel) = (&mut block.races, self.kernel);
        let met_at = state.met_at;
        let shares_warp =
            |other: &Access| usize::from(other.thread) / warp_size == own.index / warp_size;
        let races = |other: &Access| {
            other.thread != now.thread
                && other.time >= met_at
                && !(shares_warp(other) && other.time < warp_met_at)
        };
        let fault = |offset: usize, other: &Access, deed: &str| {
            let array = kernel.shared_arrays.iter().rfind(|it| it.offset <= offset);
            let (name, start) = array.map_or(("", 0), |it| (&it.name, it.offset));
            format!(
                "{} byte {} of the shared array `{name}`, which thread {} has {deed}{} with no barrier since: a race",
                if writes { "writes" } else { "reads" },
                offset - start,
                other.thread,
                kernel.at_line(other.line.into()),
            )
        };
        if state.bytes.len() < place.offset + bytes {
            state.bytes.resize(place.offset + bytes, History::default());
        }
        for (offset, history) in (place.offset..).zip(&mut state.bytes[place.offset..][..bytes]) {
            if !writes {
                if races(&history.write) {
                    return Err(fault(offset, &history.write, "written"));
                }
                // A reader of another warp is the harder one to be ordered with.
                let [latest, earlier] = history.reads;
                let keeps = latest.thread == now.thread
                    || (shares_warp(&latest) && !shares_warp(&earlier) && races(&earlier));
                history.reads = [now, if keeps { earlier } else { latest }];
                continue;
            }
            if let Some(read) = history.reads.iter().find(|read| races(read)) {
                return Err(fault(offset, read, "read"));
            }
            if races(&history.write) {
                let (before, fault) =
                    (block.shared[offset], fault(offset, &history.write, "written"));
                self.overwrites.push(Overwrite {
                    place: SharedPlace { offset, ..place },
                    before,
                    fault,
                });
            }
            history.write = now;
        }
        Ok(())
    }
}
