//! A running server, and plain HTTP requests to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

pub struct Server {
    pub process: Child,
    pub address: String,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let (mut line, mut log) = (String::new(), BufReader::new(process.stderr.as_mut().unwrap()));
        while !line.contains("http://") && log.read_line(&mut line).unwrap() > 0 {}
        let address = line.split_whitespace().find_map(|word| word.strip_prefix("http://"));
        let server = Self { process, address: address.unwrap_or_default().into() };
        assert!(server.address.starts_with("127.0.0.1:"), "{line}");
        server
    }

    /// Sends a signal, such as `TERM`.
    pub fn signal(&self, name: &str) {
        let line = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success());
    }

    pub fn post(&self, request: &Value, key: &str) -> TcpStream {
        self.post_to("/v1/completions", request, key)
    }

    pub fn post_to(&self, route: &str, request: &Value, key: &str) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(&self.address).unwrap(), request.to_string());
        let headers = format!("authorization: Bearer {key}\r\ncontent-length: {}", body.len());
        stream.write_all(format!("POST {route} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).unwrap();
        stream
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

pub fn response(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

pub fn body(stream: TcpStream) -> Value {
    let response = response(stream);
    assert!(response.starts_with("HTTP/1.0 200"), "{response}");
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}
