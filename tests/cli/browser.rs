//! Headless Chromium, driven through `chromedriver` on loopback.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::within_patience;

/// WebDriver's codes.
pub const TAB: char = '\u{e004}';
pub const ENTER: char = '\u{e007}';
pub const ESCAPE: char = '\u{e00c}';
pub const RIGHT: char = '\u{e014}';
const SELECT_ALL: &str = "\u{e009}a\u{e000}";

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
        let rule = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
        let flags = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-proxy-server", rule];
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
    pub fn emulate(&self, width: usize, scheme: &str) {
        let emulate = |what: &str, params| self.post("/goog/cdp/execute", json!({"cmd": what, "params": params}));
        let screen = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        emulate("Emulation.setDeviceMetricsOverride", screen);
        emulate("Emulation.setEmulatedMedia", json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}));
    }

    pub fn visit(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    pub fn open(&self, page: &Path, width: usize, scheme: &str) {
        self.emulate(width, scheme);
        self.visit(&format!("file://{}", page.display()));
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

    /// The value of the expression, once that is true in JavaScript's sense.
    #[track_caller]
    pub fn wait(&self, expression: &str) -> Value {
        let value =
            within_patience(|| Some(self.value(&format!("({expression}) || null"))).filter(|own| !own.is_null()));
        value.unwrap_or_else(|| panic!("{expression} never held on:\n{}", self.texts("body").concat()))
    }

    /// Until an element that matches shows `text`.
    #[track_caller]
    pub fn wait_for(&self, selector: &str, text: &str) {
        self.element(selector, text);
    }

    #[track_caller]
    fn element(&self, selector: &str, text: &str) -> String {
        let is_shown = "(own.checkVisibility() || own.type == 'file') && !own.closest('main[aria-busy]')";
        let found =
            self.wait(&format!("all({selector:?}).find(own => {is_shown} && own.innerText.includes({}))", json!(text)));
        format!("/element/{}", found.as_object().and_then(|found| found.values().next()?.as_str()).unwrap())
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.click_on(selector, "");
    }

    /// It tries again if the page has replaced or covered the element meanwhile.
    #[track_caller]
    pub fn click_on(&self, selector: &str, text: &str) {
        let click = || self.request("POST", &format!("{}/click", self.element(selector, text))).send_string("{}").ok();
        assert!(within_patience(click).is_some(), "{selector} with {text:?} cannot be clicked");
    }

    /// For a field of files, `keys` are their paths, one on each line.
    #[track_caller]
    pub fn type_in(&self, selector: &str, keys: &str) {
        self.post(&format!("{}/value", self.element(selector, "")), json!({"text": keys}));
    }

    /// Types over what the field holds.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.type_in(selector, &format!("{SELECT_ALL}{text}"));
    }

    /// Wherever the focus is.
    pub fn press(&self, key: char) {
        let actions = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.post("/actions", json!({"actions": [{"type": "key", "id": "keys", "actions": actions}]}));
    }

    /// Drops files or folders on the middle of the page, as from a file manager.
    pub fn drop_files(&self, paths: &[&Path]) {
        for kind in ["dragEnter", "dragOver", "drop"] {
            let data = json!({"items": [], "files": paths, "dragOperationsMask": 1});
            let params = json!({"type": kind, "x": 200, "y": 300, "data": data});
            self.post("/goog/cdp/execute", json!({"cmd": "Input.dispatchDragEvent", "params": params}));
        }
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
