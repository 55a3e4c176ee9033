//! A server on loopback, whose workspace is `work` in a studio.

use std::fs;
use std::io::{BufRead, BufReader, Cursor, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

use serde_json::{Value, json};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::support::{Studio, within_patience};

pub const HOSTILE: &str = "<img src=x onerror=\"document.title='ran'\"> &amp; {{ 1 }}";

pub struct Server {
    process: Child,
    workspace: PathBuf,
    /// With no slash at its end.
    pub address: String,
    pub token: String,
}

pub struct Answer {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub bytes: Vec<u8>,
}

pub fn cpu() -> Value {
    json!({"backend": "cpu", "index": 0})
}

/// The studio's config, with `lines` in the place of those that set the same options, and with no `output_dir`.
pub fn config(studio: &Studio, lines: &str) -> String {
    let mut table: toml::Table = fs::read_to_string(studio.path("run.toml")).unwrap().parse().unwrap();
    table.remove("output_dir");
    table.extend(lines.parse::<toml::Table>().unwrap());
    table.to_string()
}

pub fn zip_of(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        match name.split_once(" -> ") {
            Some((link, target)) => zip.add_symlink(link, target, SimpleFileOptions::default()).unwrap(),
            None => zip.start_file(name, SimpleFileOptions::default()).unwrap(),
        }
        if !bytes.is_empty() {
            zip.write_all(bytes).unwrap();
        }
    }
    zip.finish().unwrap().into_inner()
}

pub fn encoded(name: &str) -> String {
    url::form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

impl Answer {
    pub fn of(request: ureq::Request, body: &[u8]) -> Self {
        let response = request.send_bytes(body).unwrap_or_else(|failure| failure.into_response().unwrap());
        let header = |name: String| (name.clone(), response.header(&name).unwrap_or_default().to_owned());
        let mut answer = Self {
            status: response.status(),
            headers: response.headers_names().into_iter().map(header).collect(),
            bytes: Vec::new(),
        };
        response.into_reader().read_to_end(&mut answer.bytes).unwrap();
        answer
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.iter().find(|(own, _)| own == name).map_or("", |(_, value)| value)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.status < 300, "{}: {}", self.status, self.text());
        serde_json::from_slice(&self.bytes).unwrap()
    }

    /// It has that status, and its problems say each of `parts`. It returns those problems.
    #[track_caller]
    pub fn refuses(&self, status: u16, parts: &[&str]) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        let problems = serde_json::from_slice::<Value>(&self.bytes).unwrap()["problems"].take();
        let said = String::from_iter(problems.as_array().unwrap().iter().map(|own| own["message"].as_str().unwrap()));
        assert!(parts.iter().all(|part| said.contains(part)), "{parts:?} in {said}");
        problems
    }
}

impl Server {
    pub fn start(studio: &Studio) -> Self {
        Self::with(studio, &mut Self::command(studio, "--port 0"))
    }

    pub fn command(studio: &Studio, flags: &str) -> Command {
        studio.command(&format!("ui --workspace work --no_browser {flags}"))
    }

    pub fn with(studio: &Studio, command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let (address, token) =
            line.trim_end().strip_prefix("Open ").and_then(|url| url.split_once("/?token=")).expect(&line);
        Self { process, workspace: studio.path("work"), address: address.into(), token: token.into() }
    }

    /// As a crash would: its jobs go on.
    pub fn kill(mut self) {
        self.workspace = PathBuf::new();
    }

    /// With no token.
    pub fn bare(&self, method: &str, path: &str) -> ureq::Request {
        ureq::builder()
            .try_proxy_from_env(false)
            .redirects(0)
            .build()
            .request(method, &format!("{}{path}", self.address))
    }

    pub fn request(&self, method: &str, route: &str) -> ureq::Request {
        self.bare(method, &format!("/api/v1/{route}")).set("Authorization", &format!("Bearer {}", self.token))
    }

    pub fn send(&self, method: &str, route: &str, body: impl AsRef<[u8]>) -> Answer {
        Answer::of(self.request(method, route), body.as_ref())
    }

    pub fn fetch(&self, route: &str) -> Answer {
        self.send("GET", route, "")
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> Value {
        self.fetch(route).json()
    }

    pub fn post(&self, route: &str, body: Value) -> Answer {
        self.send("POST", route, body.to_string())
    }

    /// The route of the run that it has queued.
    #[track_caller]
    pub fn queue(&self, config: &str) -> String {
        let answer = self.post("runs", json!({"config": config}));
        assert_eq!(answer.status, 201, "{}", answer.text());
        format!("runs/{}", answer.json()["id"])
    }

    /// The route of the dataset.
    #[track_caller]
    pub fn add_dataset(&self, how: Value) -> String {
        format!("datasets/{}", self.post("datasets", how).json()["id"])
    }

    pub fn upload(&self, dataset: &str, files: &[(&str, &[u8])]) -> Answer {
        for (name, bytes) in files {
            self.send("PUT", &format!("{dataset}/upload?upload=a1&name={}", encoded(name)), bytes).json();
        }
        self.post(&format!("{dataset}/upload"), json!({"upload": "a1"}))
    }

    #[track_caller]
    pub fn wait(&self, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
        within_patience(|| Some(self.get(route)).filter(&holds)).unwrap_or_else(|| panic!("{}", self.get(route)))
    }

    /// Until the job has ended, which must be in that `state`.
    #[track_caller]
    pub fn ends(&self, route: &str, state: &str) -> Value {
        let job = self.wait(route, |job| job["state"] != "queued" && job["state"] != "running");
        assert_eq!(job["state"], state, "{job}");
        job
    }

    #[track_caller]
    pub fn passes_step(&self, route: &str, step: u64) -> Value {
        self.wait(route, |run| run["is_training"] == true && run["step"].as_u64() > Some(step))
    }

    /// The address of a proxy that serves it under `/behind/`, and like nginx rewrites `Host`.
    pub fn proxy(&self) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}/behind", listener.local_addr().unwrap());
        let server = self.address.trim_start_matches("http://").to_owned();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || pass_on(&client, &server));
            }
        });
        address
    }
}

fn pass_on(client: &TcpStream, server: &str) -> std::io::Result<()> {
    let mut reader = BufReader::new(client);
    let head = Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let Some(first) = head.first().filter(|first| first.contains(" /behind/")) else { return Ok(()) };
    let mut upstream = TcpStream::connect(server)?;
    let kept = head[1..].iter().filter(|line| !line.starts_with("Host:") && !line.starts_with("Connection:"));
    let kept = String::from_iter(kept.map(|line| format!("{line}\r\n")));
    write!(upstream, "{}\r\nHost: {server}\r\nConnection: close\r\n{kept}\r\n", first.replacen(" /behind/", " /", 1))?;
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    std::io::copy(&mut reader.take(length.unwrap_or(0)), &mut upstream)?;
    std::io::copy(&mut upstream, &mut &*client)?;
    client.shutdown(Shutdown::Both)
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        if self.workspace.as_os_str().is_empty() {
            return;
        }
        // No job may outlive its test.
        let jobs =
            ["runs", "jobs"].into_iter().flat_map(|kind| fs::read_dir(self.workspace.join(kind)).into_iter().flatten());
        for job in jobs.flatten() {
            let _ = fs::write(job.path().join(".kill"), "");
            let _ = fs::File::open(job.path().join(".lock")).and_then(|lock| lock.lock());
        }
    }
}
