//! A machine of one's own to run the command on.

use std::{
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// A kernel that compiles in a moment.
pub const PACK: &str = "compile pack";
pub const THREE_KERNELS: &str = r#"format = 1
[[kernel]]
template = "sort"
parameters = { EXPERTS = [8, 16, 32], TOP_K = 2 }
"#;

/// A template that takes minutes to compile.
pub const SLOW_KERNEL: &str = include_str!("../data/slow.cu");

/// A folder with a cache in it, and nothing from the tests' environment.
pub struct Machine {
    folder: tempfile::TempDir,
    variables: Vec<(String, PathBuf)>,
}

impl Machine {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    pub fn without_compiler(self) -> Self {
        self.with("WARPSMITH_NVRTC", "/nonexistent")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), contents).unwrap();
        self
    }

    /// Every file of its cache.
    pub fn cached_files(&self) -> Vec<PathBuf> {
        files_under(&self.path("cache"))
    }

    /// `@` stands for the project's folder.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_warpsmith"));
        command
            .args(line.split_whitespace().map(|word| word.replace('@', env!("CARGO_MANIFEST_DIR"))))
            .current_dir(&self.folder)
            .env_clear()
            .env("WARPSMITH_CACHE_DIR", self.path("cache"))
            .envs(self.variables.iter().cloned())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn run(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        json_of(&self.run(&format!("{line} --json")))
    }

    #[track_caller]
    pub fn assert_fails(&self, line: &str, status: i32, part: &str) {
        let output = self.run(line);
        let errors = text(&output.stderr);
        assert!(
            output.status.code() == Some(status) && errors.contains(part),
            "{line}: {output:?}"
        );
    }

    /// Makes a bundle of [`THREE_KERNELS`].
    pub fn bundle(&self) -> PathBuf {
        self.write("three.toml", THREE_KERNELS).json("prewarm three.toml --bundle three.bundle");
        self.path("three.bundle")
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|item| item.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[track_caller]
pub fn json_of(output: &Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The limit only keeps a broken test from hanging.
#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(120), "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

/// The state and the parent of a process.
fn status(process: u32) -> Option<(char, u32)> {
    let line = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = line.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

pub fn is_alive(process: u32) -> bool {
    status(process).is_some_and(|(state, _)| state != 'Z')
}

/// A child that does not outlive its test.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn is_stopped(&self) -> bool {
        status(self.0.id()).is_some_and(|(state, _)| state == 'T')
    }

    /// Its own living children.
    pub fn workers(&self) -> Vec<u32> {
        let all = fs::read_dir("/proc").unwrap().flatten();
        all.filter_map(|item| item.file_name().to_str()?.parse().ok())
            .filter(|&it| {
                status(it).is_some_and(|(state, parent)| parent == self.0.id() && state != 'Z')
            })
            .collect()
    }

    pub fn finish(mut self) -> Output {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        self.0.stdout.take().map(|mut pipe| pipe.read_to_end(&mut stdout));
        self.0.stderr.take().map(|mut pipe| pipe.read_to_end(&mut stderr));
        Output { status: self.0.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// One HTTP request. Gives the status and the body.
pub fn request(address: &str, line: &str, headers: &str, body: &str) -> Option<(u16, Vec<u8>)> {
    let mut socket = TcpStream::connect(address).ok()?;
    let length = body.len();
    let whole = format!("{line} HTTP/1.0\r\nContent-Length: {length}\r\n{headers}\r\n{body}");
    socket.write_all(whole.as_bytes()).ok()?;
    let mut answer = Vec::new();
    // A server that refuses a body unread resets the connection after its answer.
    let _ = socket.read_to_end(&mut answer);
    let end = answer.windows(4).position(|four| four == b"\r\n\r\n")?;
    Some((text(&answer[9..12]).parse().ok()?, answer.split_off(end + 4)))
}

/// `warpsmith serve` on a free port of loopback.
pub struct Server {
    pub process: Running,
    pub address: String,
    pub machine: Machine,
}

impl Server {
    pub fn start(machine: Machine, options: &str) -> Self {
        let line = format!("serve --listen 127.0.0.1:0 {options}");
        let mut process = Running::start(machine.command(&line).stderr(Stdio::inherit()));
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let address = line.trim().strip_prefix("listening on http://").unwrap().into();
        Self { process, address, machine }
    }

    pub fn client(&self) -> Machine {
        Machine::new().with("WARPSMITH_REMOTE", format!("http://{}", self.address))
    }

    pub fn get(&self, path: &str) -> (u16, Vec<u8>) {
        request(&self.address, &format!("GET {path}"), "", "").unwrap()
    }

    pub fn post(&self, body: &str) -> (u16, Vec<u8>) {
        request(&self.address, "POST /v1/kernels", "Content-Type: application/json\r\n", body)
            .unwrap()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (page, start) = (text(&self.get("/metrics").1), format!("warpsmith_{name} "));
        page.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }
}

/// A built-in template to pass off as a user's. Embedding it would tie the build to templates/.
pub fn pack_template() -> String {
    fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/templates/gemm/pack.cu")).unwrap()
}
