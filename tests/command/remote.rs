//! Clients of remotes that misbehave, and of one that speaks TLS.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::{Machine, PACK, THREE_KERNELS, json_of, text};

/// Gives its address, and the count of its connections.
fn mock(answer: impl Fn(TcpStream) + Send + Sync + 'static) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, count) = (listener.local_addr().unwrap(), Arc::<AtomicUsize>::default());
    let (answer, counter) = (Arc::new(answer), count.clone());
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            counter.fetch_add(1, Ordering::Relaxed);
            let answer = answer.clone();
            thread::spawn(move || answer(socket));
        }
    });
    (address.to_string(), count)
}

/// Reads a request, and answers it.
fn reply(mut socket: impl Read + Write, status: &str, body: &[u8]) -> std::io::Result<()> {
    let (mut reader, mut line, mut length) = (BufReader::new(&mut socket), String::new(), 0);
    while reader.read_line(&mut line)? > 2 {
        length += line.strip_prefix("content-length: ").map_or(0, |it| it.trim().parse().unwrap());
        line.clear();
    }
    reader.read_exact(&mut vec![0; length])?;
    write!(socket, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len())?;
    socket.write_all(body).and_then(|()| socket.flush())
}

fn replying(status: &'static str, body: Vec<u8>) -> (String, Arc<AtomicUsize>) {
    mock(move |socket| drop(reply(socket, status, &body)))
}

fn entry_of_pack() -> Vec<u8> {
    let machine = Machine::new();
    machine.json(PACK);
    std::fs::read(machine.json("cache ls")["entries"][0]["path"].as_str().unwrap()).unwrap()
}

#[test]
fn a_slow_absent_or_corrupt_remote_costs_one_try_and_one_warning() {
    let other = entry_of_pack();
    let trickle = |mut socket: TcpStream| {
        let _ = socket.read(&mut [0; 4096]);
        let _ = socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
        while socket.write_all(b".").is_ok() {
            thread::sleep(Duration::from_millis(50));
        }
    };
    // Its port is taken, so that no other test can get it, and nothing listens there.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let absent = (taken.local_addr().unwrap().to_string(), Arc::new(AtomicUsize::new(1)));
    for ((address, tries), part) in [
        (absent, "refused"),
        (mock(|mut socket| drop(socket.read_to_end(&mut Vec::new()))), "no answer within 2.0 s"),
        (mock(trickle), "no answer within 2.0 s"),
        (replying("200 OK", other[..other.len() - 1].into()), "its checksum is wrong"),
        (replying("200 OK", other.clone()), "another kernel than the one asked for"),
        (replying("502 Bad Gateway", b"<html>".into()), "502"),
        (replying("302 Found\r\nLocation: /elsewhere", Vec::new()), "302"),
    ] {
        let client = Machine::new()
            .with("WARPSMITH_REMOTE", format!("http://{address}"))
            .with("WARPSMITH_REMOTE_TIMEOUT", "2");
        let output =
            client.write("three.toml", THREE_KERNELS).run("prewarm three.toml --jobs 1 --json");
        assert_eq!(json_of(&output)["compiled"], 3);
        let warnings = text(&output.stderr);
        assert!(warnings.contains(part) && warnings.matches("WARN").count() == 1, "{warnings}");
        assert_eq!(tries.load(Ordering::Relaxed), 1);
    }
}

#[test]
fn https_works_with_a_trusted_certificate_and_not_with_another() {
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let key = own.signing_key.serialize_der().try_into().unwrap();
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
    let config = Arc::new(builder.with_single_cert(vec![own.cert.der().clone()], key).unwrap());
    let entry = entry_of_pack();
    let (address, _) = mock(move |socket| {
        let secure = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
        let _ = reply(secure, "200 OK", &entry);
    });
    for (trusted, is_fetched) in [(own, true), (other, false)] {
        let client = Machine::new()
            .with("WARPSMITH_REMOTE", format!("https://{address}"))
            .with("SSL_CERT_FILE", "trusted.pem");
        assert_eq!(
            client.write("trusted.pem", trusted.cert.pem()).json(PACK)["cached"],
            is_fetched
        );
    }
}

#[test]
fn a_client_that_cannot_compile_outlasts_a_restart() {
    let (entry, asked) = (entry_of_pack(), AtomicUsize::new(0));
    let (address, tries) = mock(move |socket| match asked.fetch_add(1, Ordering::Relaxed) {
        0..3 => drop(socket),
        3 => drop(reply(socket, "502 Bad Gateway", b"<html>")),
        _ => drop(reply(socket, "200 OK", &entry)),
    });
    let client = Machine::new().with("WARPSMITH_REMOTE", format!("http://{address}"));
    assert_eq!(client.with("WARPSMITH_ON_MISS", "error").json(PACK)["cached"], true);
    assert_eq!(tries.load(Ordering::Relaxed), 5);
}

#[test]
fn a_bucket_that_answers_403_for_missing_objects_is_still_read_and_written() {
    let puts = Arc::<AtomicUsize>::default();
    let counter = puts.clone();
    let (address, _) = mock(move |socket| {
        let mut method = [0];
        socket.peek(&mut method).unwrap();
        counter.fetch_add(usize::from(method == *b"P"), Ordering::Relaxed);
        let _ = match &method {
            b"P" => reply(socket, "200 OK\r\nETag: \"1\"", b""),
            _ => reply(socket, "403 Forbidden", b"<Error><Code>AccessDenied</Code></Error>"),
        };
    });
    let client = Machine::new()
        .with("WARPSMITH_REMOTE", "s3://kernels/fleet")
        .with("AWS_ENDPOINT_URL", format!("http://{address}"))
        .with("AWS_ACCESS_KEY_ID", "test")
        .with("AWS_SECRET_ACCESS_KEY", "test-secret");
    let output = client.write("three.toml", THREE_KERNELS).run("prewarm three.toml --json");
    assert_eq!((json_of(&output)["compiled"].as_u64(), puts.load(Ordering::Relaxed)), (Some(3), 3));
    assert_eq!(text(&output.stderr).matches("WARN").count(), 1, "{output:?}");
}
