//! Downloads, from a small hub that each test serves on the loopback interface.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    sync::mpsc::{Receiver, channel},
    thread,
};

use crate::sandbox::Sandbox;

const COMMAND: &str = "layer --device cpu --tokens 4 --model owner/tiny --layer 0";
const SNAPSHOT: &str = "cache/hub/models--owner--tiny/snapshots/c0ffee";

/// Serves the sandbox's checkpoint as `owner/tiny`. Gives the file and first byte of each answer.
///
/// With `cuts`, the first download of the weights stops after 1000 bytes.
fn serve(sandbox: &mut Sandbox, mut cuts: bool) -> Receiver<(String, usize)> {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), sandbox.path("model"));
    sandbox.environment = vec![
        ("HF_HOME", "cache".into()),
        ("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap())),
    ];
    let (sender, log) = channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (url, start) = read_request(&stream);
            let name = url.rsplit('/').next().unwrap();
            let (status, body) = answer(&url, &folder.join(name), start);
            let length = if name.ends_with("safetensors") && std::mem::take(&mut cuts) {
                1000
            } else {
                body.len()
            };
            let _ = sender.send((name.to_owned(), start));
            let head = format!(
                "HTTP/1.1 {status} -\r\nx-repo-commit: c0ffee\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                body.len()
            );
            let _ = stream.write_all(&[head.as_bytes(), &body[..length]].concat());
        }
    });
    log
}

fn read_request(stream: &TcpStream) -> (String, usize) {
    let lines: Vec<String> = BufReader::new(stream)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let start = lines
        .iter()
        .find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
    (lines[0].split(' ').nth(1).unwrap().to_owned(), start.unwrap_or(0))
}

fn answer(url: &str, file: &Path, start: usize) -> (u16, Vec<u8>) {
    match fs::read(file) {
        _ if !url.starts_with("/owner/tiny/resolve/") => (401, Vec::new()),
        Ok(bytes) => (if start > 0 { 206 } else { 200 }, bytes[start..].to_vec()),
        Err(_) => (404, Vec::new()),
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_cache() {
    let mut sandbox = Sandbox::new();
    let log = serve(&mut sandbox, false);
    sandbox.succeeds(COMMAND);
    assert!(
        log.try_iter().count() > 0 && sandbox.path(SNAPSHOT).join("model.safetensors").is_file()
    );
    sandbox.succeeds(COMMAND);
    assert_eq!(log.try_iter().count(), 0);
}

#[test]
fn a_broken_download_resumes() {
    let mut sandbox = Sandbox::new();
    let log = serve(&mut sandbox, true);
    sandbox.fails(COMMAND, "run again to resume");
    sandbox.succeeds(COMMAND);
    assert_eq!(log.try_iter().last(), Some(("model.safetensors".into(), 1000)));
    let read = |folder: &str| fs::read(sandbox.path(folder).join("model.safetensors")).unwrap();
    assert!(read(SNAPSHOT) == read("model"));
}

#[test]
fn a_wrong_layer_costs_no_weights() {
    let mut sandbox = Sandbox::new();
    let log = serve(&mut sandbox, false);
    sandbox.fails("layer --model owner/tiny --layer 9", "layer 9 is out of range");
    assert!(log.try_iter().all(|(name, _)| name == "config.json"));
}

#[test]
fn what_cannot_be_fetched_is_named() {
    let mut sandbox = Sandbox::new();
    sandbox.fails(COMMAND, "HF_HUB_OFFLINE is set");
    serve(&mut sandbox, false);
    sandbox.fails("layer --model owner/other --layer 0", "no such folder or public model");
    fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    sandbox.fails(COMMAND, "owner/tiny has no model.safetensors or model.safetensors.index.json");
}
