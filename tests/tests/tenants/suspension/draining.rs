//! Programs move between GPUs. The `gpu::` test drains an emulated GPU to the real one.

use std::thread;
use std::time::Duration;

use dragon_admin::{Cause, Command, Drained, Refusal, Resumed, Vm};
use dragon_protocol::{Code, StreamId};
use dragon_tests::{
    Backend, Ending, KIB, MIB, Program, READ_WRITE, Supervisor, add_one, assert_fails, assert_file,
    assert_refused, everywhere, named, random_file,
};
use libtest_mimic::Trial;
use rustix::process::{Signal, kill_process};

use super::{PATIENCE, exactly, name, resume, suspend};

pub(super) fn trials() -> Vec<Trial> {
    let mut trials = everywhere(&named! { suspension: a_drain_gives_a_vm_another_gpu });
    trials.extend(Backend::Emulator.trials(&named! { suspension:
        programs_move_between_the_gpus_of_their_vm,
        a_vm_that_cannot_move_runs_on_and_keeps_no_other,
        a_daemon_that_dies_fails_the_drain,
    }));
    trials
}

/// Has GPU `a`, and the emulated `b`.
fn two_gpus(backend: Backend, vms: &[(&str, &[&str])]) -> Supervisor {
    let second = "gpus.b = { device = 'emulated', memory = '8M' }";
    let supervisor = Supervisor::start(&format!("{}\n{second}", backend.config(2 * MIB)));
    for (vm, gpus) in vms {
        let gpus = gpus.iter().copied().map(name).collect();
        supervisor.attach_as(vm, Vm { gpus, ..supervisor.vm(vm, exactly(MIB)) }).unwrap();
    }
    supervisor
}

fn drain(supervisor: &Supervisor, gpu: &str) -> Result<Vec<Drained>, Refusal> {
    supervisor.call(Command::Drain { gpu: name(gpu), to: None, timeout: Some(PATIENCE) })
}

/// Changes a file that it has mapped before `interruption`, and one that it maps after.
fn work_around(supervisor: &Supervisor, program: &Program, interruption: impl FnOnce()) {
    let [early, late] = ["one/early", "one/late"].map(|path| supervisor.path(path));
    let [mut early_bytes, mut late_bytes] =
        [&early, &late].map(|path| random_file(path, 2 * MIB, 1));
    let first = program.map_file(&early, READ_WRITE);
    program.increment(first, 2 * MIB, KIB, Ending::Return);
    interruption();
    for start in [first, program.map_file(&late, READ_WRITE)] {
        program.increment(start, 2 * MIB, KIB, Ending::Return);
        program.unmap(start).unwrap();
    }
    (0..2).for_each(|_| add_one(&mut early_bytes, KIB));
    add_one(&mut late_bytes, KIB);
    assert_file(&early, &early_bytes);
    assert_file(&late, &late_bytes);
}

fn a_drain_gives_a_vm_another_gpu(backend: Backend) {
    let mut supervisor = two_gpus(backend, &[("one", &["b"])]);
    let (program, asleep) = (supervisor.program("one"), supervisor.program("one"));
    let old = [supervisor.children("one", "pager"), supervisor.children("one", "worker")].concat();
    suspend(&supervisor, "one", 2).unwrap();
    work_around(&supervisor, &program, || {
        let drained = Drained {
            vm: name("one"),
            to: "a".parse().unwrap(),
            programs: vec![1],
            replaced: true,
        };
        assert_eq!(drain(&supervisor, "b"), Ok(vec![drained]));
    });
    let now = [supervisor.children("one", "pager"), supervisor.children("one", "worker")].concat();
    assert!(now.iter().all(|process| !old.contains(process)));

    supervisor.stop(Signal::TERM);
    supervisor.start_again().unwrap();
    let gpus = supervisor.report().gpus;
    assert_eq!(
        [gpus[0].guaranteed_bytes, gpus[1].guaranteed_bytes, gpus[1].used_bytes],
        [MIB, 0, 0]
    );
    assert_eq!(resume(&supervisor, "one", 2).unwrap().gpu, name("a"));
    asleep.synchronize().unwrap();
    supervisor.program("one").synchronize().unwrap();
}

fn programs_move_between_the_gpus_of_their_vm(backend: Backend) {
    let supervisor = two_gpus(backend, &[("one", &["a", "b"])]);
    let program = supervisor.program("one");
    let counts = || {
        Vec::from_iter(supervisor.report_of("one").status.gpus.iter().map(|gpu| gpu.programs.len()))
    };
    work_around(&supervisor, &program, || {
        suspend(&supervisor, "one", 1).unwrap();
        let resume =
            Command::Resume { vm: name("one"), program: 1, into: None, gpu: Some(name("b")) };
        assert_eq!(supervisor.call::<Resumed>(resume).unwrap().gpu, name("b"));
    });
    assert_eq!(counts(), [0, 1]);
    work_around(&supervisor, &program, || assert!(!drain(&supervisor, "b").unwrap()[0].replaced));
    assert_eq!(counts(), [1, 0]);
}

fn a_vm_that_cannot_move_runs_on_and_keeps_no_other(backend: Backend) {
    let supervisor = two_gpus(backend, &[("one", &["b"]), ("three", &["b"]), ("two", &["b"])]);
    let (program, failed) = (supervisor.program("one"), supervisor.program("one"));
    failed.increment(failed.allocate(KIB).unwrap(), KIB, 1, Ending::Trap);
    assert_fails(failed.synchronize_stream(StreamId::DEFAULT), Code::LaunchFailed, "");
    work_around(&supervisor, &program, || {
        let refusal = drain(&supervisor, "b").unwrap_err().message;
        assert!(refusal.starts_with("cannot drain b: one: cannot suspend program 2"), "{refusal}");
        assert!(refusal.ends_with("three has moved to a; two has moved to a"), "{refusal}");
    });
    assert_refused(drain(&supervisor, "b"), Cause::NoRoom, "room for its guarantee");
    assert_eq!(supervisor.report_of("one").config.gpus, [name("b")]);
}

fn a_daemon_that_dies_fails_the_drain(backend: Backend) {
    let supervisor = two_gpus(backend, &[("one", &["b", "a"])]);
    let (program, daemon) = (supervisor.program("one"), supervisor.daemon("one"));
    program.increment(program.allocate(KIB).unwrap(), KIB, 1, Ending::Spin);
    program.stats().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            // By then, the drain waits for the kernel.
            thread::sleep(Duration::from_millis(500));
            kill_process(daemon, Signal::KILL).unwrap();
        });
        assert_refused(drain(&supervisor, "b"), Cause::Failed, "does not answer");
    });
}
