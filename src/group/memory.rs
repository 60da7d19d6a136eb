//! Symmetric memory: every rank has a copy of the same size, and maps the others of its node.

use std::sync::{Arc, MutexGuard, Weak, atomic::Ordering};

use super::Group;
use crate::{
    DType, Result, Stream, Tensor, TensorView,
    device::{
        RawSymmetric, Rows,
        sharing::{Mapping, Ticket},
    },
    error::require,
    sync::locked,
};

pub(crate) struct Region {
    pub raw: RawSymmetric,
    local_rank: usize,
    _mappings: Vec<Mapping>,
}

impl Region {
    /// Fills part of this rank's copy, and waits.
    pub fn fill(&self, stream: &Stream, bytes: std::ops::Range<usize>, byte: u8) -> Result<()> {
        assert!(bytes.end as u64 <= self.raw.span);
        let rows = Rows::one(self.raw.copies[self.local_rank] + bytes.start as u64, bytes.len());
        // SAFETY: the bytes lie in this rank's copy, and the fill ends before `self` does.
        unsafe { stream.device().backend().fill(stream.handle(), rows, byte)? };
        stream.synchronize()
    }
}

/// The regions that callers hold tensors in.
#[derive(Default)]
pub(super) struct Registry {
    made: u64,
    live: Vec<(u64, RawSymmetric, Weak<Region>)>,
}

/// A tensor in symmetric memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Located {
    /// The region's number and the offset in it, which are the same on all ranks.
    pub name: [u64; 2],
    /// From the tensor's start to the region's end.
    pub raw: RawSymmetric,
}

impl Group {
    /// A symmetric tensor of zeros. On one node, ops read and write the other ranks' copies of it,
    /// and of its parts, without passing through their scratch.
    ///
    /// It takes whole pages, of 2 MiB on NVIDIA GPUs.
    pub fn zeros(&self, stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let step = "making a tensor";
        let view = TensorView::new(self.device().facts().id, 0, dtype, shape, None);
        let mut view = self.together(step, self.check_stream(stream).and(view))?;
        self.agree(step, &[("dtype", dtype.to_string()), ("shape", format!("{shape:?}"))])?;
        self.make_signal_pad(stream)?;
        let wants_multicast = self.0.binds_tensors.load(Ordering::Relaxed);
        let region = self.allocate(stream, view.span(), true, wants_multicast)?;
        view.address = region.raw.copies[self.local_rank()];
        let mut registry = self.registry();
        registry.made += 1;
        let entry = (registry.made, region.raw, Arc::downgrade(&region));
        registry.live.retain(|(.., region)| region.strong_count() > 0);
        registry.live.push(entry);
        Ok(Tensor::owned_by(self.device(), view, region))
    }

