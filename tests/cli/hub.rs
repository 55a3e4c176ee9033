//! Models by Hub id, against a server on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};

use serde_json::json;

use crate::sample::{DRAW, assert_draws};
use crate::support::{Ran, Studio, fixture};

fn files_under(root: &Path, folder: &Path) -> Vec<String> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &Path| path.strip_prefix(root).unwrap().to_string_lossy().replace('\\', "/");
    paths.flat_map(|path| if path.is_dir() { files_under(root, &path) } else { vec![name(&path)] }).collect()
}

/// Serves `root` as the model and the dataset `owner/tiny`. Returns its address, and the paths that are asked for.
pub fn serve(root: PathBuf) -> (String, Receiver<String>) {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let body = match path.trim_start_matches("/datasets").strip_prefix("/owner/tiny/resolve/main/") {
                Some(file) => fs::read(root.join(file)).ok(),
                None => (path.starts_with("/api/") && path.contains("s/owner/tiny")).then(|| {
                    let files: Vec<_> =
                        files_under(&root, &root).iter().map(|name| json!({"rfilename": name})).collect();
                    json!({"sha": "c0ffee", "siblings": files}).to_string().into_bytes()
                }),
            };
            let (status, body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
            let (size, tag) = (body.len(), path.replace('/', "-"));
            let headers = format!(
                "Content-Length: {size}\r\nContent-Range: bytes 0-0/{size}\r\nETag: {tag}\r\nX-Repo-Commit: c0ffee"
            );
            let _ = sender.send(path.to_owned());
            let _ = stream.write_all(
                &[format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n").as_bytes(), &body].concat(),
            );
        }
    });
    (address, requests)
}

#[test]
fn a_model_is_downloaded_once_and_then_works_offline() {
    let studio = Studio::new();
    studio.copy_folder(&fixture("sdxl"), "served");
    for unneeded in ["unet/model.onnx", "unet/diffusion_pytorch_model.bin", "whole.safetensors", "vae_1_0/config.json"]
    {
        studio.write(&format!("served/{unneeded}"), "large");
    }
    let (address, requests) = serve(studio.path("served"));
    let draw = |model: &str| {
        Ran::of(studio.command(&format!("{DRAW} --backend cpu --model {model}")).env("HF_ENDPOINT", &address))
    };

    draw("owner/tiny").exits(0, &["Downloading unet/diffusion_pytorch_model.safetensors"]);
    let asked: Vec<_> = requests.try_iter().collect();
    assert!(
        !asked.iter().any(|path| ["onnx", ".bin", "whole", "vae_1_0"].iter().any(|part| path.contains(part))),
        "{asked:?}"
    );
    draw("owner/tiny").ok();
    assert!(requests.try_iter().all(|path| path.starts_with("/api/")));
    assert_draws(&studio, "--model owner/tiny", "base.png");

    draw("owner/other").refuses(&["owner/other", "HF_TOKEN"]);
}
