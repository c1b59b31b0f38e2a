//! What keeps a peer to its own VM and directories, and a mapping to its own file.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use dragon_admin::{Cause, Gateway, Vm};
use dragon_client::Connection;
use dragon_protocol::{Code, MapFlags, MapOptions};
use dragon_tests::{
    Backend, Certificates, Hosts, KIB, MIB, READ_WRITE, Supervisor, assert_fails, assert_file,
    assert_refused, eventually, named, only_in_full, random_file,
};
use libtest_mimic::Trial;

use super::{limits, remote_only};

pub(super) fn trials() -> Vec<Trial> {
    let quick = Backend::Emulator.trials(&named! { remote:
        storage_that_is_not_shared_is_named,
        only_the_peers_certificate_reaches_only_its_vm,
        strangers_are_bounded_and_tunnels_confined,
        wrong_settings_are_named,
    });
    let slow = Backend::Emulator.trials(&named! { remote: a_handshake_that_trickles_is_given_up });
    quick.into_iter().chain(slow.into_iter().map(only_in_full)).collect()
}

/// Why a program of the VM cannot start.
pub(super) fn refusal(host: &Supervisor, vm: &str) -> String {
    let error = Connection::over_socket(host.path(&format!("{vm}.sock"))).map(drop).unwrap_err();
    assert_eq!(error.code, Code::NoDevice, "{error}");
    error.message
}

/// Gives a host another certificate and key, as a renewal does.
pub(super) fn renew(ours: &Certificates, host: &str, from: &Certificates, name: &str) {
    for kind in ["pem", "key"] {
        fs::copy(from.path(&format!("{name}.{kind}")), ours.path(&format!("{host}.{kind}")))
            .unwrap();
    }
}

fn storage_that_is_not_shared_is_named(backend: Backend) {
    let hosts = Hosts::start(backend, 8 * MIB, "");
    hosts.front.attach_as("one", hosts.front_vm(limits())).unwrap();
    let (here, there) = (|name| hosts.front.path(name), hosts.back.path("copy"));
    fs::create_dir(&there).and(fs::create_dir(here("one/sets"))).unwrap();
    let mut vm = hosts.back_vm(&here("one/sets"), limits());
    let dirs = &mut vm.gateway.as_mut().unwrap().dirs;
    dirs.push(dirs[0].clone());
    dirs[0].read_only = true;
    (dirs[1].dir, dirs[1].peer_dir) = (there.clone(), here("one").canonicalize().ok());
    hosts.back.attach_as("one", vm).unwrap();

    for name in ["one/absent", "one/copied", "one/older", "one/sets/set", "outside"] {
        random_file(&here(name), 4 * KIB, 1);
    }
    let copied = random_file(&there.join("copied"), 4 * KIB, 1);
    random_file(&there.join("older"), KIB, 1);
    let program = hosts.front.program("one");
    let map = |name, flags| program.map(here(name), MapOptions::new(flags, 4 * KIB));
    for (name, words) in [
        ("one/absent", "does not see it as ours does: No such file"),
        ("one/copied", "that is another file"),
        ("one/older", "it has 1024 bytes there, and 4096 here"),
        ("one/sets/set", "its directory is read-only there"),
        ("outside", "none of the directories that the VM has there"),
    ] {
        assert_fails(map(name, READ_WRITE | MapFlags::CREATE), Code::File, words);
    }
    assert_file(&there.join("copied"), &copied);
    map("one/sets/set", MapFlags::READ_ONLY).unwrap();

    fs::remove_file(there.join("copied")).unwrap();
    fs::hard_link(here("one/copied"), there.join("copied")).unwrap();
    let start = map("one/copied", READ_WRITE).unwrap().address;
    assert!(program.read(start, 4 * KIB) == copied);
}

fn only_the_peers_certificate_reaches_only_its_vm(backend: Backend) {
    let hosts = remote_only(backend);
    let Hosts { front, back, certificates, address } = &hosts;
    let remote_gpus = hosts.front_vm(limits()).remote_gpus;
    front.attach_as("two", Vm { remote_gpus, ..front.vm("two", limits()) }).unwrap();
    assert!(refusal(front, "two").contains("is for the VM one, not two"));

    let foreign = Certificates::new(address.ip());
    renew(certificates, "kept", certificates, "front");
    for (from, name, heard, logged) in [
        (&foreign, "front", "it refuses this host's certificate", "certificate is not valid here"),
        (certificates, "back", "not that of the VM's peer", "is not for front.example"),
    ] {
        renew(certificates, "front", from, name);
        let refusal = refusal(front, "one");
        assert!(refusal.contains(heard), "{refusal}");
        eventually("the refusal in the log", || back.log().contains(logged));
    }
    assert_eq!(back.status("one").programs, []);
    renew(certificates, "front", certificates, "kept");
    front.program("one").synchronize().unwrap();

    for (from, name) in [(&foreign, "back"), (certificates, "front")] {
        renew(certificates, "back", from, name);
        let refusal = refusal(front, "one");
        assert!(refusal.contains("its certificate is not valid here"), "{refusal}");
    }
}