    /// Gives later tensors of [`Self::zeros`] a multicast address. That is not the default, as each
    /// takes one of the switch's few slots, and NCCL fails when it finds none.
    pub(crate) fn bind_later_tensors(&self) {
        self.0.binds_tensors.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check_stream(&self, stream: &Stream) -> Result<()> {
        let (ours, theirs) = (self.device().facts().id, stream.device().facts().id);
        require!(ours == theirs, "stream", "must be on {ours}, as the group is, not on {theirs}");
        Ok(())
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        locked(&self.0.regions)
    }

    /// Where `view` lies, if it is in a tensor of [`Self::zeros`].
    pub(crate) fn locate(&self, view: &TensorView<'_>) -> Option<Located> {
        self.registry().live.iter().find_map(|(number, raw, region)| {
            let offset = view.address.checked_sub(raw.copies[self.local_rank()])?;
            (offset + view.span() as u64 <= raw.span && region.strong_count() > 0)
                .then(|| Located { name: [*number, offset], raw: raw.after(offset as usize) })
        })
    }

    /// Zeros. The ranks have just agreed on the arguments, so no kernel of theirs is waiting.
    pub(crate) fn allocate(
        &self,
        stream: &Stream,
        bytes: usize,
        is_coherent: bool,
        wants_multicast: bool,
    ) -> Result<Arc<Region>> {
        let (backend, rank) = (self.device().backend(), self.local_rank());
        let span = bytes.max(1).next_multiple_of(self.page_bytes());
        let unit = wants_multicast.then(|| backend.multicast_page_bytes(self.size(), span));
        // If the driver cannot say, the binding fails too, and tells why.
        let bytes = span.next_multiple_of(unit.and_then(Result::ok).unwrap_or(1));
        let (own, ticket) = match backend.create_shared(bytes, is_coherent) {
            Ok((own, ticket)) => (Some(own), Ok(ticket)),
            Err(error) => (None, Err(error)),
        };
        let (mut own, tickets) = (own, self.share_tickets("allocating", ticket)?);
        let map = |(peer, ticket): (usize, &Ticket)| {
            own.take_if(|_| peer == rank).map_or_else(|| backend.map_shared(ticket, bytes), Ok)
        };
        let mappings: Result<Vec<Mapping>> = tickets.iter().enumerate().map(map).collect();
        let mut mappings = self.together("mapping memory", mappings)?;

        let mut raw = addresses(&mappings, span);
        if wants_multicast {
            match self.bind_multicast(raw.copies[rank], bytes) {
                Ok(mapping) => {
                    raw.everywhere = mapping.address;
                    // It must be unbound before the memory goes.
                    mappings.insert(0, mapping);
                }
                // A rank that is gone shows again below.
                Err(why) => tracing::info!("this memory does without multicast: {why}"),
            }
        }
        let region = Arc::new(Region { raw, local_rank: rank, _mappings: mappings });
        self.together("clearing memory", region.fill(stream, 0..span, 0))?;
        Ok(region)
    }

    /// The same in host memory.
    pub(crate) fn allocate_on_host(&self, bytes: usize) -> Result<Arc<Region>> {
        let (backend, bytes) = (self.device().backend(), bytes.next_multiple_of(self.page_bytes()));
        // Such a file takes its pages only when they are pinned, and the kernel then kills at random.
        let (all, free) =
            (bytes.saturating_mul(self.node_peers().len()), crate::resources::available_bytes());
        let ticket = || {
            require!(
                all <= free,
                "rows",
                "need {all} bytes of host memory, but {free} are available"
            );
            Ticket::on_host(bytes)
        };
        let tickets = self.share_tickets("allocating", ticket())?;
        let mappings = tickets.iter().map(|ticket| backend.register(ticket.map_on_host(bytes)?));
        let mappings: Vec<Mapping> = self.together("mapping memory", mappings.collect())?;
        Ok(Arc::new(Region {
            raw: addresses(&mappings, bytes),
            local_rank: self.local_rank(),
            _mappings: mappings,
        }))
    }

    fn bind_multicast(&self, own: u64, bytes: usize) -> Result<Mapping> {
        let backend = self.device().backend();
        let made = match self.rank() {
            0 => backend.create_multicast(self.size(), bytes),
            _ => Ok(Ticket::default()),
        };
        let tickets = self.share_tickets("making a multicast object", made)?;
        let bind = self.together("joining it", backend.join_multicast(&tickets[0], bytes))?;
        self.together("binding it", bind(own))
    }

    /// Those of this node.
    fn share_tickets(&self, step: &str, own: Result<Ticket>) -> Result<Vec<Ticket>> {
        let all = self.share_with_descriptor(step, own.map(|it| (it.bytes, it.descriptor)))?;
        let of_node = all.into_iter().take(self.node_peers().end).skip(self.node_peers().start);
        Ok(of_node.map(|(bytes, descriptor)| Ticket { bytes, descriptor }).collect())
    }
}

fn addresses(mappings: &[Mapping], bytes: usize) -> RawSymmetric {
    let copies = std::array::from_fn(|rank| mappings.get(rank).map_or(0, |it| it.address));
    RawSymmetric { copies, span: bytes as u64, ..RawSymmetric::default() }
}
