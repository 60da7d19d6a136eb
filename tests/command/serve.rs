//! The server.

use std::{io::Write, net::TcpStream, thread};

use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    Machine, PACK, Running, Server, json_of, pack_template, request, signal, text, wait_until,
};

fn sort(experts: usize) -> String {
    let parameters = json!({ "EXPERTS": experts, "TOP_K": 1 });
    json!({ "template": "sort", "target": "sm_90a", "parameters": parameters }).to_string()
}

/// A server with one worker, which has been stopped, and that worker.
fn stalled(options: &str) -> (Server, u32) {
    let server = Server::start(Machine::new(), &format!("--jobs 1 {options}"));
    assert_eq!(server.post(&sort(1)).0, 200);
    let worker = server.process.workers()[0];
    signal(worker, Signal::STOP);
    (server, worker)
}

#[test]
fn sixty_four_clients_get_their_kernels_from_one_compile_for_each_key() {
    let server = Server::start(Machine::new(), "");
    let machines: Vec<_> = (0..64).map(|_| server.client().without_compiler()).collect();
    let line = |index: usize| {
        format!("compile sort --set EXPERTS={} TOP_K=1 --emit binary", 1 + index % 8)
    };
    let start = |(index, machine): (usize, &Machine)| {
        Running::start(&mut machine.command(&(line(index) + " --json")))
    };
    let clients: Vec<_> = machines.iter().enumerate().map(start).collect();
    let outputs: Vec<_> = clients.into_iter().map(Running::finish).collect();
    for (index, output) in outputs.iter().enumerate() {
        assert_eq!(text(&output.stderr), "");
        assert_eq!(json_of(output)["binary"], json_of(&outputs[index % 8])["binary"]);
    }
    assert_eq!(server.metric("compiles_total"), 8.0);
    assert_eq!(server.metric("requests_total{status=\"200\"}"), 64.0);
    assert_eq!(Machine::new().json(&line(0))["binary"], json_of(&outputs[0])["binary"]);

    // A client keeps what it has fetched.
    drop(server);
    assert_eq!(machines[0].json(&line(0))["cached"], true);
}

#[test]
fn a_worker_killed_in_a_compile_or_at_rest_costs_no_request() {
    let (server, worker) = stalled("");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| server.post(&sort(2)).0);
        wait_until(|| server.metric("queue_depth") == 1.0);
        signal(worker, Signal::KILL);
        assert_eq!(waiting.join().unwrap(), 200);
    });
    signal(server.process.workers()[0], Signal::KILL);
    assert_eq!(server.post(&sort(3)).0, 200);
    assert_eq!(server.metric("workers_lost_total"), 2.0);
}

#[test]
fn a_worker_that_hangs_is_ended_at_the_deadline() {
    let (server, worker) = stalled("--deadline 5");
    let (status, body) = server.post(&sort(2));
    assert!(status == 500 && text(&body).contains("deadline"));
    assert!(!server.process.workers().contains(&worker));
    assert_eq!(server.post(&sort(2)).0, 200);
}

#[test]
fn a_full_queue_refuses_new_work_but_merges_equal_requests_and_serves_hits() {
    let (server, worker) = stalled("--queue 1");
    thread::scope(|scope| {
        let server = &server;
        let waiting = [2, 3, 2, 3].map(|experts| scope.spawn(move || server.post(&sort(experts))));
        wait_until(|| server.metric("merged_total") == 2.0);
        assert_eq!([4, 1].map(|experts| server.post(&sort(experts)).0), [503, 200]);
        assert_eq!(server.client().json(PACK)["cached"], false);
        signal(worker, Signal::CONT);
        let [first, second, third, fourth] = waiting.map(|thread| thread.join().unwrap());
        assert!(first.0 == 200 && second.0 == 200 && first == third && second == fourth);
    });
    assert_eq!(server.metric("compiles_total"), 3.0);
}

#[test]
fn a_signal_lets_the_requests_in_hand_finish() {
    let (server, worker) = stalled("");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| server.post(&sort(2)).0);
        wait_until(|| server.metric("queue_depth") == 1.0);
        signal(server.process.0.id(), Signal::TERM);
        wait_until(|| TcpStream::connect(&server.address).is_err());
        signal(worker, Signal::CONT);
        assert_eq!(waiting.join().unwrap(), 200);
    });
    assert!(server.process.finish().status.success());
}

