//! `dragonctl run` and `vhost-dragon`, as a script sees them.
//!
//! A VM takes seconds to boot, so each test checks as much as one run can show.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::thread;

use dragon_tests::{eventually, prefix};
use rustix::process::{Pid, Signal, kill_process};

const HOST: &[&str] = &[];
const VM: &[&str] = &["--vm"];

/// A working directory, and a `TMPDIR` by which all that a run leaves behind can be found.
struct Place {
    root: tempfile::TempDir,
}

impl Place {
    fn new() -> Self {
        let place = Self { root: tempfile::tempdir().unwrap() };
        for dir in [place.work(), place.temp()] {
            fs::create_dir(dir).unwrap();
        }
        place
    }

    fn work(&self) -> PathBuf {
        self.root.path().join(OsStr::from_bytes(b"work, d\xe9j\xe0 vu"))
    }

    fn temp(&self) -> PathBuf {
        self.root.path().join("temp")
    }

    fn command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.work()).env("TMPDIR", self.temp()).env_remove("RUST_LOG");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn daemon(&self) -> Command {
        let mut command = self.command(prefix().join("bin/vhost-dragon"));
        command.args(["--gpu", "emulated"]).env("XDG_CACHE_HOME", self.root.path());
        command
    }

    fn dragonctl(&self) -> Command {
        let mut command = self.command(prefix().join("bin/dragonctl"));
        command.arg("run");
        command
    }

    fn script(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.dragonctl();
        command.args(["--quiet", "--gpu", "emulated"]).args(flags);
        command.args(["--", "sh", "-c", script, "script"]);
        command
    }

    /// Starts a script, and waits for its first line.
    fn start(&self, flags: &[&str], script: &str) -> Child {
        let mut child = self.script(flags, script).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "{:?}", child.wait_with_output());
        child
    }

    /// The command lines of the processes that have our `TMPDIR`.
    fn processes(&self) -> Vec<String> {
        let mark = [b"TMPDIR=", self.temp().as_os_str().as_bytes()].concat();
        let marked = |process: fs::DirEntry| {
            let environment = fs::read(process.path().join("environ")).ok()?;
            environment.split(|&byte| byte == 0).find(|variable| *variable == mark)?;
            Some(text(&fs::read(process.path().join("cmdline")).ok()?))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(marked).collect()
    }

    fn assert_clean(&self) {
        assert_eq!(self.processes(), [""; 0]);
        assert_eq!(fs::read_dir(self.temp()).unwrap().count(), 0);
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

#[track_caller]
fn assert_fails(output: &Output, code: i32, cause: &str) {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    assert!(text(&output.stderr).contains(cause), "no {cause:?} in {output:?}");
    assert_eq!(text(&output.stdout), "");
}

/// Makes two tests of each function, which takes `dragonctl`'s flags.
macro_rules! on_the_host_and_in_a_vm {
    ($($test:ident),* $(,)?) => {
        mod on_the_host {
            $(#[test] fn $test() { super::$test(super::HOST) })*
        }
        mod in_a_vm {
            $(#[test] fn $test() { super::$test(super::VM) })*
        }
    };
}

on_the_host_and_in_a_vm!(
    arguments_environment_and_status_pass_exactly,
    streams_pass_every_byte,
    signals_reach_the_program,
    a_closed_pipe_ends_the_program,
    a_missing_program_is_named,
    no_process_outlives_a_killed_dragonctl,
);

fn arguments_environment_and_status_pass_exactly(flags: &[&str]) {
    let place = Place::new();
    let long = [b'x'; 100_000];
    let words: [&[u8]; 12] = [
        b"",
        b"007",
        b"a  b",
        b"--vm",
        b"--",
        b"*",
        b"'\"$HOME`\\",
        b"two\nlines",
        b"\xff",
        &long,
        &long,
        &long,
    ];
    let script = r#"printf '%s\0' "$(pwd -P)" "$WORD" "$@"; sleep 600 & exit 42"#;
    let mut command = place.script(flags, script);
    let output = command.args(words.map(OsStr::from_bytes)).env("WORD", "a=b c").output().unwrap();

    let work = place.work().canonicalize().unwrap();
    let expected = [work.as_os_str().as_bytes(), b"a=b c", &words.join(&0), b""].join(&0);
    assert_eq!((output.status.code(), text(&output.stderr).as_str()), (Some(42), ""));
    assert!(output.stdout == expected, "{:.300}", text(&output.stdout));
    place.assert_clean();
}

fn streams_pass_every_byte(flags: &[&str]) {
    let place = Place::new();
    let mut command = place.script(flags, "cat; printf 'no newline' >/dev/stderr");
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let input: Vec<u8> = (0..3_000_000u32).map(|index| (index % 257) as u8).collect();
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|threads| {
        let input = &input;
        threads.spawn(move || stdin.write_all(input).unwrap());
        child.wait_with_output().unwrap()
    });
    assert_eq!((output.status.code(), text(&output.stderr).as_str()), (Some(0), "no newline"));
    assert!(output.stdout == input);
}

fn signals_reach_the_program(flags: &[&str]) {
    let place = Place::new();
    let script = "trap 'echo caught' USR1; echo ready; while :; do sleep 600 & wait; done";
    let mut child = place.start(flags, script);
    signal(&child, Signal::USR1);
    let mut said = [0; 7];
    child.stdout.as_mut().unwrap().read_exact(&mut said).unwrap();
    assert_eq!(&said, b"caught\n");

    signal(&child, Signal::INT);
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
    place.assert_clean();
}

fn a_closed_pipe_ends_the_program(flags: &[&str]) {
    let place = Place::new();
    let mut child = place.start(flags, "exec yes");
    drop(child.stdout.take());
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::PIPE.as_raw()));
    place.assert_clean();
}

fn a_missing_program_is_named(flags: &[&str]) {
    let place = Place::new();
    let output = place.dragonctl().args(flags).args(["--gpu=emulated", "./absent"]).output();
    assert_fails(&output.unwrap(), 127, "cannot run ./absent: No such file");
    place.assert_clean();
}

fn no_process_outlives_a_killed_dragonctl(flags: &[&str]) {
    let place = Place::new();
    let mut child = place.start(flags, "echo ready; exec sleep 600");
    // A process shows no environment in the middle of an `exec`.
    eventually("the start of all", || place.processes().len() >= 3);
    child.kill().unwrap();
    child.wait().unwrap();
    eventually("the end of all", || place.processes().is_empty());
}

#[test]
fn a_vm_writes_only_to_the_share_and_its_own_tmpdir() {
    let place = Place::new();
    fs::create_dir(place.work().join("share")).unwrap();
    fs::write(place.work().join("share/in"), "shared\n").unwrap();
    fs::write(place.work().join("outside"), "visible\n").unwrap();
    let script = r#"set -e
        nproc
        cat share/in outside | tee "$TMPDIR/own" >share/out
        mkdir share/dir && mv share/in share/dir/ && ln -s dir/in share/link && cat share/link
        ! (echo changed >outside) 2>/dev/null"#;
    let flags = ["--vm", "--shared-dir=share", "--accel=tcg", "--vm-cpus=1", "--vm-memory=256M"];
    let output = place.script(&flags, script).output().unwrap();

    assert!(output.status.success(), "{output:?}");
    assert_eq!(text(&output.stdout), "1\nshared\n");
    let read = |name| fs::read_to_string(place.work().join(name)).unwrap();
    assert_eq!(read("share/out"), "shared\nvisible\n");
    assert_eq!(read("share/dir/in"), "shared\n");
    assert_eq!(read("outside"), "visible\n");
    place.assert_clean();
}

#[test]
fn a_vm_sees_at_once_what_the_host_wrote() {
    let place = Place::new();
    let data = place.work().join("data");
    fs::write(&data, "old\n").unwrap();
    let script =
        "echo $(cat data); until [ -e done ]; do sleep .1; done; stat -c %s data; cat data";
    let child = place.start(VM, script);
    fs::write(&data, "newer\n").unwrap();
    fs::write(place.work().join("done"), "").unwrap();
    assert_eq!(text(&child.wait_with_output().unwrap().stdout), "6\nnewer\n");
}

#[test]
fn emulated_processors_share_one_thread() {
    let place = Place::new();
    let mut child = place.script(&["--vm", "--accel=tcg"], "sleep 600").spawn().unwrap();
    let qemu = || place.processes().into_iter().find(|it| it.contains("qemu-system"));
    eventually("QEMU's start", || qemu().is_some());
    let arguments = qemu().unwrap();
    signal(&child, Signal::INT);
    child.wait().unwrap();
    assert!(arguments.contains("-accel\0tcg,thread=single\0"), "{arguments}");
}

#[test]
fn a_signal_during_boot_ends_the_run() {
    let place = Place::new();
    let mut child = place.script(VM, "sleep 600").spawn().unwrap();
    eventually("QEMU's start", || place.processes().iter().any(|it| it.contains("qemu-system")));
    signal(&child, Signal::INT);
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
    place.assert_clean();
}

#[test]
fn a_vm_that_cannot_start_is_reported_with_qemus_words() {
    let place = Place::new();
    // More than a processor can address.
    let output = place.script(&["--vm", "--vm-memory=8000000T"], "echo ran").output().unwrap();
    assert_fails(&output, 125, "It last printed:");
    place.assert_clean();
}

#[test]
fn what_was_paged_is_printed_and_written() {
    let place = Place::new();
    let flags = ["--gpu=emulated", "--gpu-memory", "4 MiB", "--stats=stats.json", "true"];
    let output = place.dragonctl().args(flags).output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
    assert!(text(&output.stderr).contains("dragonctl: read 0 B and wrote 0 B"), "{output:?}");

    let stats = fs::read(place.work().join("stats.json")).unwrap();
    let stats: serde_json::Value = serde_json::from_slice(&stats).unwrap();
    let keys = "faults bytes_read bytes_written evictions peak_gpu_bytes launches_native \
                launches_guarded";
    assert!(keys.split(' ').all(|key| stats[key].is_u64()), "{stats}");
}

#[test]
fn bad_flags_are_named_and_nothing_runs() {
    let place = Place::new();
    fs::write(place.work().join("file"), "").unwrap();
    for (flags, code, cause) in [
        ("--direct --no-vmm", 2, "--no-vmm"),
        ("--direct --gpu=emulated", 125, "--direct"),
        ("--gpu=fast", 125, "'fast'"),
        ("--gpu-memory=lots", 125, "expected a size"),
        ("--gpu-memory=1023K", 125, "the smallest budget is 1 MiB"),
        ("--shared-dir=absent", 125, "cannot share absent: No such file"),
        ("--shared-dir=file", 125, "cannot share file: Not a directory"),
        ("--gpu=emulated --scratch-dir=file", 125, "scratch files in file: Not a directory"),
        ("--gpu=emulated --stats=absent/stats", 125, "cannot write statistics to absent/stats"),
        ("--vm --shared-dir=/", 125, "cannot share /"),
        ("--vm --vm-memory=1M", 2, "at least 256 MiB"),
        ("--vm --vm-cpus=0", 2, "--vm-cpus"),
        ("--accel=tcg", 2, "--vm"),
    ] {
        let mut command = place.dragonctl();
        command.args(flags.split(' ')).args(["--", "echo", "ran"]);
        assert_fails(&command.output().unwrap(), code, cause);
        place.assert_clean();
    }
    let output = place.dragonctl().args(["--gpu=emulated", "./file"]).output().unwrap();
    assert_fails(&output, 126, "cannot run ./file: Permission denied");
}

#[test]
fn a_tree_works_where_the_loader_could_not_name_it() {
    let place = Place::new();
    let moved = place.root.path().join("a b:c");
    fs::create_dir(&moved).unwrap();
    let mut copy = Command::new("cp");
    copy.arg("-R").args(["bin", "lib"].map(|dir| prefix().join(dir))).arg(&moved);
    assert!(copy.status().unwrap().success());

    let mut command = place.command(moved.join("bin/dragonctl"));
    let output =
        command.args(["run", "--gpu=emulated", "cat", "/proc/self/maps"]).output().unwrap();
    assert!(text(&output.stdout).contains("a b:c/lib/libcudart.so.13"), "{output:?}");
}

#[test]
fn the_daemon_ends_cleanly_on_a_signal_or_when_its_vm_hangs_up() {
    for stop in [Some(Signal::TERM), Some(Signal::INT), None] {
        let place = Place::new();
        let (socket, stats) = (place.temp().join("socket"), place.work().join("stats.json"));
        let mut daemon = place.daemon();
        daemon.arg("--socket-path").arg(&socket).args(["--shared-dir=.", "--stats=stats.json"]);
        let mut child = daemon.spawn().unwrap();
        eventually("the daemon's start", || stats.exists());
        match stop {
            Some(stop) => signal(&child, stop),
            None => drop(UnixStream::connect(&socket).unwrap()),
        }
        assert!(child.wait().unwrap().success(), "{stop:?}");
        assert!(fs::read_to_string(stats).unwrap().contains("\"faults\":0"));
        place.assert_clean();
    }
}

#[test]
fn the_daemon_names_a_bad_flag_or_path() {
    let place = Place::new();
    for (flags, code, cause) in [
        ("--socket-path=socket", 2, "--shared-dir"),
        ("--socket-path=socket --shared-dir=. --tag=", 2, "a tag has 1 to 36 bytes"),
        ("--socket-path=socket --shared-dir=absent", 1, "cannot share absent"),
        ("--socket-path=absent/socket --shared-dir=.", 1, "cannot listen at absent/socket"),
    ] {
        assert_fails(&place.daemon().args(flags.split(' ')).output().unwrap(), code, cause);
        assert_eq!(fs::read_dir(place.work()).unwrap().count(), 0);
    }
}

#[test]
fn the_daemon_prints_its_capabilities() {
    let output = Place::new().daemon().arg("--print-capabilities").output().unwrap();
    let capabilities: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(capabilities["type"], "fs");
}

#[test]
fn man_pages_and_completions_have_the_flags_and_nothing_hidden() {
    let share = prefix().join("share");
    let read = |file: &str| fs::read_to_string(share.join(file)).unwrap().replace("\\-", "-");
    for (file, words) in [
        ("man/man1/dragonctl.1", "dragonctl-doctor(1)"),
        ("man/man1/dragonctl-set.1", "--guaranteed-memory"),
        ("man/man1/vhost-dragon.1", "--config"),
        ("zsh/site-functions/_dragonctl", "--admin-socket"),
        ("zsh/site-functions/_vhost-dragon", "--config"),
        ("fish/vendor_completions.d/dragonctl.fish", "admin-socket"),
        ("fish/vendor_completions.d/vhost-dragon.fish", "shared-dir"),
    ] {
        assert!(read(file).contains(words) && !read(file).contains("write-manuals"), "{file}");
    }
    let complete = |line: &str| {
        let script = r#". "$0/$1"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            $(complete -p "$1" | sed 's/.*-F //; s/ .*//') "$1" "${@: -1}" "${@: -2:1}"
            echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        bash.args(["-c", script]).arg(share.join("bash-completion/completions"));
        text(&bash.args(line.split(' ')).output().unwrap().stdout)
    };
    assert_eq!(complete("dragonctl a"), "attach\n");
    assert_eq!(complete("dragonctl set web --we"), "--weight\n");
    assert_eq!(complete("vhost-dragon --con"), "--config\n");
    assert_eq!(complete("vhost-dragon w"), "\n");
}
