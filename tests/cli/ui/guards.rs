//! The token, the checks of Host and Origin, the folders that may be served, and the limits.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::json;

use super::server::*;
use crate::support::*;

/// Each route of the API with each of its methods, from the router's source.
fn every_route() -> Vec<(String, String)> {
    let source = fs::read_to_string(repository("src/ui/api/mod.rs")).unwrap();
    let routes = source.lines().filter_map(|line| line.trim().strip_prefix(".route(\"")?.split_once('"'));
    let methods = |(path, rest): (&str, &str)| {
        let used = ["get", "post", "put", "delete"].into_iter().filter(|method| rest.contains(&format!("{method}(")));
        Vec::from_iter(used.map(|method| (method.to_uppercase(), format!("/api/v1{}", path.replace("{id}", "1")))))
    };
    routes.flat_map(methods).collect()
}

#[test]
fn every_route_needs_the_token() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    assert!(server.address.starts_with("http://127.0.0.1:"));
    let mut routes = every_route();
    assert!(routes.len() > 50);
    routes.extend(["/", "/assets/app.js", "/nothing", "/api/v1"].map(|path| ("GET".into(), path.into())));
    let almost = &server.token[1..];
    for (method, path) in &routes {
        let requests = [
            server.bare(method, path),
            server.bare(method, path).set("Authorization", &format!("Bearer {almost}")),
            server.bare(method, path).set("Authorization", "Bearer "),
            server.bare(method, path).set("Cookie", &format!("token={}", server.token)),
            server.bare(method, &format!("{path}?token=")),
        ];
        for request in requests {
            Answer::of(request, b"{}").refuses(401, &["token"]);
        }
    }
    let form = Answer::of(server.bare("GET", "/").set("Accept", "text/html"), b"");
    assert!(form.status == 401 && form.text().contains("<form>") && !form.text().contains(&server.token));

    let page = Answer::of(server.bare("GET", &format!("/?token={}", server.token)), b"");
    let (cookie, attributes) = page.header("set-cookie").split_once(';').unwrap();
    assert!(page.status == 200 && attributes.contains("HttpOnly") && attributes.contains("SameSite"), "{attributes}");
    assert_eq!(
        Answer::of(server.bare("GET", "/api/v1/runs").set("Cookie", &format!("other=1; {cookie}")), b"").json(),
        json!([])
    );
    for answer in [&page, &form, &server.fetch("nothing")] {
        let policy = answer.header("content-security-policy");
        assert!(
            policy.contains("default-src 'none'")
                && policy.contains("frame-ancestors 'none'")
                && !policy.contains("unsafe")
        );
        assert_eq!(answer.header("x-content-type-options"), "nosniff");
    }
}

#[test]
fn a_workspace_keeps_its_token_to_itself() {
    let [studio, other] = [Studio::new(), Studio::new()];
    let token = Server::start(&studio).token.clone();
    assert_eq!(Server::start(&studio).token, token);
    assert_ne!(Server::start(&other).token, token);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&studio.path("work/.token").metadata().unwrap()) & 0o077, 0);
    studio.write("work/.token", "\n");
    Ran::of(&mut Server::command(&studio, "--port 0")).refuses(&[".token", "Delete it"]);
}

#[test]
fn another_sites_name_and_page_are_refused_even_with_the_token() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let with = |headers: &[(&str, &str)]| {
        let request =
            headers.iter().fold(server.request("POST", "datasets"), |request, (name, value)| request.set(name, value));
        Answer::of(request, br#"{"name": "cats"}"#)
    };
    for host in ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "evil.example@127.0.0.1"] {
        with(&[("Host", host)]).refuses(403, &["--public_url"]);
    }
    for origin in ["http://evil.example", "null", "http://127.0.0.1:1", &format!("{}.evil.example", server.address)] {
        with(&[("Origin", origin)]).refuses(403, &["another site"]);
    }
    with(&[("Sec-Fetch-Site", "same-site"), ("Sec-Fetch-Mode", "navigate")]).refuses(403, &["another site"]);
    let embedded = server.request("GET", "runs").set("Sec-Fetch-Site", "cross-site").set("Sec-Fetch-Mode", "no-cors");
    Answer::of(embedded, b"").refuses(403, &["another site"]);
    assert_eq!(server.get("datasets"), json!([]));

    with(&[("Origin", &server.address)]).json();
    with(&[("Host", "localhost:9"), ("Origin", "http://localhost:9")]).json();
    with(&[("X-Forwarded-Host", "pod.example"), ("Origin", "https://pod.example")]).json();
}