fn strangers_are_bounded_and_tunnels_confined(backend: Backend) {
    let hosts = remote_only(backend);
    let connect = || TcpStream::connect(hosts.address).unwrap();
    let mut plain = connect();
    plain.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    eventually("its refusal", || hosts.back.log().contains("TLS failed"));

    let mut silent = Vec::from_iter((0..64).map(|_| connect()));
    hosts.front.program("one").synchronize().unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    let evicted = format!("refused {}: it closed", silent[0].local_addr().unwrap());
    eventually("room being made", || hosts.back.log().contains(&evicted));

    // A container may have filters of its own. Under root, a gateway keeps CAP_DAC_OVERRIDE.
    let field = |process: &str, name: &str| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        u64::from_str_radix(value.trim(), 16).unwrap()
    };
    for (host, capabilities) in [(&hosts.front, 0), (&hosts.back, 0b10)] {
        let tunnel = host.children("one", "tunnel")[0].to_string();
        assert!(field(&tunnel, "Seccomp_filters:") > field("thread-self", "Seccomp_filters:"));
        assert_eq!(field(&tunnel, "NoNewPrivs:"), 1);
        assert_eq!(field(&tunnel, "CapPrm:") & !capabilities, 0);
    }
}

fn a_handshake_that_trickles_is_given_up(backend: Backend) {
    let hosts = remote_only(backend);
    let mut stranger = TcpStream::connect(hosts.address).unwrap();
    // The head of a handshake's record of 16 KiB.
    stranger.write_all(&[22, 3, 1, 64, 0]).unwrap();
    eventually("the connection's end", || {
        thread::sleep(Duration::from_millis(100));
        stranger.write_all(&[0]).is_err()
    });
    eventually("its cause", || hosts.back.log().contains("it did not answer in"));
}

fn wrong_settings_are_named(backend: Backend) {
    let mut hosts = remote_only(backend);
    let Hosts { front, back, certificates, .. } = &hosts;
    let served = hosts.back_vm(&front.path("one"), limits());
    let changed = |change: &dyn Fn(&mut Gateway)| {
        let mut vm = served.clone();
        change(vm.gateway.as_mut().unwrap());
        vm
    };
    let remote_gpus = hosts.front_vm(limits()).remote_gpus;
    for (vm, cause, words) in [
        (served.clone(), Cause::Failed, "Address already in use"),
        (changed(&|it| it.peer = "a b".into()), Cause::Invalid, "neither a DNS name"),
        (changed(&|it| it.listen.set_port(0)), Cause::Invalid, "port is 0"),
        (changed(&|it| it.dirs[0].dir.push("absent")), Cause::Failed, "No such file"),
        (changed(&|it| it.dirs[0].peer_dir = Some("a".into())), Cause::Invalid, "absolute"),
        (changed(&|it| it.dirs[0].dir = certificates.path("")), Cause::Invalid, "back.key"),
        (Vm { remote_gpus, ..served.clone() }, Cause::Invalid, "cannot have remote_gpus"),
    ] {
        assert_refused(back.attach_as("two", vm), cause, words);
    }
    let without_gpus = front.vm("two", limits());
    assert_refused(front.attach_as("two", without_gpus), Cause::Invalid, "this host has no GPU");
    assert_refused(backend.supervisor(MIB).attach_as("two", served), Cause::Invalid, "need [tls]");

    hosts.front.shut_down();
    let (key, others) = (hosts.certificates.path("front.key"), hosts.certificates.path("back.key"));
    let mut fails_with = |words: &str| {
        let log = hosts.front.start_again().unwrap_err();
        assert!(log.contains(words), "{log}");
    };
    fs::copy(others, &key).unwrap();
    fails_with("cannot use tls.certificate with tls.key");
    File::create(&key).unwrap();
    fails_with("cannot use tls.key: it holds no");
    fs::remove_file(&key).unwrap();
    fails_with("front.key: No such file");
}
