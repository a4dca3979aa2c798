//! Uses a page in headless Chromium as a person would: with a mouse, a keyboard and eyes.

mod chromium;

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::chromium::Chromium;

pub const WIDE: (u32, u32) = (1440, 900);
pub const NARROW: (u32, u32) = (400, 800);

/// Only a failing test waits this long.
const PATIENCE_MS: u32 = 60_000;

pub struct Browser(Chromium);

impl Browser {
    pub fn open(url: &str) -> Self {
        let mut browser = Self(Chromium::start().expect("Chromium is installed, as by scripts/test"));
        browser.resize(WIDE);
        browser.visit(url);
        browser
    }

    /// Loads the page afresh, as someone would who was sent this address.
    pub fn visit(&mut self, url: &str) {
        self.0.load("Page.navigate", json!({ "url": "about:blank" }));
        self.0.load("Page.navigate", json!({ "url": url }));
        self.wait_until_ready();
    }

    pub fn reload(&mut self) {
        self.0.load("Page.reload", json!({}));
        self.wait_until_ready();
    }

    /// Goes back to an earlier address of the same page.
    pub fn back(&mut self) {
        self.evaluate(
            "new Promise((done) => { addEventListener('hashchange', () => done()); history.back() })",
        );
    }

    pub fn resize(&mut self, (width, height): (u32, u32)) {
        let screen = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.0.call("Emulation.setDeviceMetricsOverride", screen);
        self.settle();
    }

    pub fn set_offline(&mut self, is_offline: bool) {
        let conditions =
            json!({ "offline": is_offline, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1 });
        self.0.call("Network.emulateNetworkConditions", conditions);
    }

