use crate::{Folder, finish};

const RUN: &str = "run published.json --device interp --data x.safetensors --var n=1";

fn published() -> Folder {
    let folder = Folder::new();
    folder.capture("published.json", r#""weights": {"hub": "owner/model", "file": "model.safetensors"}"#);
    folder.save("x.safetensors", &[("x", &[5.0; 3])]);
    folder
}

#[test]
fn weights_come_from_the_cache_unless_they_are_given() {
    let folder = published();
    folder.uopc("run published.json --var n=1").fails(1, r#"input "x" is missing"#);
    folder.uopc(RUN).fails(1, "owner/model/model.safetensors is not in the cache at");
    assert!(folder.uopc(&format!("{RUN} --data in.safetensors")).succeeds().ends_with("[2.0, 0.0, 0.0]\n"));
    for (cache, scale) in [("hf/hub", 3.0), ("elsewhere", 4.0)] {
        folder.write(&format!("{cache}/models--owner--model/refs/main"), "abc\n");
        folder.save(&format!("{cache}/models--owner--model/snapshots/abc/model.safetensors"), &[("scale", &[scale])]);
    }
    assert!(folder.uopc(RUN).succeeds().ends_with("[15.0, 0.0, 0.0]\n"));
    assert!(finish(folder.command(RUN).env("HF_HUB_CACHE", "elsewhere")).succeeds().ends_with("[20.0, 0.0, 0.0]\n"));
}

#[cfg(feature = "hub")]
mod downloads {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;
    use crate::Finished;

    /// Runs against a hub that gives these answers in turn, each a head and a body, and then goes away.
    fn run_online(folder: &Folder, answers: Vec<(String, Vec<u8>)>) -> Finished {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut command = folder.command(RUN);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", format!("http://{}/", server.local_addr().unwrap()));
        for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        std::thread::spawn(move || {
            for ((head, body), stream) in answers.into_iter().zip(server.incoming()) {
                let mut stream = stream.unwrap();
                let request: Vec<_> =
                    BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                assert!(request[0].ends_with("/model/resolve/main/model.safetensors HTTP/1.1"));
                let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
                stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
            }
        });
        finish(&mut command)
    }

    fn found(size: usize, etag: &str) -> (String, Vec<u8>) {
        (format!("200 OK\r\nX-Repo-Commit: abc\r\nX-Linked-Size: {size}\r\nETag: \"{etag}\""), Vec::new())
    }

    #[test]
    fn missing_weights_are_downloaded_once() {
        let folder = published();
        let body = std::fs::read(folder.path("in.safetensors")).unwrap();
        let renamed = ("307 Moved\r\nLocation: /renamed/model/resolve/main/model.safetensors".into(), Vec::new());
        let first = run_online(&folder, vec![renamed, found(body.len(), "e"), ("200 OK".into(), body)]);
        assert!(first.errors.starts_with("downloading owner/model/model.safetensors"), "{}", first.errors);
        assert!(first.succeeds().ends_with("[10.0, 0.0, 0.0]\n"));
        assert!(folder.uopc(RUN).succeeds().ends_with("[10.0, 0.0, 0.0]\n"));
    }

    #[test]
    fn a_failed_download_is_named_and_not_kept() {
        let folder = published();
        let body = || ("200 OK".to_owned(), vec![0; 4]);
        for (answers, cause) in [
            (vec![("404 Not Found".into(), Vec::new())], "status code 404"),
            (vec![("200 OK".into(), Vec::new())], "the server names no commit"),
            (vec![found(5, "e"), body()], "4 of 5 bytes arrived"),
            (vec![found(4, &"0".repeat(64)), body()], "its checksum does not match"),
        ] {
            run_online(&folder, answers).fails(1, cause);
            folder.uopc(RUN).fails(1, "is not in the cache");
        }
    }
}
