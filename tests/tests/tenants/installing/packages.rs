//! The operator's guide, on a fresh Debian root. That runs no systemd, which would take over this
//! machine's control groups, so the host's units have their turn in the guest.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use dragon_tests::{Backend, Certificates, READ_WRITE, prefix};

use super::shell::Shell;

const KMEANS: &str = "/opt/vhost-dragon/libexec/vhost-dragon/kmeans";

/// The guide's block of commands that starts with these words.
fn guide(start: &str) -> &'static str {
    let blocks = include_str!("../../../../docs/getting-started.md").split("```");
    blocks.filter_map(|it| it.strip_prefix("sh\n")).find(|it| it.starts_with(start)).unwrap().trim()
}

pub(super) fn a_fresh_debian_boots_the_full_guest_under_libvirt(_: Backend) {
    let dir = tempfile::tempdir().unwrap();
    let mut host = Shell::here(dir.path());
    install(&mut host);
    host.run(&format!("dragonctl run --gpu emulated -- {KMEANS} /tmp/own --size 64K"));
    start_services(&mut host);
    let (define, start) = guide("dragonctl recipe").rsplit_once('\n').unwrap();
    host.script(define);
    edit_a_domain_of_ones_own(&mut host);

    let mut guest = host.terminal(start);
    guest.expect("dragon@guest:");
    guest.run("stty -echo </dev/tty");
    host.prints("stat --format=%U /proc/$(cat /run/libvirt/qemu/alpha.pid)", "libvirt-qemu");
    guest.eventually("mountpoint -q /mnt/dragon");
    guest.prints("id", "uid=1000(dragon)");
    let printed = guest.script(guide("dragonctl doctor"));
    assert!(printed.contains("libcuda.so.1") && !printed.contains("cure:"), "{printed}");
    host.run(&format!("{KMEANS} /srv/alpha/first --size 2M --step check"));
    host.run("dragonctl metrics | grep '^[a-z_]*vm_faults_total.* [1-9]'");
    host.script(guide("dragonctl set"));

    plug_again(&mut host, &mut guest);
    become_a_host(&dir.path().join("root/srv/alpha/kit"), &mut host, &mut guest);
    host.run("virsh destroy alpha && dragonctl shutdown && dpkg --purge vhost-dragon");
    host.run("test ! -e /opt/vhost-dragon && test ! -e /etc/vhost-dragon");
}

/// Leaves the shell in the new root, with no network.
fn install(host: &mut Shell) {
    // The root has nothing of ours, so it is kept with the other downloads.
    host.script(
        r#". /etc/os-release
        kept=$REPOSITORY/build/deps/libvirt-$VERSION_CODENAME.tar
        if [ ! -e "$kept" ]; then
            mmdebstrap --variant=apt --dpkgopt=force-unsafe-io "$VERSION_CODENAME" root.tar \
                --include=libvirt-daemon-system,libvirt-clients,qemu-system-x86
            mv root.tar "$kept.$RANDOM.part"
            mv "$_" "$kept"
        fi
        mkdir root
        tar -xf "$kept" --numeric-owner -C root
        mount --bind root root"#,
    );
    host.run(r#"make -C "$REPOSITORY" deb -o host -o guest -o setup DIST="$PWD/root/dist""#);
    host.run(
        r#""$REPOSITORY/vm-images/build-disk" root/var/lib/libvirt/images/alpha.raw \
            root/dist/vhost-dragon-guest_*.deb"#,
    );
    // libvirt enters QEMU's mount namespace, and would thereby leave a mere chroot.
    host.run("cd root && pivot_root . mnt && cd / && hash -r");
    host.type_line("exec env -i PATH=/usr/sbin:/usr/bin unshare --net --uts --ipc bash");
    host.script(
        "mount -t proc proc /proc
        umount --lazy /mnt
        mount -t sysfs -o ro sysfs /sys
        mount --bind /dev /dev
        mount -t devpts -o ptmxmode=666,gid=5 devpts /dev/pts
        apt-get install --yes /dist/vhost-dragon_*.deb
        test -e /usr/share/man/man1/dragonctl-recipe.1
        test -e /opt/vhost-dragon/lib/direct/libcuda.so.1
        test -z \"$(ldconfig -p | grep libcuda)\"",
    );
}

fn start_services(host: &mut Shell) {
    host.script(guide("usermod"));
    host.script(guide("sed"));
    host.script(
        "install -d -o vhost-dragon -m 711 /run/vhost-dragon /var/cache/vhost-dragon
        XDG_RUNTIME_DIR=/run XDG_CACHE_HOME=/var/cache setpriv --reuid=vhost-dragon \
            --regid=vhost-dragon --init-groups vhost-dragon --config /etc/vhost-dragon/host.toml &
        virtlogd --daemon
        libvirtd --daemon",
    );
    host.eventually("dragonctl list alpha && virsh list");
}

fn edit_a_domain_of_ones_own(host: &mut Shell) {
    host.script(
        r"sed '/<memoryBacking/,/<.memoryBacking/d; /<filesystem/,/<.filesystem/d' alpha.xml |
            sed 's/>alpha</>own</' >own.xml
        virsh define own.xml
        dragonctl recipe alpha libvirt >additions.xml
        sed '/<devices/,$d' additions.xml >memory.xml
        sed '1,/<devices/d; $d' additions.xml >devices.xml
        printf '%s\n' '/<vcpu/r memory.xml' '/<devices>/r devices.xml' >paste",
    );
    host.run(r#"printf '#!/bin/sh\nsed -i -f paste "$1"' >editor && chmod +x editor"#);
    host.run("EDITOR=./editor virsh edit own");
    host.prints("virsh dumpxml own | grep -cE 'virtiofs|memfd'", "2");
}

fn plug_again(host: &mut Shell, guest: &mut Shell) {
    guest.run("sudo umount /mnt/dragon");
    host.run("dragonctl recipe alpha libvirt --plug dragon >share.xml");
    host.run("virsh detach-device alpha share.xml --live");
    host.eventually("! virsh dumpxml alpha | grep -q virtiofs");
    host.run("virsh attach-device alpha share.xml --live");
    guest.eventually("mountpoint -q /mnt/dragon");
    guest.run(&format!("{KMEANS} /mnt/dragon/second --size 64K"));
}

/// `kit` is a new directory in the share.
fn become_a_host(kit: &Path, host: &mut Shell, guest: &mut Shell) {
    fs::create_dir(kit).unwrap();
    let certificates = Certificates::new(Ipv4Addr::LOCALHOST.into());
    for (from, to) in [
        (certificates.path("authority.pem"), "authority.pem"),
        (certificates.path("back.pem"), "host.pem"),
        (certificates.path("back.key"), "host.key"),
        (prefix().join("libexec/vhost-dragon/stepper"), "stepper"),
    ] {
        fs::copy(from, kit.join(to)).unwrap();
    }
    fs::write(kit.join("guide"), ["usermod", "sed", "systemctl"].map(guide).join("\n")).unwrap();
    fs::write(kit.join("service"), include_str!("service.sh")).unwrap();
    host.run("cp /dist/vhost-dragon_*.deb /srv/alpha/kit && chown -R vhost-dragon /srv/alpha/kit");
    guest.run(&format!("sudo bash /mnt/dragon/kit/service {}", READ_WRITE.bits()));
}
