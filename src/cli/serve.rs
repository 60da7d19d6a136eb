//! `warpsmith serve`.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpListener, ToSocketAddrs},
};

use serde_json::json;

use super::{
    Report,
    options::{CompilerOptions, from_one_to},
};
use crate::{
    check::{Failure, Outcome},
    error::require,
    jit::settings,
    serve::{self, Service},
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where to listen; port 0 takes a free one. Beyond loopback, WARPSMITH_TOKEN must be set.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7433", value_parser = address)]
    listen: SocketAddr,
    /// Compiles that may wait for a worker. Requests for more are refused.
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = from_one_to(65_536))]
    queue: usize,
    #[command(flatten)]
    compilers: CompilerOptions,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let mut addresses = text.to_socket_addrs().map_err(|error| error.to_string())?;
    addresses.next().ok_or("it has no address".into())
}

fn check(arguments: &Arguments, has_token: bool, wants_json: bool) -> crate::Result<()> {
    require!(!wants_json, "--json", "does not apply to serve");
    require!(
        has_token || arguments.listen.ip().is_loopback(),
        "--listen",
        "{} is open to other machines, so a token must be set in WARPSMITH_TOKEN",
        arguments.listen
    );
    Ok(())
}

pub(super) fn run(arguments: &Arguments, wants_json: bool) -> Outcome<Report> {
    let token = settings::token();
    check(arguments, token.is_some(), wants_json)?;
    let (compilers, wanted) = (&arguments.compilers, arguments.listen);
    let service = Service::new(compilers.builder(), token, compilers.jobs(), arguments.queue);
    let served = TcpListener::bind(wanted).and_then(|listener| {
        serve::run(service, listener, |address| {
            let _ = writeln!(io::stdout(), "listening on http://{address}");
        })
    });
    served.map_err(|error| Failure::Wrong(format!("cannot listen on {wanted}: {error}")))?;
    Ok(Report::new([], json!({})))
}