#[test]
fn a_public_url_names_the_proxys_host_and_its_prefix() {
    let studio = Studio::new();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let flags = format!("--port {port} --public_url https://pod.example/gpu/1");
    let mut server = Server::with(&studio, &mut Server::command(&studio, &flags));
    assert_eq!(server.address, "https://pod.example/gpu/1");
    server.address = format!("http://127.0.0.1:{port}");
    let ask = |path: &str| {
        let request = server.bare("GET", &format!("{path}?token={}", server.token));
        Answer::of(request.set("Host", "pod.example").set("Origin", "https://pod.example"), b"")
    };
    assert_eq!([ask("/gpu/1/api/v1/runs").json(), ask("/api/v1/runs").json()], [json!([]), json!([])]);
    assert!(ask("/gpu/1/").header("set-cookie").contains("Secure"));
    assert_eq!(ask("/gpu/1").header("location"), "/gpu/1/");

    Ran::of(&mut Server::command(&studio, &format!("--port {port}"))).refuses(&["is taken", "--port"]);
    Ran::of(&mut Server::command(&studio, "--public_url ftp://pod.example")).refuses(&["--public_url"]);
}

#[test]
fn no_path_leads_out_of_a_dataset_or_a_run() {
    let studio = Studio::new();
    studio.image("secret.png", 8, 8);
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"path": "img"}));
    let run = server.queue(&config(&studio, "output_dir = '.'"));
    server.ends(&run, "finished");
    assert_eq!(server.fetch(&format!("{dataset}/image?side=8&name=2_cat/0.png")).status, 200);
    assert_eq!(server.fetch(&format!("{run}/checkpoint?name=last.safetensors")).status, 200);

    let secret = studio.path("secret.png").display().to_string();
    for name in [
        "../secret.png",
        "2_cat/../../secret.png",
        r"..\secret.png",
        &secret,
        "",
        "secret.png",
        "model.safetensors",
        "run.toml",
    ] {
        let name = encoded(name);
        for route in [format!("{dataset}/image"), format!("{run}/image"), format!("{run}/checkpoint")] {
            let status = server.fetch(&format!("{route}?side=8&name={name}")).status;
            assert!([404, 422].contains(&status), "{route} {name}: {status}");
        }
    }
    for name in ["../out.png", "a/../../out.png", &studio.path("out.png").display().to_string()] {
        server.send("PUT", &format!("{dataset}/upload?upload=a&name={}", encoded(name)), "x").refuses(422, &["inside"]);
        server.post(&format!("{dataset}/bin"), json!({"names": [name]})).refuses(404, &["no image"]);
        let caption = json!({"name": name, "caption": "x", "was": ""});
        server.send("PUT", &format!("{dataset}/caption"), caption.to_string()).refuses(404, &["no image"]);
        server.post("datasets", json!({"name": name})).refuses(422, &["slash"]);
    }
    server.post(&format!("{dataset}/upload"), json!({"upload": ".."})).refuses(422, &["letters and digits"]);
    server
        .post(&format!("{run}/copy"), json!({"name": "last.safetensors", "folder": studio.path("img")}))
        .refuses(422, &["LoRAs"]);
    let asset = server.bare("GET", &format!("/assets/..%2F..%2F..%2FCargo.toml?token={}", server.token));
    assert_eq!(Answer::of(asset, b"").status, 404);
}

