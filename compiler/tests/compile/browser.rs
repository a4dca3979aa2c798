//! Drives headless Chromium through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --remote-debugging-pipe";

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    last_id: u64,
    /// Exceptions, console messages, and requests for anything but the page.
    pub complaints: Vec<Value>,
    is_loaded: bool,
    _profile: TempDir,
}

impl Browser {
    /// `None` where Chromium is not on the path.
    pub fn open(page: &Path) -> Option<Self> {
        let folders = std::env::var_os("PATH")?;
        let names = ["chromium", "chromium-browser", "google-chrome"];
        let mut programs =
            std::env::split_paths(&folders).flat_map(|folder| names.map(|name| folder.join(name)));
        let program = programs.find(|program| program.is_file())?;
        let profile = tempfile::tempdir().unwrap();
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        // Chromium reads commands from descriptor 3, and answers on 4.
        let mut process = Command::new("sh")
            .args(["-c", "exec \"$@\" 3<&0 4>&1 </dev/null >/dev/null 2>&1", "sh"])
            .arg(program)
            .args(FLAGS.split(' ').chain(is_root.then_some("--no-sandbox")))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self {
            process,
            replies,
            session: None,
            last_id: 0,
            complaints: Vec::new(),
            is_loaded: false,
            _profile: profile,
        };

        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attached =
            browser.call("Target.attachToTarget", json!({ "targetId": target["targetId"], "flatten": true }));
        browser.session = Some(attached["sessionId"].clone());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        let screen = json!({ "width": 1440, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        browser.call("Page.navigate", json!({ "url": format!("file://{}", page.display()) }));
        browser.is_loaded =
            browser.evaluate("location.protocol == 'file:' && document.readyState == 'complete'") == true;
        while !browser.is_loaded {
            browser.receive();
        }
        browser.evaluate("started");
        Some(browser)
    }

    /// The value of an expression, or of the promise that it gives.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let reply = self.call(
            "Runtime.evaluate",
            json!({ "expression": expression, "awaitPromise": true, "returnByValue": true }),
        );
        assert!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        reply["result"]["value"].clone()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({selector:?}).textContent"))
            .as_str()
            .unwrap()
            .to_owned()
    }

    pub fn count(&mut self, selector: &str) -> u64 {
        self.evaluate(&format!("document.querySelectorAll({selector:?}).length")).as_u64().unwrap()
    }

    /// Presses the mouse on the middle of an element, and lets go `across` pixels to the right.
    pub fn drag(&mut self, selector: &str, across: f64) {
        let middle = self.evaluate(&format!(
            "{{ const element = document.querySelector({selector:?}); element.scrollIntoView({{ block: 'nearest' }});
                const box = element.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2] }}"
        ));
        for (kind, moved) in [("mousePressed", 0.0), ("mouseMoved", across), ("mouseReleased", across)] {
            let x = middle[0].as_f64().unwrap() + moved;
            self.call(
                "Input.dispatchMouseEvent",
                json!({ "type": kind, "x": x, "y": middle[1], "button": "left", "clickCount": 1 }),
            );
        }
    }

    pub fn click(&mut self, selector: &str) {
        self.drag(selector, 0.0);
    }

    pub fn type_text(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text }));
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.last_id += 1;
        let mut message = json!({ "id": self.last_id, "method": method, "params": parameters });
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        self.process.stdin.as_mut().unwrap().write_all(format!("{message}\0").as_bytes()).unwrap();
        loop {
            let mut reply = self.receive();
            if reply["id"] == self.last_id {
                assert!(reply["error"].is_null(), "{method}: {reply}");
                return reply["result"].take();
            }
        }
    }

    fn receive(&mut self) -> Value {
        let mut bytes = Vec::new();
        self.replies.read_until(0, &mut bytes).unwrap();
        assert_eq!(bytes.pop(), Some(0), "Chromium has ended");
        let message: Value = serde_json::from_slice(&bytes).unwrap();
        match message["method"].as_str() {
            Some("Page.loadEventFired") => self.is_loaded = true,
            Some("Network.requestWillBeSent") if message["params"]["type"] == "Document" => {}
            Some(
                "Runtime.exceptionThrown"
                | "Runtime.consoleAPICalled"
                | "Log.entryAdded"
                | "Network.requestWillBeSent",
            ) => {
                self.complaints.push(message.clone());
            }
            _ => {}
        }
        message
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium ends, with all of its processes, when the pipe closes.
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }
}
