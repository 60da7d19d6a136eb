//! Links the library so that it needs nothing but glibc 2.28, and can be shipped in a wheel.

use std::{
    env,
    error::Error,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=LLVM_SYS_221_PREFIX");
    let Some(llvm) = env::var_os("LLVM_SYS_221_PREFIX").map(PathBuf::from) else { return Ok(()) };
    let sysroot = llvm.join("x86_64-conda-linux-gnu/sysroot");
    // An LLVM that `make setup` has not installed brings its own libraries.
    if !sysroot.is_dir() {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{}", llvm.join("lib").display());
        return Ok(());
    }

    // The linker looks here first, and finds no shared form of these.
    let archives = Path::new(&env::var("OUT_DIR")?).join("archives");
    let _ = fs::remove_dir_all(&archives);
    fs::create_dir(&archives)?;
    let gcc = fs::read_dir(llvm.join("lib/gcc/x86_64-conda-linux-gnu"))?.next();
    let gcc = gcc.ok_or("libstdc++ is missing; run `make setup`")??.path();
    let lib = llvm.join("lib");
    for (folder, name) in [(&gcc, "libstdc++.a"), (&lib, "libz.a"), (&lib, "libzstd.a")] {
        symlink(folder.join(name), archives.join(name))?;
    }
    for folder in [archives, sysroot.join("usr/lib64"), sysroot.join("lib64")] {
        println!("cargo::rustc-link-search=native={}", folder.display());
    }
    println!("cargo::rustc-link-arg=--sysroot={}", sysroot.display());
    Ok(())
}
