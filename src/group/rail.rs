//! A rank's way to the other nodes: a communicator with the ranks that have the same place there.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
};

use super::{
    Deadlines, Topology,
    status::{self, ABORTED, CALLS, SET_UP, Status},
    watchdog::Watchdog,
};
use crate::{
    DType, Device, Error, Result, Stream, Tensor,
    device::{
        RawView, Rows,
        nccl::{AllToAll, Communicator, Nccl},
    },
    interrupt, parallel,
    runtime::Step,
    sync::locked,
};

/// Of a message at set-up. It starts with the size of all that its sender has to say, plus one.
const MESSAGE_BYTES: usize = 4096;
const PAYLOAD_BYTES: usize = MESSAGE_BYTES - size_of::<u64>();

pub(super) struct Rail {
    /// This rank's message, and then each node's. Freeing them waits for the device, which the
    /// watchdog must outlast.
    messages: Tensor,
    _watchdog: Watchdog,
    stream: Stream,
    communicator: Arc<Communicator>,
    status: Arc<Status>,
    topology: Topology,
    rank: usize,
    crossings: AtomicU64,
    /// For each word of `CALLS` that has been given out.
    leases: Mutex<Vec<Weak<()>>>,
}

/// One op's use of the rail.
#[derive(Clone, Debug)]
pub(crate) struct Lease {
    pub communicator: Arc<Communicator>,
    /// The word that tells the watchdog of the op's waits.
    pub mark: RawView,
    _held: Arc<()>,
}

impl Rail {
    /// `id` is that of this rail's rank on the first node.
    pub fn join(
        (nccl, id): (Nccl, Vec<u8>),
        device: &Device,
        status: Arc<Status>,
        (topology, rank): (Topology, usize),
        deadlines: Deadlines,
    ) -> Result<Self> {
        let stream = Stream::new(device)?;
        let messages = Tensor::zeros(&stream, DType::Uint8, &[1 + topology.nodes, MESSAGE_BYTES])?;
        let (sender, joined) = mpsc::channel();
        // NCCL's wait for the others has a thread of its own, so that an interrupt need not end it.
        let own = device.clone();
        let start = move || {
            own.backend().as_current(&mut || {
                let _ = sender.send(nccl.join(
                    &id,
                    rank / topology.node_size,
                    topology.nodes,
                    deadlines.set_up,
                ));
            })
        };
        let _ = thread::Builder::new().name("warpsmith-join".into()).spawn(start);
        let communicator = interrupt::receive(&joined, deadlines.set_up)?
            .ok_or_else(|| {
                format!("there was no answer within the deadline of {:?}", deadlines.set_up)
            })
            .and_then(|joined| joined.map_err(|error| error.to_string()))
            .map_err(|why| Error::rank(rank, format!("could not reach the other nodes: {why}")))?;
        let communicator = Arc::new(communicator);
        let watchdog = Watchdog::start(
            communicator.clone(),
            device.clone(),
            Arc::downgrade(&status),
            deadlines,
        )?;
        Ok(Self {
            messages,
            _watchdog: watchdog,
            stream,
            communicator,
            status,
            topology,
            rank,
            crossings: AtomicU64::new(0),
            leases: Mutex::default(),
        })
    }

    /// Why the other nodes are out of reach, if they are.
    pub fn lost(&self) -> Option<&str> {
        self.communicator.failure()
    }

    pub fn check(&self) -> Result<()> {
        self.lost().map_or(Ok(()), |why| Err(status::cut_off(self.rank, Some(why))))
    }

    pub fn lease(&self) -> Result<Lease> {
        let mut leases = locked(&self.leases);
        leases.resize_with(CALLS.len(), Weak::new);
        let free = leases.iter().position(|lease| lease.strong_count() == 0).ok_or_else(|| {
            Error::argument("group", format!("may have {} ops between nodes", CALLS.len()))
        })?;
        let held = Arc::new(());
        leases[free] = Arc::downgrade(&held);
        let mark = self.status.view(CALLS.start + free);
        Ok(Lease { communicator: self.communicator.clone(), mark, _held: held })
    }

    /// Every node's bytes, for set-up. The first use also makes NCCL connect to each node, which
    /// it must not have to do in a call.
    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut all = vec![Vec::new(); self.topology.nodes];
        for start in (0..).step_by(PAYLOAD_BYTES) {
            let mut message = (own.len() as u64 + 1).to_le_bytes().to_vec();
            message.extend(own.iter().skip(start).take(PAYLOAD_BYTES));
            let (received, mut is_whole) = (self.all_to_all(message)?, true);
            for (node, (message, bytes)) in received.chunks(MESSAGE_BYTES).zip(&mut all).enumerate()
            {
                let (size, payload) = message.split_at(size_of::<u64>());
                let size = bytemuck::pod_read_unaligned::<u64>(size) as usize;
                if size == 0 && node != self.rank / self.topology.node_size {
                    let Topology { node_size, .. } = self.topology;
                    let peer = node * node_size + self.rank % node_size;
                    return Err(status::silent(peer, self.rank, self.lost()));
                }
                bytes.extend(payload.iter().take(size.saturating_sub(1 + start)));
                is_whole &= size <= 1 + start + PAYLOAD_BYTES;
            }
            self.check()?;
            if is_whole {
                break;
            }
        }
        Ok(all)
    }

    /// A message that has not come is zeros.
    fn all_to_all(&self, mut message: Vec<u8>) -> Result<Vec<u8>> {
        self.check()?;
        let (whole, stream) = (self.messages.view(), &self.stream);
        message.resize(whole.span(), 0);
        self.messages.write_bytes(stream, &message)?;
        let (from, to) = (whole.address, whole.address + MESSAGE_BYTES as u64);
        let all_to_all = AllToAll { bytes: MESSAGE_BYTES, from, to, pitches: [0, MESSAGE_BYTES] };
        self.status.set(SET_UP, 1 + self.crossings.fetch_add(1, Ordering::Relaxed));
        let transfer = || {
            // SAFETY: the messages lie in the tensor, which outlasts the wait.
            let sent =
                unsafe { stream.submit(&[Step::AllToAll(self.communicator.clone(), all_to_all)]) };
            sent.and(stream.synchronize())
        };
        // Only the watchdog can end NCCL's wait.
        let ended =
            parallel::apart(transfer, || self.status.set(ABORTED, 1)).unwrap_or_else(|error| {
                Err(Error::Unavailable(format!("set-up needs a thread: {error}")))
            });
        self.status.set(SET_UP, 0);
        ended.and(self.messages.read_rows(stream, Rows::one(to, whole.span() - MESSAGE_BYTES)))
    }
}
