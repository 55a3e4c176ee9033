//! Holds the order of the folders in `src`, and of the files in each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::repository;

/// Each uses only those after it. The last seven are files.
const ORDER: &str = "cli ui queue library caption train sample report data families components networks adapters optim nn ops cache \
    precision demo weights device replicas config paths stamp text_file progress events random error";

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
    let order = Vec::from_iter(ORDER.split_whitespace());
    let mut upward = Vec::new();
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
    let page = fs::read_to_string(repository("ARCHITECTURE.md")).unwrap();
    let mut order = ORDER.split_whitespace();
    let rows = page.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once("` |")?.0));
    let folders: Vec<_> = rows.filter(|name| !name.contains('.') && repository("src").join(name).is_dir()).collect();
    assert!(folders.len() > 10 && folders.iter().all(|folder| order.any(|own| own == *folder)), "{folders:?}");
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that follows `prefix`, as `a` and `c` in `super::{a::b, c}`.
fn names_after<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let paths = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| words(path).next()).collect()
}

/// Without comments and tests.
fn code(text: &str) -> String {
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n")
}

/// For each file or subfolder of `folder`, the others that it uses. `mod.rs`, which declares them, is left out.
fn imports(folder: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let parent = fs::read_to_string(folder.join("mod.rs")).unwrap();
    let name_of = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let is_test = |path: &Path| parent.contains(&format!("#[cfg(test)]\nmod {};", name_of(path)));
    let children = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let children = Vec::from_iter(children.filter(|path| name_of(path) != "mod" && !is_test(path)));

    let mut owners = BTreeMap::new();
    for child in children.iter().map(|path| name_of(path)) {
        let start = format!("use {child}::");
        let statements = parent.split(&start).skip(1).map(|rest| rest.split(';').next().unwrap());
        owners.extend(statements.flat_map(words).map(|name| (name.to_owned(), child.clone())));
    }
    owners.extend(children.iter().map(|path| (name_of(path), name_of(path))));

    let root = repository("src");
    let inside = folder.strip_prefix(&root).unwrap().iter().map(|part| part.to_str().unwrap());
    let from_the_root = format!("crate::{}::", Vec::from_iter(inside).join("::"));
    let used_by = |child: &PathBuf| {
        let mut used = BTreeSet::new();
        for (file, text) in sources(child).into_iter().filter(|(file, _)| !is_test_file(file)) {
            let code = code(&text);
            let is_sibling = Path::new(&file) == child || Path::new(&file) == child.join("mod.rs");
            let relative = if is_sibling { "super::" } else { "super::super::" };
            let names = [names_after(&code, relative), names_after(&code, &from_the_root)].concat();
            used.extend(names.into_iter().filter_map(|name| owners.get(name).cloned()));
        }
        used.remove(&name_of(child));
        (name_of(child), used)
    };
    children.iter().map(used_by).collect()
}

fn is_test_file(file: &str) -> bool {
    file.ends_with("tests.rs") || file.ends_with("parity.rs")
}

#[test]
fn no_files_of_a_folder_import_each_other_in_a_circle() {
    let files = sources(&repository("src")).into_iter().map(|(file, _)| PathBuf::from(file));
    let mut import_count = 0;
    let mut circles = Vec::new();
    for parent in files.filter(|file| file.ends_with("mod.rs")) {
        let mut left = imports(parent.parent().unwrap());
        import_count += left.values().flatten().count();
        // Peel off what uses nothing that is left. Only a circle, and what uses it, remains.
        while let Some(leaf) = left.keys().find(|name| left[*name].iter().all(|used| !left.contains_key(used))) {
            left.remove(&leaf.clone());
        }
        if !left.is_empty() {
            circles.push(format!("{}: {left:?}", parent.display()));
        }
    }
    assert!(import_count > 200, "only {import_count} imports were found");
    assert_eq!(circles, [""; 0]);
}
