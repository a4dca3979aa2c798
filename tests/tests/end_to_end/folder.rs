//! A temporary folder in which tests run the two commands.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::{env, fs};

use sinter_tests::File;
use tempfile::TempDir;

pub struct Folder(TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// It starts with `model.gguf`.
    pub fn with(model: &File) -> Self {
        let folder = Self::empty();
        model.write(folder.0.path());
        folder
    }

    /// Writes `NAME.key` and `NAME.pub`.
    pub fn make_key(&self, name: &str) {
        self.succeeds(&format!("openssl genpkey -algorithm ed25519 -out {name}.key"));
        self.succeeds(&format!("openssl pkey -in {name}.key -pubout -out {name}.pub"));
    }

    /// Gives its standard output and standard error.
    #[track_caller]
    pub fn succeeds(&self, line: &str) -> [String; 2] {
        outcome(&mut self.command(line), 0)
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, cause: &[&str]) {
        let [output, message] = outcome(&mut self.command(line), 1);
        print!("{message}");
        assert_eq!((message.lines().count(), output.len()), (1, 0), "{line}: {message}");
        assert!(cause.iter().all(|word| message.contains(word)), "{line}: {cause:?} not in {message}");
    }

    /// Cargo builds both commands beside the folder of this test, when it tests the whole workspace.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace().map(|word| {
            if !matches!(word, "sinter" | "sinter-run") {
                return word.into();
            }
            let program = env::current_exe().unwrap().parent().unwrap().with_file_name(word);
            assert!(program.exists(), "{} is not built: run `cargo build --bins` first", program.display());
            program
        });
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(self.0.path());
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// In order.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The numbers of a NumPy file.
    pub fn floats(&self, name: &str) -> Vec<f32> {
        let array = self.read(name);
        let values = &array[10 + usize::from(u16::from_le_bytes([array[8], array[9]]))..];
        values.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }
}

/// The standard output and standard error of a command, which must end with this status.
#[track_caller]
pub fn outcome(command: &mut Command, status: i32) -> [String; 2] {
    let Output { status: actual, stdout, stderr } = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("{command:?}: {error}; scripts/test installs the tools"),
    };
    let texts = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert_eq!(actual.code(), Some(status), "{command:?}: {}", texts[1]);
    texts
}
