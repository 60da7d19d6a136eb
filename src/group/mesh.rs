//! A Unix socket between every two ranks of a node, for set-up: short messages, and file descriptors.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::{Error, Result, device::sharing::Ticket, fork::Uninherited, interrupt};

/// Fits in a socket's buffer, so that all ranks can send before any receives.
const MAX_MESSAGE: usize = 64 << 10;
const PAUSE: Duration = Duration::from_millis(2);

/// Where a rank listens, and what a caller must say. The name has no file behind it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Address {
    name: String,
    secret: [u8; 32],
}

impl Address {
    pub fn random() -> Result<Self> {
        let mut seed = [0; 32];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
            .map_err(unavailable)?;
        Ok(Self::derived_from(&seed))
    }

    /// Anyone can list the names of sockets, so the name does not give the secret away.
    pub fn derived_from(seed: &[u8]) -> Self {
        let name = blake3::Hash::from(blake3::derive_key("warpsmith socket name", seed));
        Self {
            name: format!("warpsmith-{:.32}", name.to_hex()),
            secret: blake3::derive_key("warpsmith socket secret", seed),
        }
    }

    pub fn listen(&self) -> Result<Uninherited<UnixListener>> {
        let listener = UnixListener::bind_addr(&self.socket()?).map_err(unavailable)?;
        listener.set_nonblocking(true).map_err(unavailable)?;
        Ok(listener.into())
    }

    pub(super) fn socket(&self) -> Result<SocketAddr> {
        SocketAddr::from_abstract_name(&self.name).map_err(unavailable)
    }
}

fn unavailable(error: impl Into<io::Error>) -> Error {
    Error::Unavailable(format!("a socket between the ranks cannot be made: {}", error.into()))
}

fn is_same_user(stream: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(stream)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

#[derive(Debug)]
pub(super) struct Mesh {
    /// By rank in the node. This rank's own place is empty.
    peers: Vec<Option<Uninherited<UnixStream>>>,
    /// The node's first rank in the group.
    first: usize,
    patience: Duration,
    /// After a failure the ranks no longer agree on whose turn it is.
    failure: Option<Error>,
}

impl Mesh {
    /// Every rank's end, for threads of one process.
    pub fn of_pairs(ranks: usize, patience: Duration) -> Result<Vec<Self>> {
        let mut all: Vec<Self> = (0..ranks).map(|_| Self::empty(ranks, patience)).collect();
        for high in 0..ranks {
            for low in 0..high {
                let (ours, theirs) = UnixStream::pair().map_err(unavailable)?;
                (all[high].peers[low], all[low].peers[high]) =
                    (Some(ours.into()), Some(theirs.into()));
            }
        }
        Ok(all)
    }

    fn empty(ranks: usize, patience: Duration) -> Self {
        Self { peers: (0..ranks).map(|_| None).collect(), first: 0, patience, failure: None }
    }

    /// Calls the lower ranks, and is called by the higher ones. Unless `all_listen`, a rank that
    /// refuses the call may still be starting. The `addresses` are those of `rank`'s node.
    pub fn connect(
        listener: &UnixListener,
        rank: usize,
        addresses: &[Address],
        all_listen: bool,
        patience: Duration,
    ) -> Result<Self> {
        let (mut mesh, started) = (Self::empty(addresses.len(), patience), Instant::now());
        let mut callers = Vec::new();
        let (first, rank) = (rank - rank % addresses.len(), rank % addresses.len());
        mesh.first = first;
        while let Some(absent) =
            (0..addresses.len()).find(|&peer| peer != rank && mesh.peers[peer].is_none())
        {
            interrupt::check()?;
            if absent < rank {
                match call(&addresses[absent], rank) {
                    Ok(stream) => mesh.peers[absent] = Some(stream.into()),
                    Err(error) if error.kind() == ErrorKind::ConnectionRefused && !all_listen => {
                        thread::sleep(PAUSE);
                    }
                    Err(error) => {
                        return Err(Error::rank(
                            first + absent,
                            format!("cannot be reached: {error}"),
                        ));
                    }
                }
            } else {
                match listener.accept() {
                    Ok((caller, _)) if is_same_user(&caller) => callers.push(caller),
                    Ok(_) => {}
                    Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(PAUSE),
                    Err(error) => return Err(unavailable(error)),
                }
                callers = mesh.admit(callers, rank, &addresses[rank]);
            }
            if mesh.peers[absent].is_none() && started.elapsed() > patience {
                return Err(Error::rank(
                    first + absent,
                    format!("did not join within {patience:?}"),
                ));
            }
        }
        Ok(mesh)
    }

    /// Takes in the callers that know the secret, and gives back those that have not spoken yet.
    fn admit(&mut self, callers: Vec<UnixStream>, rank: usize, own: &Address) -> Vec<UnixStream> {
        let mut silent = Vec::new();
        for caller in callers {
            let mut greeting = [0; 33];
            match rustix::net::recv(&caller, &mut greeting, RecvFlags::DONTWAIT) {
                Err(rustix::io::Errno::AGAIN) => silent.push(caller),
                Ok((33, _)) if greeting[1..] == own.secret && usize::from(greeting[0]) > rank => {
                    if let Some(place @ None) = self.peers.get_mut(usize::from(greeting[0])) {
                        *place = Some(caller.into());
                    }
                }
                _ => {}
            }
        }
        silent
    }

    /// Sends `own` to every rank, and gives every rank's.
    pub fn exchange(&mut self, own: Ticket) -> Result<Vec<Ticket>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        for stream in self.peers.iter().flatten() {
            // A rank that has gone shows when it is read from.
            let _ = send(stream, &own.bytes, own.descriptor.as_ref().map(AsFd::as_fd));
        }
        self.receive_all(own).inspect_err(|error| {
            self.failure = Some(error.clone());
            // The others would wait for this rank at their next step.
            if interrupt::is_pending() {
                self.peers.iter().flatten().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
            }
        })
    }

    /// Listens to all at once, so that a slow rank does not hide a dead one.
    fn receive_all(&self, own: Ticket) -> Result<Vec<Ticket>> {
        let (until, pause) = (
            Instant::now() + self.patience,
            interrupt::POLL.min(self.patience).try_into().unwrap_or_default(),
        );
        let late = |peer| {
            Error::rank(
                self.first + peer,
                format!("did not come to set-up within {:?}", self.patience),
            )
        };
        let mut own = Some(own);
        let mut tickets =
            Vec::from_iter(self.peers.iter().map(|peer| own.take_if(|_| peer.is_none())));
        loop {
            let awaited =
                self.peers.iter().enumerate().filter(|(peer, _)| tickets[*peer].is_none());
            let awaited = Vec::from_iter(
                awaited.filter_map(|(peer, stream)| Some((peer, stream.as_deref()?))),
            );
            let Some(&(first_awaited, _)) = awaited.first() else {
                return Ok(tickets.into_iter().flatten().collect());
            };
            let mut polled = Vec::from_iter(
                awaited.iter().map(|(_, stream)| PollFd::new(*stream, PollFlags::IN)),
            );
            if !matches!(poll(&mut polled, Some(&pause)), Ok(1..)) {
                interrupt::check()?;
                if Instant::now() > until {
                    return Err(late(first_awaited));
                }
            }
            for (&(peer, stream), _) in
                awaited.iter().zip(&polled).filter(|(_, it)| !it.revents().is_empty())
            {
                tickets[peer] =
                    Some(receive(stream, until).map_err(|error| match error.kind() {
                        ErrorKind::WouldBlock => late(peer),
                        _ => Error::rank(self.first + peer, "has left the group"),
                    })?);
            }
        }
    }
}

