//! Programs that are built without nvcc: by way of pkg-config or CMake, and in Fortran.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dragon_tests::{Libraries, MIB, libexec};

use crate::Backend;

const HEADER: &str = include_str!("../../../guest-driver/include/dragon.h");
const MODULE: &str = include_str!("../../../guest-driver/fortran/dragon.f90");
pub(crate) const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub(crate) fn an_openacc_loop_pages_files_in_a_guest(backend: Backend) {
    let budget = backend.pick(MIB, 32 * MIB);
    let file = 8 * budget;
    let served = Libraries::Served { gpu: backend.flag(), budget, in_vm: true };
    let outcome = served.run(&libexec("saxpy"), &[".", &(file / MIB).to_string()]);
    outcome.assert_printed(&format!("saxpy: all {} elements are right\n", file / 4));
    // Or libgomp has run the loop on the CPU.
    assert_eq!(outcome.stat("launches_guarded"), 1);
    assert!(outcome.stat("evictions") > 0 && outcome.stat("bytes_to_cpu") == 0);
    assert!(outcome.stat("bytes_read") < 8 * file, "the gangs evict each other's pages");
}

pub(crate) fn the_fortran_module_has_every_name_of_the_header(_: Backend) {
    let names = |text| &names_in(text, "dragon_") | &names_in(text, "D_");
    assert!(names(HEADER).len() > 30);
    assert_eq!(names(MODULE), names(HEADER));
}

pub(crate) fn pkg_config_finds_an_installation_that_has_moved(_: Backend) {
    let dir = tempfile::tempdir().unwrap();
    let moved = install_and_move(dir.path());
    let source = r#"#include <dragon.h>
        int main(void) { void *at; return dragon_map("new", 7, D_F_WRITE | D_F_CREATE, &at); }"#;
    fs::write(dir.path().join("user.c"), source).unwrap();
    // It quotes the blank in the prefix for a shell, as a makefile would have it.
    let script = r#"pkg-config --exact-version=$1 dragon &&
        eval "cc user.c -o user $(pkg-config --cflags --libs dragon)" &&
        eval "test -f $(pkg-config --variable=fortran_source dragon)" &&
        "$2/bin/dragonctl" run --gpu=emulated ./user"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "sh", env!("CARGO_PKG_VERSION")]).arg(&moved).current_dir(&dir);
    output_of(shell.env("PKG_CONFIG_PATH", moved.join("lib/pkgconfig")));
    assert_eq!(fs::read(dir.path().join("new")).unwrap(), [0; 7]);
}

pub(crate) fn cmake_builds_c_and_fortran_that_agree(backend: Backend) {
    let dir = tempfile::tempdir().unwrap();
    let (moved, build) = (install_and_move(dir.path()), dir.path());
    let mut c = String::from("#include <dragon.h>\nint main(void) {\n");
    let mut fortran = String::from("use dragon\ntype(dragonStats_t), target :: s\n");
    let mut print = |in_c: &str, in_fortran: &str| {
        c += &format!("printf(\"%ld\\n\", (long){in_c});\n");
        fortran += &format!("print '(i0)', {in_fortran}\n");
    };
    names_in(HEADER, "D_").into_iter().for_each(|name| print(name, name));
    print("sizeof(dragonStats_t)", "c_sizeof(s)");
    let fields = HEADER.lines().filter_map(|line| line.strip_prefix("    uint64_t "));
    for field in fields.filter_map(|field| field.split([';', '[']).next()) {
        let offset = format!("transfer(c_loc(s%{field}), 0_8) - transfer(c_loc(s), 0_8)");
        print(&format!("offsetof(dragonStats_t, {field})"), &offset);
    }
    fs::write(build.join("constants.c"), c + "}\n").unwrap();
    fs::write(build.join("constants.f90"), fortran + "end\n").unwrap();

    let mut cmake = Command::new("cmake");
    cmake.arg(format!("-S{REPOSITORY}/tests/programs/packages")).arg("-B").arg(build);
    output_of(cmake.env("CMAKE_PREFIX_PATH", &moved));
    output_of(Command::new("cmake").arg("--build").arg(build));
    let [c, fortran] = ["constants_c", "constants_fortran"].map(|name| build.join(name));
    assert_eq!(output_of(&mut Command::new(fortran)), output_of(&mut Command::new(c)));
    let served = Libraries::Served { gpu: backend.flag(), budget: MIB, in_vm: false };
    served.run(&build.join("calls"), &[""; 0]).success();
}

fn names_in<'a>(source: &'a str, start: &str) -> BTreeSet<&'a str> {
    let words = source.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with(start)).collect()
}

fn install_and_move(dir: &Path) -> PathBuf {
    let [installed, moved] = ["installed", "moved away"].map(|name| dir.join(name));
    let mut make = Command::new("make");
    make.args(["-C", REPOSITORY, "install", "-o", "host", "-o", "guest", "-o", "setup"]);
    output_of(make.arg(format!("PREFIX={}", installed.display())));
    fs::rename(installed, &moved).unwrap();
    moved
}

#[track_caller]
pub(crate) fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
