//! The programs that a test starts.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::eventually;

pub(super) const HOST: &str = env!("CARGO_BIN_EXE_test-host");

/// A child with its output in a file. It is killed with all of its own children.
pub(crate) struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command, log: PathBuf) -> Self {
        File::create(&log).unwrap();
        Self::sharing_log(command, log)
    }

    pub(super) fn sharing_log(command: &mut Command, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log).unwrap();
        let child = command
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .process_group(0)
            .spawn()
            .unwrap();
        Self { child, log }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn terminate(&self) {
        kill_process_group(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }

    pub(crate) fn exit(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub(crate) async fn line_with(&self, wanted: &str) -> String {
        let find = async || {
            self.log()
                .split_inclusive('\n')
                .find(|it| it.contains(wanted) && it.ends_with('\n'))
                .map(|it| it.trim().to_owned())
        };
        eventually(wanted, find).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.exit().is_none() {
            _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("{}", &log[log.ceil_char_boundary(log.len().saturating_sub(3000))..]);
        }
    }
}

/// The command line in `folder`, with no AWS to reach.
pub(crate) fn cli(folder: &Path) -> Command {
    let mut command = Command::new(Path::new(HOST).with_file_name("a2a-gateway"));
    command.current_dir(folder).stdin(Stdio::null()).env_clear().envs([
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "test"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("USER", "the-cfo"),
    ]);
    command
}

/// What a command printed, or if it failed, its complaint.
pub(crate) fn stdout(Output { status, stdout, stderr }: Output) -> Result<String, String> {
    if status.success() {
        Ok(String::from_utf8(stdout).unwrap())
    } else {
        Err(String::from_utf8(stderr).unwrap())
    }
}