fn call(address: &Address, rank: usize) -> io::Result<UnixStream> {
    let mut stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&address.name)?)?;
    if !is_same_user(&stream) {
        return Err(io::Error::other("its socket is another user's"));
    }
    stream.write_all(&[&[rank as u8][..], &address.secret].concat())?;
    Ok(stream)
}

/// A message is its length and its bytes. One that is too long is cut, and will not parse.
fn send(stream: &UnixStream, bytes: &[u8], descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let bytes = &bytes[..bytes.len().min(MAX_MESSAGE)];
    let message = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        extra.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let mut rest = &message[..];
    while !rest.is_empty() {
        let sent = rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(stream, &[IoSlice::new(rest)], &mut extra, SendFlags::NOSIGNAL)
        })?;
        rest = &rest[sent..];
        extra.clear();
    }
    Ok(())
}

fn receive(mut stream: &UnixStream, until: Instant) -> io::Result<Ticket> {
    let mut length = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = RecvAncillaryBuffer::new(&mut space);
    let read = loop {
        stream
            .set_read_timeout(Some(until.saturating_duration_since(Instant::now()).max(PAUSE)))?;
        let into = &mut [IoSliceMut::new(&mut length)];
        match rustix::net::recvmsg(stream, into, &mut extra, RecvFlags::CMSG_CLOEXEC) {
            Err(rustix::io::Errno::INTR) => {}
            received => break received?.bytes,
        }
    };
    let descriptor = extra.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    stream.read_exact(&mut length[read..])?;
    let mut bytes = vec![0; (u32::from_le_bytes(length) as usize).min(MAX_MESSAGE)];
    stream.read_exact(&mut bytes)?;
    Ok(Ticket { bytes, descriptor })
}
