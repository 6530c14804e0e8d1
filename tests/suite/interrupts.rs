//! What a run leaves when a signal ends it.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Sandbox, in_repository};

const COMPILE: &str = "compile large.json --random-weights 1 -o tiny";
const GENERATE: &str = "generate large.json --random-weights 1 -o out.png";
const QUANTIZE: &str = "quantize large.json --random-weights 1 -o int8.safetensors";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_tiny_artifact();
    sandbox.write("large.json", fs::read(in_repository("examples/ddpm-cifar10.json")).unwrap());
    fs::create_dir(sandbox.path("cache")).unwrap();
    sandbox
}

fn is_writing_a_shard(folder: PathBuf) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    folder.ends_with("unfinished.bin") || entries.any(|entry| is_writing_a_shard(entry.path()))
}

/// Starts a command, and waits until it has unfinished work on the disk.
fn at_work(sandbox: &Sandbox, command: &str) -> Child {
    let mut child = sandbox.command(command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !is_writing_a_shard(sandbox.path("")) {
        assert!(child.try_wait().unwrap().is_none(), "{command} ended before it could be interrupted");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    child
}

fn end(mut child: Child, signal: Signal) {
    kill_process(Pid::from_child(&child), signal).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
}

#[test]
fn an_interrupted_run_leaves_nothing() {
    // A shell starts its background jobs with SIGINT ignored. A handler here undoes that for the children.
    signal_hook::flag::register_conditional_default(Signal::INT.as_raw(), std::sync::Arc::new(true.into()))
        .unwrap();
    let sandbox = sandbox();
    let before = sandbox.tree("");
    for (command, signal) in [(COMPILE, Signal::TERM), (GENERATE, Signal::INT), (QUANTIZE, Signal::INT)] {
        end(at_work(&sandbox, command), signal);
        assert!(sandbox.tree("") == before, "{command}");
    }
}

#[test]
fn what_a_kill_leaves_is_removed_by_the_next_run_that_writes_there() {
    let sandbox = sandbox();
    sandbox.ok("inspect large.json --write-description description.json");
    let before = sandbox.tree("");
    for (killed, next) in [
        (COMPILE, "inspect large.json --write-description description.json"),
        (QUANTIZE, "compile tiny.ir --random-weights 1 -o tiny"),
        (GENERATE, "cache --clear"),
    ] {
        end(at_work(&sandbox, killed), Signal::KILL);
        let mut left = sandbox.tree("");
        assert!(left != before);
        left.retain(|path, _| !path.to_str().unwrap().contains(".diffc-"));
        assert!(left == before, "{killed}");
        sandbox.ok(next);
        assert!(sandbox.tree("") == before, "{next}");
    }
}

#[test]
fn the_work_of_a_live_run_is_left_alone() {
    let sandbox = sandbox();
    let mut compile = at_work(&sandbox, COMPILE);
    kill_process(Pid::from_child(&compile), Signal::STOP).unwrap();
    let other = sandbox.run("compile tiny.ir -o other");
    kill_process(Pid::from_child(&compile), Signal::CONT).unwrap();
    assert!(compile.wait().unwrap().success() && other.code == Some(0));
}