    /// The value of an expression, or of the promise that it gives.
    #[track_caller]
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let parameters = json!({ "expression": expression, "awaitPromise": true, "returnByValue": true });
        let mut reply = self.0.call("Runtime.evaluate", parameters);
        assert!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        reply["result"]["value"].take()
    }

    /// The value of an expression in which `it` is the first element that matches.
    #[track_caller]
    pub fn with(&mut self, selector: &str, expression: &str) -> Value {
        self.evaluate(&format!("{{ const it = document.querySelector({}); {expression} }}", json!(selector)))
    }

    #[track_caller]
    pub fn wait_for(&mut self, condition: &str) {
        let is_met = self.evaluate(&format!(
            "(async () => {{
                const end = performance.now() + {PATIENCE_MS};
                while (!({condition}) && performance.now() < end) await new Promise((done) => setTimeout(done, 10));
                return Boolean({condition});
            }})()"
        ));
        assert!(is_met == true, "{condition} is still false, and the page says: {}", self.text("body"));
    }

    #[track_caller]
    pub fn text(&mut self, selector: &str) -> String {
        self.with(selector, "it.innerText ?? it.textContent").as_str().unwrap().to_owned()
    }

    pub fn count(&mut self, selector: &str) -> u64 {
        self.evaluate(&format!("document.querySelectorAll({}).length", json!(selector))).as_u64().unwrap()
    }

    pub fn has_focus(&mut self, selector: &str) -> bool {
        self.evaluate(&format!("document.activeElement.matches({})", json!(selector))) == true
    }

    /// Whether an element is wholly on the screen, where nothing clips or covers it.
    #[track_caller]
    pub fn is_in_view(&mut self, selector: &str) -> bool {
        let test = "const { left, right, top, bottom } = it.getBoundingClientRect();
            const [x, y] = [(left + right) / 2, (top + bottom) / 2];
            const edges = [[left + 3, y], [right - 8, y], [x, top + 5], [x, bottom - 3]];
            edges.every((point) => it.contains(document.elementFromPoint(...point)))";
        self.with(selector, test) == true
    }

    /// Presses the mouse on the middle of an element, and lets go `across` pixels to the right.
    #[track_caller]
    pub fn drag(&mut self, selector: &str, across: f64) {
        let middle = self.with(
            selector,
            "it.scrollIntoView({ block: 'nearest', inline: 'nearest' });
             const box = it.getClientRects()[0];
             [box.x + box.width / 2, box.y + box.height / 2]",
        );
        for (kind, moved, buttons) in
            [("mousePressed", 0.0, 1), ("mouseMoved", across, 1), ("mouseReleased", across, 0)]
        {
            let x = middle[0].as_f64().unwrap() + moved;
            let event = json!({ "type": kind, "x": x, "y": middle[1], "button": "left", "buttons": buttons, "clickCount": 1 });
            self.0.call("Input.dispatchMouseEvent", event);
        }
        self.settle();
    }

    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        self.drag(selector, 0.0);
    }

    pub fn type_text(&mut self, text: &str) {
        self.0.call("Input.insertText", json!({ "text": text }));
    }

    /// A key by its name in the DOM, perhaps after `Shift+`.
    pub fn press(&mut self, keys: &str) {
        const SHIFT: u32 = 8;
        let (modifiers, key) = keys.strip_prefix("Shift+").map_or((0, keys), |key| (SHIFT, key));
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            "Escape" => (27, ""),
            "End" => (35, ""),
            "ArrowDown" => (40, ""),
            "/" => (191, "/"),
            _ => panic!("{key} has no code here"),
        };
        for (kind, text) in [("keyDown", text), ("keyUp", "")] {
            let event = json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text, "modifiers": modifiers });
            self.0.call("Input.dispatchKeyEvent", event);
        }
        self.settle();
    }

    /// Presses `Tab` or `Shift+Tab` until an element that matches has the focus.
    #[track_caller]
    pub fn reach(&mut self, selector: &str, key: &str) {
        let is_reached = (0..60).any(|_| {
            self.press(key);
            self.has_focus(selector)
        });
        assert!(is_reached, "the keyboard does not reach {selector}");
    }

    /// Checks that the page follows a light and a dark system, and is no wider than its window. Leaves a
    /// screenshot of each, as `screenshots/NAME-light.png` and `-dark.png` in `folder`.
    #[track_caller]
    pub fn look(&mut self, folder: &str, name: &str) {
        let folder = Path::new(folder).join("screenshots");
        std::fs::create_dir_all(&folder).unwrap();
        for scheme in ["dark", "light"] {
            let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
            self.0.call("Emulation.setEmulatedMedia", json!({ "features": features }));
            let picture = self.0.call("Page.captureScreenshot", json!({ "optimizeForSpeed": true }));
            let png = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
            std::fs::write(folder.join(format!("{name}-{scheme}.png")), png).unwrap();

            let [ground, ink] = ["backgroundColor", "color"].map(|part| {
                let green = format!("Number(getComputedStyle(it).{part}.split(',')[1])");
                self.with("body", &green).as_f64().unwrap()
            });
            let contrast = if scheme == "light" { ground - ink } else { ink - ground };
            assert!(contrast > 150.0, "{name} is not {scheme}");
        }
        assert_eq!(self.with("html", "it.scrollWidth - it.clientWidth"), 0, "{name} is too wide");
    }

    /// Fails on any exception, console message or breach of the page's policy so far, and on any request for
    /// an address that does not start with `own`.
    #[track_caller]
    pub fn assert_quiet(&mut self, own: &str) {
        self.settle();
        let is_complaint = |event: &&Value| match event["method"].as_str().unwrap() {
            "Runtime.exceptionThrown" | "Runtime.consoleAPICalled" | "Page.javascriptDialogOpening" => true,
            // A refusal by the server is the page's to show.
            "Log.entryAdded" => {
                event["params"]["entry"]["source"] != "network"
                    && event["params"]["entry"]["level"] != "verbose"
            }
            "Network.requestWillBeSent" => {
                let url = event["params"]["request"]["url"].as_str().unwrap();
                !url.starts_with(own) && url != "data:,"
            }
            _ => false,
        };
        let complaints: Vec<_> = self.0.events.iter().filter(is_complaint).collect();
        assert!(complaints.is_empty(), "{complaints:#?}");
    }

    /// A page that has work to do first has a promise of that, called `started`.
    fn wait_until_ready(&mut self) {
        self.evaluate("typeof started === 'undefined' || started");
        self.settle();
    }

    /// Lets the page handle what has happened, and draw it.
    fn settle(&mut self) {
        self.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))");
    }
}
