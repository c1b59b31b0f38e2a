//! QEMU's command line.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use crate::args::{Accel, Machine};
use crate::daemon::{HOST_ROOT_SOCKET, SHARE_SOCKET};
use crate::install::Install;

/// The mount tag of the shared directory.
pub(super) const SHARE_TAG: &str = "dragon";
/// The mount tag that the guest's `init` takes for its root.
const HOST_ROOT_TAG: &str = "host";
const QEMU: &str = "qemu-system-x86_64";
/// Linux patches its own code as it boots. With a thread for each processor, QEMU now and then goes
/// on running a half-patched instruction, and the guest hangs or panics.
const EMULATOR: &str = "tcg,thread=single";
/// A panic ends QEMU at once. The rest skips what is slow or fails on an emulated processor.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check tsc=reliable";

/// The installation's own, or else the one in `PATH`.
pub(crate) fn program(install: &Install) -> PathBuf {
    install.part(&format!("bin/{QEMU}")).unwrap_or(QEMU.into())
}

/// The agent's port is the command's standard input, and the console its standard output.
pub(super) fn command(
    install: &Install,
    machine: &Machine,
    temp: &Path,
) -> anyhow::Result<Command> {
    let (accel, cpu) = match machine.accel {
        Accel::Kvm => check_kvm().map(|()| ("kvm", "host")).context("cannot use KVM")?,
        Accel::Auto if check_kvm().is_ok() => ("kvm", "host"),
        // A fifth level of page tables only slows the emulator.
        Accel::Auto | Accel::Tcg => (EMULATOR, "max,la57=off"),
    };
    let mut qemu = Command::new(program(install));
    // Sockets go by their bare names, which need no escapes.
    qemu.current_dir(temp);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    qemu.args(["-machine", "q35,memory-backend=ram,sata=off,smbus=off,vmport=off,i8042=off"]);
    qemu.args(["-accel", accel, "-cpu", cpu, "-smp", &machine.vm_cpus.to_string()]);

    let memory = format!("{}M", machine.vm_memory);
    let backend = format!("memory-backend-memfd,id=ram,size={memory},share=on");
    qemu.args(["-m", &memory, "-object", &backend]);

    qemu.arg("-kernel").arg(install.part("share/vhost-dragon/guest/vmlinux")?);
    qemu.arg("-initrd").arg(install.part("share/vhost-dragon/guest/initramfs.cpio")?);
    // An emulated guest counts the host's ticks, and misjudges their rate if the host is busy.
    let rate = (accel == EMULATOR).then(|| format!(" tsc_early_khz={}", ticks_per_millisecond()));
    qemu.args(["-append", &format!("{KERNEL_ARGUMENTS}{}", rate.unwrap_or_default())]);

    let share = machine.socket_path.as_deref().map(|it| link_to(it, temp)).transpose()?;
    let share = share.unwrap_or(SHARE_SOCKET);
    for (tag, socket) in [(HOST_ROOT_TAG, HOST_ROOT_SOCKET), (SHARE_TAG, share)] {
        let device = format!("vhost-user-fs-pci,chardev={tag},tag={tag},queue-size=1024");
        qemu.args(["-chardev", &format!("socket,id={tag},path={socket}"), "-device", &device]);
    }
    qemu.args(["-chardev", "file,id=console,path=/dev/stdout,append=on"]);
    qemu.args(["-serial", "chardev:console"]);
    qemu.args(["-chardev", "socket,id=agent,fd=0", "-device", "virtio-serial-pci,max_ports=2"]);
    qemu.args(["-device", "virtserialport,chardev=agent"]);
    Ok(qemu)
}

/// Gives another daemon's socket a bare name.
fn link_to(socket: &Path, temp: &Path) -> anyhow::Result<&'static str> {
    const NAME: &str = "served";
    let linked = socket.canonicalize().and_then(|socket| symlink(socket, temp.join(NAME)));
    linked.map(|()| NAME).with_context(|| format!("cannot use {}", socket.display()))
}

#[allow(unsafe_code)]
fn ticks_per_millisecond() -> u128 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings, the quickest was not interrupted.
    let read = || {
        let readings = [(); 8].map(|()| (ticks(), Instant::now(), ticks()));
        let quickest =
            readings.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        quickest.expect("there are eight")
    };
    let (first, started, _) = read();
    thread::sleep(Duration::from_millis(10));
    let (last, ended, _) = read();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (ended - started).as_nanos()
}

fn check_kvm() -> anyhow::Result<()> {
    ensure!(has_kvm_hardware(), "the processor has neither vmx nor svm");
    File::options().read(true).write(true).open("/dev/kvm").context("cannot open /dev/kvm")?;
    Ok(())
}

/// Some hosts have a `/dev/kvm` with no hardware behind it, which cannot boot a stock kernel.
pub(crate) fn has_kvm_hardware() -> bool {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processors.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
}
