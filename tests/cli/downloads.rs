//! Downloads, from a hub that each test serves.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use crate::weights::{RUN, published};
use crate::{Folder, finish};

const RIGHT: &str = "[10.0, 0.0, 0.0]\n";

#[derive(Clone)]
struct Request {
    path: String,
    token: Option<String>,
    first: usize,
    last: usize,
}

/// A status with any headers, and a body. With `None` the server says nothing.
type Answer = Option<(String, Vec<u8>)>;

struct Server {
    address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `answer` is also given the requests that came before.
    fn start(answer: impl Fn(&Request, &[Request]) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
                let Some((first, last)) = header("range: bytes=").and_then(|range| range.split_once('-')) else {
                    continue;
                };
                let request = Request {
                    path: lines[0].split(' ').nth(1).unwrap().into(),
                    token: header("authorization: Bearer ").map(Into::into),
                    first: first.parse().unwrap(),
                    last: last.parse().unwrap(),
                };
                let mut requests = requests.lock().unwrap();
                match answer(&request, &requests) {
                    Some((head, body)) => {
                        let length = body.len();
                        let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n");
                        _ = stream.write_all(&[head.as_bytes(), &body].concat());
                    }
                    None => unanswered.push(stream),
                }
                requests.push(request);
            }
        });
        server
    }

    fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    fn command(&self, folder: &Folder, line: &str) -> Command {
        let mut command = folder.command(line);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", format!("{}/", self.address));
        for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        command
    }
}

fn status(head: &str) -> Answer {
    Some((head.into(), Vec::new()))
}

