//! The Python package. What is checked of it is in `tests/python`.

use std::path::{Path, PathBuf};
use std::process::Command;

use dragon_tests::{
    Backend, Libraries, MIB, Outcome, everywhere, libexec, named, only_in_full, only_with_a_view,
    prefix,
};
use libtest_mimic::Trial;

use crate::toolchains::{REPOSITORY, output_of};
use crate::tracing::{look_at_report, write_report};

pub(crate) fn trials() -> Vec<Trial> {
    let mut quick = everywhere(&named!(python: files_and_arrays, no_launcher_is_needed));
    quick.extend(Backend::Emulator.trials(&named!(python: without_a_gpu_the_emulator_serves)));
    let libraries = named!(python: cupy, pytorch, cublas, served_cupy_and_pytorch_are_told_why_not);
    quick.extend(Backend::Gpu.trials(&libraries).into_iter().map(only_with_the_libraries));
    let mut slow = everywhere(&named!(python: a_kernel_pages_a_file_in_a_guest, direct_arrays));
    slow.extend(Backend::Emulator.trials(&named!(python:
        a_real_model_loads_as_the_reference_does,
        the_wheel_works_outside_the_checkout,
        pip_installs_from_a_git_url,
    )));
    quick.into_iter().chain(slow.into_iter().map(only_in_full)).map(only_with_a_view).collect()
}

/// They are too large for `scripts/setup` to fetch.
fn only_with_the_libraries(trial: Trial) -> Trial {
    let find = "import importlib.util as u; exit(not all(map(u.find_spec, ['cupy', 'torch'])))";
    let are_there = || Command::new("python3").args(["-c", find]).status().unwrap().success();
    let is_ignored = trial.has_ignored_flag() || !are_there();
    trial.with_ignored_flag(is_ignored)
}

fn files_and_arrays(backend: Backend) {
    run(backend, Way::Socket, &pytest(&["test_files.py", "test_arrays.py"])).success();
}

fn no_launcher_is_needed(backend: Backend) {
    run(backend, Way::Direct, &pytest(&["test_direct.py"])).success();
}

fn direct_arrays(backend: Backend) {
    run(backend, Way::Direct, &pytest(&["test_arrays.py"])).success();
}

fn without_a_gpu_the_emulator_serves(backend: Backend) {
    run(backend, Way::NoLauncher, &[script("paged_kernel.py")]).assert_printed("paged\n");
}

fn cupy(backend: Backend) {
    run(backend, Way::Direct, &pytest(&["test_cupy.py"])).success();
}

fn pytorch(backend: Backend) {
    run(backend, Way::Direct, &pytest(&["test_torch.py"])).success();
}

fn cublas(backend: Backend) {
    run(backend, Way::Direct, &pytest(&["test_cublas.py"])).success();
}

fn served_cupy_and_pytorch_are_told_why_not(backend: Backend) {
    let product = "import torch; square = torch.ones(8, 8, device='cuda'); print(square @ square)";
    for program in ["import cupy; print(cupy.ones(8))", product] {
        let Outcome { succeeded, logged, .. } =
            run(backend, Way::Socket, &["-c".into(), program.into()]);
        let is_told = logged.contains("do not run served") && logged.contains("run --direct");
        assert!(!succeeded && is_told, "{program}: {logged}");
    }
}

fn a_kernel_pages_a_file_in_a_guest(backend: Backend) {
    let dir = tempfile::tempdir().unwrap();
    let way = Way::Guest { trace: dir.path().join("trace") };
    run(backend, way, &[script("paged_kernel.py")]).assert_printed("paged\n");
    let page = write_report(dir.path());
    assert!(page.contains("data.npy") && page.contains("increment"), "{page}");
    // The kit has no browser, so its page can be taken to one.
    if let Some(kept) = std::env::var_os("DRAGON_TEST_REPORT") {
        std::fs::write(kept, &page).unwrap();
    }
    if backend == Backend::Emulator {
        let seen = look_at_report(dir.path(), "1");
        assert!(seen["load"].as_f64().unwrap() > 0.95 && seen["overflows"] == false, "{seen}");
    }
}

fn a_real_model_loads_as_the_reference_does(backend: Backend) {
    run(backend, Way::Socket, &[script("real_model.py")]).assert_printed("122 tensors\n");
}

fn the_wheel_works_outside_the_checkout(_: Backend) {
    let fresh = Environment::new();
    let (project, stage) = (format!("{REPOSITORY}/guest-driver/python"), prefix());
    let setting = format!("--config-settings=prefix={}", stage.display());
    output_of(fresh.command("pip").args(["wheel", "--no-deps", &setting, &project]));
    let name = format!("dragon_gpu-{}-py3-none-linux_x86_64.whl", env!("CARGO_PKG_VERSION"));
    output_of(fresh.command("pip").args(["install", &name]));
    fresh.pages_a_file();
}

