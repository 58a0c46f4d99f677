//! Headless Chromium, driven through its debugging protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::wait::{DEADLINE, poll};
use crate::{Missing, Node, program};

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    calls: u64,
}

impl Browser {
    pub fn start(node: &Node) -> Result<Self, Missing> {
        let mut command = node.outsider("/bin/sh".as_ref());
        command
            .args(["-c", "exec \"$@\" 3<&0 4>&1 </dev/null >/dev/null 2>&1", "sh"])
            .arg(program("chromium")?);
        command.args([
            "--headless",
            "--remote-debugging-pipe",
            "--disable-gpu",
            "--no-first-run",
            "--disable-background-networking",
        ]);
        // The tests run as root, where it has no sandbox.
        command.args(["--disable-component-update", "--disable-sync", "--no-sandbox"]);
        command
            .arg(format!("--user-data-dir={}", node.path("browser").display()))
            .env("HOME", node.path("tmp"))
            .env("TMPDIR", node.path("tmp"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("start Chromium");
        let mut browser = Self {
            answers: BufReader::new(child.stdout.take().expect("a pipe")),
            child,
            session: Value::Null,
            calls: 0,
        };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        browser.session = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))
            ["sessionId"]
            .take();
        Ok(browser)
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": parameters});
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        write!(self.child.stdin.as_mut().expect("a pipe"), "{request}\0").expect("write to Chromium");
        let messages = (&mut self.answers)
            .split(0)
            .map_while(Result::ok)
            .filter_map(|text| serde_json::from_slice::<Value>(&text).ok());
        messages.into_iter().find(|message| message["id"] == self.calls).expect("Chromium's answer")["result"]
            .take()
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": expression}))["result"]["value"].take()
    }

    /// Waits until the page shows this text.
    #[track_caller]
    pub fn sees(&mut self, wanted: &str) {
        let mut text = String::new();
        let found = poll(DEADLINE, || {
            text = self.evaluate("document.body.innerText").as_str().unwrap_or_default().into();
            text.contains(wanted).then_some(())
        });
        assert!(found.is_some(), "the page never showed {wanted:?}:\n{text}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