fn checksum(file: &[u8]) -> String {
    Sha256::digest(file).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn tagged_part(request: &Request, file: &[u8], tag: &str) -> Answer {
    let (first, last, size) = (request.first, request.last.min(file.len() - 1), file.len());
    let head =
        format!("206 Part\r\nX-Repo-Commit: abc\r\nETag: \"{tag}\"\r\nContent-Range: bytes {first}-{last}/{size}");
    Some((head, file[first..=last].to_vec()))
}

fn part(request: &Request, file: &[u8]) -> Answer {
    tagged_part(request, file, &checksum(file))
}

#[test]
fn missing_weights_are_downloaded_once_through_redirects() {
    let folder = published();
    let file = folder.read("in.safetensors");
    let tag = checksum(&file);
    let storage = Server::start(move |request, _| part(request, &file));
    let stored =
        format!("302 Found\r\nX-Repo-Commit: abc\r\nX-Linked-Etag: \"{tag}\"\r\nLocation: {}/f", storage.address);
    let hub = Server::start(move |request, _| match &*request.path {
        "/owner/model/resolve/main/model.safetensors" => status("307 Moved\r\nLocation: /renamed"),
        "/renamed" => status(&stored),
        _ => status("404 Not Found"),
    });
    let first = finish(hub.command(&folder, RUN).env("HF_TOKEN", "hf_secret"));
    assert!(first.errors.starts_with("downloading owner/model/model.safetensors"), "{}", first.errors);
    assert!(first.succeeds().ends_with(RIGHT));
    assert!(storage.requests().iter().all(|request| request.token.is_none()));
    assert!(folder.uopc(RUN).succeeds().ends_with(RIGHT));
}

#[test]
fn a_failed_download_is_named_and_not_kept() {
    type Serve = fn(&Request) -> Answer;
    let cases: [(Serve, &str); 6] = [
        (|_| status("404 Not Found"), "the server answered 404 Not Found; check the name"),
        (|_| status("503 Busy"), "503 Service Unavailable, after 4 attempts"),
        (|_| status("200 OK\r\nETag: e"), "x-repo-commit is missing"),
        (|request| tagged_part(request, &[0; 4], &"0".repeat(64)), "its checksum does not match"),
        (|request| tagged_part(request, &[0; 5], "e").map(|(head, _)| (head, vec![0; 4])), "4 of 5 bytes arrived"),
        (|request| (request.last == 0).then(|| part(request, &[0; 4]))?, "the server was silent for 1s"),
    ];
    for (serve, cause) in cases {
        let (folder, hub) = (published(), Server::start(move |request, _| serve(request)));
        finish(hub.command(&folder, RUN).env("HF_HUB_DOWNLOAD_TIMEOUT", "1")).fails(1, cause);
        folder.uopc(RUN).fails(1, "is not in the cache");
    }
}

#[test]
fn a_passing_failure_is_tried_again() {
    let folder = published();
    let file = folder.read("in.safetensors");
    let hub = Server::start(move |request, earlier| match earlier.len() {
        0 => status("503 Busy"),
        2 => status("garbage"),
        _ => part(request, &file),
    });
    assert!(finish(&mut hub.command(&folder, RUN)).succeeds().ends_with(RIGHT));
}

#[test]
fn a_later_run_resumes_a_download() {
    // hf-hub keeps whole parts of this size.
    const PART: usize = 10_000_000;
    let folder = published();
    folder.save("large.safetensors", &[("padding", &vec![1.0; PART / 4]), ("scale", &[2.0])]);
    let file = folder.read("large.safetensors");
    let (copy, tag, same_tag) = (file.clone(), checksum(&file), checksum(&file));
    let broken = Server::start(move |request, earlier| match earlier.len() {
        0..=2 if request.first < PART => tagged_part(request, &copy, &tag),
        0..=2 => None,
        _ => status("400 Gone away"),
    });
    finish(broken.command(&folder, RUN).env("HF_HUB_DOWNLOAD_TIMEOUT", "3")).fails(1, "400");
    folder.uopc(RUN).fails(1, "is not in the cache");
    let hub = Server::start(move |request, _| tagged_part(request, &file, &same_tag));
    assert!(finish(&mut hub.command(&folder, RUN)).succeeds().ends_with(RIGHT));
    let wanted: Vec<_> =
        hub.requests().iter().filter(|request| request.last > 0).map(|request| request.first).collect();
    assert_eq!(wanted, [PART]);
}

#[test]
fn the_token_opens_a_private_repository_and_is_never_printed() {
    let file = published().read("in.safetensors");
    let hub = Server::start(move |request, _| match request.token.as_deref() {
        Some("hf_secret") => part(request, &file),
        _ => status("401 Unauthorized"),
    });
    let run = |file: &str, variable: &str, value: &str| {
        let folder = published();
        folder.write(file, "hf_secret\n");
        let finished = finish(hub.command(&folder, RUN).env(variable, value));
        assert!(!finished.errors.contains("secret") && !finished.out.contains("secret"), "{}", finished.errors);
        finished
    };
    assert!(run("unread", "HF_TOKEN", "hf_secret\n").succeeds().ends_with(RIGHT));
    assert!(run("mine", "HF_TOKEN_PATH", "mine").succeeds().ends_with(RIGHT));
    assert!(run("hf/token", "HF_HUB_CACHE", "elsewhere").succeeds().ends_with(RIGHT));
    run("unread", "HF_TOKEN", "").fails(1, "set HF_TOKEN if the repository is private");
    run("hf/token", "HF_TOKEN", "old_secret").fails(1, "that the token may read the repository");
    run("unread", "HF_TOKEN", "hf_secret\nsecret").fails(1, "the Hugging Face token holds a space or another");
}

#[test]
fn a_proxy_is_used_unless_no_proxy_names_the_hub() {
    let file = published().read("in.safetensors");
    for (no_proxy, used) in [("", [false, true]), ("127.0.0.1", [true, false])] {
        let servers = [file.clone(), file.clone()].map(|file| Server::start(move |request, _| part(request, &file)));
        let folder = published();
        finish(servers[0].command(&folder, RUN).env("HTTP_PROXY", &servers[1].address).env("NO_PROXY", no_proxy))
            .succeeds();
        assert_eq!(servers.map(|server| !server.requests().is_empty()), used);
    }
}

#[test]
fn an_index_at_a_revision_brings_the_shards_of_its_commit() {
    let folder = published();
    let weights =
        r#""weights": {"hub": "owner/model", "file": "a/model.safetensors.index.json", "revision": "refs/pr/2"}"#;
    folder.capture("published.json", weights);
    let file = folder.read("in.safetensors");
    let hub = Server::start(move |request, _| match request.path.strip_prefix("/owner/model/resolve/") {
        Some("refs%2Fpr%2F2/a/model.safetensors.index.json") => {
            part(request, br#"{"weight_map": {"scale": "1.safetensors"}}"#)
        }
        Some("abc/a/1.safetensors") => part(request, &file),
        _ => status("404 Not Found"),
    });
    assert!(finish(&mut hub.command(&folder, RUN)).succeeds().ends_with(RIGHT));
    assert!(folder.uopc(RUN).succeeds().ends_with(RIGHT));
}