/// It builds the last commit.
fn pip_installs_from_a_git_url(_: Backend) {
    // The clone's builds must not pass for the checkout's, but can start from a copy of them.
    let (scratch, fresh) = (Path::new(env!("CARGO_TARGET_TMPDIR")), Environment::new());
    let target = tempfile::tempdir_in(scratch).unwrap();
    output_of(Command::new("cp").arg("-a").arg(scratch.join("../debug")).arg(target.path()));
    let url = format!("git+file://{REPOSITORY}#subdirectory=guest-driver/python");
    let mut pip = fresh.command("pip");
    pip.args(["install", "--config-settings=profile=dev", &url]);
    output_of(pip.env("CARGO_TARGET_DIR", target.path()));
    fresh.pages_a_file();
}

/// A new virtual environment, which is also the working directory.
struct Environment(tempfile::TempDir);

impl Environment {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        output_of(Command::new("python3").args(["-m", "venv"]).arg(dir.path()));
        Self(dir)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.0.path().join("bin").join(program));
        command.current_dir(&self.0).env_remove("PYTHONPATH").env_remove("MAKEFLAGS");
        command
    }

    fn pages_a_file(&self) {
        let kernels = ["cuda-core==1.2.2", "cuda-bindings==13.0.3"];
        output_of(self.command("pip").args(["install", "--no-compile"]).args(kernels));
        let files = output_of(self.command("pip").args(["show", "--files", "dragon-gpu"]));
        assert!(files.contains("dragon_gpu/py.typed"), "{files}");
        let mut launched = self.command("dragonctl");
        launched.args(["run", "--gpu=emulated", "--gpu-memory=1MiB", "bin/python"]);
        launched.arg(script("paged_kernel.py")).envs(settings("emulated", MIB));
        assert_eq!(output_of(&mut launched), "paged\n");

        let mut direct = self.command("python");
        direct.args(["-c", "import paged_kernel as it; print(it.dragon_gpu.is_direct())"]);
        direct.env("PYTHONPATH", libexec("python/tests")).envs(settings("0", MIB));
        assert_eq!(output_of(direct.env("LD_LIBRARY_PATH", libexec("stand-in"))), "paged\nTrue\n");
    }
}

enum Way {
    NoLauncher,
    /// The same, with the stand-in for NVIDIA's driver in place of the emulator.
    Direct,
    Socket,
    Guest {
        trace: PathBuf,
    },
}

fn run(backend: Backend, way: Way, arguments: &[String]) -> Outcome {
    let is_direct = matches!(way, Way::Direct);
    let (gpu, budget) = (if is_direct { "0" } else { backend.flag() }, backend.pick(MIB, 32 * MIB));
    let (libraries, flags) = match &way {
        Way::NoLauncher | Way::Direct => (Libraries::Native, vec![]),
        Way::Socket => (Libraries::Served { gpu, budget, in_vm: false }, vec![]),
        Way::Guest { trace } => (
            Libraries::Served { gpu, budget, in_vm: true },
            vec!["--trace", trace.to_str().unwrap()],
        ),
    };
    // A GPU machine has its own packages, and no checkout.
    let fetched = ["python", "python-tests"].map(|dir| format!("{REPOSITORY}/build/deps/{dir}"));
    let mut words = vec![
        // The programs that a test starts would each compile NumPy's sources again.
        "--unset=PYTHONDONTWRITEBYTECODE".into(),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1".into(),
        format!("PYTHONPATH={}:{}", libexec("python").display(), fetched.join(":")),
    ];
    words.extend(settings(gpu, budget).map(|(name, value)| format!("{name}={value}")));
    if is_direct && backend == Backend::Emulator {
        words.push(format!("LD_LIBRARY_PATH={}", libexec("stand-in").display()));
    }
    let words = [&words[..], &["python3".into()], arguments].concat();
    libraries.run_with(&flags, Path::new("env"), &words)
}

fn settings(gpu: &str, budget: u64) -> [(&'static str, String); 4] {
    [
        ("DRAGON_GPU", gpu.into()),
        ("DRAGON_GPU_MEMORY", budget.to_string()),
        ("DRAGON_TEST_BUDGET", budget.to_string()),
        ("DRAGON_PREFIX", prefix().display().to_string()),
    ]
}

fn pytest(files: &[&str]) -> Vec<String> {
    let flags = "-m pytest -q --tb=short -p no:cacheprovider --basetemp=files";
    flags.split(' ').map(String::from).chain(files.iter().map(|name| script(name))).collect()
}

fn script(name: &str) -> String {
    libexec("python/tests").join(name).display().to_string()
}
