//! The memory through which users' kernels signal each other. language/peers.cuh has its layout.

use super::Group;
use crate::{Result, Stream, device::RawSymmetric};

const SLOTS: usize = 1024;
/// The failure, and then the slots of signals and of barriers.
const BYTES: usize = 128 + 2 * SLOTS * 384;

impl Group {
    /// The most blocks that a kernel of yours may have if it waits for other ranks. That many are
    /// sure to run at once, whatever the other ranks on this GPU do.
    pub fn max_blocks(&self) -> usize {
        self.sms().min(SLOTS)
    }

    /// Only a kernel that is given a tensor of [`Self::zeros`] can signal, so the first makes it.
    pub(super) fn make_signal_pad(&self, stream: &Stream) -> Result<()> {
        if self.nodes() == 1 && self.0.signal_pad.get().is_none() {
            let region = self.allocate(stream, BYTES, true, false)?;
            self.0.signal_pad.get_or_init(|| region);
        }
        Ok(())
    }

    pub(crate) fn signal_pad(&self) -> Option<RawSymmetric> {
        self.0.signal_pad.get().map(|region| region.raw)
    }
}
