//! Holds the order of the folders in `src`.

use std::fs;
use std::path::Path;

use crate::support::repository;

/// Each uses only those after it. The last four are files.
const ORDER: &str = "cli library train sample report data models adapters optim nn ops precision weights device \
    replicas config text_file progress random error";

fn sources(path: &Path) -> Vec<(String, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|ending| ending == "rs") => {
            vec![(path.display().to_string(), fs::read_to_string(path).unwrap())]
        }
        Err(_) => Vec::new(),
    }
}

#[test]
fn a_folder_uses_only_those_below_it() {
    let (order, mut upward) = (Vec::from_iter(ORDER.split_whitespace()), Vec::new());
    for path in fs::read_dir(repository("src")).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "main", "testing"].contains(&name) || name.starts_with('.') {
            continue;
        }
        let allowed = &order[order.iter().position(|own| *own == name).expect(name)..];
        for (file, text) in sources(&path) {
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            // A group such as `crate::{a, b}` gives an empty name, and is refused too.
            let used = code.flat_map(|line| line.split("crate::").skip(1));
            let used =
                used.filter_map(|rest| rest.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next());
            let wrong = used.filter(|used| *used != "testing" && !allowed.contains(used));
            upward.extend(wrong.map(|used| format!("{file} uses crate::{used}")));
        }
    }
    assert_eq!(upward, [""; 0]);
}

#[test]
fn the_architecture_lists_the_folders_in_that_order() {
    let (page, mut order) = (fs::read_to_string(repository("ARCHITECTURE.md")).unwrap(), ORDER.split_whitespace());
    let rows = page.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once("` |")?.0));
    let folders: Vec<_> = rows.filter(|name| !name.contains('.') && repository("src").join(name).is_dir()).collect();
    assert!(folders.len() > 10 && folders.iter().all(|folder| order.any(|own| own == *folder)), "{folders:?}");
}
