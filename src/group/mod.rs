//! Ranks that work together: how they meet, agree, share memory and learn of failures.

#[cfg(feature = "cli")]
pub(crate) mod launcher;
mod memory;
mod mesh;
#[cfg(test)]
mod tests;

use std::{
    fmt, fs,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub(crate) use self::memory::{Located, Region};
use self::{
    memory::Registry,
    mesh::{Address, Mesh},
};
use crate::{
    Device, Error, Result,
    device::{
        RawView,
        sharing::{Link, MAX_RANKS, Mapping, Ticket},
    },
    error::require,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How long a rank waits for the others.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    call: Duration,
    set_up: Duration,
}

impl Default for Deadlines {
    fn default() -> Self {
        Self { call: Duration::from_secs(30), set_up: Duration::from_secs(600) }
    }
}

impl Deadlines {
    /// For each wait of a kernel: from a millisecond to a day, and 30 s by default.
    #[must_use]
    pub fn call(self, call: Duration) -> Self {
        Self { call, ..self }
    }

    /// For each wait of the host, during which others may be compiling: 600 s by default.
    #[must_use]
    pub fn set_up(self, set_up: Duration) -> Self {
        Self { set_up, ..self }
    }

    fn validate(self) -> Result<()> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(86_400);
        [self.call, self.set_up].into_iter().try_for_each(|deadline| {
            require!(
                allowed.contains(&deadline),
                "deadline",
                "must be from a millisecond to a day, not {deadline:?}"
            );
            Ok(())
        })
    }
}

/// One rank's part in a group of 1 to 16 on one machine. Ranks may share a GPU.
///
/// Whatever is made from a group, all its ranks make together and in the same order.
#[derive(Clone)]
pub struct Group(Arc<Member>);

struct Member {
    device: Device,
    rank: usize,
    /// By rank.
    links: Vec<Link>,
    deadline: Duration,
    mesh: Mutex<Mesh>,
    /// Where kernels say why they gave up. signal.cuh has the format.
    status: Mapping,
    regions: Mutex<Registry>,
}

/// What the caller's all-gather carries.
#[derive(Serialize, Deserialize)]
struct Hello {
    version: String,
    machine: String,
    address: Address,
}

/// What a rank says of its device.
#[derive(Serialize, Deserialize)]
struct Introduction {
    version: String,
    target: String,
    link: Link,
}

impl Introduction {
    fn of(device: &Device) -> Result<Self> {
        let facts = device.facts();
        let target = format!("{} with {} SMs", facts.platform.target, facts.sms);
        Ok(Self { version: VERSION.into(), target, link: device.backend().link()? })
    }
}

impl Group {
    /// Forms a group of the processes that call this. `all_gather` is called once, and must give
    /// every rank's bytes in the order of the ranks. The bytes hold a secret.
    pub fn new(
        device: &Device,
        deadlines: Deadlines,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        deadlines.validate()?;
        let address = Address::random()?;
        let listener = address.listen()?;
        let own = to_json(&Hello { version: VERSION.into(), machine: machine(), address });
        let gathered = all_gather(&own)?;
        check_size(gathered.len())?;
        let rank = gathered.iter().position(|bytes| *bytes == own);
        let rank = rank.ok_or_else(|| Error::argument("all_gather", "lost this rank's bytes"))?;
        let hellos = gathered.iter().enumerate().map(|(rank, bytes)| parse::<Hello>(rank, bytes));
        let hellos = hellos.collect::<Result<Vec<_>>>()?;
        require_equal("version", hellos.iter().map(|hello| &hello.version))?;
        if let Some(far) = hellos.iter().position(|hello| hello.machine != hellos[0].machine) {
            return Err(Error::rank(
                far,
                "is not on rank 0's machine, or not in its network namespace",
            ));
        }
        let addresses: Vec<_> = hellos.into_iter().map(|hello| hello.address).collect();
        let mesh = Mesh::connect(&listener, rank, &addresses, true, deadlines.set_up)?;
        Self::over(mesh, device, rank, deadlines)
    }

    /// A rank for each of `devices`, which may repeat. Give each rank a thread and a stream.
    pub fn of_threads(devices: &[Device], deadlines: Deadlines) -> Result<Vec<Self>> {
        deadlines.validate()?;
        check_size(devices.len())?;
        let all = devices.iter().map(Introduction::of).collect::<Result<Vec<_>>>()?;
        let meshes = Mesh::of_pairs(devices.len(), deadlines.set_up)?;
        let member = |(rank, mesh)| Self::member(mesh, &devices[rank], rank, &all, deadlines);
        meshes.into_iter().enumerate().map(member).collect()
    }

    fn over(mut mesh: Mesh, device: &Device, rank: usize, deadlines: Deadlines) -> Result<Self> {
        let own = Introduction::of(device).map(|it| (it, None));
        let all: Vec<_> = share(&mut mesh, "joining", own)?.into_iter().map(|it| it.0).collect();
        Self::member(mesh, device, rank, &all, deadlines)
    }

    fn member(
        mesh: Mesh,
        device: &Device,
        rank: usize,
        all: &[Introduction],
        deadlines: Deadlines,
    ) -> Result<Self> {
        require_equal("version", all.iter().map(|it| &it.version))?;
        require_equal("GPU", all.iter().map(|it| &it.target))?;
        require_equal("page size", all.iter().map(|it| it.link.page_bytes))?;
        let group = Self(Arc::new(Member {
            device: device.clone(),
            rank,
            links: all.iter().map(|it| it.link.clone()).collect(),
            deadline: deadlines.call,
            mesh: Mutex::new(mesh),
            status: device.backend().host_word()?,
            regions: Mutex::default(),
        }));
        group.forget_failure();
        Ok(group)
    }