#[test]
fn bad_requests_are_refused_by_cause_and_compile_nothing() {
    let server = Server::start(Machine::new(), "");
    let with = |from: &str, to: &str| sort(8).replace(from, to);
    let adding = |more: &str| with("\"target\"", &format!("{more}, \"target\""));
    for (body, status, part) in [
        ("{".into(), 400, "EOF"),
        (" ".repeat(9000), 413, "length limit"),
        (with("8", &"[".repeat(2000)), 400, "recursion limit"),
        (with("\"sort\"", "\"../templates/moe/sort.cu\""), 422, "must be gemm"),
        (with("sm_90a", "sm_75"), 422, "must be sm_90a"),
        (with("8", "99999999"), 422, "up to 1024"),
        (with("8", "\"1; #include </etc/passwd>\""), 422, "parameter EXPERTS must be"),
        (adding("\"source\": \"int x;\""), 422, "unknown field"),
        (adding(&format!("\"id\": \"{}\"", "0".repeat(64))), 409, "other templates"),
        (adding("\"driver\": 11000"), 422, "too new for this driver"),
    ] {
        let (got, message) = server.post(&body);
        assert!(got == status && text(&message).contains(part), "{got}: {}", text(&message));
    }
    assert_eq!(server.get("/v1/kernels/..%2F..%2Ftally").0, 400);
    assert_eq!(server.get(&format!("/v1/kernels/{}", "0".repeat(64))).0, 404);
    assert_eq!((server.get("/health").0, server.metric("compiles_total")), (200, 0.0));
}

#[test]
fn a_users_template_is_asked_for_by_id_and_never_compiled_by_the_server() {
    let server = Server::start(Machine::new(), "");
    let (source, line) = (&pack_template(), "compile own.cu");
    let client = server.client().without_compiler();
    client.write("own.cu", source).assert_fails(line, 1, "pip install");
    server.machine.write("own.cu", source).json(line);
    assert_eq!(client.json(line)["cached"], true);
}

#[test]
fn beyond_loopback_there_must_be_a_token_and_only_health_needs_none() {
    Machine::new().assert_fails("serve --listen 0.0.0.0:0", 2, "WARPSMITH_TOKEN");
    let server = Server::start(Machine::new().with("WARPSMITH_TOKEN", "secret"), "");
    assert_eq!(
        [server.get("/health").0, server.get("/metrics").0, server.post(&sort(1)).0],
        [200, 401, 401]
    );
    let scrape = request(&server.address, "GET /metrics", "Authorization: bearer secret\r\n", "");
    assert_eq!(scrape.unwrap().0, 200);

    let client = |token| server.client().without_compiler().with("WARPSMITH_TOKEN", token);
    client("secre").assert_fails(PACK, 1, "401");
    assert_eq!(client("secret").json(PACK)["cached"], true);
}

#[test]
fn connections_without_the_token_make_way() {
    let server = Server::start(Machine::new().with("WARPSMITH_TOKEN", "secret"), "");
    let ask = |socket: &mut TcpStream| socket.write_all(b"GET /health HTTP/1.1\r\n\r\n");
    let mut idlers = Vec::from_iter((0..512).map(|_| TcpStream::connect(&server.address).unwrap()));
    let client = server.client().without_compiler().with("WARPSMITH_TOKEN", "secret");
    let mut fetch = Running::start(&mut client.command("compile pack --json"));
    // They keep talking, so that no time-out frees a place.
    wait_until(|| {
        idlers.retain_mut(|socket| ask(socket).is_ok());
        thread::sleep(std::time::Duration::from_millis(200));
        fetch.0.try_wait().unwrap().is_some()
    });
    assert_eq!(json_of(&fetch.finish())["cached"], true);
}

#[test]
fn the_work_of_clients_that_have_left_is_dropped() {
    let (server, worker) = stalled("--deadline 1000");
    let ask = |experts| {
        let (mut socket, body) = (TcpStream::connect(&server.address).unwrap(), sort(experts));
        let head = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        write!(socket, "POST /v1/kernels HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
        wait_until(|| server.metric("queue_depth") == experts as f64 - 1.0);
        socket
    };
    let mut clients = Vec::from_iter((2..8).map(ask));
    clients.truncate(1);
    wait_until(|| server.metric("queue_depth") == 1.0);
    // The one that runs goes on until it holds another up.
    clients.clear();
    assert_eq!(server.post(&sort(9)).0, 200);
    assert!(!server.process.workers().contains(&worker));
    assert_eq!([server.metric("compiles_total"), server.metric("workers_lost_total")], [2.0, 0.0]);
}

#[test]
fn a_variant_that_passed_its_deadline_is_not_tried_again() {
    let server = Server::start(Machine::new(), "--deadline 0.01");
    for part in ["deadline", "not tried again"] {
        let (status, body) = server.post(&sort(2));
        assert!(status == 500 && text(&body).contains(part), "{}", text(&body));
    }
    assert_eq!(server.metric("workers_lost_total"), 1.0);
}
