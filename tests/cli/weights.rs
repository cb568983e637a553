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
#[test]
fn missing_weights_are_downloaded_once() {
    use std::io::{BufRead, BufReader, Write};

    let folder = published();
    let (server, body) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), std::fs::read(folder.path("in.safetensors")).unwrap());
    let endpoint = format!("http://{}/", server.local_addr().unwrap());
    // One request asks for the size, and one for the bytes.
    std::thread::spawn(move || {
        for mut stream in server.incoming().take(2).map(Result::unwrap) {
            let request: Vec<String> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            assert_eq!(request[0], "GET /owner/model/resolve/main/model.safetensors HTTP/1.1");
            let headers = "HTTP/1.1 206 Partial Content\r\nConnection: close\r\nETag: \"e\"\r\nX-Repo-Commit: abc";
            let sizes = format!("Content-Range: bytes 0-{}/{1}\r\nContent-Length: {1}", body.len() - 1, body.len());
            stream.write_all(&[format!("{headers}\r\n{sizes}\r\n\r\n").as_bytes(), &body].concat()).unwrap();
        }
    });
    let mut online = folder.command(RUN);
    for proxy in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"] {
        online.env_remove(proxy).env_remove(proxy.to_lowercase());
    }
    let first = finish(online.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint));
    assert!(first.errors.starts_with("downloading owner/model/model.safetensors"), "{}", first.errors);
    assert!(first.succeeds().ends_with("[10.0, 0.0, 0.0]\n"));
    assert!(folder.uopc(RUN).succeeds().ends_with("[10.0, 0.0, 0.0]\n"));
}
