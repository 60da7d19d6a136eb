//! Lists the files of templates/. The build script shares this.

use std::{fs, io, path::Path};

/// Their names from `root` on, sorted. An editor's backups are left out.
pub fn names(root: &Path) -> io::Result<Vec<String>> {
    let (mut names, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder))? {
            let name = format!("{folder}{}", entry?.file_name().to_string_lossy());
            if root.join(&name).is_dir() {
                folders.push(name + "/");
            } else if [".cu", ".cuh", ".toml"].iter().any(|end| name.ends_with(end))
                && root.join(&name).is_file()
            {
                names.push(name);
            }
        }
    }
    names.sort();
    Ok(names)
}