    /// This rank's number, from zero.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.links.len()
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Gives the error that made a kernel give up, if one has. It does not wait for the device, so
    /// call it after waiting for results and before trusting them. Every op starts with it.
    pub fn check(&self) -> Result<()> {
        let [culprit, reporter, cause, ..] = self.status().load(Ordering::Relaxed).to_le_bytes();
        let what = match cause {
            0 => return Ok(()),
            1 => format!("kept rank {reporter} waiting past its deadline, and is dead or stalled"),
            2 => format!("made another call than rank {reporter}, or gave it other tensors"),
            3 => "brought more tokens than max_tokens".into(),
            _ => "was sent more rows than its capacity".into(),
        };
        Err(Error::rank(culprit.into(), what))
    }

    fn status(&self) -> &AtomicU64 {
        // SAFETY: the word is aligned host memory that lives as long as `self`, and kernels write
        // it whole.
        unsafe { AtomicU64::from_ptr(self.0.status.address as *mut u64) }
    }

    /// Only for a failed trial, whose op then resets its signals on every rank.
    pub(crate) fn forget_failure(&self) {
        self.status().store(0, Ordering::Relaxed);
    }

    pub(crate) fn status_view(&self) -> RawView {
        RawView { address: self.0.status.address, strides: [0; 3], span: 8 }
    }

    pub(crate) fn deadline(&self) -> Duration {
        self.0.deadline
    }

    /// The most ranks that any one GPU has.
    pub(crate) fn sharers(&self) -> usize {
        let gpus = || self.0.links.iter().filter_map(|link| link.gpu.as_ref());
        gpus().map(|gpu| gpus().filter(|other| *other == gpu).count()).max().unwrap_or(1)
    }

    /// The multiprocessors that each rank can count on.
    pub(crate) fn sms(&self) -> usize {
        (self.device().facts().sms / self.sharers()).max(1)
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.0.links[0].page_bytes
    }

    pub(crate) fn has_multicast(&self) -> bool {
        self.size() > 1 && self.sharers() == 1 && self.0.links.iter().all(|it| it.has_multicast)
    }

    /// Every rank's value, once all have come to the `step`. If one has failed, so do all.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let all = self.share_with_descriptor(step, own.map(|value| (value, None)))?;
        Ok(all.into_iter().map(|(value, _)| value).collect())
    }

    fn share_with_descriptor<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        own: Result<(T, Option<OwnedFd>)>,
    ) -> Result<Vec<(T, Option<OwnedFd>)>> {
        share(&mut self.0.mesh.lock().unwrap_or_else(PoisonError::into_inner), step, own)
    }

    /// Gives `own` back once the `step` has succeeded on every rank.
    pub(crate) fn together<T>(&self, step: &str, own: Result<T>) -> Result<T> {
        self.share(step, own.as_ref().map(|_| ()).map_err(Error::clone))?;
        own
    }

    /// Refuses all ranks unless they give the same value under each name.
    pub(crate) fn agree(&self, step: &str, terms: &[(&str, String)]) -> Result<()> {
        let all = self.share(step, Ok(terms.iter().map(|it| it.1.clone()).collect::<Vec<_>>()))?;
        terms.iter().enumerate().try_for_each(|(index, (name, _))| {
            require_equal(
                name,
                all.iter().map(|values| values.get(index).map_or("", String::as_str)),
            )
        })
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {} on {})", self.rank(), self.size(), self.device())
    }
}

fn share<T: Serialize + DeserializeOwned>(
    mesh: &mut Mesh,
    step: &str,
    own: Result<(T, Option<OwnedFd>)>,
) -> Result<Vec<(T, Option<OwnedFd>)>> {
    let (said, descriptor, failure) = match own {
        Ok((value, descriptor)) => (Ok(value), descriptor, None),
        Err(error) => (Err(format!("{:.2000}", error.to_string())), None, Some(error)),
    };
    let all = mesh.exchange(Ticket { bytes: to_json(&(step, said)), descriptor });
    let all = failure.map_or(all, Err)?;
    let said = |(rank, it): (usize, &Ticket)| parse(rank, &it.bytes);
    let said: Vec<(String, Result<serde_json::Value, String>)> =
        all.iter().enumerate().map(said).collect::<Result<_>>()?;
    require_equal("step of set-up", said.iter().map(|(step, _)| step))?;
    let value = |(rank, ((_, said), ticket)): (usize, (_, Ticket))| match said {
        Ok(value) => Ok((parse(rank, &to_json(&value))?, ticket.descriptor)),
        Err(why) => Err(Error::rank(rank, format!("failed at {step}: {why}"))),
    };
    said.into_iter().zip(all).enumerate().map(value).collect()
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn parse<T: DeserializeOwned>(rank: usize, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|_| Error::rank(rank, "cannot be understood; it may run another version"))
}

/// Every rank gets the same error, which blames the first that differs from rank 0.
fn require_equal<T: PartialEq + fmt::Display>(
    name: &str,
    mut values: impl Iterator<Item = T>,
) -> Result<()> {
    let Some(first) = values.next() else { return Ok(()) };
    match (1..).zip(values).find(|(_, value)| *value != first) {
        Some((rank, value)) => Err(Error::rank(
            rank,
            format!("differs from rank 0 in its {name}: {value}, not {first}"),
        )),
        None => Ok(()),
    }
}

fn check_size(ranks: usize) -> Result<()> {
    require!((1..=MAX_RANKS).contains(&ranks), "ranks", "must be 1 to {MAX_RANKS}, not {ranks}");
    Ok(())
}

/// The same for processes that can reach each other's sockets.
fn machine() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/net").unwrap_or_default().display())
}
