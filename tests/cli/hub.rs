//! Models by Hub id, against a server on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};

use serde_json::json;

use crate::sample::{SAMPLE, assert_samples};
use crate::support::{Ran, Studio, fixture, write_hollow_model};

fn files_under(root: &Path, folder: &Path) -> Vec<String> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &Path| path.strip_prefix(root).unwrap().to_string_lossy().replace('\\', "/");
    paths.flat_map(|path| if path.is_dir() { files_under(root, &path) } else { vec![name(&path)] }).collect()
}

/// Serves `root` as the model and the dataset `owner/tiny`. Returns its address, and the paths that are asked for.
pub fn serve(root: PathBuf) -> (String, Receiver<String>) {
    serve_with(root, |_, _| {})
}

struct Answer {
    status: u16,
    commit: &'static str,
    /// As it is announced.
    length: usize,
    body: Vec<u8>,
}

/// The same, where `meddle` sees the lines of each request and may change its answer.
fn serve_with(root: PathBuf, mut meddle: impl FnMut(&str, &mut Answer) + Send + 'static) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (sender, requests) = channel();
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
            let (status, mut body) = body.map_or((404, Vec::new()), |body| (200, body));
            let size = body.len();
            let tag = path.replace('/', "-");
            let start =
                head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-')?.parse().ok());
            body.drain(..start.unwrap_or(0));
            let mut answer = Answer { status, commit: "c0ffee", length: body.len(), body };
            meddle(&format!("{}\n", head.join("\n")), &mut answer);
            let Answer { status, commit, length, body } = answer;
            let headers = format!(
                "Content-Length: {length}\r\nContent-Range: bytes 0-0/{size}\r\nETag: {tag}\r\nX-Repo-Commit: {commit}"
            );
            let _ = sender.send(path.to_owned());
            let _ = stream.write_all(
                &[format!("HTTP/1.1 {status} Status\r\n{headers}\r\nConnection: close\r\n\r\n").as_bytes(), &body]
                    .concat(),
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
    let generate = |model: &str| {
        Ran::of(studio.command(&format!("{SAMPLE} --backend cpu --model {model}")).env("HF_ENDPOINT", &address))
    };

    generate("owner/tiny").exits(0, &["Downloading unet/diffusion_pytorch_model.safetensors"]);
    let asked: Vec<_> = requests.try_iter().collect();
    assert!(
        !asked.iter().any(|path| ["onnx", ".bin", "whole", "vae_1_0"].iter().any(|part| path.contains(part))),
        "{asked:?}"
    );
    generate("owner/tiny").ok();
    assert!(requests.try_iter().all(|path| path.starts_with("/api/")));
    assert_samples(&studio, "--model owner/tiny", "base.png");

    generate("owner/other").refuses(&["owner/other", "gated", "HF_TOKEN"]);
}

#[test]
fn a_language_model_is_downloaded_with_its_shards_and_its_tokenizer() {
    let studio = Studio::new();
    studio.copy_folder(&fixture("flow/hidream"), "model");
    fs::rename(studio.path("model/text_encoder_4"), studio.path("served")).unwrap();
    studio.copy_folder(&studio.path("model/tokenizer_4"), "served");
    fs::remove_dir_all(studio.path("model/tokenizer_4")).unwrap();
    fs::rename(studio.path("served/model.safetensors"), studio.path("served/model-00001-of-00002.safetensors"))
        .unwrap();
    write_hollow_model(&studio.path("served/model-00002-of-00002.safetensors"), &[], json!({}));
    studio.write("served/original/params.json", "large");

    let (address, requests) = serve(studio.path("served"));
    let mut command =
        studio.command("train run.toml --dry_run --pretrained_model_name_or_path model --text_encoder owner/tiny");
    Ran::of(command.env("HF_ENDPOINT", address)).exits(0, &["Downloading model-00002-of-00002.safetensors"]);
    assert!(requests.try_iter().all(|path| !path.contains("original")));
    Ran::of(command.env("HF_HUB_OFFLINE", "1")).ok();
}

/// `owner/tiny` is the tiny model's one file.
fn serve_one_file(studio: &Studio, meddle: impl FnMut(&str, &mut Answer) + Send + 'static) -> String {
    studio.write("served/tiny-v1.safetensors", fs::read(studio.path("model.safetensors")).unwrap());
    serve_with(studio.path("served"), meddle).0
}

fn check(studio: &Studio, variables: &[(&str, &str)]) -> Ran {
    let mut command = studio.command("train run.toml --dry_run --pretrained_model_name_or_path owner/tiny");
    Ran::of(command.envs(variables.iter().copied()))
}

#[test]
fn a_broken_download_goes_on_and_only_a_whole_file_is_kept() {
    let studio = Studio::new();
    let (sender, starts) = channel();
    let mut tries = 0;
    let address = serve_one_file(&studio, move |request, answer| {
        let Some((_, start)) = request.split_once("Range: bytes=").filter(|_| !request.contains("=0-0")) else {
            return;
        };
        sender.send(start.split('-').next().unwrap().to_owned()).unwrap();
        tries += 1;
        match tries {
            1 => answer.body.truncate(1000),
            2 => answer.status = 403,
            // The second run starts with a part of the file.
            3 => answer.status = 503,
            // It says that it is done, and is not.
            4 => answer.length = 500,
            _ => {}
        }
    });
    check(&studio, &[("HF_ENDPOINT", &address)]).refuses(&["Trying again", "403", "HF_TOKEN"]);
    check(&studio, &[("HF_ENDPOINT", &address)]).exits(0, &["503", "another size"]);
    assert_eq!(Vec::from_iter(starts.try_iter()), ["0", "1000", "1000", "1000", "0"]);
    let kept = studio.path("hub/hub/models--owner--tiny/snapshots/c0ffee/tiny-v1.safetensors");
    assert!(fs::read(kept).unwrap() == fs::read(studio.path("model.safetensors")).unwrap());
}

#[test]
fn tokens_and_working_offline_follow_the_usual_variables() {
    let studio = Studio::new();
    let (sender, tokens) = channel();
    let address = serve_one_file(&studio, move |request, _| {
        let token = request.lines().find_map(|line| line.strip_prefix("Authorization: Bearer "));
        sender.send(token.unwrap_or("none").to_owned()).unwrap();
    });
    let online = ("HF_ENDPOINT", &*address);
    let sent = |variables: &[(&str, &str)]| {
        check(&studio, variables).ok();
        let mut sent: Vec<_> = tokens.try_iter().collect();
        sent.dedup();
        sent
    };
    check(&studio, &[online, ("HF_HUB_OFFLINE", "1")]).refuses(&["owner/tiny", "HF_HUB_OFFLINE"]);
    assert_eq!(sent(&[online, ("HF_TOKEN", "")]), ["none"]);
    studio.write("hub/token", "from-file\n");
    assert_eq!(sent(&[online]), ["from-file"]);
    assert_eq!(sent(&[online, ("HF_TOKEN", "given\r\n")]), ["given"]);
    assert!(!check(&studio, &[online, ("HF_TOKEN", "hush\u{200b}")]).exits(2, &["HF_TOKEN"]).stderr.contains("hush"));
    assert!(sent(&[online, ("HF_HUB_OFFLINE", "1")]).is_empty() && sent(&[]).is_empty());
}

#[test]
fn a_model_that_gets_a_commit_during_its_download_is_whole() {
    let studio = Studio::new();
    let mut is_new = false;
    studio.copy_folder(&fixture("sdxl"), "served");
    let (address, _) = serve_with(studio.path("served"), move |request, answer| {
        is_new |= request.contains("/unet/");
        answer.commit = if is_new { "decade" } else { answer.commit };
    });
    check(&studio, &[("HF_ENDPOINT", &address)]).ok();
}
