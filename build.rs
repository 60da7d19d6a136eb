//! Embeds templates/ in the library. With `WARPSMITH_LIVE_TEMPLATES` set, the library reads that
//! folder when it starts instead, so that an edit of a kernel needs no rebuild.

#[path = "src/template/walk.rs"]
mod walk;

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-check-cfg=cfg(live_templates)");
    println!("cargo::rerun-if-env-changed=WARPSMITH_LIVE_TEMPLATES");
    if env::var_os("WARPSMITH_LIVE_TEMPLATES").is_some() {
        println!("cargo::rustc-cfg=live_templates");
        return Ok(());
    }
    println!("cargo::rerun-if-changed=templates");
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("templates");
    let entry = |name: &String| format!("({name:?}, include_str!({:?})),", root.join(name));
    let entries: String = walk::names(&root)?.iter().map(entry).collect();
    let list = PathBuf::from(env::var("OUT_DIR")?).join("templates.rs");
    Ok(fs::write(list, format!("vec![{entries}]"))?)
}
