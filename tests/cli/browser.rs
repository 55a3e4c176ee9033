//! Headless Chromium, driven through `chromedriver` on loopback.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Browser {
    driver: Child,
    /// The address to which commands go.
    session: String,
    _output: Lines<BufReader<ChildStdout>>,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let driver = Command::new("chromedriver").arg("--port=0").stdout(Stdio::piped()).spawn();
        let mut driver = driver.expect("this test needs chromedriver, from Debian's chromium-driver");
        let mut output = BufReader::new(driver.stdout.take().unwrap()).lines();
        let port = output.find_map(|line| Some(line.ok()?.split_once("successfully on port ")?.1.replace('.', "")));
        let profile = tempfile::tempdir().unwrap();
        // Chromium's sandbox does not start for root. The rule keeps it off the network.
        let flags = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND"];
        let flags = [&flags.map(String::from)[..], &[format!("--user-data-dir={}", profile.path().display())]].concat();
        let session = format!("http://127.0.0.1:{}/session", port.expect("chromedriver did not start"));
        let mut browser = Self { driver, session, _output: output, _profile: profile };
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let started = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    fn request(&self, method: &str, command: &str) -> ureq::Request {
        ureq::builder().try_proxy_from_env(false).build().request(method, &format!("{}{command}", self.session))
    }

    #[track_caller]
    fn post(&self, command: &str, body: Value) -> Value {
        match self.request("POST", command).send_string(&body.to_string()) {
            Ok(reply) => serde_json::from_reader::<_, Value>(reply.into_reader()).unwrap()["value"].take(),
            Err(failure) => panic!("{command}: {:?}", failure.into_response().map(ureq::Response::into_string)),
        }
    }

    /// `scheme` is `light` or `dark`.
    pub fn open(&self, page: &Path, width: usize, scheme: &str) {
        let emulate = |what: &str, params| self.post("/goog/cdp/execute", json!({"cmd": what, "params": params}));
        let screen = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        emulate("Emulation.setDeviceMetricsOverride", screen);
        emulate("Emulation.setEmulatedMedia", json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}));
        self.post("/url", json!({"url": format!("file://{}", page.display())}));
    }

    /// The value of a JavaScript expression, in which `all(selector)` is an array of elements.
    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        let script = format!("const all = selector => [...document.querySelectorAll(selector)]; return {expression}");
        self.post("/execute/sync", json!({"script": script, "args": []}))
    }

    /// What each element that matches shows.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        serde_json::from_value(self.value(&format!("all({selector:?}).map(element => element.innerText)"))).unwrap()
    }

    pub fn click(&self, selector: &str) {
        let found = self.post("/element", json!({"using": "css selector", "value": selector}));
        let element = found.as_object().and_then(|found| found.values().next()?.as_str()).unwrap();
        self.post(&format!("/element/{element}/click"), json!({}));
    }

    /// What has come to the console since the last call.
    pub fn console(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"}))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.request("DELETE", "").call();
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