#[cfg(unix)]
#[test]
fn no_link_leads_out_until_its_folder_is_added() {
    let link = |studio: &Studio, target: &str, name: &str| {
        std::os::unix::fs::symlink(studio.path(target), studio.place(name)).unwrap()
    };
    let studio = Studio::new();
    studio.image("private/secret.png", 8, 8);
    studio.write("private/secret.txt", "the secret");
    studio.write("private/diary.odt", "");
    studio.image("photos/own.png", 8, 8);
    studio.image("photos/captioned.png", 8, 8);
    link(&studio, "private/secret.png", "photos/linked.png");
    link(&studio, "private/secret.txt", "photos/captioned.txt");
    link(&studio, "private", "photos/inner");
    link(&studio, "private", "photos/.lorakiln-bin");
    link(&studio, "private", "work/datasets/planted");
    let before = studio.contents("private");
    let server = Server::start(&studio);
    assert_eq!(server.get("datasets"), json!([]));
    let dataset = server.add_dataset(json!({"path": "photos"}));

    let shown = server.get(&dataset);
    assert_eq!(shown["images"].as_array().unwrap().len(), 1);
    assert!(!shown.to_string().contains("secret") && !shown.to_string().contains("diary"), "{shown}");
    assert!(shown["warnings"].to_string().contains("lead outside"));
    for name in ["linked.png", "inner/secret.png"] {
        server.fetch(&format!("{dataset}/image?side=8&name={name}")).refuses(403, &["outside"]);
    }
    server.upload(&dataset, &[("inner/new.txt", b"x"), ("other.txt", b"x")]).refuses(403, &["outside"]);
    server.post(&format!("{dataset}/bin"), json!({"names": ["own.png"]})).refuses(403, &["outside"]);
    assert_eq!(server.post(&format!("{dataset}/tags"), json!({"add": "cat"})).json()["changed"], 1);
    let captioning = json!({"model": "none", "existing": "append", "device": cpu()});
    server.post(&format!("{dataset}/captioning"), captioning).refuses(422, &["lead outside"]);

    let run = server.queue(&config(&studio, ""));
    let output = server.ends(&run, "finished")["folder"].as_str().unwrap().to_owned() + "/output";
    link(&studio, "private/secret.png", &format!("{output}/sample/last_000001_00_1.png"));
    server.fetch(&format!("{run}/image?name=last_000001_00_1.png")).refuses(403, &["outside"]);
    assert_eq!(studio.contents("private"), before);

    server.add_dataset(json!({"path": "private"}));
    assert_eq!(server.fetch(&format!("{dataset}/image?side=8&name=linked.png")).status, 200);
}

#[test]
fn no_zip_entry_leads_out_or_fills_the_disk() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"name": "cats"}));
    let add = |entries: &[(&str, &[u8])]| server.upload(&dataset, &[("cats.zip", &zip_of(entries))]);
    for name in
        ["../../../../../out.txt", r"..\..\out.txt", "a/../../out.txt", &studio.path("out.txt").display().to_string()]
    {
        add(&[("fine.txt", b"x"), (name, b"x")]).refuses(422, &["cats.zip", "leads outside"]);
    }
    add(&[("zeros.png", &vec![0; 65 << 20])]).refuses(422, &["cats.zip", "over 64.00 MiB"]);
    add(&[("long.txt", &vec![b'a'; (1 << 20) + 1])]).refuses(413, &["long.txt"]);
    server.upload(&dataset, &[("cats.zip", b"no zip")]).refuses(422, &["cats.zip cannot be unpacked"]);
    assert_eq!(studio.files("work/datasets/cats"), [""; 0]);
    assert!(!studio.path("out.txt").exists());

    let added = add(&[("link.txt -> ../../../run.toml", b""), ("inner.zip", b"x"), ("own.txt", b"x")]).json();
    assert_eq!(added["left_out"].as_array().unwrap().len(), 2);
    assert_eq!(studio.files("work/datasets/cats"), ["own.txt"]);
}

#[test]
fn a_request_past_its_limit_is_refused_and_leaves_nothing() {
    let studio = Studio::new();
    let server = Server::start(&studio);
    let dataset = server.add_dataset(json!({"name": "cats"}));
    let send = |start: &str, framing: &str, body: &[u8]| {
        let host = server.address.trim_start_matches("http://");
        let mut stream = TcpStream::connect(host).unwrap();
        write!(
            stream,
            "{start} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {}\r\n{framing}\r\n\r\n",
            server.token
        )
        .unwrap();
        // The server may answer before it has all of it.
        let _ = stream.write_all(body);
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        status == *b"HTTP/1.1 413"
    };
    let upload = |name: &str| format!("PUT /api/v1/{dataset}/upload?upload=a&name={name}");
    assert!(send(&upload("a.png"), "Content-Length: 300000000", b""));
    assert!(send("POST /api/v1/configs/import?name=a.toml", "Content-Length: 20000000", b""));
    assert!(send(
        &upload("a.txt"),
        "Transfer-Encoding: chunked",
        &[b"100001\r\n", &[b'a'; 0x100001][..], b"\r\n"].concat()
    ));
    assert!(send("POST /api/v1/runs", "Content-Length: 4194305", &vec![b' '; 4_194_305]));
    assert_eq!(server.post(&format!("{dataset}/upload"), json!({"upload": "a"})).json()["images"], 0);
    assert_eq!(studio.files("work/datasets/cats"), [""; 0]);
}
