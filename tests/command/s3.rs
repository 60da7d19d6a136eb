//! A bucket as the remote, on a SeaweedFS that the test starts.

use std::{
    fs::File,
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
};

use serde_json::json;

use crate::support::{
    Machine, PACK, Running, Server, THREE_KERNELS, json_of, request, text, wait_until,
};

struct Store {
    _process: Running,
    _home: Machine,
    endpoint: String,
    filer: String,
}

impl Store {
    fn start() -> Self {
        let home = Machine::new();
        let identity = |name: &str, actions: &[&str]| {
            let keys = json!([{ "accessKey": name, "secretKey": "test-secret" }]);
            json!({ "name": name, "credentials": keys, "actions": actions })
        };
        let identities = [identity("writer", &["Read", "Write"]), identity("reader", &["Read"])];
        home.write("s3.json", json!({ "identities": identities }).to_string());

        let mut command =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.toolchain/s3/bin/weed"));
        command.current_dir(home.path("")).env_clear().env("HOME", home.path("")).args(
            "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=127.0.0.1 -master.telemetry=false
             -master.volumeSizeLimitMB=16 -volume.minFreeSpace=0 -filer.localSocket=filer.sock
             -s3 -s3.config=s3.json -s3.localSocket=s3.sock -s3.port.iceberg=0"
                .split_whitespace(),
        );
        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        for (part, ports) in ["s3", "filer", "master", "volume"].into_iter().zip(ports.chunks(2)) {
            command.arg(format!("-{part}.port={}", ports[0]));
            command.arg(format!("-{part}.port.grpc={}", ports[1]));
        }
        let log = File::create(home.path("log")).unwrap();
        let process = Running::start(command.stdout(Stdio::null()).stderr(log));

        let [endpoint, filer] = [ports[0], ports[2]].map(|port| format!("127.0.0.1:{port}"));
        let store = Self { _process: process, _home: home, endpoint, filer };
        // A `request` would wait two minutes for the S3 port to close the connection.
        wait_until(|| store.overwrite("ready") && TcpStream::connect(&store.endpoint).is_ok());
        store
    }

    /// Behind the back of S3. The first call makes the bucket.
    fn overwrite(&self, key: &str) -> bool {
        let answer = request(&self.filer, &format!("PUT /buckets/kernels/{key}"), "", "rubbish");
        answer.is_some_and(|(status, _)| status == 201)
    }

    fn client(&self, key: &str) -> Machine {
        Machine::new()
            .with("WARPSMITH_REMOTE", "s3://kernels/fleet")
            .with("AWS_ENDPOINT_URL", format!("http://{}", self.endpoint))
            // A store that has just started on a busy machine can take long to answer.
            .with("WARPSMITH_REMOTE_TIMEOUT", "60")
            .with("AWS_ACCESS_KEY_ID", key)
            .with("AWS_SECRET_ACCESS_KEY", "test-secret")
    }
}

#[test]
fn jobs_and_servers_share_kernels_through_a_bucket() {
    let store = Store::start();
    let bare = || store.client("reader").without_compiler();

    // Those who may only read, or nothing, compile for themselves.
    for (key, part) in [("reader", "not being sent"), ("stranger", "doing without the remote")] {
        let output = store.client(key).run("compile pack --json");
        assert!(
            json_of(&output)["cached"] == false && text(&output.stderr).contains(part),
            "{output:?}"
        );
    }

    // What one server has compiled, another does not.
    for compiles in [1.0, 0.0] {
        let server = Server::start(store.client("writer"), "");
        assert_eq!(server.client().without_compiler().json(PACK)["cached"], true);
        assert_eq!(server.metric("compiles_total"), compiles);
    }

    // A damaged object is never used, and the next writer replaces it.
    let made = bare().json(PACK);
    assert!(store.overwrite(&format!(
        "fleet/v1/{}-{}.kernel",
        made["id"].as_str().unwrap(),
        made["min_driver"]
    )));
    bare().assert_fails(PACK, 1, "is damaged");
    assert_eq!(store.client("writer").json(PACK)["cached"], false);
    assert_eq!(bare().json(PACK)["cached"], true);

    // A prewarm also sends what it had already.
    let maker = Machine::new();
    let writer = store.client("writer").with("WARPSMITH_BUNDLES", maker.bundle());
    for machine in [writer, bare()] {
        assert_eq!(
            machine.write("three.toml", THREE_KERNELS).json("prewarm three.toml")["cached"],
            3
        );
    }
}
