//! Downloads, from a hub that each test serves.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use crate::weights::{RUN, published};
use crate::{Folder, finish};

const RIGHT: &str = "[10.0, 0.0, 0.0]\n";

#[derive(Clone)]
struct Request {
    is_head: bool,
    path: String,
    token: Option<String>,
    /// The first byte that is wanted.
    first: usize,
}

impl Request {
    /// The next request. One for a tunnel is granted, so a server is also a proxy for itself.
    fn read(mut stream: &TcpStream) -> Self {
        let lines = BufReader::new(stream).lines().map(Result::unwrap);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        if lines[0].starts_with("CONNECT") {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            return Self::read(stream);
        }
        let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
        Self {
            is_head: lines[0].starts_with("HEAD"),
            path: lines[0].split(' ').nth(1).unwrap().into(),
            token: header("authorization: Bearer ").map(Into::into),
            first: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        }
    }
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
                let (request, mut requests) = (Request::read(&stream), requests.lock().unwrap());
                match answer(&request, &requests) {
                    Some((head, body)) => {
                        let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n");
                        _ = stream.write_all(&[head.as_bytes(), if request.is_head { &[] } else { &body }].concat());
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

    /// The first byte of each body that was asked for.
    fn starts(&self) -> Vec<usize> {
        self.requests().iter().filter(|request| !request.is_head).map(|request| request.first).collect()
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
    let (status, body) = (if request.first > 0 { "206 Part" } else { "200 OK" }, &file[request.first..]);
    Some((format!("{status}\r\nX-Repo-Commit: abc\r\nETag: \"{tag}\"\r\nContent-Length: {}", body.len()), body.into()))
}

/// The connection ends after this many bytes of the body.
fn cut(answer: Answer, bytes: usize) -> Answer {
    answer.map(|(head, body)| (head, body.into_iter().take(bytes).collect()))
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
    let other_host = storage.address.replace("127.0.0.1", "localhost");
    let stored = format!("302 Found\r\nX-Repo-Commit: abc\r\nX-Linked-Etag: \"{tag}\"\r\nLocation: {other_host}/f");
    let hub = Server::start(move |request, _| match &*request.path {
        "/owner/model/resolve/main/model.safetensors" => status("307 Moved\r\nLocation: /renamed"),
        "/renamed" => status(&stored),
        _ => status("404 Not Found"),
    });
    let first = finish(hub.command(&folder, RUN).env("HF_TOKEN", "hf_secret"));
    assert!(first.errors.starts_with("downloading owner/model/model.safetensors"), "{}", first.errors);
    assert!(first.succeeds().ends_with(RIGHT));
    assert!(hub.requests().iter().all(|request| request.token.is_some()));
    assert_eq!(storage.requests().pop().unwrap().token, None);
    assert!(folder.uopc(RUN).succeeds().ends_with(RIGHT));
}

#[test]
fn a_failed_download_is_named_and_not_kept() {
    type Serve = fn(&Request) -> Answer;
    let cases: [(Serve, &str); 7] = [
        (|_| status("404 Not Found"), "the server answered 404 Not Found; check the name"),
        (|_| status("503 Busy"), "503 Service Unavailable, after 5 attempts"),
        (|_| status("200 OK"), "the server names no commit"),
        (|_| status("307 Moved\r\nLocation: /again"), "the server redirects without end"),
        (|request| tagged_part(request, &[0; 4], &"0".repeat(64)), "its checksum does not match"),
        (|_| Some(("200 OK\r\nX-Repo-Commit: abc\r\nX-Linked-Size: 5".into(), vec![0; 4])), "4 of 5 bytes arrived"),
        (|_| None, "the server was silent"),
    ];
    // Most of their time is spent waiting.
    std::thread::scope(|scope| {
        for (serve, cause) in cases {
            scope.spawn(move || {
                let (folder, hub) = (published(), Server::start(move |request, _| serve(request)));
                finish(hub.command(&folder, RUN).env("HF_HUB_DOWNLOAD_TIMEOUT", "1")).fails(1, cause);
                folder.uopc(RUN).fails(1, "is not in the cache");
            });
        }
    });
}

#[test]
fn attempts_go_on_from_where_the_last_one_ended() {
    let folder = published();
    let file = folder.read("in.safetensors");
    let starts: Vec<_> = (0..file.len()).step_by(20).collect();
    let hub = Server::start(move |request, earlier| match earlier.len() {
        0 => status("503 Busy"),
        _ => cut(part(request, &file), 20),
    });
    assert!(finish(&mut hub.command(&folder, RUN)).succeeds().ends_with(RIGHT));
    assert_eq!(hub.starts(), starts);
}

#[test]
fn a_later_run_resumes_a_download_or_starts_over_where_the_server_sends_no_parts() {
    for sends_parts in [true, false] {
        let folder = published();
        let [file, copy] = [(); 2].map(|()| folder.read("in.safetensors"));
        let broken = Server::start(move |request, earlier| match earlier.len() {
            0 | 1 => cut(part(request, &copy), 50),
            _ => status("400 Bad"),
        });
        finish(&mut broken.command(&folder, RUN)).fails(1, "400");
        folder.uopc(RUN).fails(1, "is not in the cache");
        let hub = Server::start(move |request, _| {
            part(&Request { first: if sends_parts { request.first } else { 0 }, ..request.clone() }, &file)
        });
        assert!(finish(&mut hub.command(&folder, RUN)).succeeds().ends_with(RIGHT));
        assert_eq!(hub.starts(), [50]);
    }
}

#[test]
fn runs_side_by_side_share_one_download() {
    let folder = published();
    let file = folder.read("in.safetensors");
    let hub = Server::start(move |request, _| part(request, &file));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(finish(&mut hub.command(&folder, RUN)).succeeds().ends_with(RIGHT)));
        }
    });
    assert_eq!(hub.starts(), [0]);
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
    run("unread", "HF_TOKEN", "").fails(1, "401 Unauthorized");
    run("hf/token", "HF_TOKEN", "old_secret").fails(1, "that HF_TOKEN may read it");
    run("unread", "HF_TOKEN", "hf_secret\nsecret").fails(1, "the Hugging Face token holds a control character");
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
